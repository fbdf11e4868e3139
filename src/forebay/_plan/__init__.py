"""`forebay plan`: the arithmetic of a fleet's connections, and a simulation of its traffic."""

"""What the pool knows about its own use, and how it says so."""

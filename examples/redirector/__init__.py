"""A link redirector over a MongoDB database for each organisation: the outage, and its cure."""

"""A shop with a database for each tenant, on FastAPI and SQLAlchemy."""

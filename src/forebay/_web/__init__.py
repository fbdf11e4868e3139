"""What the ASGI and WSGI middleware share."""

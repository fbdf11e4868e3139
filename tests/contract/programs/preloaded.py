"""A WSGI application that uses its pool while it is being imported."""

import os

import forebay

pool = forebay.Pool(os.environ["TENANT_URL"], max_connections=2)
pool.fetchone("SELECT 1", tenant="a")


def application(environ, start_response):
    (name,) = pool.fetchone("SELECT name FROM owner", tenant=environ["PATH_INFO"].strip("/"))
    start_response("200 OK", [])
    return [f"{name} {pool.stats().connects}".encode()]

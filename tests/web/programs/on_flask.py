from flask import Flask, request

from forebay.wsgi import TenantMiddleware, from_header
from tests.web.programs import shared
from tests.web.programs.shared import pool, where

app = Flask(__name__)
app.wsgi_app = TenantMiddleware(app.wsgi_app, tenant=from_header("x-tenant"), **shared.OPTIONS)
pool.execute("select 1", tenant="acme")  # with --preload, the worker inherits this connection

for path, view in {
    "/where": where,
    "/dependency": where,
    "/exhaust": shared.exhaust,
    "/slow": shared.slow,
    "/bug": lambda: 1 / 0,
    "/record": lambda: repr(shared.last_record(request.args["path"])),
    "/stream/<count>": lambda count: (where() + "\n" for _ in range(int(count))),
    "/upload": lambda: str(len(request.get_data())),
}.items():
    app.add_url_rule(path, path, view, methods=["GET", "POST"])

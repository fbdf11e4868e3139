"""Serves the shop under gunicorn, on a throw-away PostgreSQL. Arguments go to gunicorn."""

import os
import signal
import subprocess
import sys

import django
from django.core.management import call_command

import testbed
from forebay.django import get_pool


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with testbed.Postgres() as server:
        server.create_role("shop", createdb=True)
        server.create_databases(["shop"], owner="shop")
        os.environ["SHOP_DATABASE_URL"] = server.url("shop", "shop")
        os.environ["DJANGO_SETTINGS_MODULE"] = "examples.django_shop.settings"
        django.setup()
        call_command("migrate_tenants")
        call_command("create_tenant", "acme", "globex")
        get_pool().close()
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            "--threads=16",
            *sys.argv[1:],
            "examples.django_shop.wsgi",
        ]
        with subprocess.Popen(command) as gunicorn:
            try:
                gunicorn.wait()
            except KeyboardInterrupt:
                gunicorn.terminate()


if __name__ == "__main__":
    main()

"""Tenants from creation to removal, through the commands. Importing this runs it."""

from io import StringIO
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from django.core.management import BaseCommand, CommandError, call_command
from django.db import connection, transaction

import forebay
from forebay.django import drop_tenant, each_tenant, get_pool, list_tenants
from forebay.django._tenants import make_room
from tests.django_backend.project.store.models import Order

ODD = "o'd\"d; x"


def run(*arguments, fails=False):
    output = StringIO()
    try:
        call_command(*arguments, stdout=output)
    except CommandError as error:
        assert fails, output.getvalue()
        return f"{output.getvalue()}{error}"
    assert not fails, output.getvalue()
    return output.getvalue()


def execute(name, sql):
    with forebay.tenant(name), connection.cursor() as cursor:
        cursor.execute(sql)
    connection.close()


BaseCommand().check_migrations()  # as `runserver` does, with no tenant
assert "0 done" in run("migrate_tenants")
make_room("acme")  # as if its creation had been cut short
assert "1 behind" in run("migrate_tenants", "--status", fails=True)
run("create_tenant", "acme", "globex", ODD)
assert list_tenants() == ["acme", "globex", ODD]
assert "cannot hold" in run("create_tenant", "../x", fails=True)

assert run("migrate_tenants", "store", "zero").count("ran 1") == 3
assert "0 done, 3 behind" in run("migrate_tenants", "--status", fails=True)
execute("globex", "create table store_order ()")
report = run(
    "migrate_tenants", "--tenant=globex", "--tenant=acme", "--parallel=1", "--max-failures=1", fails=True
)
assert "0 done, 1 failed" in report, report
directory = TemporaryDirectory()
checkpoint = f"--checkpoint={directory.name}/done"
report = run("migrate_tenants", checkpoint, fails=True)
assert all(part in report for part in ("acme: ran 1", "globex: failed", "[3/3]", "2 done, 1 failed")), report
execute("globex", "drop table store_order")
report = run("migrate_tenants")
assert "acme: up to date" in report and "globex: ran 1" in report, report
assert "1 done, 0 failed, 2 skipped" in run("migrate_tenants", checkpoint)
directory.cleanup()
assert "3 done, 0 behind" in run("migrate_tenants", "--status")

run("as_tenant", "acme", "shell", "-v0", "-c", "Order.objects.create()")
assert each_tenant(lambda _: Order.objects.count()).results == {"acme": 1, "globex": 0, ODD: 0}

# Each database gives an extension's types other numbers.
for name in ("acme", "globex"):
    execute(name, "create extension if not exists hstore schema public")
    connection.close_pool()
    with forebay.tenant(name), connection.cursor() as cursor:
        assert cursor.execute("select 'a=>1'::hstore").fetchone() == ({"a": "1"},)

with patch("builtins.input", return_value="yes"):
    assert "nothing was dropped" in run("drop_tenant", "acme", fails=True)
with forebay.tenant(ODD), connection.cursor() as cursor:
    cursor.execute("set work_mem = '7MB'")  # this thread keeps the lease, and the drop must not wait for it
with forebay.tenant("globex"):
    with transaction.atomic():
        Order.objects.create(note="dropped a tenant")
        with pytest.raises(transaction.TransactionManagementError):
            drop_tenant("globex")
        run("drop_tenant", ODD, "--noinput")
    assert Order.objects.get().note == "dropped a tenant"
assert get_pool().stats().in_use == 0
with patch("subprocess.run") as shell:
    run("as_tenant", "acme", "dbshell", "--", "-c", "select 1")
assert shell.call_args.args[0][-2:] == ["-c", "select 1"]
assert list_tenants() == ["acme", "globex"]
assert "no tenant" in run("drop_tenant", ODD, "--noinput", fails=True)
with forebay.tenant(ODD), pytest.raises(forebay.UnknownTenant):
    Order.objects.count()
print("lived")

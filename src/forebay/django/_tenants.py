"""Create, list, visit, migrate and drop tenants."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import closing
from io import StringIO
from typing import Any, TypeVar, Unpack

from django.conf import settings
from django.core.management import call_command
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import import_string

from forebay._errors import ConfigError, UnknownTenant
from forebay._pool.sweep_results import Sweep, SweepArguments
from forebay._sql import POSTGRESQL
from forebay._tenancy.context import TenantId, name_of, tenant
from forebay._tenancy.urls import PLACEHOLDER
from forebay.django._config import get_pool, pool_options, unpooled

T = TypeVar("T")

_NAMES = {
    "DATABASE": "SELECT datname FROM pg_catalog.pg_database ORDER BY 1",
    "SCHEMA": "SELECT nspname FROM pg_catalog.pg_namespace ORDER BY 1",
}


def create_tenant(name: TenantId) -> None:
    """Create the tenant's database or schema and migrate it. If that was cut short, call it again."""
    make_room(name_of(name))
    each_tenant(migrate, [name]).raise_errors()


def drop_tenant(name: TenantId) -> None:
    """Wait for this process's leases of the tenant, then delete all its data."""
    kind, _, database = _layout()
    own = _own_name(name_of(name))
    if (logical := connections[DEFAULT_DB_ALIAS].connection) is not None:
        logical.let_go(name_of(name))  # closing it would silently undo another tenant's open transaction
    with get_pool().drain(name), closing(_admin(database)) as admin, admin.cursor() as cursor:
        if own not in _names(cursor, kind):
            raise UnknownTenant(f"there is no tenant {name_of(name)!r}")
        thoroughly = "WITH (FORCE)" if kind == "DATABASE" else "CASCADE"  # other processes have idle sockets
        cursor.execute(f"DROP {kind} {POSTGRESQL.identifier(own)} {thoroughly}")


def list_tenants() -> list[str]:
    """Those that FOREBAY_TENANTS gives, or else those whose database or schema exists."""
    if (source := getattr(settings, "FOREBAY_TENANTS", None)) is not None:
        source = import_string(source) if isinstance(source, str) else source
        return [name_of(name) for name in (source() if callable(source) else source)]
    kind, template, database = _layout()
    if template == PLACEHOLDER:
        raise ConfigError(f"every {kind.lower()} fits a bare {PLACEHOLDER}; list tenants in FOREBAY_TENANTS")
    before, _, after = template.partition(PLACEHOLDER)
    pattern = re.compile(f"{re.escape(before)}(.+){re.escape(after)}")
    with closing(_admin(database)) as admin, admin.cursor() as cursor:
        matches = filter(None, map(pattern.fullmatch, _names(cursor, kind)))
    return [match[1] for match in matches if _can_be_a_tenant(match[1])]


def each_tenant(
    fn: Callable[[str], T], tenants: Iterable[TenantId] | None = None, **options: Unpack[SweepArguments]
) -> Sweep[T]:
    """`Pool.each_tenant`, where each visit ends as a request does."""

    def visit(name: str) -> T:
        try:
            return fn(name)
        finally:
            connections.close_all()

    return get_pool().each_tenant(visit, list_tenants() if tenants is None else tenants, **options)


def migrate(name: str, *target: str) -> None:
    with tenant(name):
        call_command("migrate", *target, interactive=False, verbosity=0, stdout=StringIO())


def make_room(name: str) -> None:
    kind, _, database = _layout()
    own = _own_name(name)
    with closing(_admin(database)) as admin, admin.cursor() as cursor:
        if own not in _names(cursor, kind):
            cursor.execute(f"CREATE {kind} {POSTGRESQL.identifier(own)}")
    get_pool().invalidate(name)


def _layout() -> tuple[str, str, str | None]:
    """What each tenant has to itself, the template for its name, and the database that lists them."""
    database = connections[DEFAULT_DB_ALIAS].settings_dict
    if PLACEHOLDER in database["NAME"]:
        return "DATABASE", database["NAME"], None
    schema = pool_options(database).get("schema") or ""
    schema = schema if isinstance(schema, str) else schema[0]
    if PLACEHOLDER not in schema:
        raise ConfigError(f"tenants have no database or schema of their own: neither name has {PLACEHOLDER}")
    return "SCHEMA", schema, database["NAME"]


def _own_name(name: str) -> str:
    """By way of the pool, which refuses a name that would reach a system or the central database."""
    pool = get_pool()
    route = pool._config.source.fill(pool._name(name))
    own = (route.endpoint.database or "") if _layout()[0] == "DATABASE" else route.binding.schemas[0]
    if route.endpoint.database == own and own in (each["NAME"] for each in connections.settings.values()):
        raise UnknownTenant(f"there is no tenant {name!r}")
    return own


def _can_be_a_tenant(name: str) -> bool:
    try:
        return bool(_own_name(name))
    except UnknownTenant:
        return False


def _admin(database: str | None) -> Any:
    return unpooled(connections[DEFAULT_DB_ALIAS].settings_dict, database)


def _names(cursor: Any, kind: str) -> list[str]:
    cursor.execute(_NAMES[kind])
    return [name for (name,) in cursor]

"""From `DATABASES` to pools."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from typing import Any
from urllib.parse import quote, urlencode

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.postgresql import base as stock
from psycopg.types import TypeInfo
from psycopg.types.hstore import register_hstore

from forebay._errors import ConfigError
from forebay._pool.pools import Pool
from forebay._tenancy.targets import Target
from forebay._tenancy.urls import PLACEHOLDER

ENGINE = "forebay.django"
CENTRAL = "central"
BINDING = ("schema", "role", "settings")
_FOR_PSYCOPG = ("context", "cursor_factory", "prepare_threshold", "row_factory")
_NOT_FOR_LIBPQ = {"pool", "assume_role", "isolation_level", "server_side_binding", *_FOR_PSYCOPG}
_EXTENSION_TYPES = "SELECT typname, oid, typarray FROM pg_type WHERE typname IN ('hstore', 'citext')"

_pools: dict[str, Pool[Any]] = {}


def is_pooled(alias: str) -> bool:
    return bool(connections.settings.get(alias, {}).get("ENGINE") == ENGINE)


def pool_options(database: Mapping[str, Any]) -> dict[str, Any]:
    options = database["OPTIONS"].get("pool", True)
    if options is not True and not isinstance(options, Mapping):
        raise ImproperlyConfigured('OPTIONS["pool"] is a dict of settings, as in {"max_connections": 20}')
    return {} if options is True else dict(options)


def names_tenant(database: Mapping[str, Any]) -> bool:
    options = pool_options(database)
    parts = [database["NAME"], database["USER"], database["OPTIONS"].get("assume_role")]
    return PLACEHOLDER in repr([*parts, *map(options.get, BINDING)])


@cache
def tenant_aliases() -> frozenset[str]:
    databases = connections.settings
    return frozenset(alias for alias in databases if is_pooled(alias) and names_tenant(databases[alias]))


def is_central(alias: str) -> bool:
    """Whether the alias borrows the central slots of the default pool."""
    return alias == CENTRAL and is_pooled(CENTRAL) and DEFAULT_DB_ALIAS in tenant_aliases()


def shared_apps() -> Any:
    return getattr(settings, "FOREBAY_SHARED_APPS", ())


def get_pool(alias: str = DEFAULT_DB_ALIAS) -> Pool[Any]:
    """The pool behind a database alias. It does no I/O, so it is safe before a fork."""
    pool = _pools.get(alias)
    if pool is None:
        if is_central(alias):
            return get_pool()
        pool = _pools.setdefault(alias, _build(alias))
    return pool


def forget_pool(alias: str) -> Pool[Any] | None:
    """Have the next request build a pool from the settings as they are then."""
    return _pools.pop(DEFAULT_DB_ALIAS if is_central(alias) else alias, None)


def unpooled(database: Mapping[str, Any], name: str | None) -> Any:
    """Django's own backend on one database, for creating and dropping. None is the maintenance database."""
    options = {key: value for key, value in database["OPTIONS"].items() if key != "pool"}
    return stock.DatabaseWrapper({**database, "NAME": name, "OPTIONS": options}, NO_DB_ALIAS)


def register_extension_types(handle: Any) -> None:
    """What `django.contrib.postgres` does once for an alias. The numbers differ in each database."""
    for name, oid, array_oid in handle.execute(_EXTENSION_TYPES).fetchall():
        if name == "hstore":
            register_hstore(TypeInfo(name, oid, array_oid), handle)
        else:
            TypeInfo(name, 0, array_oid).register(handle)


def _build(alias: str) -> Pool[Any]:
    from forebay.django._checks import refuse_unsafe_settings, warn_if_app_is_missing

    if not is_pooled(alias):
        raise ImproperlyConfigured(f'DATABASES["{alias}"] needs "ENGINE": "{ENGINE}"')
    refuse_unsafe_settings()
    if alias in tenant_aliases():
        warn_if_app_is_missing()
    wrapper: Any = connections[alias]
    database = wrapper.settings_dict
    options = {key: value for key, value in pool_options(database).items() if key not in BINDING}
    if database["TEST"].get("RUNNING"):  # a test case's transaction lasts as long as its class
        options |= {"idle_in_transaction_timeout": None, "hold_warning": None}
    if alias == DEFAULT_DB_ALIAS and is_central(CENTRAL):
        options["central"] = target_of(connections[CENTRAL])
    given = unpooled(database, database["NAME"]).get_connection_params()
    driver = {key: given[key] for key in _FOR_PSYCOPG if key in given}
    options["options"] = {**driver, **options.get("options", {}), "autocommit": True}
    oldest = wrapper.features.minimum_database_version
    options["on_connect"] = partial(_on_connect, oldest, options.get("on_connect"))
    return Pool(target_of(wrapper), **options)


def _on_connect(oldest: tuple[int, ...], hook: Any, handle: Any) -> None:
    if divmod(handle.info.server_version, 10000) < oldest:
        raise ConfigError(f"this version of Django needs PostgreSQL {oldest[0]} or later")
    if any(app.startswith("django.contrib.postgres") for app in settings.INSTALLED_APPS):
        register_extension_types(handle)
    if hook is not None:
        hook(handle)


def target_of(wrapper: Any) -> Target:
    """The time zone and the role are part of the binding, so they are back after every reset."""
    database = wrapper.settings_dict
    given, options = database["OPTIONS"], pool_options(database)
    query = {key: value for key, value in given.items() if key not in _NOT_FOR_LIBPQ and value is not None}
    port = f":{database['PORT']}" if database["PORT"] else ""
    hosts = ",".join(
        (f"[{host}]" if ":" in host else quote(host, safe="")) + port for host in database["HOST"].split(",")
    )
    user, name = (quote(database[key] or "", safe="{}") for key in ("USER", "NAME"))
    parameters = urlencode({**query, "client_encoding": "UTF8"}, quote_via=quote)
    zone = {"TimeZone": wrapper.timezone_name} if wrapper.timezone_name else {}
    return Target(
        f"postgresql://{user and user + '@'}{hosts}/{name}?{parameters}",
        schema=options.get("schema"),
        role=options.get("role", given.get("assume_role")),
        settings={**zone, **options.get("settings", {})},
        password=database["PASSWORD"] or None,
    )

"""SQLAlchemy engines that run on a forebay pool. One engine serves every tenant."""

import inspect
from typing import Any, TypeVar, overload

import sqlalchemy
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio
from sqlalchemy.ext.asyncio import AsyncEngine

from forebay._errors import ConfigError
from forebay._pool.base import BasePool
from forebay._pool.pools import AsyncPool, Pool
from forebay._settings import SettingArguments
from forebay._tenancy.context import TenantId, name_of
from forebay._tenancy.routes import Lookup
from forebay._tenancy.targets import Target
from forebay._tenancy.urls import parse
from forebay.sqlalchemy import _sessions
from forebay.sqlalchemy._bridge import Bridge
from forebay.sqlalchemy._connect import Connector
from forebay.sqlalchemy._engine import TenantEngine, TenantView
from forebay.sqlalchemy._reflection import reflect_per_connection

__all__ = ["create_engine", "create_async_engine", "for_tenant", "pool_of"]

E = TypeVar("E", sqlalchemy.Engine, AsyncEngine)

_POOL_ARGUMENTS = {*inspect.signature(BasePool).parameters, *SettingArguments.__annotations__}
# The URL's driver -> SQLAlchemy's dialect for threads, and for asyncio.
_DIALECTS = {
    "psycopg": ("postgresql+psycopg", "postgresql+psycopg"),
    "asyncpg": (None, "postgresql+asyncpg"),
    "mysql": ("mysql+pymysql", "mysql+asyncmy"),
    "pymysql": ("mysql+pymysql", None),
    "asyncmy": (None, "mysql+asyncmy"),
    "sqlite": ("sqlite+pysqlite", "sqlite+aiosqlite"),
}
_REPLACED = {
    "pool_size": "set max_connections",
    "max_overflow": "set max_connections",
    "pool_timeout": "set acquire_timeout",
    "pool_recycle": "set max_lifetime",
    **dict.fromkeys(
        ("pool_pre_ping", "pool_reset_on_return", "pool_use_lifo", "poolclass", "pool"),
        "remove it, since the pool chooses, checks and resets its connections",
    ),
    **dict.fromkeys(("creator", "async_creator"), "use a lookup function, password= or connect_args="),
}

_sessions.guard()


def create_engine(
    url: str | sqlalchemy.URL | Target | Lookup, *, dialect: str | None = None, **arguments: Any
) -> sqlalchemy.Engine:
    """Takes the arguments of `forebay.Pool` and of `sqlalchemy.create_engine`.

    With a lookup function, `dialect` is the scheme of the URLs that it returns.
    """
    return _build(url, dialect, arguments, asynchronous=False)


def create_async_engine(
    url: str | sqlalchemy.URL | Target | Lookup, *, dialect: str | None = None, **arguments: Any
) -> AsyncEngine:
    """As `create_engine`, on a `forebay.AsyncPool`."""
    return AsyncEngine(_build(url, dialect, arguments, asynchronous=True))


def for_tenant(engine: E, tenant: TenantId) -> E:
    """A view of the engine that serves one tenant, whatever the current one is. It is cheap to make."""
    if isinstance(engine, AsyncEngine):
        return AsyncEngine(for_tenant(engine.sync_engine, tenant))
    name = pool_of(engine)._name(name_of(tenant))
    view = TenantView(engine, {})
    view.tenant = name
    return view


@overload
def pool_of(engine: AsyncEngine) -> AsyncPool[Any]: ...
@overload
def pool_of(engine: sqlalchemy.Engine) -> Pool[Any]: ...
def pool_of(engine: sqlalchemy.Engine | AsyncEngine) -> BasePool:
    """The forebay pool under an engine."""
    if not isinstance(engine.pool, Bridge):
        raise ConfigError("this engine was not made by forebay.sqlalchemy")
    pool: BasePool = engine.pool.pool
    return pool


def _build(url: Any, scheme: str | None, arguments: dict[str, Any], *, asynchronous: bool) -> TenantEngine:
    for name in arguments.keys() & _REPLACED.keys():
        raise ConfigError(f"{name}= configures SQLAlchemy's own pool; {_REPLACED[name]}")
    if isinstance(url, sqlalchemy.URL):
        url = url.render_as_string(hide_password=False).replace("%7Btenant%7D", "{tenant}")
    driver = _driver(url, scheme)
    dialect = _DIALECTS.get(driver, (None, None))[asynchronous]
    if dialect is None:
        call = "create_async_engine" if asynchronous else "create_engine"
        raise ConfigError(f"{call} cannot use the {driver} driver; use the other call, or another URL")
    for_pool = {name: arguments.pop(name) for name in arguments.keys() & _POOL_ARGUMENTS}
    options = {**arguments.pop("connect_args", {}), **(for_pool.pop("options", None) or {})}
    if driver == "psycopg":  # the native kind goes by the OID that hstore has in the first tenant's database
        arguments["use_native_hstore"] = False

    bridge = Bridge()
    arguments.update(pool=bridge, _initialize=False)
    engine: Any
    if asynchronous:
        engine = sqlalchemy_asyncio.create_async_engine(f"{dialect}://", **arguments).sync_engine
    else:
        engine = sqlalchemy.create_engine(f"{dialect}://", **arguments)
    engine.__class__ = TenantEngine
    bridge.connector = connector = Connector(engine, driver, for_pool.pop("on_connect", None))
    bridge.pool = pool = (AsyncPool if asynchronous else Pool)(
        url,
        options=connector.options(options),
        on_connect=connector.prepare_async if asynchronous else connector.prepare,
        **for_pool,
    )
    bridge.has_tenants = pool._only_route is None
    reflect_per_connection(engine.dialect)
    return engine  # type: ignore[no-any-return]


def _driver(url: str | Target | Lookup, scheme: str | None) -> str:
    if callable(url) != (scheme is not None):
        raise ConfigError('a lookup function, and nothing else, needs dialect=, as in dialect="postgresql"')
    if callable(url):
        return parse(f"{scheme}:///any").login.driver
    return parse(url.url if isinstance(url, Target) else url).login.driver

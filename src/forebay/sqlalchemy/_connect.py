"""Setting up a new connection for SQLAlchemy, as the pool's connect hook.

So what `connect` listeners set lasts for every lease, and comes back after each reset.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from sqlalchemy import Connection, Engine, event, util
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.pool.base import _AdhocProxiedConnection

from forebay._drivers import adapter
from forebay._drivers.link import Link
from forebay._errors import ConfigError


class Setup(ConnectionPoolEntry):
    """What connecting left behind, and each checkout starts from. It outlives handles, so it keeps none."""

    info: Any = None
    record_info: Any = None

    def __init__(self) -> None:
        self.info, self.record_info = {}, {}
        self.wrapper_type: Any = None  # SQLAlchemy's blocking face of an asyncio connection
        self.wrapper_state: dict[str, Any] = {}

    def remember(self, wrapper: Any) -> None:
        kind: Any = type(wrapper)
        names = {name for base in kind.__mro__ for name in vars(base).get("__slots__", ())}
        names -= {"_connection", "__weakref__"}
        self.wrapper_type = _with_driver_cache(kind) if "_prepared_statement_cache" in names else kind
        self.wrapper_state = {name: getattr(wrapper, name) for name in names if hasattr(wrapper, name)}
        if "_prepared_statement_cache" in names:
            self.wrapper_state["_prepared_statement_cache"] = None
            self.wrapper_state["_shared"] = self.wrapper_state

    def wrap(self, handle: Any) -> Any:
        wrapper = object.__new__(self.wrapper_type)
        for name, value in self.wrapper_state.items():
            setattr(wrapper, name, value)
        wrapper._connection = handle
        return wrapper


@cache
def _with_driver_cache(wrapper_type: Any) -> Any:
    """SQLAlchemy's prepared statements would die with each lease. asyncpg's own cache lasts until a reset."""

    class Wrapper(wrapper_type):  # type: ignore[misc]
        __slots__ = ("_shared",)

        async def _prepare(self, sql: str, schema_changed_at: float) -> Any:
            await self._check_type_cache_invalidation(schema_changed_at)
            self._shared["_invalidate_schema_cache_asof"] = self._invalidate_schema_cache_asof
            statement = await self._connection._prepare_cached(sql)
            return statement, statement.get_attributes()

    return Wrapper


class Connector:
    """The pool holds this for good, so it must not keep the engine, and through it the pool, alive."""

    def __init__(self, engine: Engine, driver: str, on_connect: Callable[[Any], object] | None) -> None:
        self.setups = weakref.WeakKeyDictionary[Link, Setup]()
        self._engine = weakref.ref(engine)
        self._dialect: Any = engine.dialect
        self._events: Any = engine.pool.dispatch
        self._link_type = adapter(driver, engine.dialect.is_async)
        self._on_connect = on_connect
        if inspect.iscoroutinefunction(on_connect) and not engine.dialect.is_async:
            raise ConfigError("an async on_connect= needs create_async_engine")
        # MySQL's step repeats the driver's SET NAMES, and would have to be sent again for each tenant.
        own = None if engine.name == "mysql" else engine.dialect.on_connect()
        if own is not None:
            event.listen(engine.pool, "connect", lambda connection, _: own(connection))
        if (set_isolation := self._dialect._builtin_onconnect()) is not None:
            event.listen(engine.pool, "connect", set_isolation)
        event.listen(engine.pool, "connect", self._initialize, _once_unless_exception=True)

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Add what the dialect needs of the driver, such as its JSON adapters and its way to count rows."""
        engine = self._engine()
        assert engine is not None
        needed = {} if engine.name == "sqlite" else self._dialect.create_connect_args(engine.url)[1]
        options = {**needed, **given}
        if "client_flag" in needed:
            options["client_flag"] |= needed["client_flag"]
        return options

    def prepare(self, handle: Any) -> None:
        self._announce(handle, handle)
        if self._on_connect is not None:
            self._on_connect(handle)

    async def prepare_async(self, handle: Any) -> None:
        async def lent() -> Any:
            return handle

        wrapper = await util.greenlet_spawn(self._dialect.loaded_dbapi.connect, async_creator_fn=lent)
        setup = await util.greenlet_spawn(self._announce, handle, wrapper)
        setup.remember(wrapper)
        if self._on_connect is not None and inspect.isawaitable(result := self._on_connect(handle)):
            await result

    def _announce(self, handle: Any, connection: Any) -> Setup:
        link = (handle._connection if self._dialect.driver == "aiosqlite" else handle)._link
        if not isinstance(link, self._link_type):
            raise ConfigError(f"the engine's driver is {self._dialect.driver}, but a URL names another")
        if self._dialect.dispatch.do_connect:
            raise ConfigError("the pool connects, so do_connect cannot; use password= or a lookup function")
        setup, events = self.setups.setdefault(link, Setup()), self._events
        setup.dbapi_connection = connection
        setup.driver_connection = handle
        try:
            if events.first_connect:
                events.first_connect.for_modify(events).exec_once_unless_exception(connection, setup)
            events.connect.for_modify(events)._exec_w_sync_on_first_run(connection, setup)
        finally:
            setup.dbapi_connection = setup.driver_connection = None
        return setup

    def _initialize(self, dbapi_connection: Any, setup: Setup) -> None:
        if (engine := self._engine()) is None:  # the application kept only the pool
            return
        proxy = _AdhocProxiedConnection(dbapi_connection, setup)
        connection = Connection(
            engine, proxy, _has_events=False, _allow_revalidate=False, _allow_autobegin=False
        )
        connection._execution_options = util.EMPTY_DICT
        self._dialect.initialize(connection)
        self._dialect.do_rollback(proxy)

"""asyncpg. A handle is a proxy of the kind that asyncpg's `isinstance` accepts as a connection."""

from __future__ import annotations

import asyncio
import gc
import hashlib
import inspect
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, wraps
from time import monotonic
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any, Self

import asyncpg
from asyncpg import connect_utils, connection
from asyncpg.protocol import protocol as protocol_module

from forebay._core import Failure
from forebay._drivers.asyncpg_pooler import SYNC, PooledProtocol
from forebay._drivers.last_value import refuse_last_value
from forebay._drivers.link import Fault, Fetch, Io, released
from forebay._drivers.pooler import Pooler
from forebay._drivers.postgres import PostgresLink, dsn_of, failure_in, timeouts_to_set
from forebay._drivers.scram import derive_key
from forebay._drivers.sockets import close_if_stranded
from forebay._settings import Timeouts
from forebay._sql import POSTGRESQL
from forebay._tenancy.targets import Binding
from forebay._tenancy.urls import Address

_leaves_state = POSTGRESQL.leaves_state

_STATEMENTS = ("execute", "executemany", "fetch", "fetchval", "fetchrow", "fetchmany", "copy_from_query")
_COPIES = {"copy_from_table", "copy_to_table", "copy_records_to_table"}
_CODECS = {"set_type_codec", "set_builtin_type_codec", "reset_type_codec"}
_CALLBACK_SETS = ("_log_listeners", "_termination_listeners", "_query_loggers")
_PROTOCOL_IO = {"bind", "bind_execute", "bind_execute_many", "execute", "close_portal", "prepare", "query"}
_SOME_TRANSACTION = SimpleNamespace(_managed=True)
_STATELESS = {*_COPIES, *_CODECS, "_get_statement", "reload_schema_state", "close"}

_ours = ContextVar("forebay.connecting", default=False)  # a transport's callbacks run in its maker's context


def _pbkdf2_hmac(*arguments: Any) -> bytes:
    return derive_key(*arguments) if _ours.get() else hashlib.pbkdf2_hmac(*arguments)


# Half of the client's work in a connect is this one call, for which asyncpg has no hook.
vars(protocol_module)["hashlib"] = SimpleNamespace(**vars(hashlib) | {"pbkdf2_hmac": _pbkdf2_hmac})


class _Handle(connection._ConnectionProxy):
    __slots__ = ("__weakref__", "_link", "_outermost", "_raw", "_token", "_transaction")

    _link: AsyncpgLink | None
    _raw: Any
    _token: object
    # Transactions refer to their handle, so the link cannot hold them without keeping that alive.
    _outermost: Any
    _transaction: Any

    def __del__(self) -> None:
        if (link := getattr(self, "_link", None)) is not None:
            link.on_abandoned(self._token)

    def __repr__(self) -> str:
        return f"<asyncpg connection, {'lent by' if self._link else 'released to'} its pool>"

    def __dir__(self) -> list[str]:
        return dir(self._raw)

    def _live(self) -> AsyncpgLink:
        if self._link is None:
            raise released()
        return self._link

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in _Handle.__slots__:
            raise AttributeError(name)
        link = self._live()
        value = getattr(self._raw, name)
        if not inspect.ismethod(value):
            return value

        @wraps(value)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._live()
            if name.startswith(("add_", "remove_", "query_logger")):
                link.borrow_callbacks(self)
            if not inspect.iscoroutinefunction(value):
                return value(*args, **kwargs)
            link.tied |= name in _CODECS
            link.dirty |= name not in _STATELESS
            if link.atomic:
                link.note_statement("COPY" if name in _COPIES else "")
            return self._timed(value, *args, **kwargs)

        return call

    async def _timed(self, method: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        link = self._live()
        link.enter()
        try:
            return await method(*args, **kwargs)
        except BaseException as error:
            link.note_error(error)
            raise
        finally:
            link.leave()

    def is_closed(self) -> bool:
        return self._link is None or bool(self._raw.is_closed())

    # Transactions, cursors and prepared statements are pointed at the handle, and so die with it.

    def _own(self, resource: Any, query: str = "") -> Any:
        resource._connection = self
        if query and self._live().atomic:
            self._live().note_statement(query)
        if query and _leaves_state(query):
            self._live().dirty = True
        return resource

    def transaction(self, **options: Any) -> Any:
        self._live().check_open()
        return self._own(self._raw.transaction(**options))

    def cursor(self, query: str, *args: Any, **options: Any) -> Any:
        self._live().check_open()
        return self._own(self._raw.cursor(query, *args, **options), query)

    async def _prepare_cached(self, query: str) -> Any:
        """For SQLAlchemy: a statement from the connection's own cache, which outlasts the lease."""
        return self._own(await self._timed(self._raw._prepare, query, use_cache=True), query)

    async def prepare(self, query: str, **options: Any) -> Any:
        link = self._live()
        link.dirty |= bool(options.get("name"))
        link.unsynced = True
        return self._own(await self._timed(self._raw.prepare, query, **options), query)

    @property
    def _pool_release_ctr(self) -> int:
        self._live().check_open()
        return int(self._raw._pool_release_ctr)

    @property
    def _top_xact(self) -> Any:
        return self._live().raw._top_xact and self._outermost

    @_top_xact.setter
    def _top_xact(self, transaction: Any) -> None:
        self._live().raw._top_xact, self._outermost = transaction and _SOME_TRANSACTION, transaction

    @property
    def _protocol(self) -> _TimedProtocol:
        return _TimedProtocol(self)

    def _maybe_gc_stmt(self, statement: Any) -> None:
        self._raw._maybe_gc_stmt(statement)


def _statement_method(name: str) -> Any:
    # `_timed`, written out: this is the path of every query.
    @wraps(getattr(asyncpg.Connection, name))
    async def method(self: _Handle, query: str, *args: Any, **kwargs: Any) -> Any:
        link = self._link
        if link is None:
            raise released()
        if _leaves_state(query):
            link.dirty = True
        if link.atomic:
            link.note_statement(query)
        link.enter()
        try:
            return await getattr(self._raw, name)(query, *args, **kwargs)
        except BaseException as error:
            link.note_error(error)
            raise
        finally:
            link.leave()

    return method


for _name in _STATEMENTS:
    setattr(_Handle, _name, _statement_method(_name))


@cache
def _hidden(connection_type: Any) -> Any:
    """A subclass that gives listeners the handle, so that the real connection never reaches a borrower."""

    class Hidden(connection_type):  # type: ignore[misc]
        lent_as: Callable[[], Any] = staticmethod(lambda: None)

        def _unwrap(self) -> Any:
            return self.lent_as()

    return Hidden


class _TimedProtocol:
    """Cursors and prepared statements talk to the protocol directly."""

    def __init__(self, handle: _Handle) -> None:
        self._handle = handle

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._handle._live().raw._protocol, name)
        if name not in _PROTOCOL_IO:
            return value
        return lambda *args, **kwargs: self._handle._timed(value, *args, **kwargs)


class AsyncpgLink(PostgresLink):
    commits = False

    def __init__(self, io: Io, raw: Any) -> None:
        super().__init__(io, raw._transport.get_extra_info("socket").fileno())
        self.raw = raw
        self._protocol = raw._protocol
        self._has_failed = False
        self._pooled_protocol: PooledProtocol | None = None
        self._timeouts: Timeouts | None = None
        # asyncpg describes a statement without a Sync, so the server keeps its locks until something runs.
        self.unsynced = False
        self._began = False
        self._saved_callbacks: list[set[Any]] | None = None

    @classmethod
    async def connect(
        cls, io: Io, address: Address, password: str | None, options: Mapping[str, Any], deadline: float
    ) -> Self:
        arguments: dict[str, Any] = {
            "user": address.login.user,
            "password": password,
            "database": address.database,
        }
        arguments = {**options, **{name: value for name, value in arguments.items() if value is not None}}
        arguments["connection_class"] = _hidden(options.get("connection_class", asyncpg.Connection))
        token = _ours.set(True)
        try:
            return cls(io, await asyncpg.connect(dsn_of(address.login), **arguments))
        finally:
            _ours.reset(token)

    async def greet(self, deadline: float) -> None:
        await self.probe(self.raw.get_server_pid(), str(self.raw._params.server_settings), deadline)

    def reported(self, name: str) -> str | None:
        return getattr(self.raw.get_settings(), name, None)

    def follow(self, pooler: Pooler) -> None:
        self._pooled_protocol = PooledProtocol(self.raw, pooler)

    @classmethod
    def failure_of(cls, error: Exception) -> Failure:
        if isinstance(error, asyncpg.InvalidCatalogNameError):
            return Failure.UNKNOWN
        if isinstance(error, asyncpg.TooManyConnectionsError):
            return failure_in(str(error)) or Failure.SERVER_FULL
        frames = walk_tb(error.__traceback__)
        if any(frame.f_code.co_name == "_parse_connect_arguments" for frame, _ in frames):
            return Failure.REFUSED  # as for a certificate that cannot be read, which is an OSError too
        lost = asyncpg.ConnectionDoesNotExistError, asyncpg.OperatorInterventionError
        if isinstance(error, (OSError, asyncpg.TargetServerAttributeNotMatched, *lost)):
            return failure_in(str(error)) or Failure.SERVER_DOWN
        return failure_in(str(error)) or Failure.REFUSED

    def looks_alive(self) -> bool:
        return not self.raw.is_closed() and super().looks_alive()

    def hang_up(self) -> None:
        close_if_stranded(self.raw._transport)
        self.raw.terminate()

    def disown(self) -> None:
        super().disown()
        self.raw._aborted = True

    async def cancel(self, deadline: float) -> None:
        await connect_utils._cancel(  # type: ignore[attr-defined]
            loop=asyncio.get_running_loop(),
            addr=self.raw._addr,
            params=self.raw._params,
            backend_pid=self._protocol.backend_pid,
            backend_secret=self._protocol.backend_secret,
        )

    async def script(self, sql: str, deadline: float) -> int:
        self.raw._check_open()
        if self._pooled_protocol is not None and self._pooled_protocol.unsynced:
            self._pooled_protocol.unsynced = False
            sql = ";".join((*SYNC, sql))
        return _row_count(await self._protocol.query(sql, max(1e-3, deadline - monotonic())))

    async def rows(self, sql: str, deadline: float) -> Sequence[Sequence[Any]]:
        # COPY takes one round trip and prepares nothing, where a query takes two.
        chunks: list[bytes] = []

        async def collect(chunk: bytes) -> None:
            chunks.append(bytes(chunk))

        try:
            async with asyncio.timeout(deadline - monotonic()):  # asyncpg's own starts a task for each chunk
                await self._protocol.copy_out(f"COPY ({sql}) TO STDOUT", collect, protocol_module.NO_TIMEOUT)
        except asyncpg.InternalClientError:
            self._hang_up_after_last_words()
            raise asyncpg.ConnectionDoesNotExistError("the server closed the connection") from None
        return [line.split("\t") for line in b"".join(chunks).decode().splitlines()]

    def sqlstate_of(self, error: BaseException) -> str | None:
        return (
            error.sqlstate if isinstance(error, asyncpg.PostgresError) and not self.raw.is_closed() else None
        )

    async def bind(self, binding: Binding, timeouts: Timeouts, deadline: float, *, reset: bool) -> None:
        self._timeouts = timeouts
        await super().bind(binding, timeouts, deadline, reset=reset)

    def forget_session(self) -> None:
        # Type codecs can stay: they go by OID, which no two schemas share.
        self.raw._mark_stmts_as_closed()
        self.raw._listeners.clear()

    def note_error(self, error: BaseException) -> None:
        super().note_error(error)
        self._has_failed = True
        self.unsynced |= getattr(error, "severity", None) is None  # not the server's, as for a bad argument
        if isinstance(error, TimeoutError):  # asyncpg's own `timeout=`, which sends a cancel request
            self.fault = Fault.INTERRUPTED
        elif isinstance(error, asyncpg.OutdatedSchemaCacheError):
            self.fault = self.fault or Fault.WORN
        elif isinstance(error, asyncpg.InterfaceError | asyncpg.ConnectionDoesNotExistError):
            self.check_open()
        elif isinstance(error, asyncpg.InternalClientError) and "cannot switch to state" in str(error):
            self._hang_up_after_last_words()
            self.check_open()
            raise asyncpg.ConnectionDoesNotExistError("the server closed the connection") from error

    def _hang_up_after_last_words(self) -> None:
        """They came while asyncpg was idle, and the end of the stream has not yet."""
        # A COPY that could not start leaves a future, in a C field, whose error nobody would retrieve.
        for waiter in filter(asyncio.isfuture, gc.get_referents(self._protocol)):
            waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.raw.terminate()

    def check_open(self) -> None:
        """asyncpg drops the server's last words when it is idle, so work out what they were."""
        if not (self.raw.is_closed() and self._protocol.is_in_transaction() and self._timeouts):
            return
        limits = dict((*self.preset, *timeouts_to_set(self._timeouts, self.preset)))
        if 0 < limits["idle_in_transaction_session_timeout"] / 1000 <= monotonic() - self.quiet_since + 0.01:
            raise asyncpg.IdleInTransactionSessionTimeoutError(
                "terminating connection due to idle-in-transaction timeout"
            )

    async def run_hook(self, hook: Callable[[Any], object], *, first: bool) -> bool:
        tied = self.tied  # the hook's codecs are for every tenant
        sets_state = await super().run_hook(hook, first=first)
        self.tied = tied
        return sets_state

    def keep_configuration(self, handle: Any) -> None:
        self._saved_callbacks = None

    def borrow_callbacks(self, handle: _Handle) -> None:
        if self._saved_callbacks is None:
            self._saved_callbacks = [set(getattr(self.raw, name)) for name in _CALLBACK_SETS]
        self.raw.lent_as = weakref.ref(handle)

    def lend(self, token: object) -> Any:
        handle = _Handle()
        handle._raw, handle._token, handle._link = self.raw, token, self
        return handle

    def take_back(self, handle: Any) -> None:
        if handle._link is None:
            return
        handle._link, self._began = None, False
        if self._saved_callbacks is not None:
            for name, callbacks in zip(_CALLBACK_SETS, self._saved_callbacks, strict=True):
                setattr(self.raw, name, callbacks)
            self._saved_callbacks = None

    def at_rest(self) -> bool:
        raw, protocol = self.raw, self._protocol
        busy = protocol.is_in_transaction() or raw._top_xact or raw._aborted or self.unsynced
        return not busy and protocol.is_connected()

    def in_transaction(self) -> bool:
        return bool(self._protocol.is_in_transaction())

    async def begin(self, handle: Any) -> None:
        handle._transaction, self._began, self._has_failed = handle.transaction(), True, False
        self.statements.clear()
        await handle._transaction.start()

    async def commit(self, handle: Any) -> None:
        if self._began:
            if self._has_failed and self.has_written():
                # Raises if the failure stands. COMMIT would roll back without a word.
                await handle.execute("SELECT")
            transaction, handle._transaction = handle._transaction, None
            await transaction.commit()
        elif self.in_transaction():
            await handle.execute("COMMIT")

    async def rollback(self, deadline: float) -> None:
        self.raw._top_xact = None
        self.raw._check_open()
        if self.in_transaction():
            await self.roll_back_transaction(deadline)
        elif self.unsynced:
            await self.ping(deadline)
        self.unsynced = False

    async def run(self, handle: Any, sql: Any, params: Any, fetch: Fetch) -> Any:
        refuse_last_value(sql)
        if isinstance(params, str | bytes | Mapping):
            raise TypeError("asyncpg takes its parameters as a list or tuple, for $1, $2...")
        if fetch == "count":
            return _row_count(await handle.execute(sql, *params or ()))
        return await (handle.fetchrow if fetch == "one" else handle.fetch)(sql, *params or ())


def _row_count(status: str | None) -> int:
    count = (status or "").rpartition(" ")[2]
    return int(count) if count.isdigit() else -1

"""asyncmy, for asyncio."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Self

from asyncmy import connection, cursors, errors
from asyncmy.constants import CLIENT, CR

from forebay import _errors
from forebay._drivers.link import Io
from forebay._drivers.mysql import MysqlLink
from forebay._drivers.mysql_handle import READ, Handle, forward_members, watched
from forebay._drivers.sockets import close_if_stranded

_Connection: Any = connection.Connection
# Compiled cursors read these fields of a handle directly, past any property.
_set_result = _Connection._result.__set__
_set_cache = _Connection._stmt_cache.__set__
_set_cache_size = _Connection._stmt_cache_size.__set__


class StatementTimeout(errors.OperationalError, _errors.StatementTimeout):
    pass


class LockTimeout(errors.OperationalError, _errors.LockTimeout):
    pass


class IdleInTransactionTimeout(errors.OperationalError, _errors.IdleInTransactionTimeout):
    pass


class _Negotiating(_Connection):  # type: ignore[misc]
    """asyncmy starts TLS without asking whether the server has it."""

    tls_optional = False

    async def _request_authentication(self) -> None:
        if self._client_flag & CLIENT.SSL and not self.server_capabilities & CLIENT.SSL:
            if not self.tls_optional:
                raise errors.OperationalError(CR.CR_SSL_CONNECTION_ERROR, "the server does not offer TLS")
            self._ssl_context = None
            self._client_flag &= ~CLIENT.SSL
        await super()._request_authentication()


class _Cursor:
    """Shows the link each statement before its parameters go in, which is the text worth caching."""

    _handle: Handle

    async def _showing(self, method: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
        link = self._handle._live()
        outer, link.template = link.template, link.template or query
        try:
            return await method(query, *args, **kwargs)
        finally:
            link.template = outer

    async def execute(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        return await self._showing(super().execute, query, *args, **kwargs)  # type: ignore[misc]

    async def executemany(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        return await self._showing(super().executemany, query, *args, **kwargs)  # type: ignore[misc]


class _UnbufferedCursor(_Cursor):
    """These read from the socket themselves."""

    async def read_next(self) -> Any:
        return await self._handle._call(super().read_next, READ)  # type: ignore[misc]

    async def nextset(self) -> Any:
        return await self._handle._call(super().nextset, READ)  # type: ignore[misc]

    async def close(self) -> None:
        if self._handle._is_open:
            await super().close()  # type: ignore[misc]


class _Statement(connection.PreparedStatement):
    """Runs a real prepared statement through the handle."""

    def __init__(self, handle: Handle, statement: Any, sql: Any) -> None:
        self._handle, self._real, self._sql = handle, statement, sql

    @property
    def parameter_count(self) -> Any:
        return self._real.parameter_count

    async def execute(self, args: Any = ()) -> Any:
        return await self._handle._call(self._real.execute, self._sql, args)

    async def execute_bulk(self, rows: Any) -> Any:
        return await self._handle._call(self._real.execute_bulk, self._sql, rows)

    async def _execute_cursor(self, args: Any, cursor: Any) -> bool:
        await self.execute(args)
        return False

    async def close(self) -> None:
        if self._handle._is_open:
            await self._handle._call(self._real.close, None)


class AsyncmyHandle(Handle, _Connection):  # type: ignore[misc]
    __slots__ = ("_link", "_token")

    connected = Handle._is_open

    def cursor(self, cursor: Any = None) -> Any:
        raw = self._live().raw
        kind = cursor or raw._cursor_cls
        kind = watched(kind, _UnbufferedCursor if issubclass(kind, cursors.SSCursor) else _Cursor)
        made = kind(self, echo=raw._echo, query_callback=raw._query_callback)
        made._handle = self
        return made

    async def _call(self, method: Callable[..., Any], sql: Any, /, *args: Any, **kwargs: Any) -> Any:
        link = self._live()
        if sql is READ:
            link.before_read()
        else:
            link.before_call(sql)
        try:
            return await method(*args, **kwargs)
        except BaseException as error:
            link.note_error(error)
            raise
        finally:
            _set_result(self, link.raw._result)
            link.leave()

    async def _end_transaction(self, method: Callable[[], Any]) -> None:
        await self._call(method, None)
        self._live().note_ended()

    async def prepare(self, query: Any) -> Any:
        link = self._live()
        link.dirty = True
        return _Statement(self, await self._call(link.raw.prepare, query, query), query)

    async def _acquire_cached_statement(self, query: str, count: int) -> Any:
        statement = await self._call(self._live().raw._acquire_cached_statement, query, query, count)
        return statement and _Statement(self, statement, query)

    async def ensure_closed(self) -> None:
        self.close()


forward_members(AsyncmyHandle, _Connection)


class AsyncmyLink(MysqlLink):
    driver_error = errors.Error
    statement_timeout, lock_timeout, idle_timeout = StatementTimeout, LockTimeout, IdleInTransactionTimeout
    handle_type = AsyncmyHandle
    mirrored = ("autocommit_mode", "_charset", "_encoding")

    @classmethod
    async def connect(cls, io: Io, arguments: dict[str, Any], deadline: float, *, tls_optional: bool) -> Self:
        arguments.setdefault("connect_timeout", max(1e-3, deadline - monotonic()))
        # Without TLS, a first caching_sha2 login needs the server's key. PyMySQL asks for it too.
        arguments.setdefault("allow_public_key_retrieval", "server_public_key" not in arguments)
        raw = _Negotiating(**arguments)
        raw.tls_optional = tls_optional
        await raw.connect()
        return cls(io, raw, raw._transport.get_extra_info("socket").fileno())

    def __init__(self, io: Io, raw: Any, fd: int) -> None:
        super().__init__(io, raw, fd)
        self._transport = raw._transport

    async def result(self, call: Any) -> Any:
        return await call

    async def bounded(self, work: Awaitable[Any], deadline: float) -> Any:
        return await self.io.within(work, deadline)

    @property
    def is_open(self) -> bool:
        return bool(self.raw._connected and not self.raw._proto.eof)

    @property
    def encoding(self) -> str:
        return str(self.raw._encoding)

    def forget_statements(self) -> None:
        raw = self.raw
        raw._stmt_cache.clear()
        raw._unpreparable.clear()
        if self.dirty:  # these hold the converters and the character set of their day
            raw._text_meta_cache.clear()
            raw._last_text_meta = None

    def hang_up(self) -> None:
        close_if_stranded(self._transport)
        try:
            self._transport.abort()
        finally:
            self.raw.close()

    def lend(self, token: object) -> Any:
        handle = super().lend(token)
        if self.raw._stmt_cache_size:
            # With no cache of its own to find a statement in, a cursor asks `_acquire_cached_statement`.
            _set_cache(handle, {})
            _set_cache_size(handle, self.raw._stmt_cache_size)
        return handle

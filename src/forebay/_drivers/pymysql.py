"""PyMySQL, for threads."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Self

import pymysql
from pymysql.connections import Connection
from pymysql.constants import CLIENT
from pymysql.cursors import SSCursor

from forebay import _errors
from forebay._drivers.link import Io
from forebay._drivers.mysql import MysqlLink
from forebay._drivers.mysql_handle import READ, Handle, forward_members, watched


class StatementTimeout(pymysql.OperationalError, _errors.StatementTimeout):
    pass


class LockTimeout(pymysql.OperationalError, _errors.LockTimeout):
    pass


class IdleInTransactionTimeout(pymysql.OperationalError, _errors.IdleInTransactionTimeout):
    pass


class _Cursor:
    """Shows the link each statement before its parameters go in, which is the text worth caching."""

    _handle: Handle

    def _showing(self, method: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
        link = self._handle._live()
        outer, link.template = link.template, link.template or query
        try:
            return method(query, *args, **kwargs)
        finally:
            link.template = outer

    def execute(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        return self._showing(super().execute, query, *args, **kwargs)  # type: ignore[misc]

    def executemany(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        return self._showing(super().executemany, query, *args, **kwargs)  # type: ignore[misc]


class _UnbufferedCursor(_Cursor):
    """These read from the socket themselves."""

    def read_next(self) -> Any:
        return self._handle._call(super().read_next, READ)  # type: ignore[misc]

    def close(self) -> None:
        if self._handle._is_open:
            self._handle._call(super().close, READ)  # type: ignore[misc]

    def __del__(self) -> None:
        """The collector may run on any thread, so unread rows are left to the next statement or the pool."""


class PymysqlHandle(Handle, Connection):  # type: ignore[misc]
    __slots__ = ("_link", "_token")

    open = Handle._is_open

    def cursor(self, cursor: Any = None) -> Any:
        raw = self._live().raw
        kind = cursor or raw.cursorclass
        made = watched(kind, _UnbufferedCursor if issubclass(kind, SSCursor) else _Cursor)(self)
        made._handle = self
        return made

    def _call(self, method: Callable[..., Any], sql: Any, /, *args: Any, **kwargs: Any) -> Any:
        link = self._live()
        if sql is READ:
            link.before_read()
        else:
            link.before_call(sql)
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            link.note_error(error)
            raise
        finally:
            link.leave()
        # The pool reads this socket while it closes it, and a killed function may return a value.
        if sql is not None and link.revoked is not None:
            raise link.revocation(link.revoked)
        return result

    def _end_transaction(self, method: Callable[[], Any]) -> None:
        self._call(method, None)
        self._live().note_ended()


forward_members(PymysqlHandle, Connection)


class PymysqlLink(MysqlLink):
    driver_error = pymysql.Error
    statement_timeout, lock_timeout, idle_timeout = StatementTimeout, LockTimeout, IdleInTransactionTimeout
    handle_type = PymysqlHandle
    mirrored = ("autocommit_mode", "charset", "collation", "encoding")

    @classmethod
    async def connect(cls, io: Io, arguments: dict[str, Any], deadline: float, *, tls_optional: bool) -> Self:
        if arguments.get("ssl") is False:
            arguments["ssl_disabled"] = True
        arguments.setdefault("connect_timeout", _left(deadline))
        raw: Any = Connection(**{**arguments, "defer_connect": True})
        if tls_optional:
            raw._ssl_required = False
            raw.client_flag &= ~CLIENT.SSL
        own = raw._read_timeout, raw._write_timeout
        raw._read_timeout = raw._write_timeout = _left(deadline)
        raw.connect()
        raw._read_timeout, raw._write_timeout = own
        return cls(io, raw, raw._sock.fileno())

    async def result(self, call: Any) -> Any:
        return call

    async def bounded(self, work: Awaitable[Any], deadline: float) -> Any:
        raw = self.raw
        own = raw._read_timeout, raw._write_timeout
        raw._read_timeout = raw._write_timeout = _left(deadline)
        try:
            return await work
        except pymysql.OperationalError as error:
            if isinstance(error.__context__, TimeoutError):
                raise TimeoutError from error
            raise
        finally:
            raw._read_timeout, raw._write_timeout = own

    @property
    def is_open(self) -> bool:
        return self.raw._sock is not None

    @property
    def encoding(self) -> str:
        return str(self.raw.encoding)

    def hang_up(self) -> None:
        if not self.running:
            self._drop_unread_rows()
            self.raw._force_close()

    def disown(self) -> None:
        super().disown()
        self._drop_unread_rows()

    def _drop_unread_rows(self) -> None:
        if self.raw._result is not None:
            self.raw._result.unbuffered_active = False  # or its finalizer would read them


def _left(deadline: float) -> float:
    return max(1e-3, deadline - monotonic())

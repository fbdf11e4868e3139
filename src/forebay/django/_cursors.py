"""Cursors whose results outlive the lease that fetched them."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from types import SimpleNamespace
from typing import Any, Self

import psycopg
from django.db.backends.postgresql import base as stock
from django.db.backends.postgresql.psycopg_any import register_tzloader
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus, Format

from forebay._errors import ConfigError, TenantMismatch
from forebay._sql import POSTGRESQL
from forebay.django._connection import Held, LogicalConnection

_ROWS = ExecStatus.TUPLES_OK.value
_LAST_VALUE = re.compile(r"\b(currval|lastval)\b", re.IGNORECASE)
_may_read_last_value = lru_cache(maxsize=512)(_LAST_VALUE.search)
_LONGEST_REMEMBERED = 4096
# psycopg's loaders and dumpers read these once.
_FORMATS = (b"TimeZone", b"DateStyle", b"IntervalStyle", b"client_encoding")


class _Cursor(ABC):
    def __init__(self, connection: LogicalConnection, timezone: Any) -> None:
        self._connection = connection
        self._timezone = timezone
        self._tenant = connection.tenant()
        self._query: Any = None  # Django's query log reads this

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    def _borrow(self) -> Held:
        tenant = self._connection.tenant()
        if self._tenant is None:
            self._tenant = tenant
        elif tenant is not None and tenant != self._tenant:
            raise TenantMismatch("this cursor belongs to another tenant; open a new one")
        return self._connection.borrow()

    def _open(self, held: Held, *args: Any, **kwargs: Any) -> Any:
        cursor = held.handle.cursor(*args, **kwargs)
        if cursor.adapters.get_loader(stock.TIMESTAMPTZ_OID, Format.TEXT).timezone != self._timezone:
            register_tzloader(self._timezone, cursor)
        return cursor

    def _settle(self, held: Held, sql: Any) -> None:
        # A server cursor has made the link dirty already, so its flag says nothing about this statement.
        if held.had_cursor and (not isinstance(sql, str) or POSTGRESQL.leaves_state(sql)):
            held.stateful = True
        self._connection.settle(held)


class BufferedCursor(_Cursor):
    """Borrows for each statement, and takes all its rows along."""

    arraysize = 1
    rowcount = -1
    closed = False
    _result: Any = None
    _rows: Iterator[Any] | None = None
    _later: tuple[Any, ...] = ()  # the results of a text with several statements

    def execute(self, sql: Any, params: Any = None, **options: Any) -> Self:
        connection = self._connection
        if connection.addressing_transaction:
            self._query = SimpleNamespace(query=sql.encode())
            for held in connection.transaction_members():
                held.handle.execute(sql)
            return self
        return self._run("execute", sql, params, **options)

    def executemany(self, sql: Any, params: Any, **options: Any) -> Self:
        # A generator may itself query, which must not happen in the middle of this statement.
        return self._run("executemany", sql, list(params), **options)

    def callproc(self, name: Any, args: Any = None) -> Any:
        self._connection.pin()
        self._run("callproc", name, args)
        return args

    def mogrify(self, sql: Any, params: Any = None) -> str:
        held = self._borrow()
        try:
            return psycopg.ClientCursor(held.handle).mogrify(sql, params)
        finally:
            self._connection.settle(held)

    @contextmanager
    def copy(self, sql: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        held = self._borrow()
        held.cursors += 1
        try:
            cursor = self._open(held)
            with cursor.copy(sql, *args, **kwargs) as copy:
                yield copy
            self.rowcount = cursor.rowcount
        finally:
            held.cursors -= 1
            self._settle(held, sql)

    def stream(self, *args: Any, **kwargs: Any) -> Any:
        self._connection.pin()
        return self._open(self._borrow()).stream(*args, **kwargs)

    @property
    def connection(self) -> Any:
        return self._connection.pin()

    @property
    def description(self) -> list[psycopg.Column] | None:
        if self._rows is None:
            return None
        source: Any = SimpleNamespace(pgresult=self._result, adapters=self._adapters, _encoding="utf-8")
        return [psycopg.Column(source, index) for index in range(self._result.nfields)]

    @property
    def statusmessage(self) -> str | None:
        status = self._result and self._result.command_status
        return status.decode() if status else None

    def __iter__(self) -> Iterator[Any]:
        if self._rows is None:
            raise psycopg.ProgrammingError("the last operation didn't produce records")
        return self._rows

    def fetchone(self) -> Any:
        return next(iter(self), None)

    def fetchmany(self, size: int = 0) -> list[Any]:
        return list(islice(self, size or self.arraysize))

    def fetchall(self) -> list[Any]:
        return list(self)

    def setinputsizes(self, sizes: Any) -> None:
        """DB-API requires it. It does nothing in psycopg either."""

    def setoutputsize(self, size: Any, column: Any = None) -> None:
        """As `setinputsizes`."""

    def nextset(self) -> bool | None:
        if not self._later:
            return None
        (self._result, self.rowcount, self._rows), self._later = self._later[0], self._later[1:]
        return True

    def close(self) -> None:
        self.closed, self._rows, self._result, self._later = True, None, None, ()

    def _run(self, method: str, sql: Any, params: Any, **options: Any) -> Self:
        if self.closed:
            raise psycopg.InterfaceError("the cursor is closed")
        self._rows, self._later = None, ()
        has_session = self._tenant in self._connection.held
        held = self._borrow()
        try:
            if unsure := not has_session and _names_last_value(sql):
                held.handle.execute("DISCARD SEQUENCES")  # so that the server raises rather than misleads
                held.lease.link.dirty = False
            formats = self._formats(held)
            cursor = self._warm_cursor(held, formats)
            cursor._last_query = sql  # as for a repeated statement, psycopg then keeps its transformer
            try:
                getattr(cursor, method)(sql, params, **options)
            except psycopg.errors.ObjectNotInPrerequisiteState as error:
                if not unsure:
                    raise
                raise ConfigError(
                    "currval() and lastval() need the session of their INSERT: "
                    "use RETURNING, or put both statements in transaction.atomic()"
                ) from error
            finally:
                self._query = cursor._query
            if not (same_formats := self._formats(held) == formats):
                cursor._tx = Transformer(cursor)
                if cursor.pgresult is not None:
                    cursor._select_current_result(0)
            self._adapters = cursor.adapters
            self._result, self.rowcount, self._rows = _take(cursor)
            while cursor.nextset():
                self._later += (_take(cursor),)
            if sql and same_formats and not held.stateful:
                cursor._reset()
                cursor._tx.set_pgresult(None)
                cursor._conn = cursor._last_query = None
                held.lease.link.spare_cursor = cursor, formats
        finally:
            self._settle(held, sql)
        return self

    def _formats(self, held: Held) -> object:
        return self._timezone, *map(held.handle.pgconn.parameter_status, _FORMATS)

    def _warm_cursor(self, held: Held, formats: object) -> Any:
        """The socket's last cursor, whose loaders and dumpers are built already, or else a new one."""
        link = held.lease.link
        spare, link.spare_cursor = link.spare_cursor, None
        if spare is not None and spare[1] == formats:
            spare[0]._conn = held.handle
            return spare[0]
        cursor = self._open(held)
        # The transformer outlives the handle.
        context: Any = SimpleNamespace(adapters=cursor.adapters, connection=link.raw)
        cursor._tx = Transformer(context)
        return cursor


class ServerCursor(_Cursor):
    """For `QuerySet.iterator()`. It keeps its lease until it is closed."""

    _held: Held | None = None
    _cursor: Any = None

    def __init__(self, connection: LogicalConnection, timezone: Any, name: str, *, binds: bool) -> None:
        super().__init__(connection, timezone)
        self.name = name
        self._factory = psycopg.ServerCursor if binds else stock.ServerSideCursor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def __iter__(self) -> Any:
        return iter(self._cursor)

    def execute(self, sql: Any, params: Any = None) -> Self:
        self.close()
        self._held = held = self._borrow()
        held.had_cursor = True
        held.cursors += 1
        try:
            held.handle.server_cursor_factory = self._factory
            self._cursor = self._open(held, self.name, scrollable=False, withhold=self._connection.autocommit)
            self._cursor.execute(sql, params)
            self._query = self._cursor._query
        finally:
            self._settle(held, sql)
        return self

    def close(self) -> None:
        held, self._held = self._held, None
        if held is None:
            return
        try:
            if self._cursor is not None and not held.handle.closed:
                self._cursor.close()
            elif self._cursor is not None:
                self._cursor._closed = True  # it went with the lease
        finally:
            held.cursors -= 1
            self._connection.settle(held)


def _names_last_value(sql: Any) -> bool:
    if type(sql) is not str:
        return _LAST_VALUE.search(repr(sql)) is not None
    return (_may_read_last_value if len(sql) <= _LONGEST_REMEMBERED else _LAST_VALUE.search)(sql) is not None


def _take(cursor: Any) -> tuple[Any, int, Iterator[Any] | None]:
    result = cursor.pgresult
    has_rows = result is not None and result.status == _ROWS
    return result, cursor.rowcount, iter(cursor.fetchall()) if has_rows else None

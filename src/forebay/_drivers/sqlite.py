"""SQLite, through the standard library.

A handle is a `sqlite3.Connection` that was never opened, whose every method goes to the real one.
SQLite has no server to enforce timeouts, so the link does.
"""

from __future__ import annotations

import ctypes
import re
import sqlite3
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from time import monotonic
from typing import Any, Self
from urllib.parse import quote, urlencode
from weakref import WeakSet

from forebay import _errors
from forebay._core import Failure
from forebay._drivers.link import CannotReset, Fetch, Io, Link, released
from forebay._settings import Timeouts
from forebay._sql import SQLITE
from forebay._tenancy.targets import Binding
from forebay._tenancy.urls import Address

_STEPS_BETWEEN_CHECKS = 20_000
_FOREVER_MS = 2**31 - 1
# No SQLite function leaves state, so of what the classifier does not know, only these words can.
_STATEFUL = re.compile(r"pragma|attach|temp", re.IGNORECASE)
_CONFIGURES = re.compile(r"create_|set|enable_|load_|deserialize")
_ATTRIBUTES = (
    "row_factory",
    "text_factory",
    "isolation_level",
    "autocommit",
    "in_transaction",
    "total_changes",
)


class StatementTimeout(sqlite3.OperationalError, _errors.StatementTimeout):
    pass


class LockTimeout(sqlite3.OperationalError, _errors.LockTimeout):
    pass


class IdleInTransactionTimeout(sqlite3.OperationalError, _errors.IdleInTransactionTimeout):
    def __init__(self, message: str = "the transaction was idle for too long, and was rolled back") -> None:
        super().__init__(message)


class Handle(sqlite3.Connection):
    __slots__ = ("_link", "_token")

    _link: SqliteLink | None
    _token: object

    def __del__(self) -> None:
        if self._link is not None:
            self._link.on_abandoned(self._token)

    def _live(self) -> SqliteLink:
        if self._link is None:
            raise released()
        return self._link

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        cursor = self._live().raw.cursor(_watched(factory))
        cursor._handle = self
        return cursor

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def executemany(self, sql: str, parameters: Any, /) -> Any:
        return self.cursor().executemany(sql, parameters)

    def executescript(self, script: str, /) -> Any:
        return self.cursor().executescript(script)

    def backup(self, target: sqlite3.Connection, **options: Any) -> None:
        link = self._live()
        link.call(link.raw.backup, target._live().raw if isinstance(target, Handle) else target, **options)

    def blobopen(self, *args: Any, **kwargs: Any) -> Any:
        link = self._live()
        link.dirty = True  # closing the connection is the one way to close its blobs
        return link.call(link.raw.blobopen, *args, **kwargs)

    def iterdump(self, **options: Any) -> Any:
        for line in self._live().raw.iterdump(**options):
            yield line
            self._live()

    def interrupt(self) -> None:
        self._live().raw.interrupt()

    def close(self) -> None:
        if self._link is not None:
            self._link.dirty = self._link.closed = True
            self._link.raw.close()

    def __enter__(self) -> Self:
        self._live()
        return self

    def __exit__(self, *details: Any) -> Any:
        link = self._live()
        return link.call(link.raw.__exit__, *details)


def _forwarded_method(name: str) -> Any:
    configures = _CONFIGURES.match(name) is not None

    def method(self: Handle, *args: Any, **kwargs: Any) -> Any:
        link = self._live()
        link.dirty |= configures
        return link.call(getattr(link.raw, name), *args, **kwargs)

    return method


def _forwarded_attribute(name: str) -> property:
    def assign(self: Handle, value: object) -> None:
        link = self._live()
        link.changed.setdefault(name, getattr(link.raw, name))
        setattr(link.raw, name, value)

    return property(lambda self: getattr(self._live().raw, name), assign)


for _name, _member in vars(sqlite3.Connection).items():
    if _name in _ATTRIBUTES:
        setattr(Handle, _name, _forwarded_attribute(_name))
    elif _name[0].isupper():
        setattr(Handle, _name, getattr(sqlite3, _name))
    elif _name[0] != "_" and _name not in vars(Handle):
        setattr(Handle, _name, _forwarded_method(_name))


@cache
def _watched(cursor_type: Any) -> Any:
    """A subclass of the borrower's cursor type that is timed, is classified and dies with the lease."""

    def statement(method: Any) -> Any:
        def run(self: Any, sql: str, /, *args: Any) -> Any:
            link = self._handle._live()
            if SQLITE.leaves_state(sql) and _STATEFUL.search(sql):
                link.dirty = True
            link.call(method, self, sql, *args)
            if self.description is not None:
                link.reading.add(self)
            return self

        return run

    def fetch(method: Any) -> Any:
        return lambda self, *args, **kwargs: self._handle._live().call(method, self, *args, **kwargs)

    def close(self: Any) -> None:
        if self._handle._link is not None:
            cursor_type.close(self)

    members = {
        **{
            name: statement(getattr(cursor_type, name))
            for name in ("execute", "executemany", "executescript")
        },
        **{
            name: fetch(getattr(cursor_type, name))
            for name in ("fetchone", "fetchmany", "fetchall", "__next__")
        },
        "connection": property(lambda self: self._handle),
        "close": close,
        "__slots__": ("_handle",),
        "__module__": cursor_type.__module__,
    }
    return type(cursor_type.__name__, (cursor_type,), members)


def _exists(path: str) -> bool:
    """Whether the file exists under exactly this name, also where the file system ignores case."""
    file = Path(path)
    if not file.is_file():
        return False
    if (
        path.isascii()
        and not Path(path.swapcase()).exists()
        and not file.with_name(file.name.swapcase()).exists()
    ):
        return True
    return all(
        part.name in {entry.name for entry in part.parent.iterdir()}
        for part in (file, file.parent)
        if part.name
    )


def connect(address: Address, options: Mapping[str, Any], *, create: bool) -> sqlite3.Connection:
    assert address.database is not None
    query = dict(address.login.query)
    if not create:
        if not _exists(address.database):
            raise FileNotFoundError("the tenant's database file does not exist")
        if query.get("mode") != "ro":
            query["mode"] = "rw"
    uri = f"file://{quote(address.database)}?{urlencode(query)}"
    raw: sqlite3.Connection = sqlite3.connect(uri, **{**options, "uri": True, "check_same_thread": False})
    return raw


class SqliteLink(Link):
    remote = False

    def __init__(self, io: Io, raw: sqlite3.Connection, options: Mapping[str, Any]) -> None:
        super().__init__(io)
        self.raw = raw
        self.closed = False
        self.changed: dict[str, object] = {}  # attributes that the borrower set, with their earlier values
        self.reading: WeakSet[sqlite3.Cursor] = WeakSet()  # cursors that may hold a read lock
        self._has_own_lock_timeout = "timeout" in options
        self._statement_timeout = 0.0
        self._started_at = 0.0
        self._timed_out = False
        raw.set_progress_handler(self._is_overdue, _STEPS_BETWEEN_CHECKS)

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.enter()
        self._started_at = monotonic()
        try:
            return method(*args, **kwargs)
        except sqlite3.OperationalError as error:
            code = getattr(error, "sqlite_errorcode", None)
            if code == sqlite3.SQLITE_INTERRUPT and self._timed_out:
                self._timed_out = False
                raise _recast(error, StatementTimeout, "the statement ran past statement_timeout") from None
            if code == sqlite3.SQLITE_BUSY:
                raise _recast(error, LockTimeout, str(error)) from None
            raise
        finally:
            self._started_at = 0.0
            self.leave()

    def _is_overdue(self) -> bool:
        limit = self._statement_timeout
        self._timed_out = bool(limit and self._started_at) and monotonic() - self._started_at > limit
        return self._timed_out or self.revoked is not None

    async def offload(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run something that may block on the file."""
        return function(*args)

    @classmethod
    async def open(
        cls,
        io: Io,
        address: Address,
        password: str | None,
        options: Mapping[str, Any],
        deadline: float,
        *,
        create: bool,
    ) -> Self:
        return cls(io, connect(address, options, create=create), options)

    @classmethod
    def failure_of(cls, error: Exception) -> Failure:
        if isinstance(error, FileNotFoundError):
            return Failure.UNKNOWN
        return Failure.BUSY if "locked" in str(error) else Failure.REFUSED

    async def close(self) -> None:
        if self.closed:
            return
        if self.running:  # a revoked lease is still inside; the connection closes when it lets go
            self.raw.interrupt()
            self.raw.set_progress_handler(None, 0)
        else:
            self.closed = True
            await self.offload(self._close)

    def _close(self) -> None:
        self._stop_reading()
        self.raw.close()

    def disown(self) -> None:
        # Closing it here, even at exit, would checkpoint or unlink files that the parent is using.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.raw))

    async def finds(self, address: Address, deadline: float) -> bool:
        return address.database is not None and _exists(address.database)

    async def bind(self, binding: Binding, timeouts: Timeouts, deadline: float, *, reset: bool) -> None:
        if reset and self.dirty:
            raise CannotReset
        self._statement_timeout = timeouts.statement
        if "lock" in timeouts.chosen or not self._has_own_lock_timeout:
            self.raw.execute(f"PRAGMA busy_timeout={round(timeouts.lock * 1000) or _FOREVER_MS}").close()

    async def run_hook(self, hook: Callable[[Any], object], *, first: bool) -> bool:
        await super().run_hook(hook, first=first)
        return False  # nothing undoes it

    def keep_configuration(self, handle: Any) -> None:
        self.changed.clear()

    def police(self, timeouts: Timeouts, now: float) -> None:
        limit = timeouts.idle_in_transaction
        if limit and not self.running and self.in_transaction() and now - self.quiet_since > limit:
            self.revoked = IdleInTransactionTimeout
            if self.running:  # the holder came back just in time
                self.revoked = None

    def lend(self, token: object) -> Any:
        handle = Handle.__new__(Handle)
        handle._link, handle._token = self, token
        return handle

    def take_back(self, handle: Any) -> None:
        if handle._link is None:
            return
        handle._link = None
        if self.closed or self.running:
            return
        if self.reading:
            self._stop_reading()
        if self.changed and not self.raw.in_transaction:
            self._restore()

    def at_rest(self) -> bool:
        return not self.closed and not self.raw.in_transaction

    def in_transaction(self) -> bool:
        return not self.closed and self.raw.in_transaction

    async def begin(self, handle: Any) -> None:
        # A deferred transaction that reads and then writes fails under contention, without waiting.
        if not self.raw.in_transaction:
            await self.offload(
                self.call, self.raw.execute, f"BEGIN {self.raw.isolation_level or 'IMMEDIATE'}"
            )

    async def commit(self, handle: Any) -> None:
        if self.in_transaction():
            await self.offload(self.call, self._end, "COMMIT")

    async def rollback(self, deadline: float) -> None:
        if self.closed:
            raise CannotReset
        await self.offload(self._end, "ROLLBACK")
        self._restore()

    async def run(self, handle: Any, sql: Any, params: Any, fetch: Fetch) -> Any:
        return self._run(handle, sql, params, fetch)

    def _run(self, handle: Handle, sql: Any, params: Any, fetch: Fetch) -> Any:
        cursor = handle.execute(sql, () if params is None else params)
        result = (
            cursor.rowcount
            if fetch == "count"
            else cursor.fetchone()
            if fetch == "one"
            else cursor.fetchall()
        )
        cursor.close()
        if self.raw.in_transaction:
            self.call(self._end, "COMMIT")
        return result

    def _end(self, verb: str) -> None:
        self._stop_reading()
        if self.raw.in_transaction:
            self.raw.execute(verb)

    def _stop_reading(self) -> None:
        for cursor in list(self.reading):
            sqlite3.Cursor.close(cursor)
        self.reading.clear()

    def _restore(self) -> None:
        # Only outside a transaction: setting `isolation_level` or `autocommit` can commit.
        while self.changed:
            setattr(self.raw, *self.changed.popitem())


def _recast(error: sqlite3.Error, kind: type[sqlite3.Error], message: str) -> sqlite3.Error:
    recast = kind(message)
    recast.sqlite_errorcode, recast.sqlite_errorname = error.sqlite_errorcode, error.sqlite_errorname
    return recast

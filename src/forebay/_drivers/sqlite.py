"""SQLite, through the standard library. It has no server to enforce timeouts, so the link does."""

from __future__ import annotations

import ctypes
import gc
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from sys import getrefcount
from threading import Lock
from time import monotonic
from typing import Any, Self
from urllib.parse import quote, urlencode
from weakref import WeakSet

from forebay import _errors
from forebay._core import Failure
from forebay._drivers.last_value import refuse_last_value
from forebay._drivers.link import CannotReset, Fetch, Io, Link, closed_in_transaction
from forebay._drivers.sqlite_handle import Handle, Stream
from forebay._settings import Timeouts
from forebay._tenancy.targets import Binding
from forebay._tenancy.urls import Address

_STEPS_BETWEEN_CHECKS = 20_000
_FOREVER_MS = 2**31 - 1
_HAS_AUTOCOMMIT = hasattr(sqlite3.Connection, "autocommit")  # since Python 3.12


class StatementTimeout(sqlite3.OperationalError, _errors.StatementTimeout):
    pass


class LockTimeout(sqlite3.OperationalError, _errors.LockTimeout):
    pass


class IdleInTransactionTimeout(sqlite3.OperationalError, _errors.IdleInTransactionTimeout):
    def __init__(self, message: str = "the transaction was idle for too long, and was rolled back") -> None:
        super().__init__(message)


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
        self._last_handle: Any = None
        self.raw: Any = raw
        self.closed = False
        self.changed: dict[str, object] = {}  # attributes that the borrower set, with their earlier values
        self.reading: WeakSet[sqlite3.Cursor] = WeakSet()  # cursors that may hold a read lock
        self.streams: WeakSet[Stream] = WeakSet()
        self._closes_when_free = False
        self._closing = Lock()
        self._has_own_lock_timeout = "timeout" in options
        self._statement_timeout = 0.0
        self._started_at = 0.0
        self._timed_out = False
        self._interruption: BaseException | None = None
        progress = self._progress()
        next(progress)
        raw.set_progress_handler(progress.__next__, _STEPS_BETWEEN_CHECKS)

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.enter()
        self._started_at = monotonic()
        was_open = False
        try:
            was_open = self.raw.in_transaction
            return method(*args, **kwargs)
        except sqlite3.DatabaseError as error:
            if self._interruption is None:
                self.blame_revocation(error)
            # Some errors, our own timeout among them, make SQLite roll back the whole transaction.
            if was_open and (self._timed_out or self.atomic) and not (self.revoked or self.in_transaction()):
                kind = StatementTimeout if self._timed_out else sqlite3.OperationalError
                self.doom(partial(kind, "an earlier error rolled back this block's transaction"))
            if (interruption := self._interruption) is not None:
                self._interruption = None
                raise interruption from None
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
            if self._closes_when_free and not self.running:
                self._close()

    def _progress(self) -> Iterator[bool]:
        """A generator, so that a signal handler runs inside this `try`. sqlite3 would drop its exception."""
        while True:
            try:
                yield self._interruption is not None or self._is_overdue()
            except GeneratorExit:
                raise
            except BaseException as error:
                self._interruption = error

    def _is_overdue(self) -> bool:
        limit = self._statement_timeout
        self._timed_out = bool(limit and self._started_at) and monotonic() - self._started_at > limit
        return self._timed_out or self.closed or self.revoked is not None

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
        self._closes_when_free = True
        if not self.running:
            self._close()
            return
        # A revoked lease is still inside. Any other call would wait for SQLite's mutex while holding the
        # GIL, which the progress handler needs before that mutex is let go.
        with suppress(sqlite3.ProgrammingError):  # it has just left
            self.raw.interrupt()

    def _close(self) -> None:
        with self._closing:
            if not self.closed:
                self.closed = True
                self.shut()

    def shut(self) -> None:
        """A connection with a statement left over only closes with that statement, and keeps its locks."""
        try:
            with suppress(sqlite3.Error):  # it is closed already, or closing will have to do
                self._end("ROLLBACK")
        finally:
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
        before = self._busy_timeout()
        await super().run_hook(hook, first=first)
        self._has_own_lock_timeout |= self._busy_timeout() != before
        return False  # nothing undoes it

    def _busy_timeout(self) -> object:
        return sqlite3.Cursor(self.raw).execute("PRAGMA busy_timeout").fetchall()

    def keep_configuration(self, handle: Any) -> None:
        self.changed.clear()

    def police(self, timeouts: Timeouts, now: float) -> None:
        self.revoke_if_idle(timeouts.idle_in_transaction, now, IdleInTransactionTimeout)

    def lend(self, token: object) -> Any:
        if _HAS_AUTOCOMMIT and self.raw.autocommit is False:
            # In this mode the driver relies on a transaction being open, and the last lease's has ended.
            if not self.raw.in_transaction:
                self.raw.execute("BEGIN")
            self.quiet_since = monotonic()
        # Making a handle costs several checkouts, so the last serves again if nothing else refers to it.
        reusable = getrefcount(self._last_handle) == 2 and not gc.is_finalized(self._last_handle)
        handle: Handle = self._last_handle if reusable else Handle()
        self._last_handle = None
        handle._token, handle._link = token, self
        return handle

    def take_back(self, handle: Any) -> None:
        if handle._link is None:
            return
        handle._link, self._last_handle = None, handle
        if self.closed or self.running:
            return
        if self.reading or self.streams:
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
        if self.closed and self.atomic:
            raise closed_in_transaction()
        if self.in_transaction():
            await self.offload(self.call, self._end, "COMMIT")

    async def rollback(self, deadline: float) -> None:
        if self.closed:
            raise CannotReset
        await self.offload(self._end, "ROLLBACK")
        self._restore()

    async def run(self, handle: Any, sql: Any, params: Any, fetch: Fetch) -> Any:
        refuse_last_value(sql)
        return self._run(handle, sql, params, fetch)

    def _run(self, handle: Handle, sql: Any, params: Any, fetch: Fetch) -> Any:
        cursor = handle.execute(sql, () if params is None else params)
        if fetch == "count" and cursor.rowcount >= 0:
            cursor.fetchall()  # the rows of RETURNING are counted as they are read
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
        for stream in list(self.streams):
            stream.raw.close()
        self.streams.clear()

    def _restore(self) -> None:
        # Only outside a transaction: setting `isolation_level` or `autocommit` can commit.
        while self.changed:
            setattr(self.raw, *self.changed.popitem())


def _recast(error: sqlite3.Error, kind: type[sqlite3.Error], message: str) -> sqlite3.Error:
    recast = kind(message)
    recast.sqlite_errorcode, recast.sqlite_errorname = error.sqlite_errorcode, error.sqlite_errorname
    return recast

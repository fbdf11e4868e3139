"""What a SQLite lease sees: a closed `sqlite3.Connection` whose methods go to the real one."""

from __future__ import annotations

import re
import sqlite3
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from forebay._drivers.link import released
from forebay._sql import SQLITE

if TYPE_CHECKING:
    from forebay._drivers.sqlite import SqliteLink

# No SQLite function leaves state, so of what the classifier does not know, only these words can.
_STATEFUL = re.compile(r"\b(pragma|attach|temp|temporary)\b", re.IGNORECASE)
_CONFIGURES = re.compile(r"create_|set|enable_|load_|deserialize")
_ATTRIBUTES = (
    "row_factory",
    "text_factory",
    "isolation_level",
    "autocommit",
    "in_transaction",
    "total_changes",
)


class Handle(sqlite3.Connection):
    __slots__ = ("_link", "_token")

    _link: SqliteLink | None
    _token: object

    def __init__(self) -> None:
        # `sqlite3.Cursor(conn)` reads the C structure, and crashes the process on one that was never opened.
        super().__init__(":memory:", check_same_thread=False, cached_statements=0)
        super().close()

    def __del__(self) -> None:
        if (link := getattr(self, "_link", None)) is not None:  # unset if `lend` was interrupted
            link.on_abandoned(self._token)

    def __getattr__(self, name: str) -> Any:
        """What a subclass given as `factory` adds. We cannot see what that does, so it is the last lease."""
        if name.startswith("_"):
            raise AttributeError(name)
        link = self._live()
        member = getattr(link.raw, name)
        link.dirty = True
        return member

    def _is_open(self) -> bool:
        return self._link is not None and not self._link.closed

    def _live(self) -> SqliteLink:
        if self._link is None:
            raise released()
        if (revoked := self._link.revoked) is not None:
            raise self._link.revocation(revoked)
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
        return _Blob(self, link.call(link.raw.blobopen, *args, **kwargs))

    def iterdump(self, **options: Any) -> Any:
        return Stream(self, self._live().raw.iterdump(**options))

    def interrupt(self) -> None:
        self._live().raw.interrupt()

    def close(self) -> None:
        if self._link is not None:
            self._link.dirty = self._link.closed = True
            self._link.shut()

    def __enter__(self) -> Self:
        self._live()
        return self

    def __exit__(self, *details: Any) -> Any:
        link = self._live()
        return link.call(link.raw.__exit__, *details)


class Stream:
    """A dump or a blob. Either holds a lock on the file, so it ends with the lease."""

    def __init__(self, handle: Handle, raw: Any) -> None:
        self._handle, self.raw = handle, raw
        handle._live().streams.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._handle._live().call(next, self.raw)

    def close(self) -> None:
        if self._handle._is_open():
            self.raw.close()


class _Blob(Stream):
    __class__: Any = sqlite3.Blob  # for `isinstance`: it cannot be subclassed
    __iter__: Any = None

    def __enter__(self) -> Self:
        self._handle._live()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _blob_method(name: str) -> Any:
    return lambda self, *args: self._handle._live().call(getattr(self.raw, name), *args)


for _name in ("read", "write", "seek", "tell", "__len__", "__getitem__", "__setitem__"):
    setattr(_Blob, _name, _blob_method(_name))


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
        if self._handle._is_open():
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

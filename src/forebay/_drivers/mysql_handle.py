"""What a borrower holds of a PyMySQL or asyncmy connection.

A handle is an instance of the driver's connection class that was never connected, and whose every member
goes to the real one. Cursors are built on the handle, so they too stop working at release.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

from forebay._drivers.link import Fault, released
from forebay._drivers.mysql import MysqlLink
from forebay._errors import Error

# Methods whose first argument is a statement, those that change the session, and others that do I/O.
_STATEMENTS = {"query", "_execute_text_cursor"}
_CHANGES_SESSION = {"autocommit", "select_db", "set_charset", "set_character_set", "kill"}
_READS = {"next_result", "show_warnings"}
_WIRE = {"write_packet", "_write_bytes", "_execute_command", "_read_ok_packet", "_read_packet", "read_packet"}
_CONVERTERS = {"encoders", "decoders", "_encoders", "_decoders"}


class Handle:
    __slots__ = ()

    _link: MysqlLink | None
    _token: object

    def __del__(self) -> None:
        if (link := getattr(self, "_link", None)) is not None:  # an interrupt can cut `lend` short
            link.on_abandoned(self._token)

    def __repr__(self) -> str:
        return f"<MySQL connection, {'lent by' if self._link else 'released to'} its pool>"

    def _live(self) -> MysqlLink:
        if self._link is None:
            raise released()
        return self._link

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_link":
            raise AttributeError(name)
        link = self._live()
        value = getattr(link.raw, name)
        if name in _CONVERTERS and name not in link.changed:  # the borrower may add to them
            setattr(self, name, value := dict(value))
        return value

    def __setattr__(self, name: str, value: object) -> None:
        link = self._live()
        link.changed.setdefault(name, getattr(link.raw, name, None))
        setattr(link.raw, name, value)

    @property
    def _result(self) -> Any:
        return self._link and self._link.raw._result  # a cursor's finalizer asks, also after release

    @property
    def _is_open(self) -> bool:
        return self._link is not None and self._link.is_open

    @abstractmethod
    def _call(self, method: Callable[..., Any], sql: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Time one driver call, and see its errors. `sql` is the statement that it sends, or `READ`."""

    @abstractmethod
    def _end_transaction(self, method: Callable[[], Any]) -> Any: ...

    def begin(self) -> Any:
        self._live().before_end(commits=False)
        return self._call(self._live().raw.begin, None)

    def commit(self) -> Any:
        self._live().before_end(commits=True)
        return self._end_transaction(self._live().raw.commit)

    def rollback(self) -> Any:
        self._live().before_end(commits=False)
        return self._end_transaction(self._live().raw.rollback)

    def ping(self, reconnect: bool = False) -> Any:
        return self._call(self._live().raw.ping, None, False)

    def connect(self, *_: object) -> None:
        self._live()
        raise Error("a pooled connection cannot reconnect; end the block and ask the pool for another")

    def close(self) -> None:
        if (link := self._link) is not None:
            link.closed_by_borrower = True
            link.fault = link.fault or Fault.WORN
            link.raw.close()


READ = object()


def forward_members(handle_type: Any, connection_type: Any) -> None:
    """Cover each member of the driver's class, which would otherwise work on the handle's own state."""
    own = {*vars(Handle), *vars(handle_type)}
    for name in dir(connection_type):
        member = getattr(connection_type, name)
        if name not in own and not name.startswith("__") and not isinstance(member, type):
            setattr(handle_type, name, _method(name) if callable(member) else _attribute(name))


def _attribute(name: str) -> property:
    return property(lambda self: getattr(self._live().raw, name))


def _method(name: str) -> Any:
    def statement(self: Handle, sql: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(getattr(self._live().raw, name), sql, sql, *args, **kwargs)

    def read(self: Handle, *args: Any, **kwargs: Any) -> Any:
        return self._call(getattr(self._live().raw, name), READ, *args, **kwargs)

    def change(self: Handle, *args: Any, **kwargs: Any) -> Any:
        link = self._live()
        link.dirty = True
        if name in _WIRE:  # there is no telling what is left unread
            link.fault = link.fault or Fault.WORN
            return getattr(link.raw, name)(*args, **kwargs)
        return self._call(getattr(link.raw, name), None, *args, **kwargs)

    def local(self: Handle, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._live().raw, name)(*args, **kwargs)

    if name in _STATEMENTS:
        return statement
    return read if name in _READS else change if name in _CHANGES_SESSION | _WIRE else local


@cache
def watched(cursor_type: Any, *mixins: type) -> Any:
    """A subclass of the borrower's cursor type whose rows cannot be fetched after release."""

    def fetch(method: Any) -> Any:
        def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self._handle._link is None:
                raise released()
            return method(self, *args, **kwargs)

        return checked

    members = {
        name: fetch(getattr(cursor_type, name)) for name in ("fetchone", "fetchmany", "fetchall", "scroll")
    }
    return type(
        cursor_type.__name__, (*mixins, cursor_type), {**members, "__module__": cursor_type.__module__}
    )

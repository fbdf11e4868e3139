"""A seat is one socket to one member: a PyMongo pool of size one, whose socket the pool can watch.

A seat opens a socket only after the server has let go of its last, so an operation that was cancelled
here and still runs there keeps counting. This and its neighbours rely on PyMongo's private names, which
is why the `mongodb` extra allows one minor version.
"""

from __future__ import annotations

import asyncio
import os
import select
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from time import monotonic
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from pymongo import _csot
from pymongo.asynchronous.pool import AsyncConnection
from pymongo.asynchronous.pool import Pool as AsyncPool
from pymongo.errors import AutoReconnect, NetworkTimeout
from pymongo.message import _UNPACK_REPLY
from pymongo.synchronous.pool import Connection, Pool

from forebay._drivers.link import Io
from forebay._drivers.sockets import close_if_stranded, disown_socket

# The base of a class that calls methods of the PyMongo class that it is mixed into.
if TYPE_CHECKING:
    Mixin = Any
else:
    Mixin = object

_SERVER_GOES_FIRST = 1.0  # its error leaves the socket usable, and ours does not
_SHORTEST_PATIENCE = 0.25
_LONGEST_PATIENCE = 300.0  # with an abandoned operation, whose server may have vanished
_LONGEST_LIMIT = 2_000_000.0


async def result(call: Any) -> Any:
    """What a call of either of PyMongo's two interfaces comes to."""
    return await call if isinstance(call, Awaitable) else call


def refined(base: type, mixin: type) -> type:
    """A subclass that a live object can change to, for which its first base must have the same layout."""
    return type(base.__name__, (type(base.__name__, (base,), {}), *mixin.__mro__[:-1], base), {})


class _Watch:
    """A descriptor of our own, which outlives the driver's and so sees the server hang up."""

    def __init__(self, conn: Any) -> None:
        self._pid, self._driver_fd = os.getpid(), conn.conn.sock.fileno()
        self.socket = socket.socket(fileno=os.dup(self._driver_fd))
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)
        self.conn = conn
        self.busy_until = 0.0  # when the last command must have ended

    def hang_up(self) -> None:
        if self._pid == os.getpid():
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)

    async def ends_by(self, io: Io, deadline: float) -> bool:
        # A copy, because a borrower and the pool may both be waiting.
        with suppress(OSError), self.socket.dup() as own:
            while monotonic() < deadline and await io.readable(own.fileno(), deadline):
                with suppress(BlockingIOError):
                    if not own.recv(1 << 16, socket.MSG_DONTWAIT):
                        return True
            return False
        return True

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def disown(self) -> None:
        disown_socket(self.socket, self._driver_fd)


class _Connection(Mixin):  # type: ignore[misc]
    """Every command passes here."""

    watch: _Watch
    seat: Seat
    awaits = 0.0  # how long the next getMore asks the server to wait for data

    def command(self, database: str, command: Any, *args: Any, **kwargs: Any) -> Any:
        if (client := kwargs.get("client")) is not None:
            client._check_command(database, command)
        return super().command(database, command, *args, **kwargs)

    def apply_timeout(self, cmd: Any) -> Any:
        """PyMongo's own `timeoutMS` would replace a caller's `maxTimeMS`, so it applies only on request."""
        seat, asked = self.seat, None
        limit = seat.statement_timeout
        if not limit or self.more_to_come or _csot.get_timeout() is not None:
            limit = asked = super().apply_timeout(cmd)
        else:
            if cmd is None or "getMore" in cmd:  # the server applies the limit of the cursor's first command
                limit = max(limit, seat.longest_asked) + self.awaits
            elif isinstance(own := cmd.get("maxTimeMS"), int | float):
                limit = own / 1000 or _LONGEST_LIMIT
                seat.longest_asked = max(seat.longest_asked, limit)
            else:
                cmd.setdefault("maxTimeMS", max(1, int(limit * 1000)))
            self.set_conn_timeout(self.opts.socket_timeout or limit + _SERVER_GOES_FIRST)
        self.watch.busy_until = monotonic() + min((limit or inf) + _SERVER_GOES_FIRST, _LONGEST_PATIENCE)
        return asked

    def _close_conn(self) -> Any:
        if not self.active:
            self.watch.busy_until = 0.0
        self.watch.hang_up()
        return super()._close_conn()


# While it waits for a reply, PyMongo keeps checking whether it should stop. A seat is stopped by closing its
# socket, and doing without the checks repays most of what a checkout costs. Monitors keep them.


class _SyncConnection(_Connection):
    _keeps_timeout = False

    def receive_message(self, request_id: int | None) -> Any:
        self._keeps_timeout = not self.is_sdam and _csot.get_timeout() is None
        try:
            return super().receive_message(request_id)
        finally:
            self._keeps_timeout = False

    def set_conn_timeout(self, timeout: float | None) -> None:
        if not self._keeps_timeout:
            super().set_conn_timeout(timeout)


class _AsyncConnection(_Connection):
    async def send_message(self, message: bytes, max_doc_size: int) -> None:
        if self.is_sdam or max_doc_size > self.max_bson_size:
            return await super().send_message(message, max_doc_size)  # type: ignore[no-any-return]
        try:  # without the task that PyMongo starts to time a write, which never waits
            await self.conn.get_conn.write(message)
        except BaseException as error:
            await self._raise_connection_failure(error)

    async def receive_message(self, request_id: int | None) -> Any:
        if self.is_sdam or _csot.get_timeout() is not None:
            return await super().receive_message(request_id)
        protocol = self.conn.get_conn
        limit, timer = protocol.gettimeout, None
        try:
            if limit:
                timer = asyncio.get_running_loop().call_later(limit, _time_out, protocol)
            data, op_code = await protocol.read(request_id, self.max_message_size)
            return _UNPACK_REPLY[op_code](data)
        except BaseException as error:
            await self._raise_connection_failure(error)
        finally:
            if timer is not None:
                timer.cancel()


def _time_out(protocol: Any) -> None:
    protocol.close(TimeoutError("timed out"))


class Seat:
    """Stands in for PyMongo's `Server` as well as for its pool."""

    connection_type: ClassVar[type]
    description: Any
    gen: Any
    conns: Any
    is_sdam: bool
    is_writable: bool | None
    max_pool_size: Any
    ncursors: int

    def __init__(self, io: Io, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_pool_size = 1
        self.statement_timeout = self.longest_asked = 0.0
        self._io = io
        self._watch: _Watch | None = None
        self._connecting = self._retired = False

    @property
    def pool(self) -> Seat:
        return self

    def follow(self, server: Any) -> None:
        """Learn what the client's monitor knows of the member."""
        self.description = description = server.description
        self.gen = server.pool.gen  # so that whatever clears the client's pool clears this seat
        if self.is_writable != description.is_writable:
            self.is_writable = description.is_writable
            for conn in list(self.conns):
                conn.update_is_writable(self.is_writable)

    def looks_alive(self) -> bool:
        watch = self._watch
        return watch is None or watch.conn.closed or not watch.poller.poll(0)

    async def retire(self, patience: float) -> None:
        """Close for good, in any state, and wait until the server has let go."""
        self._retired = True
        deadline = monotonic() + patience
        while self._connecting and monotonic() < deadline:
            await self._io.call(time.sleep, 0.002)
        if (watch := self._watch) is None:
            return
        conn = watch.conn
        try:
            watch.hang_up()
            if isinstance(conn, AsyncConnection):
                close_if_stranded(conn.conn.conn[0])
            if not conn.active or conn.pinned_cursor:  # else its user closes it, on seeing it end
                with suppress(Exception):
                    await self._io.within(result(conn.close_conn(None)), deadline)
            await watch.ends_by(self._io, max(deadline, watch.busy_until))
        finally:
            watch.close()

    def disown(self) -> None:
        if self._watch is not None:
            self._watch.disown()

    async def _connect(self, connect: Callable[[Any], Any], handler: Any) -> Any:
        def contribute_socket(conn: Any, completed_handshake: bool) -> None:
            self._start_watching(conn)  # before the login, which may fail
            handler.contribute_socket(conn, completed_handshake)

        await self._outwait_last_socket()
        self._connecting = True
        try:
            if self._retired:
                raise AutoReconnect("the pool has closed this connection")
            if handler is not None:
                conn = await result(
                    connect(SimpleNamespace(contribute_socket=contribute_socket, client=handler.client))
                )
            else:
                self._start_watching(conn := await result(connect(None)))
        finally:
            self._connecting = False
        if self._retired:
            await result(conn.close_conn(None))
            await self.retire(_SHORTEST_PATIENCE)
            raise AutoReconnect("the pool has closed this connection")
        return conn

    async def _outwait_last_socket(self) -> None:
        if (last := self._watch) is not None:
            patient_until = max(last.busy_until, monotonic() + _SHORTEST_PATIENCE)
            deadline = min(patient_until, _csot.get_deadline())
            if not await last.ends_by(self._io, deadline) and deadline < patient_until:
                raise NetworkTimeout("an interrupted operation is still running on the server")
            last.close()
            self._watch = None

    def _start_watching(self, conn: Any) -> None:
        conn.watch = self._watch = _Watch(conn)
        conn.seat = self
        conn.__class__ = self.connection_type


class SyncSeat(Seat, Pool):
    connection_type = refined(Connection, _SyncConnection)

    def connect(self, handler: Any = None) -> Any:
        try:
            self._connect(super().connect, handler).send(None)
        except StopIteration as end:  # with threads no step suspends
            return end.value


class AsyncSeat(Seat, AsyncPool):
    connection_type = refined(AsyncConnection, _AsyncConnection)

    async def connect(self, handler: Any = None) -> Any:
        return await self._connect(super().connect, handler)

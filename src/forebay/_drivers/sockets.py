"""What links to a server have in common: a socket to watch, and a close that waits for the server."""

import asyncio
import os
import select
import socket
from abc import abstractmethod
from contextlib import suppress
from time import monotonic
from typing import Any

from forebay._drivers.link import Fault, Io, Link

# How long a close waits for the server to end the session.
_PATIENCE = {Fault.INTERRUPTED: 5.0, Fault.SILENT: 0.25}
_USUAL_PATIENCE = 2.0
_CANCEL_AGAIN_AFTER = 0.2

# A peer that has vanished is noticed within 25 s, whether or not we are sending.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 25_000}


def close_if_stranded(transport: Any) -> None:
    """asyncio closes a transport in a callback, which never runs if the pool has moved to another loop."""
    if (tls := getattr(transport, "_ssl_protocol", None)) is not None:
        transport = tls._transport
    sock = getattr(transport, "_sock", None)
    if sock is not None and transport._loop is not asyncio.get_running_loop():
        transport._loop._remove_reader(sock.fileno())
        transport._loop._remove_writer(sock.fileno())
        transport._closing, transport._conn_lost, transport._sock = True, 1, None
        sock.close()


def disown_socket(own: socket.socket, driver_fd: int) -> None:
    """Point the driver's descriptor at nothing, so that even its finalizer cannot reach the server."""
    with suppress(OSError), open(os.devnull, "rb+") as nothing:  # noqa: PTH123
        if _is_same(own, driver_fd):
            os.dup2(nothing.fileno(), driver_fd, inheritable=False)
    own.close()


def peer_has_closed(sock: socket.socket) -> bool:
    poller = select.poll()
    poller.register(sock, getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poller.poll(0))


def _is_same(own: socket.socket, driver_fd: int) -> bool:
    try:
        return os.path.sameopenfile(driver_fd, own.fileno())
    except OSError:
        return False


class SocketLink(Link):
    def __init__(self, io: Io, fd: int, *, keepalive: bool = True) -> None:
        super().__init__(io)
        self._driver_fd = fd
        # Our own descriptor outlives the driver's, whoever closes that.
        self._socket = socket.socket(fileno=os.dup(fd))
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        if keepalive and self._socket.family != socket.AF_UNIX:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def looks_alive(self) -> bool:
        return not self._poller.poll(0)

    async def close(self) -> None:
        # A server counts a session until its process has gone, and a statement outlives its socket.
        busy = self.running or self.fault is Fault.INTERRUPTED
        deadline = monotonic() + _PATIENCE.get(Fault.INTERRUPTED if busy else self.fault, _USUAL_PATIENCE)  # type: ignore[arg-type]
        try:
            try:
                if busy:  # first, because a pooler drops the cancel request of a client that has left
                    await self._try_cancel(monotonic() + 1.0)
            finally:
                with suppress(Exception):
                    self.hang_up()
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                while not await self._ends_by(min(deadline, monotonic() + _CANCEL_AGAIN_AFTER)):
                    if monotonic() >= deadline:
                        break
                    if busy:  # a cancel request is lost if it overtakes its statement
                        await self._try_cancel(deadline)
        finally:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()

    def disown(self) -> None:
        disown_socket(self._socket, self._driver_fd)

    @abstractmethod
    def hang_up(self) -> None:
        """Close the driver's connection without waiting, unless another thread is inside it."""

    @abstractmethod
    async def cancel(self, deadline: float) -> None:
        """Ask the server to stop this session's statement. Must work after `hang_up` too."""

    async def _try_cancel(self, deadline: float) -> None:
        with suppress(Exception):
            await self.io.within(self.cancel(deadline), deadline)

    async def _ends_by(self, deadline: float) -> bool:
        while monotonic() < deadline and await self.io.readable(self._socket.fileno(), deadline):
            # A call in progress must get every byte, or it could return a part of its rows as all.
            peek = socket.MSG_PEEK if self.running and _is_same(self._socket, self._driver_fd) else 0
            with suppress(BlockingIOError):
                if not self._socket.recv(1 if peek else 1 << 16, socket.MSG_DONTWAIT | peek):
                    return True
            if peek and peer_has_closed(self._socket):
                return True
        return False

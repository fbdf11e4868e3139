"""The thread that answers on the channel. It reads nothing: whoever connects is sent one line.

It is a thread of the operating system, with sockets that no library patches, so it answers while an event
loop or gevent's hub is blocked.
"""

import _socket
import importlib
import logging
import os
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from forebay._observe.channel.places import Place
from forebay._observe.log import logger

_BACKLOG = 64
_MOST_READERS = 32
_PATIENCE = 5.0  # with a reader that does not read
_REST = 0.01  # between answers, so that a reader in a loop cannot take the application's time
_AFTER_FAILURE = 1.0


class Server:
    def __init__(self, place: Place, where: str, answer: Callable[[], bytes]) -> None:
        self._place, self._where, self._answer = place, where, answer
        self._readers: dict[_socket.socket, tuple[memoryview, float]] = {}
        self._poll, self._sleep = _unpatched("select", "poll"), _unpatched("time", "sleep")
        self._listener = _socket.socket(_socket.AF_UNIX)
        try:
            self._listener.setblocking(False)
            self._listener.bind(where)
            self._listener.listen(_BACKLOG)
            _unpatched("_thread", "start_new_thread")(self._serve, ())
        except BaseException:
            self._listener.close()
            raise

    def disown(self) -> None:
        """In a forked child, whose copy would keep the address alive with nobody to answer."""
        if self._is_listening():
            for connection in (self._listener, *self._readers):
                with suppress(OSError):
                    connection.close()

    def withdraw(self) -> None:
        self._place.release(self._where)

    def _is_listening(self) -> bool:
        """A daemon may close every descriptor, and get our number back for a socket of its own."""
        with suppress(OSError):
            if self._listener.getsockname() in (self._where, os.fsencode(self._where)):
                return True
        self._listener.detach()
        return False

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the application's
        level = logging.WARNING
        while self._is_listening():
            try:
                if self._turn():
                    self._sleep(_REST)
            except Exception:
                logger.log(level, "could not answer `forebay doctor`", exc_info=True)
                level = logging.DEBUG
                self._sleep(_AFTER_FAILURE)

    def _turn(self) -> bool:
        """Wait for something to do and do it. Returns whether anybody called."""
        poller = self._poll()
        poller.register(self._listener, select.POLLIN)
        for reader in self._readers:
            poller.register(reader, select.POLLOUT)
        ready = dict(poller.poll(1000 if self._readers else None))
        if called := self._listener.fileno() in ready and self._is_listening():
            self._admit()
        for reader in list(self._readers):
            self._send(reader)
        return called

    def _admit(self) -> None:
        callers = []
        try:
            for _ in range(_BACKLOG):
                try:
                    descriptor, _ = self._listener._accept()  # type: ignore[attr-defined]
                except BlockingIOError:
                    break
                callers.append(caller := _socket.socket(fileno=descriptor))
                caller.setblocking(False)
                if not self._place.trusts(caller):
                    callers.pop().close()
            if callers:
                answer = memoryview(self._answer())
            while callers:
                if len(self._readers) >= _MOST_READERS:
                    self._drop(next(iter(self._readers)))
                self._readers[caller := callers.pop(0)] = answer, monotonic() + _PATIENCE
                self._send(caller)
        finally:
            for caller in callers:
                caller.close()

    def _send(self, reader: _socket.socket) -> None:
        rest, deadline = self._readers[reader]
        try:
            # Some programs restore SIGPIPE's default, which ends the process.
            rest = rest[reader.send(rest, getattr(_socket, "MSG_NOSIGNAL", 0)) :]
        except BlockingIOError:
            pass
        except OSError:
            rest = rest[:0]
        self._readers[reader] = rest, deadline
        if not rest or monotonic() > deadline:
            self._drop(reader)

    def _drop(self, reader: _socket.socket) -> None:
        del self._readers[reader]
        reader.close()


def _unpatched(module: str, name: str) -> Any:
    if (monkey := sys.modules.get("gevent.monkey")) is not None:
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)

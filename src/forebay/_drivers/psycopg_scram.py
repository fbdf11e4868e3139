"""Spares libpq the derivation of a login's SCRAM keys, which is most of the client's work in a connect.

From version 18 libpq takes ready keys. It shows the salt that they need only in its protocol trace, so a
login's first connects are traced. Keys are used once two connects have seen the same salt, since a pooler may
make one up each time, and never again after the server has refused them.
"""

import hashlib
import hmac
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import iscoroutinefunction
from threading import Lock
from typing import Any

import psycopg
from psycopg import errors, generators, pq, waiting
from psycopg._encodings import conninfo_encoding

from forebay._drivers.scram import derive_key

_SECRET = re.compile(r"password|scram_\w+_key")
_USABLE = pq.version() >= 180000 and hasattr(os, "memfd_create") and hasattr(waiting, "wait_connect")
_CHALLENGE = re.compile(rb"AuthenticationSASLContinue\s+'r=[^,]*,s=([\w+/=]+),i=(\d+)'")
_MOST_LOGINS = 256
_INTERVAL = 0.1
_MOST_TRACES = 1024  # psycopg never frees the C stream of a trace


class _TraceFile:
    """In memory, since a server may ask for the password itself.

    It is never closed: C flushes a failed connect's stream at exit, whoever has the descriptor by then.
    """

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._in_use, self._uses_left = Lock(), _MOST_TRACES
        self._descriptor: int | None = None

    @contextmanager
    def borrowed(self) -> Iterator[int | None]:
        """None if this connect must do without."""
        in_use = self._in_use
        if not (self._uses_left > 0 and in_use.acquire(blocking=False)):
            yield None
            return
        try:
            self._uses_left -= 1
            file = self._descriptor = self._descriptor or os.memfd_create("trace")
            try:
                yield file
            finally:
                os.ftruncate(file, os.lseek(file, 0, os.SEEK_SET))
        finally:
            in_use.release()


_trace_file = _TraceFile()
os.register_at_fork(after_in_child=_trace_file.start_afresh)


@dataclass(eq=False, repr=False)
class Keys:
    """What is known about one login's."""

    password: str
    arguments: dict[str, str] = field(default_factory=dict)  # for libpq
    learning: bool = True
    challenge: tuple[bytes, ...] | None = None

    def give_up(self) -> None:
        self.arguments, self.learning = {}, False

    def connect(self, connection_type: Any, dsn: str, arguments: dict[str, Any]) -> Any:
        if self.arguments or not self.learning:
            return connection_type.connect(dsn, **arguments, **self.arguments)
        return _tracing(connection_type, self._traced).connect(dsn, **arguments)

    @contextmanager
    def _traced(self, pgconn: Any) -> Iterator[None]:
        with _trace_file.borrowed() as file:
            if file is None:
                yield
                return
            pgconn.trace(file)
            try:
                yield
            finally:
                pgconn.untrace()
            found = _CHALLENGE.search(os.pread(file, os.fstat(file).st_size, 0))
        if found is None or self.challenge not in (None, found.groups()):
            self.give_up()
        elif self.challenge is None:
            self.challenge = found.groups()
        elif self.learning:
            salted = derive_key("sha256", self.password.encode(), b64decode(found[1]), int(found[2]))
            self.arguments = {
                name: b64encode(hmac.digest(salted, label, hashlib.sha256)).decode()
                for name, label in (("scram_client_key", b"Client Key"), ("scram_server_key", b"Server Key"))
            }


_logins: dict[object, Keys] = {}


def keys_of(server: str, user: str | None, password: str | None) -> Keys:
    # Beyond ASCII a password would need SASLprep. Of several hosts, one that refused the keys
    # would be passed over in silence.
    if not (_USABLE and password and password.isascii()) or "," in server:
        return Keys("", learning=False)
    keys = _logins.get(login := (server, user))
    if keys is None and len(_logins) >= _MOST_LOGINS:
        return Keys("", learning=False)
    if keys is None or keys.password != password:
        # A login that was seen to do without SCRAM, as one with tokens does, is not traced again.
        learning = keys is None or keys.learning or keys.challenge is not None
        keys = _logins[login] = Keys(password, learning=learning)
    return keys


class Info(psycopg.ConnectionInfo):
    """psycopg hides only the password from `dsn`, which error reporters record. A key is as good as one."""

    def get_parameters(self) -> dict[str, str]:
        return {name: value for name, value in super().get_parameters().items() if not _SECRET.search(name)}


def hide_secrets(error: psycopg.Error) -> None:
    if isinstance(error.pgconn, errors.FinishedPGconn):  # error reporters print its fields
        error.pgconn.password = b""
        error.pgconn.info = [item for item in error.pgconn.info if not _SECRET.search(item.keyword.decode())]


def _tracing(connection_type: Any, traced: Callable[[Any], Any]) -> Any:
    """A stand-in for the type, whose attempts to connect run inside `traced`."""

    def wait(pgconn: Any, conninfo: str, timeout: float, how: Any) -> Any:
        return how(pgconn, interval=_INTERVAL, timeout=timeout, encoding=conninfo_encoding(conninfo))

    def attempt(conninfo: str, *, timeout: float) -> Any:
        with traced(pgconn := generators.connect_start(conninfo)):
            wait(pgconn, conninfo, timeout, waiting.wait_connect)
        return connection_type(pgconn)

    async def attempt_async(conninfo: str, *, timeout: float) -> Any:
        with traced(pgconn := generators.connect_start(conninfo)):
            await wait(pgconn, conninfo, timeout, waiting.wait_connect_async)
        return connection_type(pgconn)

    chosen = attempt_async if iscoroutinefunction(connection_type.connect) else attempt
    return type("Tracing", (connection_type,), {"_connect_attempt": staticmethod(chosen)})

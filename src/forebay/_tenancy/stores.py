"""Small values that several processes share, in Redis or in a SQLite file.

Every call blocks, and any failure is `Unavailable`. Nothing is opened before the first call.
"""

from __future__ import annotations

import os
import threading
import time
from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakSet

from forebay._errors import ConfigError, Unavailable
from forebay._extras import how_to_install

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")

_THREADS = 8
_REST_AFTER_FAILURE = 1.0
_BUSY_TIMEOUT = 5.0
_FILE_MARK, _FILE_FORMAT = 0x66626179, 1
_SWAP = """
local found = redis.call('GET', KEYS[1])
if (found or '') == ARGV[1] then
    if ARGV[2] == '' then redis.call('DEL', KEYS[1])
    elseif ARGV[3] == '0' then redis.call('SET', KEYS[1], ARGV[2])
    else redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end
end
return found
"""


class PerProcess(Generic[T]):
    """A value that a forked child makes anew. The parent's is kept, so that no finalizer closes it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        return self._values[pid] if pid in self._values else self._values.setdefault(pid, self._make())


class Store(ABC):
    def __init__(self) -> None:
        self.threads = PerProcess(lambda: ThreadPoolExecutor(_THREADS, "forebay store"))

    @abstractmethod
    def read(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    @abstractmethod
    def swap(self, key: bytes, expected: bytes | None, value: bytes | None, ttl: float = 0) -> bytes | None:
        """Write `value` if the key holds `expected`, and return what it held. None stands for no value."""

    async def run(self, loop: AbstractEventLoop | None, function: Callable[..., T], *args: object) -> T:
        """Call something that blocks: in place, or for an event loop on one of a few threads."""
        if loop is None:
            return function(*args)
        return await loop.run_in_executor(self.threads.get(), function, *args)


def _redis() -> Any:
    try:
        import redis
    except ImportError as missing:
        raise ConfigError(f"Redis needs its client: {how_to_install('redis')}") from missing
    return redis


def connection_arguments(url: str, timeout: float) -> dict[str, Any]:
    """For the client's pools. Ours override the URL's, which may have been written for another program."""
    redis = _redis()
    return {
        **redis.connection.parse_url(url),
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": redis.retry.Retry(redis.backoff.NoBackoff(), 0),
        "protocol": 2,
        "decode_responses": False,
    }


class RedisStore(Store):
    def __init__(self, url: str, timeout: float) -> None:
        super().__init__()
        redis = _redis()

        def client() -> Any:
            own = {"max_connections": _THREADS, "timeout": 4 * timeout}
            connections = redis.BlockingConnectionPool(**connection_arguments(url, timeout) | own)
            return redis.Redis.from_pool(connections)

        self.failures = (redis.RedisError, OSError)
        self._clients = PerProcess(client)
        self._resting_until = 0.0
        try:
            self.own_connection()
        except (ValueError, TypeError, AttributeError):
            pass  # the error may quote the URL, so it must not become our context
        else:
            return
        raise ConfigError("the Redis URL cannot be read; write it as redis://, rediss:// or unix://")

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._client() as client:
            return list(client.mget(keys))

    def swap(self, key: bytes, expected: bytes | None, value: bytes | None, ttl: float = 0) -> bytes | None:
        with self._client() as client:
            found: bytes | None = client.eval(_SWAP, 1, key, expected or b"", value or b"", ceil(ttl * 1000))
            return found

    def delete_and_publish(self, key: bytes, channel: bytes, message: bytes) -> None:
        with self._client(insist=True) as client:
            client.pipeline().delete(key).publish(channel, message).execute()

    def is_resting(self) -> bool:
        return time.monotonic() < self._resting_until

    def own_connection(self) -> Any:
        """One that is not yet open, and that never reconnects unnoticed while it is read."""
        connections = self._clients.get().connection_pool
        return connections.connection_class(**connections.connection_kwargs)

    @contextmanager
    def _client(self, *, insist: bool = False) -> Iterator[Any]:
        """After a failure calls fail at once for a while, so that a silent server delays few of them."""
        if self.is_resting() and not insist:
            raise Unavailable("Redis failed a moment ago")
        try:
            yield self._clients.get()
        except self.failures as error:
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE
            raise Unavailable(f"Redis failed with {type(error).__name__}") from error


class FileStore(Store):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path).absolute()
        self._connections: dict[int, sqlite3.Connection] = {}  # by process id

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._connection() as conn:
            return [_value(conn, key) for key in keys]

    def swap(self, key: bytes, expected: bytes | None, value: bytes | None, ttl: float = 0) -> bytes | None:
        with self._connection() as conn, conn:
            conn.execute("BEGIN IMMEDIATE")
            now = time.time()
            conn.execute("DELETE FROM entry WHERE expires_at <= ?", (now,))
            found = _value(conn, key)
            if found == expected and value is None:
                conn.execute("DELETE FROM entry WHERE key = ?", (key,))
            elif found == expected:
                conn.execute("REPLACE INTO entry VALUES (?, ?, ?)", (key, value, now + ttl if ttl else None))
            return found

    def close(self) -> None:
        with _files_lock.get():
            if (conn := self._connections.pop(os.getpid(), None)) is not None:
                conn.close()

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        import sqlite3

        deadline = time.monotonic() + _BUSY_TIMEOUT
        try:
            with _files_lock.get():
                while os.getpid() not in self._connections:
                    conn = sqlite3.connect(
                        self.path, _BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
                    )
                    try:
                        self._prepare(conn)
                    except BaseException as error:
                        conn.close()
                        # A change of journal mode does not wait for other processes as statements do.
                        busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                        if not busy or time.monotonic() > deadline:
                            raise
                        time.sleep(0.005)
                    else:
                        self._connections[os.getpid()] = conn
                        _files.add(self)
                yield self._connections[os.getpid()]
        except sqlite3.Error as error:
            raise Unavailable(f"{self.path.name} cannot be used: {error}") from error

    def _prepare(self, conn: sqlite3.Connection) -> None:
        with conn:
            conn.execute("BEGIN IMMEDIATE")
            if conn.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                conn.execute(
                    "CREATE TABLE entry (key BLOB PRIMARY KEY, value BLOB, expires_at) WITHOUT ROWID"
                )
                conn.execute("CREATE INDEX expiry ON entry (expires_at) WHERE expires_at IS NOT NULL")
                conn.execute(f"PRAGMA application_id = {_FILE_MARK}")
                conn.execute(f"PRAGMA user_version = {_FILE_FORMAT}")
            mark, version = conn.execute(
                "SELECT * FROM pragma_application_id, pragma_user_version"
            ).fetchone()
        if mark != _FILE_MARK:
            raise ConfigError(f"{self.path.name} is another program's database; choose another file")
        if version != _FILE_FORMAT:
            raise ConfigError(f"{self.path.name} has format {version}, and this forebay reads {_FILE_FORMAT}")
        conn.execute("PRAGMA journal_mode = WAL")
        conn.execute("PRAGMA synchronous = NORMAL")


def namespace(kind: str, version: int, name: str) -> bytes:
    """The start of every key of one directory, index or fleet."""
    if not isinstance(name, str) or not name or not name.isprintable() or ":" in name:
        raise ConfigError(f"name is {name!r}; set it to some text without a colon, such as 'shop'")
    return f"forebay:{kind}:{version}:{name}:".encode()


def _value(conn: sqlite3.Connection, key: bytes) -> bytes | None:
    query = "SELECT value FROM entry WHERE key = ? AND (expires_at IS NULL OR expires_at > ?)"
    rows = conn.execute(query, (key, time.time())).fetchall()
    return rows[0][0] if rows else None


# A child that inherits an open SQLite file believes that it holds the parent's locks.
_files: WeakSet[FileStore] = WeakSet()
_files_lock = PerProcess(threading.RLock)


def _close_before_fork() -> None:
    _files_lock.get().acquire()
    for store in list(_files):
        store.close()


os.register_at_fork(before=_close_before_fork, after_in_parent=lambda: _files_lock.get().release())

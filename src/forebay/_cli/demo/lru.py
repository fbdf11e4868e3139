"""The design that forebay replaces: a small pool for each of the most recent tenants.

Closing a pool behaves as in psycopg_pool: its waiters fail, its idle connections close,
and those in use close when they come back.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable

from forebay._cli.demo.site import Connection, Contestant, Rows, Site

POOL_SIZE = 2
_ACQUIRE_TIMEOUT = 5.0


class LruError(Exception):
    """A failed request. The message is its cause, as the report shows it."""


class _TenantPool:
    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._changed = threading.Condition()
        self._idle: list[Connection] = []
        self._lent = 0
        self._closed = False

    def fetch(self, sql: str, param: int) -> Rows:
        with self._changed:
            if not self._changed.wait_for(lambda: self._closed or self._lent < POOL_SIZE, _ACQUIRE_TIMEOUT):
                raise LruError("timed out waiting for a connection")
            if self._closed:
                raise LruError("pool evicted while the request waited for it")
            self._lent += 1
            conn = self._idle.pop() if self._idle else None
        try:
            conn = conn or self._connect()
            return conn.fetch(sql, param)
        finally:
            with self._changed:
                self._lent -= 1
                if conn and not self._closed:
                    self._idle.append(conn)
                    conn = None
                self._changed.notify()
            if conn:
                conn.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            idle, self._idle = self._idle, []
            self._changed.notify_all()
        for conn in idle:
            conn.close()


class LruOfPools:
    def __init__(self, site: Site, window: int) -> None:
        self._site = site
        self._window = window
        self._lock = threading.Lock()
        self._pools: OrderedDict[str, _TenantPool] = OrderedDict()
        self._connects = 0
        # The design has no such limit. This one keeps it from filling the user's server.
        self._room = threading.Semaphore(site.room)

    def contestant(self) -> Contestant:
        return Contestant(self._fetch, lambda: self._connects, self._close)

    def _connect(self, tenant: str) -> Connection:
        if not self._room.acquire(blocking=False):
            raise LruError("stopped just short of the server's connection limit")
        try:
            conn = self._site.connect(tenant)
        except BaseException:
            self._room.release()
            raise
        with self._lock:
            self._connects += 1

        def close() -> None:
            conn.close()
            self._room.release()

        return Connection(conn.fetch, close)

    def _fetch(self, tenant: str, sql: str, param: int) -> Rows:
        with self._lock:
            if tenant not in self._pools:
                self._pools[tenant] = _TenantPool(lambda: self._connect(tenant))
            self._pools.move_to_end(tenant)
            pool = self._pools[tenant]
            full = len(self._pools) > self._window
            evicted = self._pools.popitem(last=False)[1] if full else None
        if evicted:
            evicted.close()
        return pool.fetch(sql, param)

    def _close(self) -> None:
        for pool in self._pools.values():
            pool.close()

"""An LRU of pools with the usual faults mended.

It never closes a pool in use, closes one pool before it opens the next, and lets all requests for
a tenant share one opening. So it keeps to window x size sockets and fails no request.
"""

import threading
from collections import OrderedDict


class _Entry:
    def __init__(self, event):
        self.admitted, self.ready = event(), event()
        self.pool = self.replaces = None
        self.users = 0


class Lru:
    def __init__(self, driver, url, window, size):
        self._driver, self._url, self._window, self._size = driver, url, window, size
        self._lock = threading.Lock()
        self._resident = OrderedDict()
        self._waiting = OrderedDict()

    async def request(self, tenant):
        with self._lock:
            is_first = tenant not in self._resident and tenant not in self._waiting
            if is_first:
                self._waiting[tenant] = _Entry(self._driver.event)
            entry = self._resident.get(tenant) or self._waiting[tenant]
            entry.users += 1
            self._admit()
        try:
            await (self._open(tenant, entry) if is_first else entry.ready.wait())
            await self._driver.serve(self._driver.lease(entry.pool), tenant)
        finally:
            with self._lock:
                entry.users -= 1
                if tenant in self._resident:
                    self._resident.move_to_end(tenant)
                self._admit()

    async def close(self):
        for entry in self._resident.values():
            if entry.pool is not None:
                await self._driver.close(entry.pool)

    async def _open(self, tenant, entry):
        try:
            await entry.admitted.wait()
            if entry.replaces is not None:
                await self._driver.close(entry.replaces)
                entry.replaces = None
            entry.pool = await self._driver.open_for_lru(self._url.format(tenant=tenant), self._size)
        finally:
            entry.ready.set()

    def _admit(self):
        while self._waiting:
            evicted = None
            if len(self._resident) == self._window:
                unused = next((name for name, entry in self._resident.items() if not entry.users), None)
                if unused is None:
                    return
                evicted = self._resident.pop(unused).pool
            tenant, entry = self._waiting.popitem(last=False)
            self._resident[tenant] = entry
            entry.replaces = evicted
            entry.admitted.set()

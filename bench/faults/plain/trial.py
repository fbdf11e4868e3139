"""One run: a pool of a random shape, its clients, and a diagnosis during the load and another just after."""

import asyncio
import contextlib
import inspect
import random
import threading
import time

import forebay
from bench.faults.plain import handlers

TENANTS = [f"t{number}" for number in range(24)]


class Trial:
    def __init__(self, places, seed):
        self.places = places
        self.random = draw = random.Random(seed)
        self.threads = draw.random() < 0.5
        self.driver = draw.choice(["psycopg", "sqlite"] if self.threads else ["psycopg", "asyncpg", "sqlite"])
        self.size = draw.choice([2, 3, 4, 5, 8])
        self.seconds = draw.choice([1.0, 1.5, 2.0, 3.0])
        self.timeout = draw.choice([5, 5, 1, 0.3])
        self.tenants = TENANTS[: min(self.size, 3)] if draw.random() < 0.5 else [None]
        self.app = handlers.Threads() if self.threads else handlers.Tasks()
        self.stop = threading.Event() if self.threads else asyncio.Event()
        self.pool = None
        self.culprit = None  # the handler whose line the finding must name
        self.blamed = None  # the tenant that it must name
        self.looks_like_after = None  # a code with the same evidence, once the load has ended
        self._clients = []

    def __str__(self):
        runtime = "threads" if self.threads else "asyncio"
        tenants = len(self.tenants) if self.tenants[0] else 0
        return f"{runtime} {self.driver} N={self.size} {self.seconds} s timeout={self.timeout} {tenants=}"

    def needs_server(self):
        if self.driver == "sqlite":
            self.driver = "psycopg"

    def url(self, database=None, **where):
        database = database or ("{tenant}" if self.tenants[0] else TENANTS[0])
        return self.places.url(self.driver, database, **where)

    def open(self, url=None, **settings):
        url = url or self.url()
        extra = handlers.options(url) if isinstance(url, str) else {}
        self.pool = self.app.Pool(
            url, max_connections=self.size, acquire_timeout=self.timeout, **extra, **settings
        )
        return self.pool

    def tenant(self):
        return self.random.choice(self.tenants)

    def clients(self, count, request, *, pause=0.0, after=0.0, times=None):
        """`count` clients that each call `request` again and again, `pause` apart on average."""
        self._clients += [(request, pause, after, times)] * count

    def visitors(self, count=2, pause=0.03):
        self.clients(count, lambda: self.app.quick(self.pool, self.tenant()), pause=pause)

    def run(self):
        """The findings during the load, and those just after it."""
        return self._on_threads() if self.threads else asyncio.run(self._on_tasks())

    def is_right(self, findings, codes):
        if not findings or (finding := findings[0]).code not in codes:
            return False
        if self.blamed and finding.tenant != self.blamed:
            return False
        if self.culprit is None:
            return True
        source, first = inspect.getsourcelines(self.culprit)
        path, _, line = (finding.site or ":0").rpartition(":")
        return path.endswith("handlers.py") and first <= int(line) < first + len(source)

    def _pauses(self, pause, after, times):
        yield after
        done = 1
        while done != times:
            done += 1
            yield pause * self.random.uniform(0.5, 1.5)

    def _diagnose(self):
        return (self.pool or self.app.kept[-1]).diagnose()

    def _on_threads(self):
        def client(request, *timing):
            for pause in self._pauses(*timing):
                if self.stop.wait(pause):
                    return
                with contextlib.suppress(forebay.Error):
                    request()

        threads = [threading.Thread(target=client, args=each) for each in self._clients]
        for thread in threads:
            thread.start()
        time.sleep(self.seconds)
        during = self._diagnose()
        self.stop.set()
        for thread in threads:
            thread.join()
        after = self._diagnose()
        (self.pool or self.app.kept[-1]).close(timeout=0)
        return during, after

    async def _on_tasks(self):
        async def client(request, *timing):
            for pause in self._pauses(*timing):
                await asyncio.sleep(pause)
                if self.stop.is_set():
                    return
                with contextlib.suppress(forebay.Error):
                    await request()

        tasks = asyncio.gather(*(client(*each) for each in self._clients))
        await asyncio.sleep(self.seconds)
        during = self._diagnose()
        self.stop.set()
        await tasks
        after = self._diagnose()
        await (self.pool or self.app.kept[-1]).close(timeout=0)
        return during, after

"""One run: a pool, its callers, and the finding that they should lead to."""

import asyncio
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import psycopg

import forebay
from bench.faults import application

ROLE = "diagnosed"
TENANTS = [f"t{number}" for number in range(40)]
_runs = itertools.count()


def prepare(server):
    """A database for each tenant. The first is also the one that pools without tenants use."""
    server.create_role(ROLE)
    server.create_databases([f"{ROLE}_{tenant}" for tenant in TENANTS], owner=ROLE)


@dataclass(frozen=True)
class Expected:
    code: str
    site: str | None = None  # this and the next are marks in `application`
    line: str | None = None
    tenant: str | None = None
    after: float = 1.5  # seconds until the fault is plain


class Rig(AsyncExitStack):
    def __init__(self, server, seed, asynchronous):
        super().__init__()
        self.server, self.asynchronous = server, asynchronous
        self.random = random.Random(seed)
        self._callers = []
        self._stopping = False
        self._threads = ThreadPoolExecutor(600)

    def url(self, tenant=TENANTS[0], **more):
        return self.server.url(f"{ROLE}_{tenant}", user=ROLE, **more) + "?sslmode=disable"

    def size(self, least=2, most=12):
        return self.random.randint(least, most)

    def between(self, least, most):
        """Evenly over the orders of magnitude."""
        return least * (most / least) ** self.random.random()

    def open(self, size, source=None, **settings):
        settings = {
            "acquire_timeout": self.random.choice([0.3, 1, 5]),
            "name": f"run {next(_runs)}",
            **settings,
        }
        kind, code = (
            (forebay.AsyncPool, application.Tasks)
            if self.asynchronous
            else (forebay.Pool, application.Threads)
        )
        self.pool = kind(source or self.url(), max_connections=size, **settings)
        self.app = code(self.pool)
        self.push_async_callback(self._close)
        return self.app

    def diagnose(self):
        return getattr(self.app, "latest", self.pool).diagnose()

    def is_right(self, findings, expected):
        def line(mark):
            return application.line(mark, self.asynchronous)

        first = findings[0] if findings else None
        return (
            first is not None
            and first.code == expected.code
            and (expected.site is None or first.site == line(expected.site))
            and (expected.line is None or first.line == line(expected.line))
            and (expected.tenant is None or first.tenant == expected.tenant)
        )

    async def call(self, function, *args):
        with suppress(forebay.Error, psycopg.DatabaseError):
            if self.asynchronous:
                await function(*args)
            else:
                await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    def start(self, work):
        self._callers.append(asyncio.create_task(work))

    def loop(self, count, request, pause=0.0):
        """Callers that each ask again once answered. `request()` gives a function and its arguments."""

        async def caller():
            while not self._stopping:
                await self.call(*request())
                await asyncio.sleep(self.random.uniform(0, 2 * pause))

        for _ in range(count):
            self.start(caller())

    def arrive(self, per_second, request):
        """Requests that come at random, however the earlier ones fare."""

        async def arrivals():
            due = asyncio.get_running_loop().time()
            while not self._stopping:
                due += self.random.expovariate(per_second)
                await asyncio.sleep(due - asyncio.get_running_loop().time())
                self.start(self.call(*request()))

        self.start(arrivals())

    async def _close(self):
        self._stopping = True
        await (self.pool.close(0) if self.asynchronous else asyncio.to_thread(self.pool.close, 0))
        for caller in self._callers:
            caller.cancel()
        results = await asyncio.gather(*self._callers, return_exceptions=True)
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise errors[0]

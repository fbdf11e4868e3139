"""Each driver's own pool and one indexed read, behind one interface.

The blocking driver's methods are coroutines that never suspend. `drive` runs one on a thread, so
that a workload is written once for both kinds.
"""

import asyncio
import random
import threading
from urllib.parse import urlsplit

import asyncmy
import asyncpg
import psycopg_pool

import forebay
from bench.lab import ITEMS

# Each read is by primary key, and its first column shows whose data it came from.
BY_DATABASE = "select current_database(), name from items where id = %s"
BY_SCHEMA = "select name from items where id = %s"


class WrongTenant(Exception):
    """An answer came from another tenant's data. This ends a benchmark."""


async def no_reset(conn):
    """A pool for one tenant has nothing to hide from its next borrower."""


class _BlockingEvent:
    def __init__(self):
        self._event = threading.Event()
        self.set = self._event.set

    async def wait(self):
        self._event.wait()


class Driver:
    threads = False
    event = asyncio.Event

    def __init__(self, sql=BY_DATABASE, statements=1):
        self.sql = sql
        self.statements = statements

    async def read(self, conn, tenant):
        for _ in range(self.statements):
            row = await self._fetch(conn, random.randrange(ITEMS))
            if row[0] != tenant:
                raise WrongTenant(f"{tenant} read a row of {row[0]}")

    def forebay(self, url, **settings):
        return forebay.AsyncPool(url, options=self.options, **settings)

    async def serve(self, lease, tenant):
        async with lease as conn:
            await self.read(conn, tenant)

    def lease(self, pool):
        return pool.acquire()

    async def close(self, pool):
        await pool.close()


class Asyncpg(Driver):
    def __init__(self, sql=BY_DATABASE, statements=1):
        super().__init__(sql.replace("%s", "$1"), statements)

    def _fetch(self, conn, item):
        return conn.fetchrow(self.sql, item)

    def forebay(self, url, **settings):
        return forebay.AsyncPool(url.replace("postgresql", "postgresql+asyncpg", 1), **settings)

    async def open(self, url, size, *, warm=True, **options):
        return await asyncpg.create_pool(url, min_size=size if warm else 0, max_size=size, **options)

    def open_for_lru(self, url, size):
        return self.open(url, size, warm=False, reset=no_reset)


class _Psycopg(Driver):
    @property
    def options(self):
        return {"autocommit": True}

    def lease(self, pool):
        return pool.connection()


class AsyncPsycopg(_Psycopg):
    async def _fetch(self, conn, item):
        return await (await conn.execute(self.sql, (item,))).fetchone()

    async def open(self, url, size):
        pool = psycopg_pool.AsyncConnectionPool(url, min_size=size, kwargs=self.options, open=False)
        await pool.open(wait=True)
        return pool


class Psycopg(_Psycopg):
    threads = True
    event = _BlockingEvent

    async def _fetch(self, conn, item):
        return conn.execute(self.sql, (item,)).fetchone()

    def forebay(self, url, **settings):
        return forebay.Pool(url, options=self.options, **settings)

    async def serve(self, lease, tenant):
        with lease as conn:
            await self.read(conn, tenant)

    async def open(self, url, size):
        pool = psycopg_pool.ConnectionPool(url, min_size=size, kwargs=self.options, open=True)
        pool.wait()
        return pool

    async def open_for_lru(self, url, size):
        return psycopg_pool.ConnectionPool(
            url, min_size=0, max_size=size, num_workers=1, kwargs=self.options, open=True
        )

    async def close(self, pool):
        pool.close()


class Asyncmy(Driver):
    """`tls` is one SSLContext for all connections: building one costs more than a connect."""

    def __init__(self, tls):
        super().__init__(BY_DATABASE.replace("current_database", "database"))
        self.options = {"autocommit": True, "ssl": tls}

    async def _fetch(self, conn, item):
        async with conn.cursor() as cursor:
            await cursor.execute(self.sql, (item,))
            return await cursor.fetchone()

    async def open_for_lru(self, url, size):
        parts = urlsplit(url)
        return await asyncmy.create_pool(
            minsize=0,
            maxsize=size,
            host=parts.hostname,
            port=parts.port,
            user=parts.username,
            password=parts.password,
            database=parts.path[1:],
            **self.options,
        )

    async def close(self, pool):
        if isinstance(pool, forebay.AsyncPool):
            await pool.close()
        else:
            pool.close()
            await pool.wait_closed()

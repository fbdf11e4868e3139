"""An application, once for threads and once for asyncio. Each handler is its own call site."""

import asyncio
import time

import forebay

_SLEEP = "select pg_sleep({})"


def _prepare_sqlite(conn):
    return conn.create_function("pg_sleep", 1, time.sleep)


def options(url):
    """Gives SQLite a statement that takes a stated time."""
    return {"on_connect": _prepare_sqlite} if url.startswith("sqlite") else {}


class Threads:
    Pool = forebay.Pool

    def __init__(self):
        self.kept = []

    def quick(self, pool, tenant, seconds=0.0):
        with pool.connection(tenant) as conn:
            conn.execute(_SLEEP.format(seconds))

    def report(self, pool, tenant, seconds, lane=None):
        with pool.connection(tenant, lane=lane) as conn:
            conn.execute(_SLEEP.format(seconds))

    def pay(self, pool, tenant, seconds):
        with pool.connection(tenant) as conn:
            conn.execute("select 1")
            time.sleep(seconds)

    def leak(self, pool, tenant):
        lease = pool.connection(tenant)
        lease.__enter__().execute("select 1")
        self.kept.append(lease)

    def drop(self, pool, tenant):
        pool.connection(tenant).__enter__().execute("select 1")

    def nest(self, pool, tenant, seconds):
        with pool.connection(tenant) as conn:
            conn.execute(_SLEEP.format(seconds))
            with pool.connection(tenant) as inner:
                inner.execute("select 1")

    def linger(self, pool, tenant, stop):
        with pool.transaction(tenant) as conn:
            conn.execute("insert into notes values (1)")
            stop.wait()

    def search(self, pool, tenants):
        for tenant in tenants:
            with pool.connection(tenant) as conn:
                conn.execute("select 1")

    def build(self, url, tenant, close):
        pool = self.Pool(url)
        with pool.connection(tenant) as conn:
            conn.execute("select 1")
        if close:
            pool.close()
        self.kept[:] = [pool]


class Tasks:
    Pool = forebay.AsyncPool

    def __init__(self):
        self.kept = []

    async def quick(self, pool, tenant, seconds=0.0):
        async with pool.connection(tenant) as conn:
            await conn.execute(_SLEEP.format(seconds))

    async def report(self, pool, tenant, seconds, lane=None):
        async with pool.connection(tenant, lane=lane) as conn:
            await conn.execute(_SLEEP.format(seconds))

    async def pay(self, pool, tenant, seconds):
        async with pool.connection(tenant) as conn:
            await conn.execute("select 1")
            await asyncio.sleep(seconds)

    async def leak(self, pool, tenant):
        lease = pool.connection(tenant)
        await (await lease.__aenter__()).execute("select 1")
        self.kept.append(lease)

    async def drop(self, pool, tenant):
        await (await pool.connection(tenant).__aenter__()).execute("select 1")

    async def nest(self, pool, tenant, seconds):
        async with pool.connection(tenant) as conn:
            await conn.execute(_SLEEP.format(seconds))
            async with pool.connection(tenant) as inner:
                await inner.execute("select 1")

    async def linger(self, pool, tenant, stop):
        async with pool.transaction(tenant) as conn:
            await conn.execute("insert into notes values (1)")
            await stop.wait()

    async def search(self, pool, tenants):
        for tenant in tenants:
            async with pool.connection(tenant) as conn:
                await conn.execute("select 1")

    async def build(self, url, tenant, close):
        pool = self.Pool(url)
        async with pool.connection(tenant) as conn:
            await conn.execute("select 1")
        if close:
            await pool.close()
        self.kept[:] = [pool]

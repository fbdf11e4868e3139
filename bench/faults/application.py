"""The code that the scenarios run, for threads and for asyncio. A comment marks each line to be blamed."""

import asyncio
import time
from pathlib import Path

import forebay

SLEEP = "select pg_sleep(%s)"


def line(mark, asynchronous):
    lines = Path(__file__).read_text().splitlines()
    found = [number for number, text in enumerate(lines, 1) if text.endswith(f"# {mark}")]
    return f"faults/application.py:{found[asynchronous]}"


class Threads:
    def __init__(self, pool):
        self.pool, self.kept = pool, []

    def browse(self, tenant=None, seconds=0.0):
        self.pool.execute(SLEEP, [seconds], tenant=tenant)

    def report(self, tenant, seconds):
        with self.pool.connection(tenant) as conn:  # report
            conn.execute(SLEEP, [seconds])

    def job(self, tenant, seconds, lane=None):
        self.pool.execute(SLEEP, [seconds], tenant=tenant, lane=lane)  # job

    def pay(self, seconds):
        with self.pool.transaction() as conn:  # pay
            conn.execute("select 1")
            time.sleep(seconds)  # outside

    def nest(self, seconds):
        with self.pool.connection() as conn:  # outer
            conn.execute(SLEEP, [seconds])
            self.pool.execute("select 1")  # inner

    def forget(self, loses, keeps):
        lease = self.pool.connection()  # forget
        conn = lease.__enter__()
        conn.execute("select 1")
        if not loses:
            lease.__exit__(None, None, None)
        elif keeps:
            self.kept.append(conn)

    def search(self, tenants):
        for tenant in tenants:
            self.pool.fetchone("select 1", tenant=tenant)  # search

    def rebuild(self, url):
        with forebay.Pool(url, name=self.pool.name + " again") as pool:  # rebuild
            pool.execute("select 1")
        self.latest = pool


class Tasks:
    def __init__(self, pool):
        self.pool, self.kept = pool, []

    async def browse(self, tenant=None, seconds=0.0):
        await self.pool.execute(SLEEP, [seconds], tenant=tenant)

    async def report(self, tenant, seconds):
        async with self.pool.connection(tenant) as conn:  # report
            await conn.execute(SLEEP, [seconds])

    async def job(self, tenant, seconds, lane=None):
        await self.pool.execute(SLEEP, [seconds], tenant=tenant, lane=lane)  # job

    async def pay(self, seconds):
        async with self.pool.transaction() as conn:  # pay
            await conn.execute("select 1")
            await asyncio.sleep(seconds)  # outside

    async def nest(self, seconds):
        async with self.pool.connection() as conn:  # outer
            await conn.execute(SLEEP, [seconds])
            await self.pool.execute("select 1")  # inner

    async def forget(self, loses, keeps):
        lease = self.pool.connection()  # forget
        conn = await lease.__aenter__()
        await conn.execute("select 1")
        if not loses:
            await lease.__aexit__(None, None, None)
        elif keeps:
            self.kept.append(conn)

    async def search(self, tenants):
        for tenant in tenants:
            await self.pool.fetchone("select 1", tenant=tenant)  # search

    async def rebuild(self, url):
        async with forebay.AsyncPool(url, name=self.pool.name + " again") as pool:  # rebuild
            await pool.execute("select 1")
        self.latest = pool

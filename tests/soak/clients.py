"""Requests that read, write, fail, get cancelled and leave state behind."""

import asyncio
import contextlib
import inspect
import itertools
import traceback
from collections import Counter, defaultdict

import asyncpg
import psycopg

import forebay
from forebay._pool.runtime import drive

READ = (
    "SELECT tenant, coalesce(current_setting('app.leftover', true), ''), current_setting('work_mem') "
    "FROM ledger LIMIT 3"
)
STATE = [
    "SET search_path = {other}",
    "SELECT set_config('search_path', '{other}', false)",
    "CREATE TEMP TABLE ledger AS SELECT 'intruder' AS tenant, '' AS id",
    "SET app.leftover = 'behind'",
    "SET work_mem = '7MB'",
    "PREPARE left_behind AS SELECT 1",
    "DECLARE left_behind CURSOR WITH HOLD FOR SELECT 1",
]
# What a kill or a restart may bring. Anything else is a problem.
LOST_SESSION = (
    forebay.Unavailable,
    forebay.AcquireTimeout,
    psycopg.OperationalError,
    asyncpg.PostgresConnectionError,
    asyncpg.AdminShutdownError,
    asyncpg.CrashShutdownError,
    ConnectionError,
)


class Undo(Exception):
    pass


class Interrupt(BaseException):
    pass


class Journal:
    """On disk, so that it takes no memory and forked children can add to it."""

    def __init__(self, path):
        self._path = path
        self._file = path.open("ab", buffering=0)

    def write(self, kind, text):
        self._file.write(f"{kind} {text}\n".encode())

    def read(self):
        self._file.close()
        entries = defaultdict(list)
        for line in self._path.read_text().splitlines():
            kind, _, text = line.partition(" ")
            entries[kind].append(text)
        return entries


async def done(result):
    return await result if inspect.isawaitable(result) else result


@contextlib.asynccontextmanager
async def awaitable(lease):
    with lease as conn:
        yield conn


def held(lease):
    return lease if hasattr(lease, "__aenter__") else awaitable(lease)


class Clients:
    def __init__(self, pools, tenants, journal, chance):
        self.going = True
        self.counts = Counter()
        self._pools, self._tenants, self._journal, self._chance = pools, tenants, journal, chance
        self._zipf = list(itertools.accumulate(1 / rank for rank in range(1, len(tenants) + 1)))

    def on_thread(self, requests=None):
        for _ in self._turns(requests):
            drive(self._request(self._pools["threads"]))

    async def on_loop(self, tasks, requests=None):
        async def client(pool):
            for _ in self._turns(requests):
                patience = 10 ** self._chance.uniform(-4, -1) if self._chance.random() < 0.15 else None
                try:
                    async with asyncio.timeout(patience):
                        await self._request(pool)
                except TimeoutError:
                    self.counts["cancellations"] += 1

        await asyncio.gather(*(client(self._pools[name]) for name in ("psycopg", "asyncpg") * tasks))

    def _turns(self, requests):
        return itertools.takewhile(lambda _: self.going, itertools.islice(itertools.count(), requests))

    async def _request(self, pool):
        (tenant,) = self._chance.choices(self._tenants, cum_weights=self._zipf)
        (action,) = self._chance.choices([self._read, self._write, self._leave_state], [5, 3, 2])
        try:
            await action(pool, tenant)
            self.counts[action.__name__.strip("_").replace("_", " ") + " requests"] += 1
        except (Undo, Interrupt):
            pass
        except Exception as error:
            if isinstance(error, LOST_SESSION) or _is_asyncpg_on_a_lost_session(error):
                self.counts[f"failed with {type(error).__name__}"] += 1
            else:
                self._journal.write("problem", repr(traceback.format_exc()))

    async def _read(self, pool, tenant):
        rows = {tuple(row) for row in await done(pool.fetchall(READ, tenant=tenant))}
        if rows != {(tenant, "", "4MB")}:
            self._journal.write("problem", f"{tenant} read {rows}")

    async def _write(self, pool, tenant):
        write, outcome = f"{self._chance.getrandbits(64):016x}", "undone"
        insert, roll = f"INSERT INTO ledger VALUES ('{tenant}', '{write}')", self._chance.random()
        try:
            if roll > 0.7:
                outcome = "doubtful"
                await done(pool.execute(insert, tenant=tenant))
            else:
                async with held(pool.transaction(tenant)) as conn:
                    await done(conn.execute(insert))
                    if roll < 0.1:
                        raise Interrupt if roll < 0.02 else Undo
                    outcome = "doubtful"
            outcome = "acknowledged"
        finally:
            self._journal.write(outcome, write)

    async def _leave_state(self, pool, tenant):
        other = self._tenants[self._tenants.index(tenant) - 5]  # in the same database
        async with held(pool.connection(tenant)) as conn:
            await done(conn.execute(self._chance.choice(STATE).format(other=other)))
            if self._chance.random() < 0.2:
                raise Undo


def _is_asyncpg_on_a_lost_session(error):
    closed = isinstance(error, asyncpg.InterfaceError) and "connection is closed" in str(error)
    # It takes a server's last words for the start of a reply.
    return closed or (isinstance(error, asyncpg.InternalClientError) and "another operation" in str(error))

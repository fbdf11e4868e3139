"""A thousand tenants on real PostgreSQL, under every fault at once. Run it with `python -m tests.soak`."""

import asyncio
import gc
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import forebay
import testbed
from tests.soak import audit
from tests.soak.clients import Clients, Journal

BUDGET = 6  # about one for each database, so that sockets keep moving between them
DATABASES = [f"shard_{number}" for number in range(5)]
HOMES = {f"t{number}": DATABASES[number % len(DATABASES)] for number in range(1000)}
POOLS = {
    "threads": (forebay.Pool, "psycopg"),
    "psycopg": (forebay.AsyncPool, "psycopg"),
    "asyncpg": (forebay.AsyncPool, "asyncpg"),
}
# How much each may grow from a third of the way through until the end.
ALLOWED_GROWTH = {"Python blocks": 15_000, "peak KiB": 20_000, "descriptors": 8, "threads": 0}


def soak(seconds, seed, say=print):
    """Returns what went wrong, and counts of what was done."""
    with (
        testbed.Postgres(settings={"synchronous_commit": "on"}) as server,
        tempfile.TemporaryDirectory() as directory,
    ):
        audit.create_tenants(server, HOMES)
        run = Run(server, Journal(Path(directory) / "journal"), random.Random(seed))
        try:
            run.traffic(seconds / 3)
            run.visit_every_tenant()  # fills the caches, which are bounded
            before = run.footprint()
            say(f"after a third: {before}")
            run.traffic(seconds * 2 / 3)
            after = run.footprint()
            say(f"at the end: {after}")
            run.problems += [
                f"{name} grew from {before[name]} to {after[name]}"
                for name, allowed in ALLOWED_GROWTH.items()
                if after[name] - before[name] > allowed
            ]
        finally:
            run.close()
        entries = run.journal.read()
        problems = run.problems + entries["problem"] + audit.check_writes(server, HOMES, entries)
        if overshoots := server.log_text().count("too many connections for role"):
            problems.append(f"the server refused {overshoots} connections above the budget")
        run.counts.update({kind: len(entries[kind]) for kind in ("acknowledged", "undone", "doubtful")})
        return problems, run.counts


class Run:
    def __init__(self, server, journal, chance):
        self.server, self.journal, self.chance = server, journal, chance
        self.problems, self.counts = [], Counter()
        self._pid = os.getpid()
        self._faults = []
        for name in POOLS:
            # The server itself refuses, and logs, any socket above the budget.
            server.create_role(name, connection_limit=BUDGET)
        self.pools = {name: self._build(name) for name in POOLS}
        self._loop = asyncio.new_event_loop()
        self._loop_thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._loop_thread.start()

    def _build(self, name):
        kind, driver = POOLS[name]

        def lookup(tenant):
            user = name if os.getpid() == self._pid else "app"  # a child has a budget of its own
            url = self.server.url(HOMES[tenant], user, f"postgresql+{driver}")
            return forebay.Target(url, schema=tenant)

        return kind(lookup, max_connections=BUDGET, max_lifetime=20, lookup_ttl=30)

    def _on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _clients(self):
        return Clients(self.pools, list(HOMES), self.journal, random.Random(self.chance.random()))

    def traffic(self, seconds):
        clients = self._clients()
        threads = [threading.Thread(target=clients.on_thread, daemon=True) for _ in range(8)]
        for thread in threads:
            thread.start()
        tasks = self._on_loop(clients.on_loop(12))
        end = time.monotonic() + seconds
        try:
            while time.monotonic() < end:
                time.sleep(self.chance.uniform(0.3, 0.9))
                if not self._faults:
                    self._faults = [
                        self._kill,
                        self._kill,
                        self._fork,
                        self._fork,
                        self._drain,
                        self._restart,
                    ]
                    self.chance.shuffle(self._faults)
                fault = self._faults.pop()
                fault()
                self.counts[fault.__name__.strip("_") + "s"] += 1
        finally:
            clients.going = False
        for thread in threads:
            thread.join(30)
        if any(thread.is_alive() for thread in threads):
            self.problems.append("a thread is stuck")
        tasks.result(30)
        self.counts += clients.counts

    def _kill(self):
        self.server.kill_sessions(self.chance.choice(list(POOLS)))

    def _restart(self):
        self.server.restart(crash=self.chance.random() < 0.5)

    def _drain(self):
        self.pools["threads"].drain("t0").resume()

    def _fork(self):
        clients = self._clients()
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                clients.on_thread(requests=10)
                asyncio.run(clients.on_loop(1, requests=10))
                self.pools["threads"].close()
            except BaseException:
                self.journal.write("problem", f"in a child: {traceback.format_exc()!r}")
            finally:
                os._exit(0)
        if status := os.waitpid(pid, 0)[1]:
            self.problems.append(f"a child ended with status {status}")

    def visit_every_tenant(self):
        async def visit(pool):
            for tenant in tenants:
                await pool.fetchone("SELECT 1", tenant=tenant)

        tenants = sorted(HOMES, key=HOMES.get)
        visits = [self._on_loop(visit(self.pools[name])) for name in ("psycopg", "asyncpg")]
        for tenant in tenants:
            self.pools["threads"].fetchone("SELECT 1", tenant=tenant)
        for each in visits:
            each.result()

    def footprint(self):
        """With traffic stopped. Borrows each whole budget first, which fails if a slot has been lost."""
        tenants = list(HOMES)[:BUDGET]
        for name, pool in self.pools.items():
            try:
                self._on_loop(audit.borrow_at_once(pool, tenants)).result()
            except forebay.Error as error:
                self.problems.append(f"the {name} pool has lost a slot: {error}")
            if (stats := pool.stats()).in_use or stats.waiting or stats.abandoned:
                self.problems.append(f"the {name} pool is not at rest: {stats}")
        gc.collect()
        return {
            "Python blocks": sys.getallocatedblocks(),
            "peak KiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            // (1024 if sys.platform == "darwin" else 1),
            "descriptors": len(list(Path("/dev/fd").iterdir())),
            "threads": sum(thread.name == "forebay janitor" for thread in threading.enumerate()),
        }

    def close(self):
        for name, pool in self.pools.items():
            self.counts["connects"] += pool.stats().connects
            if isinstance(pool, forebay.Pool):
                pool.close()
            else:
                self._on_loop(pool.close()).result()
            if left := self.server.sessions(user=name):
                self.problems.append(f"the {name} pool left {left} sessions on the server")
        self._on_loop(self._loop.shutdown_asyncgens()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._loop_thread.join()
        self._loop.close()

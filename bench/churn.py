"""More tenant databases than sockets: the highest rate with 99% done within 1 s and no error."""

import ssl
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import testbed
from bench.contestants import connect_per_request, forebay_pool, lru_of_pools, pgbouncer
from bench.drivers import Asyncmy, Asyncpg, Psycopg
from bench.latency import route
from bench.open_loop import PRECISION, THREADS, highest_rate, run_trial
from bench.report import Target, at_least, compare, note, number
from forebay._cli.traffic import tenant_names, zipf

BUDGET = 30
AHEAD = at_least(1.01)


def skewed(tenants, rng, exponent=1.0):
    picks = zipf(tenants, rng, exponent)
    return lambda due: next(picks)


def moving(tenants, rng):
    """Zipf 1.0, with the ten hottest ranks passing to other tenants every second."""
    ranks = zipf(range(len(tenants)), rng)
    return lambda due: tenants[(next(ranks) + 10 * int(due)) % len(tenants)]


@dataclass(frozen=True)
class Workload:
    title: str
    target: Target = AHEAD
    tenants: int = 163
    traffic: Callable = skewed
    driver: type = Asyncpg
    statements: int = 1
    latency: float = 0
    seconds: float = 2.5
    # Where the searches begin. A poor guess costs trials and changes no result.
    forebay_start: float = 1800
    peer_start: float = 750
    lru_sizes: tuple = (2, 1)
    pgbouncer_sizes: tuple = (1,)
    # Otherwise a peer that fails just above the best peer's rate is not searched further.
    search_every_peer: bool = False

    async def __call__(self, lab):
        tenants = tenant_names(self.tenants)
        with ExitStack() as stack:
            setup = self._on_mysql if self.driver is Asyncmy else self._on_postgres
            server, contestants = setup(lab, tenants, stack)
            return [await self._race(lab, server, tenants, lab.chosen(contestants))]

    def _pools(self, driver, url):
        return {
            "forebay": {"": partial(forebay_pool, driver, url, BUDGET)},
            "LRU": {
                f"{BUDGET // size} pools of {size}": partial(lru_of_pools, driver, url, BUDGET // size, size)
                for size in self.lru_sizes
            },
        }

    def _on_postgres(self, lab, tenants, stack):
        lab.databases(tenants)
        driver = self.driver(statements=self.statements)
        url = lab.postgres.plain_url("{tenant}", stack.enter_context(route(self.latency, lab.postgres)))
        contestants = self._pools(driver, url)
        if not driver.threads:
            contestants["PgBouncer"] = {
                f"pool size {size}": partial(pgbouncer, driver, lab, tenants, BUDGET, size, self.latency)
                for size in self.pgbouncer_sizes
            }
            contestants["connect per request"] = {"": partial(connect_per_request, driver, url, BUDGET)}
        return lab.postgres, contestants

    def _on_mysql(self, lab, tenants, stack):
        server, counts = stack.enter_context(lab.mysql(tenants))
        driver = Asyncmy(ssl.create_default_context(cafile=server.ca_file))
        return counts, self._pools(driver, server.url("{tenant}"))

    async def _race(self, lab, server, tenants, contestants):
        async def attempt(label, request, rate):
            trial = await run_trial(
                request,
                server,
                partial(self.traffic, tenants),
                rate,
                lab.seconds or self.seconds,
                threads=self.driver.threads,
                abort=not lab.rate,
            )
            note(f"   {label:24}{trial}")
            return trial

        starts = {"forebay": self.forebay_start, "connect per request": 280}
        rates, remarks, unranked = {}, {}, {}
        for name, variants in contestants.items():
            for variant, contestant in variants.items():
                best_peer = max((rate for peer, rate in rates.items() if peer != "forebay"), default=0)
                to_beat = rates.get(name, 0) if self.search_every_peer or name == "forebay" else best_peer
                start = to_beat * PRECISION or starts.get(name, self.peer_start)
                testbed.eventually(lambda: server.sessions() == 0)
                async with contestant() as request:
                    attempt_at = partial(attempt, f"{name} {variant}", request)
                    if lab.rate:
                        trial = await attempt_at(lab.rate)
                        unranked[f"{name} {variant}".strip()] = " ".join(str(trial).split())
                        continue
                    best = await highest_rate(attempt_at, start, go_below=not to_beat)
                if best:
                    rates[name] = best.rate
                    remarks[name] = f" ({variant}{', ' if variant else ''}peak {best.peak_sockets} sockets)"
                elif to_beat:
                    unranked[name] = f"under {number(start)}/s"
                else:
                    rates[name] = 0
        line = compare(self.title, rates, "/s", self.target, remarks=remarks)
        return replace(line, figures=line.figures | {n: f for n, f in unranked.items() if n not in rates})


BENCHMARKS = {
    "headline": Workload(
        "163 PostgreSQL databases, 30 sockets, Zipf 1.0, asyncpg",
        at_least(5),
        seconds=5,
        forebay_start=2600,
        lru_sizes=(2, 1, 3),
        pgbouncer_sizes=(1, 2),
        search_every_peer=True,
    ),
    "threads": Workload(
        f"The same on {THREADS} threads, psycopg", at_least(4), driver=Psycopg, seconds=4, peer_start=550
    ),
    "uniform": Workload(
        "Uniform traffic",
        lru_sizes=(1, 2),
        traffic=partial(skewed, exponent=0),
        forebay_start=1800,
        peer_start=1400,
    ),
    "moving": Workload("A hot set that moves every second", traffic=moving),
    "thousand": Workload("1,000 tenants", tenants=1000, forebay_start=500, peer_start=400),
    "statements": Workload("Three statements a request", statements=3),
    "latency": Workload("5 ms added to each round trip", latency=0.005, forebay_start=1400, peer_start=700),
    "mysql": Workload(
        "163 MySQL databases, 30 sockets, TLS, Zipf 1.0",
        at_least(5),
        driver=Asyncmy,
        forebay_start=8000,
        peer_start=1100,
    ),
}

"""Callers that keep a pool saturated, on one database."""

import statistics
from functools import partial

from bench.closed_loop import run_callers
from bench.contestants import bare_connection, forebay_pool, own_pool, safe_asyncpg_pool
from bench.drivers import BY_SCHEMA, Asyncpg, AsyncPsycopg, Psycopg
from bench.lab import SHARED
from bench.report import at_least, at_most, compare, note
from forebay._cli.traffic import tenant_names

BUDGET = 10


async def _race(lab, contestants, tenants, callers, *, rounds=3, seconds=1, warm_up=0.4, threads=False):
    """Each contestant's median rate and median p99 in ms, over rounds taken in turns."""
    contestants = lab.chosen(contestants)
    rates, p99s = ({name: [] for name in contestants} for _ in range(2))
    for _ in range(rounds):
        for name, contestant in contestants.items():
            async with contestant() as request:
                rate, p99 = await run_callers(
                    request, tenants, callers, lab.seconds or seconds, warm_up=warm_up, threads=threads
                )
            note(f"   {name:24}{rate:6.0f}/s, p99 {p99 * 1000:.2f} ms")
            rates[name].append(rate)
            p99s[name].append(p99 * 1000)
    return [{name: statistics.median(runs) for name, runs in each.items()} for each in (rates, p99s)]


def _without_tenants(driver, url, peer):
    return {
        "forebay": partial(forebay_pool, driver, url, BUDGET, tenants=False),
        peer: partial(own_pool, driver, url, BUDGET),
    }


async def one_tenant(lab):
    lines = []
    for title, callers, driver, peer in [
        ("64 threads, psycopg", 64, Psycopg(), "psycopg_pool"),
        ("1,000 tasks, psycopg", 1000, AsyncPsycopg(), "psycopg_pool"),
        ("1,000 tasks, asyncpg", 1000, Asyncpg(), "asyncpg"),
    ]:
        contestants = _without_tenants(driver, lab.shared_url(), peer)
        rates, p99s = await _race(lab, contestants, [SHARED], callers, threads=driver.threads)
        lines += [
            compare(f"One tenant on 10 connections, {title}: rate", rates, "/s", at_least(1)),
            compare("The same: p99", p99s, " ms", at_most(1)),
        ]
    return lines


async def one_query(lab):
    driver, url = Asyncpg(), lab.shared_url()
    contestants = _without_tenants(driver, url, "asyncpg")
    contestants["bare connection"] = partial(bare_connection, driver, url)
    # Many short rounds: one caller's rate depends on which core the server's process lands on.
    rates, _ = await _race(lab, contestants, [SHARED], 1, rounds=11, seconds=0.2, warm_up=0.05)
    title = "One query a checkout, one caller, against"
    return [
        compare(f"{title} asyncpg.Pool", rates, "/s", at_least(2), against="asyncpg"),
        compare(f"{title} a bare connection", rates, "/s", at_least(0.85), against="bare connection"),
    ]


async def schemas(lab):
    tenants = tenant_names(1000)
    driver, url = Asyncpg(BY_SCHEMA), lab.shared_url(tenants)
    contestants = {
        "forebay": partial(forebay_pool, driver, url, BUDGET, schema="{tenant}"),
        "asyncpg with a full reset": partial(safe_asyncpg_pool, driver, url, BUDGET),
    }
    rates, p99s = await _race(lab, contestants, tenants, 200, seconds=1.5, warm_up=1)
    remarks = {name: f" (p99 {p99:.0f} ms)" for name, p99 in p99s.items()}
    title = "1,000 schemas, 10 sockets, Zipf 1.0, 200 callers"
    return [compare(title, rates, "/s", at_least(2), remarks=remarks)]

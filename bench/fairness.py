"""What one tenant's flood, or one job's sweep, costs the others."""

import asyncio
from functools import partial

from bench.churn import BUDGET, skewed
from bench.closed_loop import run_callers
from bench.contestants import forebay_pool, lru_of_pools, safe_asyncpg_pool
from bench.drivers import Asyncpg
from bench.open_loop import run_trial
from bench.report import at_most, compare, note
from forebay._cli.traffic import percentile, tenant_names

# The flood is bound by connections and not by CPU, as it is when a pool is what tenants compete for.
_SLOW_READ = "select name, pg_sleep(0.005) from items where id = %s"
HOT = 20


async def noisy(lab):
    loud, quiet = tenant_names(2)
    driver, url = Asyncpg(_SLOW_READ), lab.shared_url([loud, quiet])
    seconds, p99s = lab.seconds or 4, {}
    contestants = {
        "forebay": partial(forebay_pool, driver, url, 10, schema="{tenant}"),
        "first-come queue": partial(safe_asyncpg_pool, driver, url, 10),
    }
    remarks = {}
    for name, contestant in lab.chosen(contestants).items():
        async with contestant() as request:
            (flood_rate, _), trial = await asyncio.gather(
                run_callers(request, [loud], 500, seconds, warm_up=1),
                run_trial(request, lab.postgres, partial(skewed, [quiet]), 75, seconds, abort=False),
            )
        note(f"   {name:24}{trial}")
        if trial.errors:
            raise trial.errors[0]
        p99s[name] = percentile(trial.latencies, 0.99) * 1000
        remarks[name] = f" (flood served at {flood_rate:,.0f}/s)"
    title = "A quiet tenant's p99 while 500 callers of another flood 10 sockets with 5 ms queries"
    return [compare(title, p99s, " ms", at_most(0.1), remarks=remarks)]


class _NotingBackends(Asyncpg):
    """Records the server processes that answer each tenant. A new one is a connect."""

    def __init__(self):
        super().__init__("select current_database(), pg_backend_pid() from items where id = %s")
        self.backends = set()

    async def _fetch(self, conn, item):
        row = await super()._fetch(conn, item)
        self.backends.add(tuple(row))
        return row


async def _reconnects_in_sweep(request, driver, tenants):
    hot = tenants[:HOT]

    async def keep_visiting(rank, tenant):
        await asyncio.sleep(rank / HOT / 4)
        while not swept.is_set():
            await request(tenant)
            await asyncio.sleep(0.25)

    async def visit(remaining):
        for tenant in remaining:
            await request(tenant)

    swept = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        for ranked in enumerate(hot):
            group.create_task(keep_visiting(*ranked))
        await asyncio.sleep(1.5)
        before, remaining = set(driver.backends), iter(tenants)
        await asyncio.gather(*(visit(remaining) for _ in range(4)))
        swept.set()
    for tenant in hot:  # one evicted at the very end has not reconnected yet
        await request(tenant)
    return sum(tenant in hot for tenant, _ in driver.backends - before)


async def sweep(lab):
    tenants = tenant_names(163)
    lab.databases(tenants)
    driver, url = _NotingBackends(), lab.postgres.plain_url("{tenant}")
    contestants = {
        "forebay": partial(forebay_pool, driver, url, BUDGET),
        "LRU": partial(lru_of_pools, driver, url, BUDGET, 1),
    }
    reconnects = {}
    for name, contestant in lab.chosen(contestants).items():
        async with contestant() as request:
            reconnects[name] = await _reconnects_in_sweep(request, driver, tenants)
    title = f"Reconnects of {HOT} hot tenants (4 requests/s each) while 4 callers sweep all 163"
    return [compare(title, reconnects, "", at_most(0.1))]

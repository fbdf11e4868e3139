"""Whether a checkout's cost, or the pool's memory, grows with tenants and waiters."""

import asyncio
import gc
import statistics
import sys
import time
import types
from functools import partial

from bench.checkout import time_checkouts
from bench.drivers import Asyncpg
from bench.report import Line, at_most, number

BUDGET = 10
SMALL, LARGE = (100, 10), (100_000, 10_000)
HAND_OFFS = 20_000


def _bytes_reachable(root):
    seen, stack, total = set(), [root], 0
    while stack:
        item = stack.pop()
        if id(item) not in seen and not isinstance(item, type | types.ModuleType | types.FunctionType):
            seen.add(id(item))
            total += sys.getsizeof(item)
            stack += gc.get_referents(item)
    return total


async def _visit(pool, names):
    for name in names:
        async with pool.connection(name):
            await asyncio.sleep(0)


async def _hand_off(pool, tenants, waiters):
    """CPU microseconds a checkout, while the queue stays full of different tenants."""
    callers, marks = waiters + BUDGET, []

    def names():
        for count in range(callers + HAND_OFFS + 1):
            if count in (callers, callers + HAND_OFFS):
                marks.append(time.process_time())
            yield f"t{count % tenants}"

    remaining = names()
    await asyncio.gather(*(_visit(pool, remaining) for _ in range(callers)))
    return (marks[1] - marks[0]) / HAND_OFFS * 1e6


async def _warm_checkout(pool, tenants, waiters):
    """Microseconds for one tenant's warm checkout, while others wait for a lane that is full."""
    leave, inside = asyncio.Event(), asyncio.Event()

    async def wait_in_lane(number):
        async with pool.connection(f"t{number % tenants}", lane="background", timeout=60):
            inside.set()
            await leave.wait()

    parked = [asyncio.create_task(wait_in_lane(number)) for number in range(waiters + BUDGET // 4)]
    await inside.wait()
    try:
        lease = partial(pool.connection, "hot")
        return statistics.median([await time_checkouts(lease, 1000) for _ in range(15)])
    finally:
        leave.set()
        await asyncio.gather(*parked)


async def _measure(url, tenants, waiters):
    # Row-level security lets any number of tenants exist without a database or a schema each.
    pool = Asyncpg().forebay(
        url, settings={"app.tenant": "{tenant}"}, max_waiting=2 * LARGE[1], acquire_timeout=60
    )
    async with pool:
        names = (f"t{number}" for number in range(tenants))
        await asyncio.gather(*(_visit(pool, names) for _ in range(BUDGET)))
        gc.collect()
        memory = _bytes_reachable(pool), pool.stats().tenants_remembered
        return await _hand_off(pool, tenants, waiters), await _warm_checkout(pool, tenants, waiters), memory


async def scale(lab):
    if not lab.chosen({"forebay": None}):
        return []
    *small, (few_bytes, few) = await _measure(lab.shared_url(), *SMALL)
    *large, (many_bytes, many) = await _measure(lab.shared_url(), *LARGE)
    target = at_most(1.5)
    lines = [
        Line(
            f"{title} at 100,000 tenants seen and 10,000 waiters",
            {"forebay": f"{number(big)} µs", "at 100 and 10": f"{number(little)} µs"},
            big / little,
            target,
            target.is_met(big / little),
        )
        for title, little, big in zip(
            ["CPU for a hand-off and rebind", "Warm checkout"], small, large, strict=True
        )
    ]
    each = (many_bytes - few_bytes) / max(1, many - few)
    figure = f"{each:,.0f} bytes each, {many:,} remembered of {LARGE[0]:,} seen"
    met = each < 1024 and many < LARGE[0]
    return [*lines, Line("Memory for a tenant", {"forebay": figure}, None, "under 1 KiB, bounded", met)]

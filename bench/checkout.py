"""The cost of borrowing and returning a warm connection, with no statement between."""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack
from functools import partial

from bench.drivers import Asyncpg, AsyncPsycopg, Psycopg
from bench.report import at_most, compare

ROUNDS = 15
IDLE = 0.003


async def time_checkouts(lease, count, *, threads=False):
    """Microseconds for each."""
    start = time.perf_counter()
    if threads:
        for _ in range(count):
            with lease():
                pass
    else:
        for _ in range(count):
            async with lease():
                pass
    return (time.perf_counter() - start) / count * 1e6


async def _back_to_back(timed):
    return [await timed(1000)]


async def _after_idling(timed):
    times = []
    for _ in range(10):
        await asyncio.sleep(IDLE)
        times.append(await timed(1))
    return times


async def warm(lab):
    url, lines = lab.shared_url(), []
    for title, driver in {"threads": Psycopg(), "asyncio": AsyncPsycopg()}.items():
        async with AsyncExitStack() as stack:
            pool, own = driver.forebay(url), await driver.open(url, 1)
            stack.push_async_callback(driver.close, pool)
            stack.push_async_callback(driver.close, own)
            leases = {"forebay": pool.connection, "psycopg_pool": own.connection}
            if not driver.threads:
                leases["asyncpg"] = (await stack.enter_async_context(await Asyncpg().open(url, 1))).acquire

            for how, measure in {"": _back_to_back, ", after 3 ms idle": _after_idling}.items():
                times = {name: [] for name in lab.chosen(leases)}
                for _ in range(ROUNDS):  # in turns, so that a busy moment hits all alike
                    for name in times:
                        times[name] += await measure(
                            partial(time_checkouts, leases[name], threads=driver.threads)
                        )
                medians = {name: statistics.median(samples) for name, samples in times.items()}
                lines.append(compare(f"Warm checkout and return, {title}{how}", medians, " µs", at_most(0.5)))
    return lines

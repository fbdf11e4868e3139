"""Callers that each send their next request as soon as the last one is answered."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

from forebay._cli.traffic import percentile, zipf
from forebay._pool.runtime import drive


async def run_callers(request, tenants, callers, seconds, *, warm_up, threads=False):
    """The rate and the p99 latency after the warm-up. An error ends the run."""
    clock, latencies = time.perf_counter, []
    start = clock() + warm_up
    end = start + seconds

    async def caller(seed):
        count, sent = 0, clock()
        for tenant in zipf(tenants, random.Random(seed)):
            await request(tenant)
            answered = clock()
            if answered >= start:
                # A request that is still waiting at the end counts too, or starving one would pay.
                latencies.append(answered - sent)
                count += answered < end
            if answered >= end:
                break
            sent = answered
        return count

    if threads:
        with ThreadPoolExecutor(callers) as workers:
            completed = sum(workers.map(drive, map(caller, range(callers))))
    else:
        completed = sum(await asyncio.gather(*map(caller, range(callers))))
    return completed / seconds, percentile(latencies, 0.99)

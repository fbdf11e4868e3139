"""How soon a pool under traffic serves again after its server restarts."""

import asyncio
import time

from bench.contestants import forebay_pool
from bench.drivers import Asyncpg, WrongTenant
from bench.lab import SHARED
from bench.report import Line

# Several lengths, so that the restart falls at different points of the pool's retry schedule.
OUTAGES = [0.3, 2.2, 6.1]
CALLERS = 5


async def _delay_after(outage, server, request):
    served, stopping = asyncio.Event(), False

    async def caller():
        while not stopping:
            try:
                await request(SHARED)
                served.set()
            except WrongTenant:
                raise
            except Exception:  # requests fail in many ways while the server goes down
                pass
            await asyncio.sleep(0.02)

    async def first_success():
        await served.wait()
        return time.perf_counter()

    async with asyncio.timeout(60), asyncio.TaskGroup() as group:
        for _ in range(CALLERS):
            group.create_task(caller())
        await served.wait()
        await asyncio.to_thread(server.stop)
        await asyncio.sleep(outage)
        served.clear()
        success = group.create_task(first_success())
        await asyncio.to_thread(server.start)
        accepting = time.perf_counter()
        # Readiness is polled, up to 50 ms apart, so the pool may notice it first.
        delay = max(0, await success - accepting)
        stopping = True
    return delay


async def restart(lab):
    if not lab.chosen({"forebay": None}):
        return []
    async with forebay_pool(Asyncpg(), lab.shared_url(), 10, tenants=False) as request:
        worst = max([await _delay_after(outage, lab.postgres, request) for outage in OUTAGES])
    title = f"First success after a restarted server accepts connections, worst of {len(OUTAGES)} outages"
    return [Line(title, {"forebay": f"{worst:.2f} s"}, None, "within 1 s", worst <= 1)]

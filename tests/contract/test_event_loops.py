"""One `AsyncPool` and more than one event loop."""

import asyncio
import contextlib
import gc

import pytest
import uvloop

import forebay
from tests.contract.faults import borrow_whole_budget


def without_shutdown(coroutine):
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(coroutine)


def never_closed(coroutine):
    loop = asyncio.new_event_loop()
    _open_loops.append(loop)
    return loop.run_until_complete(coroutine)


_open_loops = []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("run", [asyncio.run, uvloop.run, without_shutdown, never_closed])
async def test_a_pool_follows_the_application_from_loop_to_loop(async_backend, run):
    pool = async_backend.pool(max_connections=2)
    for _ in range(2):
        await asyncio.to_thread(run, borrow_whole_budget(pool))
        assert async_backend.server is None or async_backend.sockets() <= 2
    await borrow_whole_budget(pool)
    while _open_loops:
        _open_loops.pop().close()
    gc.collect(1)


async def test_the_end_of_a_loop_stops_its_statements_and_closes_its_connections(async_backend):
    pool = async_backend.pool(max_connections=3, max_per_tenant=1)  # MySQL needs room to stop a statement

    async def leave_work_behind():
        await pool.owner("a")
        tasks = [asyncio.create_task(pool.pool.execute(async_backend.slow_query, tenant=t)) for t in "aab"]
        while not any(lease.in_database > 0.02 for lease in pool.stats().leases):
            await asyncio.sleep(0.002)
        return tasks

    await asyncio.to_thread(asyncio.run, leave_work_behind())
    stats = pool.stats()
    assert (stats.open, stats.opening, stats.closing, stats.waiting) == (0, 0, 0, 0)
    assert async_backend.server is None or async_backend.sockets() == 0
    await borrow_whole_budget(pool)


async def test_a_lease_left_on_a_closed_loop_is_reclaimed(async_backend):
    pool = async_backend.pool(max_connections=1)
    lease = await asyncio.to_thread(without_shutdown, pool.transaction("a").__aenter__())
    await borrow_whole_budget(pool)
    with pytest.raises(forebay.ConnectionReleased):
        await lease.rows("SELECT 1")


async def test_a_second_running_loop_is_refused(async_backend):
    pool = async_backend.pool(max_connections=2)
    await pool.owner("a")
    with pytest.raises(forebay.ConfigError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, pool.owner("a"))
    await borrow_whole_budget(pool)

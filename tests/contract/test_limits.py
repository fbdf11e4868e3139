"""Caps, lanes, shedding, resizing, and how long connections live."""

import asyncio
import logging

import pytest

import forebay
from tests.harness import TENANTS, logged, release, until


async def limit_met_by(pool, tenant, **kwargs):
    with pytest.raises(forebay.AcquireTimeout) as raised:
        await pool.owner(tenant, timeout=0.01, **kwargs)
    return raised.value.limit


async def test_one_tenant_cannot_take_the_whole_budget(sqlite_backend):
    pool = sqlite_backend.pool(max_connections=5)
    leases = await pool.fill("aaaa")
    assert await limit_met_by(pool, "a") == "max_per_tenant"
    assert await pool.owner("b") == "b"
    await release(leases)


async def test_a_cap_can_follow_the_count_of_live_tenants(sqlite_backend):
    pool = sqlite_backend.pool(max_per_tenant=forebay.logarithmic(3, floor=2))
    await release(await pool.fill("aaab"))
    leases = await pool.fill("caa")
    assert (pool.stats().live_tenants, pool.stats().tenant_cap) == (3, 2)
    assert await limit_met_by(pool, "a") == "max_per_tenant"
    await release(leases)


@pytest.mark.parametrize("lane", ["reports", "background"])
async def test_a_full_lane_holds_up_no_other(sqlite_backend, lane):
    pool = sqlite_backend.pool(max_connections=8, lanes={"reports": 2})
    leases = await pool.fill("ab", lane=lane)
    assert await limit_met_by(pool, "c", lane=lane) == "lanes"
    assert await pool.owner("c") == "c"
    await release(leases)


async def test_a_misspelt_lane_is_refused(sqlite_backend):
    with pytest.raises(forebay.ConfigError, match="did you mean background"):
        await sqlite_backend.pool().owner("a", lane="backgrund")


async def test_a_full_queue_sheds_from_the_longest_backlog(sqlite_backend):
    pool = sqlite_backend.pool(max_connections=1, max_waiting=3)
    async with pool.connection("a"):
        flood = asyncio.gather(*map(pool.owner, "bbb"), return_exceptions=True)
        await pool.waiting(3)
        with pytest.raises(forebay.Overloaded, match="max_waiting"):
            await pool.owner("b")
        quiet = asyncio.create_task(pool.owner("c"))
        await until(lambda: pool.stats().shed == 2)
    assert await quiet == "c"
    assert sorted(type(result).__name__ for result in await flood) == ["Overloaded", "str", "str"]


async def test_with_no_queue_a_request_still_gets_a_free_slot(sqlite_backend):
    pool = sqlite_backend.pool(max_connections=1, max_waiting=0)
    async with pool.connection("a"):
        with pytest.raises(forebay.Overloaded):
            await pool.owner("a")


async def test_a_quiet_tenant_is_served_during_a_flood(sqlite_backend):
    pool = sqlite_backend.pool(max_connections=2, acquire_timeout=30)
    served = asyncio.Event()

    async def flood(tenant):
        while not served.is_set():
            await pool.owner(tenant)

    floods = asyncio.gather(*map(flood, "abc" * 5))
    await until(lambda: pool.stats().waiting)
    try:
        assert await asyncio.gather(*map(pool.owner, "def")) == list("def")
    finally:
        served.set()
        await floods


async def test_growing_serves_waiters_and_shrinking_spares_leases(backend):
    pool = backend.pool(max_connections=1)
    first = await pool.connection("a")
    waiters = asyncio.gather(*(pool.connection(tenant) for tenant in "bc"))
    await pool.waiting(2)
    pool.pool.resize(3)
    second, third = await waiters
    await third.release()
    pool.pool.resize(max_connections=1)
    await until(lambda: pool.stats().open == 2)
    assert await first.value("SELECT 1") == await second.value("SELECT 1") == 1
    await release([first, second])
    await pool.at_rest()
    assert pool.stats().open == 1
    assert backend.server is None or backend.sockets() == 1


async def test_making_room_never_closes_a_connection_in_use(backend):
    pool = backend.pool(max_connections=2)
    async with pool.transaction("a") as lease:
        assert await asyncio.gather(*map(pool.owner, "bcdef")) == list("bcdef")
        assert await lease.value("SELECT name FROM owner") == "a"


async def test_idle_connections_are_reaped_down_to_min_idle(backend, caplog):
    caplog.set_level(logging.INFO, "forebay")
    pool = backend.pool(idle_timeout=0.05, min_idle=1)
    await release(await pool.fill("abc"))
    await until(lambda: (pool.stats().open, pool.stats().closing) == (1, 0))
    assert backend.server is None or await until(lambda: backend.sockets() == 1)
    assert "idle_timeout" in (await until(lambda: logged(caplog, "idle sweep")))[0]


async def test_min_idle_warms_connections_and_evicts_for_none(sqlite_backend):
    pool = sqlite_backend.pool(max_connections=4, min_idle=3, hold_warning=0.2)
    await pool.owner("a")
    await until(lambda: pool.stats().idle == 3)
    async with pool.connection("b"):
        await pool.owner("a")
    assert (pool.stats().connects, pool.stats().evictions) == (4, 0)


async def test_a_lifetime_ends_between_leases(backend, caplog):
    caplog.set_level(logging.INFO, "forebay")
    pool = backend.pool(max_lifetime=0.05)
    async with pool.connection("a") as lease:
        await until(lambda: pool.stats().leases[0].held > 0.1)
        assert await lease.value("SELECT 1") == 1
    await until(lambda: logged(caplog, "max_lifetime") and pool.stats().open == 0)
    assert await asyncio.gather(*map(pool.owner, TENANTS[:2])) == ["a", "b"]


async def test_with_no_queue_the_central_slots_still_serve(backend):
    pool = backend.pool(central=backend.url("f"), max_connections=2, max_waiting=0)
    async with pool.connection("a"), pool.central() as lease:
        assert await lease.value("SELECT name FROM owner") == "f"

"""What a lease does from start to end."""

import asyncio
import dataclasses
import gc
import uuid

import pytest

import forebay
from tests.harness import TENANTS, collect_only_new_objects, logged, release, until


async def test_each_tenant_gets_its_own_database(backend):
    pool = backend.pool(max_connections=2)
    assert await asyncio.gather(*map(pool.owner, TENANTS * 3)) == list(TENANTS * 3)


async def test_a_connection_is_reused(backend):
    pool = backend.pool()
    for _ in range(3):
        assert await pool.owner("a") == "a"
    stats = pool.stats()
    assert (stats.connects, stats.open, stats.idle, stats.in_use) == (1, 1, 1, 0)


async def test_a_transaction_commits_or_rolls_back(backend, fresh_id):
    pool = backend.pool()
    with pytest.raises(KeyError):
        async with pool.transaction("a") as lease:
            await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
            raise KeyError
    assert backend.admin("a", f"SELECT id FROM item WHERE id = {fresh_id}") == []
    async with pool.transaction("a") as lease:
        await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
    assert backend.admin("a", f"SELECT id FROM item WHERE id = {fresh_id}") == [(fresh_id,)]
    assert pool.stats().connects == 1


async def test_a_handle_is_dead_after_release(backend):
    pool = backend.pool(max_connections=1)
    async with pool.connection("a") as first:
        pass
    async with pool.connection("a") as second:
        second.conn, live = first.conn, second.conn
        with pytest.raises(forebay.ConnectionReleased):
            await second.rows("SELECT 1")
        second.conn = live
        assert await second.value("SELECT 1") == 1


async def test_a_block_ends_as_the_drivers_users_expect(backend, fresh_id):
    pool = backend.pool()
    with pytest.raises(KeyError):
        async with pool.connection("a") as lease:
            await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
            raise KeyError
    assert backend.has_item(fresh_id) == (backend.driver == "asyncpg")  # which commits each statement
    async with pool.connection("a") as lease:
        await lease.rows(f"INSERT INTO item VALUES (-{fresh_id})")
    assert backend.has_item(-fresh_id)


async def test_the_helpers_commit_and_take_the_drivers_parameters(backend, fresh_id):
    pool, mark = backend.pool(), backend.placeholder
    execute, fetchone, fetchall = pool.pool.execute, pool.pool.fetchone, pool.pool.fetchall
    select = f"SELECT id FROM item WHERE id = {mark}"
    with forebay.tenant("b"):
        assert await pool.call(fetchone, select, [fresh_id]) is None
        assert await pool.call(fetchall, select, [fresh_id]) == []
        assert await pool.call(execute, f"INSERT INTO item VALUES ({mark})", [fresh_id]) == 1
        assert backend.has_item(fresh_id, "b")
        assert tuple(await pool.call(fetchone, select, (fresh_id,))) == (fresh_id,)
        assert [tuple(row) for row in await pool.call(fetchall, select, (fresh_id,))] == [(fresh_id,)]
        assert tuple(await pool.call(fetchone, "SELECT '100%'")) == ("100%",)
        with pytest.raises(Exception, match="(?i)unique|duplicate") as raised:
            await pool.call(execute, f"INSERT INTO item VALUES ({mark})", [fresh_id])
        assert not isinstance(raised.value, forebay.Error)
        assert await pool.call(execute, f"DELETE FROM item WHERE id = {mark}", [fresh_id]) == 1
    assert (pool.stats().connects, pool.stats().in_use) == (1, 0)


async def test_the_tenant_comes_from_the_innermost_block_unless_it_is_passed(sqlite_backend):
    pool = sqlite_backend.pool()
    with forebay.tenant("a"):
        with forebay.tenant("b"):
            assert (await pool.owner(), await pool.owner("c")) == ("b", "c")
            task = asyncio.create_task(pool.owner())
        assert (await pool.owner(), await task, forebay.current_tenant()) == ("a", "b", "a")
        with forebay.tenant(None), pytest.raises(forebay.NoTenant):
            await pool.owner()
    with pytest.raises(forebay.NoTenant, match="forebay.tenant"):
        await pool.owner()


async def test_one_tenant_block_can_be_shared_by_tasks():
    block, inside = forebay.tenant("a"), asyncio.Barrier(3)

    async def visit():
        with block:
            await inside.wait()
            seen = forebay.current_tenant()
        return seen, forebay.current_tenant()

    assert await asyncio.gather(visit(), visit(), visit()) == [("a", None)] * 3


async def test_numbers_and_uuids_name_tenants(sqlite_backend):
    pool = sqlite_backend.pool()
    for tenant in (7, uuid.UUID(int=7)):
        sqlite_backend.create(tenant)
        assert await pool.owner(tenant) == str(tenant)
    for wrong in (True, 1.5, b"a", ["a"]):
        with pytest.raises(TypeError, match="str, an int or a UUID"):
            await pool.owner(wrong)


async def test_a_pool_without_tenants_lends_its_whole_budget_and_refuses_a_tenant(backend):
    pool = backend.pool(backend.url("a"), max_connections=5)
    await release(await pool.fill([None] * 5))
    with forebay.tenant("b"):
        assert await pool.owner() == "a"
    with pytest.raises(forebay.ConfigError, match="no tenants"):
        await pool.owner("b")


async def test_central_has_slots_that_tenants_cannot_take(backend):
    pool = backend.pool(central=backend.url("f"), max_connections=3)
    leases = await pool.fill("ab")
    with pytest.raises(forebay.AcquireTimeout):
        await pool.owner("c", timeout=0.02)
    async with pool.central() as central:
        assert await central.value("SELECT name FROM owner") == "f"
        with pytest.raises(forebay.AcquireTimeout) as raised:
            await pool.central(timeout=0.02)
        assert raised.value.limit == "central_connections"
    await release(leases)
    with pytest.raises(forebay.UnknownTenant):
        await pool.owner("f")


async def test_central_needs_its_url(sqlite_backend):
    with pytest.raises(forebay.ConfigError, match="central=URL"):
        sqlite_backend.pool().central()


async def test_stats_are_a_frozen_snapshot(sqlite_backend):
    pool = sqlite_backend.pool(max_connections=2)
    leases = await pool.fill("ab")
    waiter = asyncio.create_task(pool.owner("c"))
    await pool.waiting(1)
    busy = pool.stats()
    await release(leases)
    await waiter
    await pool.at_rest()
    after = pool.stats()
    assert (busy.open, busy.in_use, busy.idle, busy.waiting, busy.connects) == (2, 2, 0, 1, 2)
    assert [lease.tenant for lease in busy.leases] == ["a", "b"]
    assert (after.open, after.idle, after.connects, after.evictions, after.timeouts) == (2, 2, 3, 1, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.open = 0


async def test_the_connect_hook_runs_once_for_each_connection(backend):
    seen = []
    pool = backend.pool(on_connect=lambda conn: seen.append(type(conn)))
    for tenant in "aaba":
        await pool.owner(tenant)
    assert len(seen) == pool.stats().connects <= 2
    async with pool.connection("a") as lease:
        assert seen[0] is type(lease.conn)


async def test_a_failing_connect_hook_is_the_cause_and_leaves_no_socket(backend):
    failures = [KeyError("from the hook")]

    def hook(_):
        if failures:
            raise failures[0]

    pool = backend.pool(on_connect=hook, max_connections=1)
    with pytest.raises(forebay.Unavailable) as raised:
        await pool.owner("a")
    assert raised.value.__cause__ is failures.pop()
    assert backend.server is None or await until(lambda: backend.sockets() == 0)
    await pool.assert_whole("a")


async def test_an_option_that_the_driver_refuses_is_the_cause(backend):
    with pytest.raises(forebay.Unavailable) as raised:
        await backend.pool(options={"no_such_option": 1}).owner("a")
    assert "no_such_option" in str(raised.value.__cause__)


@pytest.mark.parametrize("kind", ["connection", "transaction"])
async def test_an_abandoned_lease_is_reclaimed_and_reported(backend, caplog, fresh_id, kind, request):
    collect_only_new_objects(request)
    pool = backend.pool(max_connections=1)
    lease = await getattr(pool, kind)("a")
    await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
    lease.call.close()
    del lease
    await until(lambda: gc.collect() >= 0 and pool.stats().abandoned, timeout=3)
    await pool.assert_whole("a")
    assert backend.has_item(fresh_id) == ((backend.driver, kind) == ("asyncpg", "connection"))
    assert "taken at tests/harness.py:" in logged(caplog, "abandoned")[0]


async def test_a_lease_cannot_be_entered_twice_at_once(sqlite_backend):
    pool = sqlite_backend.pool()
    async with pool.connection("a") as lease:
        enter = lease.lease.__aenter__ if pool.asynchronous else lease.lease.__enter__
        with pytest.raises(forebay.Error, match="already in use"):
            await pool.call(enter)
        assert await lease.value("SELECT 1") == 1

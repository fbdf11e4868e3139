"""What a lease does from start to end."""

import asyncio

import pytest

import forebay
from tests.harness import TENANTS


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


async def test_an_unknown_tenant_evicts_nobody(backend):
    pool = backend.pool(max_connections=1)
    await pool.owner("a")
    with pytest.raises(forebay.UnknownTenant):
        await pool.owner("nobody")
    assert pool.stats().evictions == 0


async def test_a_timeout_names_the_holder(backend):
    pool = backend.pool(max_connections=1)
    async with pool.connection("a"):
        with pytest.raises(
            forebay.AcquireTimeout, match=r"all 1 are in use.*\n1 is held by tests/harness.py"
        ):
            await pool.owner("b", timeout=0.02)

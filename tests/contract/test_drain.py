"""Dropping, moving and migrating a tenant under traffic."""

import asyncio
import contextlib
from collections import Counter, defaultdict

import pytest

import forebay
from tests.contract.faults import borrow_whole_budget
from tests.harness import Borrowed, until


@contextlib.asynccontextmanager
async def traffic(request, tenants):
    """Yields each tenant's answers and errors so far."""
    seen, going = defaultdict(Counter), True

    async def client(tenant):
        while going:
            try:
                seen[tenant][await request(tenant)] += 1
            except Exception as error:
                seen[tenant][type(error)] += 1
            await asyncio.sleep(0.002)

    clients = asyncio.gather(*map(client, list(tenants) * 2))
    try:
        await until(lambda: all(seen[tenant] for tenant in tenants))
        yield seen
    finally:
        going = False
        await clients


async def served(seen, tenant):
    before = seen[tenant].total()
    await until(lambda: seen[tenant].total() > before + 4)


def drain(pool, tenant, **arguments):
    return pool.call(pool.pool.drain, tenant, **arguments)


async def test_a_drain_waits_for_leases_then_holds_its_block(backend):
    pool = backend.pool(max_connections=3)
    lease = await pool.transaction("a")
    draining = asyncio.ensure_future(drain(pool, "a"))
    await until(lambda: pool.pool._engine.drains)
    assert await lease.value("SELECT name FROM owner") == "a"
    assert not draining.done()
    await lease.release()
    block = await draining
    assert pool.stats().open == 0
    assert backend.server is None or backend.sockets() == 0
    with pytest.raises(forebay.AcquireTimeout, match="drained"):
        await pool.owner("a", timeout=0.01)
    blocked = asyncio.ensure_future(pool.owner("a"))
    assert await pool.owner("b") == "b"
    second = await drain(pool, "a")
    block.resume()
    block.resume()
    with pytest.raises(forebay.AcquireTimeout, match="drained"):
        await pool.owner("a", timeout=0.01)
    second.resume()
    assert await blocked == "a"


async def test_a_drain_that_times_out_names_the_holder_and_lifts_its_block(backend):
    pool = backend.pool(max_connections=3)
    async with pool.connection("a") as lease:
        with pytest.raises(forebay.DrainTimeout, match="1 is held by"):
            await drain(pool, "a", timeout=0.01)
        assert await pool.owner("a") == await lease.value("SELECT name FROM owner") == "a"
    await borrow_whole_budget(pool)


async def test_a_cancelled_drain_lifts_its_block(async_backend):
    pool = async_backend.pool()
    async with pool.connection("a"):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(drain(pool, "a"), 0.01)
    assert await pool.owner("a") == "a"


async def test_a_tenant_moves_under_traffic_with_no_error(backend):
    homes = {"x": "a", "y": "b"}
    pool = backend.pool(lambda name: backend.url(homes[name]), max_connections=3)
    async with traffic(pool.owner, "xy") as seen:
        block = await drain(pool, "x")
        await served(seen, "y")
        at_the_old_home = seen["x"]["a"]
        homes["x"] = "c"
        block.resume()
        await served(seen, "x")
    assert seen["x"]["a"] == at_the_old_home
    assert (set(seen["x"]), set(seen["y"])) == ({"a", "c"}, {"b"})


async def test_a_tenants_database_is_dropped_under_traffic(backend, fresh_id):
    name = f"gone{fresh_id}"
    backend.create(name)
    pool = backend.pool(max_connections=3)
    async with traffic(pool.owner, [name, "b"]) as seen:
        block = await drain(pool, name)
        if backend.server is None:
            (backend.directory / f"{name}.db").unlink()
        else:
            # PostgreSQL refuses if anyone is connected, and waits for handshakes that need this event loop.
            await asyncio.to_thread(backend.admin, "b", f"DROP DATABASE tenant_{name}")
        block.resume()
        await served(seen, name)
    assert (set(seen[name]), set(seen["b"])) == ({name, forebay.UnknownTenant}, {"b"})


@pytest.fixture
def schemas(postgres_backend, fresh_id):
    prefix = f"drain{fresh_id}_"
    for name in "xy":
        postgres_backend.admin(
            "a",
            f"CREATE SCHEMA {prefix}{name} AUTHORIZATION {postgres_backend.user};"
            f"SET ROLE {postgres_backend.user};"
            f"CREATE TABLE {prefix}{name}.owner AS SELECT '{name}'::text AS name",
        )
    yield prefix
    postgres_backend.admin("a", f"DROP SCHEMA IF EXISTS {prefix}x, {prefix}y CASCADE")


async def test_a_schema_is_migrated_then_dropped_while_its_neighbour_is_served(postgres_backend, schemas):
    async def row(tenant):
        return tuple(await pool.call(pool.pool.fetchone, "SELECT * FROM owner", tenant=tenant))

    pool = postgres_backend.pool(postgres_backend.url("a"), schema=schemas + "{tenant}", max_connections=3)
    async with traffic(row, "xy") as seen:
        await served(seen, "x")
        await served(seen, "x")  # by now the statement is prepared
        block = await drain(pool, "x")
        async with Borrowed(pool, block.connection()) as lease:
            await lease.rows("ALTER TABLE owner ADD half int DEFAULT 1")
            await served(seen, "y")
            await lease.rows("ALTER TABLE owner ADD whole int DEFAULT 2")
        block.resume()
        await served(seen, "x")
        block = await drain(pool, "x")
        postgres_backend.admin("a", f"DROP SCHEMA {schemas}x CASCADE")
        block.resume()
        await served(seen, "x")
    assert set(seen["x"]) == {("x",), ("x", 1, 2), forebay.UnknownTenant}
    assert set(seen["y"]) == {("y",)}


async def test_neither_min_idle_nor_a_migration_leaves_a_drained_tenant_connected(postgres_backend):
    pool = postgres_backend.pool(min_idle=3, max_per_tenant=2)
    held = await pool.connection("a")
    draining = asyncio.ensure_future(pool.call(pool.pool.drain, "a"))
    await until(lambda: pool.pool._engine.drains)
    await pool.owner("b")
    await until(lambda: postgres_backend.server.sessions(postgres_backend.user, "tenant_b") == 2)
    await held.release()
    drained = await draining
    assert postgres_backend.server.sessions(postgres_backend.user, "tenant_a") == 0
    async with Borrowed(pool, drained.connection()) as lease:
        assert await lease.value("SELECT name FROM owner") == "a"
    await until(lambda: postgres_backend.server.sessions(postgres_backend.user, "tenant_a") == 0)

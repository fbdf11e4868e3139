"""Each timeout has its own type, and leaves the pool whole."""

import asyncio
import contextlib
import sqlite3

import psycopg
import pytest

import forebay
from testbed import Relay
from testbed.server import free_port
from tests.harness import until

# By name, since psycopg's classes and asyncpg's differ only in a suffix.
POSTGRESQL = {
    forebay.StatementTimeout: "QueryCanceled",
    forebay.LockTimeout: "LockNotAvailable",
    forebay.IdleInTransactionTimeout: "IdleInTransactionSessionTimeout",
}


def kinds_of(error):
    return [
        k for k, name in POSTGRESQL.items() if isinstance(error, k) or type(error).__name__.startswith(name)
    ]


async def test_a_slow_statement_is_stopped(backend):
    pool = backend.pool(statement_timeout=0.05, max_connections=1)
    with pytest.raises(Exception, match="(?i)time") as raised:
        await pool.call(pool.pool.fetchone, backend.slow_query, tenant="a")
    assert kinds_of(raised.value) == [forebay.StatementTimeout]
    await pool.assert_whole("a")
    assert pool.stats().connects == 1


async def test_a_wait_for_a_lock_is_stopped(backend, fresh_id):
    pool, insert = backend.pool(lock_timeout=0.03), f"INSERT INTO item VALUES ({fresh_id})"
    async with pool.transaction("a") as lease:
        await lease.rows(insert)
        with pytest.raises(Exception, match="(?i)lock") as raised:
            await pool.call(pool.pool.execute, insert, tenant="a")
    assert kinds_of(raised.value) == [forebay.LockTimeout]
    assert backend.has_item(fresh_id)


@pytest.mark.parametrize("then", ["a statement", "the end of the block"])
async def test_an_idle_transaction_is_rolled_back_and_its_holder_told(backend, fresh_id, then):
    pool = backend.pool(idle_in_transaction_timeout=0.1, max_connections=1)
    with pytest.raises(Exception, match="(?i)idle") as raised:
        async with pool.transaction("a") as lease:
            await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
            await until(lambda: backend.sockets() == 0 if backend.server else pool.stats().open == 0)
            if then == "a statement":
                await lease.rows("SELECT 1")
    assert kinds_of(raised.value) == [forebay.IdleInTransactionTimeout]
    assert not backend.has_item(fresh_id)
    await pool.assert_whole("a")


async def test_sqlites_timeouts_are_still_its_own_errors(sqlite_backend):
    pool = sqlite_backend.pool(statement_timeout=0.01)
    with pytest.raises(sqlite3.OperationalError):
        await pool.call(pool.pool.fetchone, sqlite_backend.slow_query, tenant="a")


async def test_the_servers_timeouts_are_on_by_default_and_longer_in_the_background(postgres_backend):
    names = ("statement_timeout", "idle_in_transaction_session_timeout", "lock_timeout")
    sql = "SELECT " + ", ".join(f"current_setting('{name}')" for name in names)
    pool = postgres_backend.pool(max_connections=1)
    for lane, expected in ((None, "15s 30s 3s"), ("background", "150s 5min 30s"), (None, "15s 30s 3s")):
        assert " ".join(await pool.call(pool.pool.fetchone, sql, tenant="a", lane=lane)) == expected


async def test_only_a_chosen_timeout_overrides_the_roles(postgres_backend):
    postgres_backend.admin("a", f"ALTER ROLE {postgres_backend.user} SET statement_timeout = '7s'")
    for arguments, expected in (({}, "7s"), ({"statement_timeout": 9}, "9s")):
        async with postgres_backend.pool(**arguments).connection("a") as lease:
            assert await lease.value("SHOW statement_timeout") == expected


@pytest.mark.parametrize("timeout", [-1, float("nan"), float("inf"), "5", True])
def test_an_impossible_timeout_is_refused(tmp_path, timeout):
    with pytest.raises(forebay.ConfigError, match="number of seconds"):
        forebay.Pool(f"sqlite:///{tmp_path}/a.db").connection(timeout=timeout)


async def test_timeouts_that_race_with_releases_lose_no_slot(sqlite_backend):
    pool, served = sqlite_backend.pool(max_connections=1), []

    async def borrow():
        for _ in range(60):
            with contextlib.suppress(forebay.AcquireTimeout):
                async with pool.connection("a", timeout=0.001):
                    served.append(await asyncio.sleep(0.001))

    await asyncio.gather(*(borrow() for _ in range(4)))
    assert 0 < len(served) == 240 - pool.stats().timeouts < 240
    await pool.assert_whole("a")


async def test_a_silent_server_costs_one_deadline(server_backend):
    with Relay(server_backend.server.port) as relay:
        pool = server_backend.pool(server_backend.url("{tenant}", relay.port), max_connections=1)
        relay.hold()
        with pytest.raises(forebay.ConnectTimeout, match="not finished connecting"):
            await pool.owner("a", timeout=0.1)
        assert pool.stats().opening == 1
        relay.resume()
        await pool.assert_whole("a")
        assert relay.total == 1
        await server_backend.close()


async def test_a_connect_is_retried_within_the_deadline(server_backend):
    with Relay(server_backend.server.port) as relay:
        pool = server_backend.pool(server_backend.url("{tenant}", relay.port), acquire_timeout=20)
        relay.refuse()
        request = asyncio.create_task(pool.owner("a"))
        await until(lambda: pool.stats().connect_failures >= 2)
        relay.accept()
        assert await request == "a"
        await server_backend.close()


async def test_a_dead_server_costs_other_tenants_nothing(server_backend):
    dead = server_backend.url("b", free_port())
    pool = server_backend.pool({"a": server_backend.url("a"), "b": dead}.get, max_connections=2)
    await pool.owner("a")
    doomed = asyncio.gather(*(pool.owner("b", timeout=0.3) for _ in range(9)), return_exceptions=True)
    while not doomed.done():
        assert await pool.owner("a") == "a"
    assert all(isinstance(result, forebay.Unavailable) for result in doomed.result())
    assert pool.stats().evictions == 0


async def test_a_lease_that_comes_back_broken_wakes_a_waiter(postgres_backend):
    pool = postgres_backend.pool(max_connections=1)
    lease = await pool.transaction("a")
    waiter = asyncio.create_task(pool.owner("a"))
    await pool.waiting(1)
    postgres_backend.server.kill_sessions(postgres_backend.user)
    await lease.__aexit__(psycopg.Error, psycopg.Error(), None)
    assert await waiter == "a"


@pytest.mark.parametrize("inner", ["a", "c"])
async def test_nested_borrowing_that_deadlocks_is_named(sqlite_backend, inner):
    pool = sqlite_backend.pool(max_connections=2)
    all_hold_one = asyncio.Barrier(2)

    async def nest(tenant):
        async with pool.connection(tenant) as outer:
            await all_hold_one.wait()
            with pytest.raises(forebay.AcquireTimeout, match="deadlock") as raised:
                await outer.call(pool.pool.fetchone, "SELECT 1", tenant=inner, timeout=0.02)
            await all_hold_one.wait()
        return raised.value.nested

    assert await asyncio.gather(nest("a"), nest("b")) == [True, True]
    await pool.assert_whole("ab")

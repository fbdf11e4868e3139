"""Timeouts, and stopping a statement without going over the budget."""

import asyncio
import importlib

import pytest

import forebay
from tests.harness import until
from tests.harness_mysql import MysqlBackend


def limit_login(backend, connections):
    """The server itself then refuses a socket beyond the budget, and counts the refusal."""
    backend.server.query(f"ALTER USER {backend.user}@'127.0.0.1' WITH MAX_USER_CONNECTIONS {connections}")
    return lambda: backend.server.query("SHOW GLOBAL STATUS LIKE 'Aborted_connects'")


def running(backend):
    sessions = backend.server.query("SHOW PROCESSLIST")
    return sum(row[1] == backend.user and "SLEEP" in (row[7] or "") for row in sessions)


def is_the_drivers(backend, error):
    errors = importlib.import_module("asyncmy.errors" if backend.asynchronous else "pymysql")
    return isinstance(error, errors.OperationalError)


async def test_a_slow_select_times_out_and_keeps_its_connection(backend):
    pool = backend.pool(statement_timeout=0.05)
    with pytest.raises(forebay.StatementTimeout) as caught:
        await pool.call(pool.pool.fetchall, backend.slow_query, tenant="a")
    assert is_the_drivers(backend, caught.value)
    assert (await pool.owner("a"), pool.stats().connects) == ("a", 1)


async def test_a_slow_write_times_out_and_is_undone(backend):
    refusals = limit_login(backend, 2)
    before = refusals()
    pool = backend.pool(max_connections=2, statement_timeout=0.05, idle_in_transaction_timeout=0.2)
    with pytest.raises(forebay.StatementTimeout) as caught:
        await pool.call(pool.pool.execute, "UPDATE owner SET name = 'x' WHERE SLEEP(30) = 0", tenant="a")
    assert is_the_drivers(backend, caught.value)
    await until(lambda: not running(backend), timeout=3)
    assert (await pool.owner("a"), refusals()) == ("a", before)


async def test_lock_waits_time_out(server):
    backends = [MysqlBackend(driver, server) for driver in ("pymysql", "asyncmy")]

    async def blocked(backend, sql):
        pool = backend.pool(lock_timeout=0.1)
        with pytest.raises(forebay.LockTimeout) as caught:
            await pool.call(pool.pool.execute, sql, tenant="a")
        assert is_the_drivers(backend, caught.value)

    with server.admin("tenant_a") as holder:
        holder.begin()
        holder.query("SELECT * FROM owner FOR UPDATE")
        holder.query("SELECT * FROM item")
        statements = ("UPDATE owner SET name = 'x'", "ALTER TABLE item ADD x int")
        await asyncio.gather(*(blocked(backend, sql) for backend in backends for sql in statements))
    for backend in backends:
        await backend.close()


async def test_an_idle_transaction_is_rolled_back(backend):
    pool = backend.pool(idle_in_transaction_timeout=0.05)
    with pytest.raises(forebay.IdleInTransactionTimeout) as caught:
        async with pool.connection("a") as lease:
            await lease.rows("SELECT * FROM owner FOR UPDATE")
            await until(lambda: backend.sockets() == 0)
            assert backend.admin("a", "SELECT * FROM owner FOR UPDATE NOWAIT") == [("a",)]
    assert is_the_drivers(backend, caught.value)


async def test_a_default_leaves_the_servers_own_limit(backend, set_global):
    set_global("innodb_lock_wait_timeout", 7)
    sql = "SELECT @@innodb_lock_wait_timeout, @@lock_wait_timeout"
    for arguments, limits in (({}, (7, 3)), ({"lock_timeout": 2}, (2, 2))):
        pool = backend.pool(**arguments)
        for tenant in "ab":
            assert await pool.call(pool.pool.fetchone, sql, tenant=tenant) == limits


@pytest.mark.parametrize("backend", ["asyncmy"], indirect=True)
@pytest.mark.parametrize("budget", [1, 2])
async def test_a_cancelled_statement_keeps_its_slot_until_it_has_stopped(backend, budget):
    """With room for a second socket it is killed. With none, its timeout ends it."""
    refusals = limit_login(backend, budget)
    before = refusals()
    pool = backend.pool(max_connections=budget, statement_timeout=0.5 if budget == 1 else 30)
    task = asyncio.create_task(pool.pool.fetchall(backend.slow_query, tenant="a"))
    await until(lambda: running(backend))
    task.cancel()
    assert await pool.owner("b") == "b"
    await until(lambda: not running(backend), timeout=3)
    await until(lambda: backend.sockets() == 1)
    assert refusals() == before
    async with pool.connection("b") as lease:
        assert not lease.conn.get_transaction_status()


async def test_closing_the_pool_stops_statements(backend):
    refusals = limit_login(backend, 3)
    before = refusals()
    pool = backend.pool(max_connections=3)
    calls = [pool.call(pool.pool.fetchall, backend.slow_query, tenant=tenant) for tenant in "ab"]
    outcomes = asyncio.gather(*calls, return_exceptions=True)
    await until(lambda: running(backend) == 2)
    await pool.call(pool.pool.close, 0)
    assert [type(outcome) for outcome in await outcomes] == [forebay.PoolClosed] * 2
    await until(lambda: backend.sockets() == 0, timeout=1)
    assert refusals() == before


async def test_too_many_connections_is_back_pressure(backend):
    limit_login(backend, 1)
    pool = backend.pool(max_connections=4)
    calls = [pool.call(pool.pool.fetchone, "SELECT SLEEP(0.02)", tenant=tenant) for tenant in "abcd"]
    assert await asyncio.gather(*calls) == [(0,)] * 4


async def test_a_server_that_turns_read_only_loses_its_connections(backend, set_global):
    pool = backend.pool()
    async with pool.connection("a"), pool.connection("b"):
        pass
    set_global("read_only", 1)
    with pytest.raises(Exception, match="1290"):
        await pool.call(pool.pool.execute, "DELETE FROM item WHERE id = -1", tenant="a")
    await until(lambda: backend.sockets() == 0)

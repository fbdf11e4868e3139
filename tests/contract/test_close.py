"""Shutting a pool down."""

import asyncio
import gc

import pytest

import forebay
from tests.harness import collect_only_new_objects, until


def closing(pool, *args):
    return asyncio.create_task(pool.call(pool.pool.close, *args))


async def test_close_leaves_no_socket_and_can_be_repeated(backend):
    pool = backend.pool()
    await asyncio.gather(*map(pool.owner, "abc"))
    await asyncio.gather(closing(pool), closing(pool))
    await closing(pool)
    assert (pool.pool.closed, pool.stats().open, pool.stats().closing) == (True, 0, 0)
    assert backend.server is None or backend.sockets() == 0
    with pytest.raises(forebay.PoolClosed):
        await pool.owner("a")


async def test_a_pool_that_was_never_used_closes(sqlite_backend):
    pool = sqlite_backend.pool(central=sqlite_backend.url("f"))
    await closing(pool)
    with pytest.raises(forebay.PoolClosed):
        await pool.central()


async def test_close_fails_waiters_and_lets_leases_finish(backend, fresh_id):
    pool = backend.pool(max_connections=1)
    async with pool.transaction("a") as lease:
        waiter = asyncio.create_task(pool.owner("b"))
        await pool.waiting(1)
        closed = closing(pool, 30)
        with pytest.raises(forebay.PoolClosed):
            await waiter
        await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
        assert not closed.done()
    await asyncio.wait_for(closed, 10)
    assert backend.has_item(fresh_id)


async def test_work_that_close_undoes_is_an_error_for_its_holder(backend, fresh_id):
    pool = backend.pool()
    lease = await pool.transaction("a")
    await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
    await closing(pool, 0.01)
    with pytest.raises(forebay.PoolClosed):
        await lease.release()
    assert not backend.has_item(fresh_id)
    assert backend.server is None or backend.sockets() == 0


async def test_close_aborts_a_statement_after_the_grace(backend):
    pool = backend.pool()
    running = asyncio.create_task(pool.call(pool.pool.fetchone, backend.slow_query, tenant="a"))
    await until(lambda: any(lease.in_database > 0.02 for lease in pool.stats().leases))
    await closing(pool, 0.01)
    await asyncio.wait([running], timeout=10)
    assert isinstance(running.exception(), forebay.PoolClosed)
    assert (pool.stats().open, pool.stats().closing) == (0, 0)
    assert backend.server is None or await until(lambda: backend.sockets() == 0)


async def test_a_cancelled_close_goes_on(async_backend):
    pool = async_backend.pool()
    lease = await pool.connection("a")
    closed = closing(pool, 0.05)
    await until(lambda: pool.pool.closed)
    closed.cancel()
    await until(lambda: pool.stats().open == pool.stats().closing == 0)
    with pytest.raises(forebay.PoolClosed):
        await lease.rows("SELECT 1")
    await lease.release()


async def test_a_lease_that_comes_back_broken_ends_a_close(postgres_backend):
    pool = postgres_backend.pool()
    lease = await pool.transaction("a")
    closed = closing(pool, 30)
    await until(lambda: pool.pool.closed)
    postgres_backend.server.kill_sessions(postgres_backend.user)
    await lease.__aexit__(KeyError, KeyError(), None)
    await asyncio.wait_for(closed, 10)


async def test_a_pool_that_is_collected_hangs_up(server_backend, request):
    collect_only_new_objects(request)
    await server_backend.pool().owner("a")
    assert server_backend.sockets() == 1
    server_backend.subjects.clear()
    await until(lambda: gc.collect() >= 0 and server_backend.sockets() == 0)

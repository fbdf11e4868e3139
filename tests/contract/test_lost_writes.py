"""A block that ends without an error has committed everything that it wrote."""

import asyncio
from contextlib import suppress
from functools import partial

import psycopg
import pytest

import forebay


def stored(backend, first):
    return backend.admin("a", f"SELECT id FROM item WHERE id BETWEEN {first} AND {first + 1}")


@pytest.fixture
def two_ids(fresh_id):
    return 5_000_000 + 2 * fresh_id


async def test_a_caught_error_that_undid_earlier_writes_is_raised_at_the_end(postgres_backend, fresh_id):
    pool = postgres_backend.pool()
    blocks = [pool.transaction] if pool.driver == "asyncpg" else [pool.transaction, pool.connection]
    for block in blocks:
        with pytest.raises(Exception) as raised:
            async with block("a") as lease:
                await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
                with suppress(Exception):
                    await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
        assert raised.value.sqlstate == "25P02"
    assert pool.stats().connects == 1


async def test_a_caught_error_that_undid_nothing_ends_quietly(postgres_backend, fresh_id):
    pool = postgres_backend.pool()
    async with pool.transaction("a") as lease:
        await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
        await lease.rows("SAVEPOINT attempt")
        with suppress(Exception):
            await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
        await lease.rows("ROLLBACK TO attempt")
    async with pool.transaction("a") as lease:
        await lease.rows(f"SELECT id FROM item WHERE id = {fresh_id} FOR UPDATE")
        with suppress(Exception):
            await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
    assert postgres_backend.admin("a", f"SELECT count(*) FROM item WHERE id = {fresh_id}") == [(1,)]


def test_a_stream_cut_short_does_not_hide_the_loss_of_earlier_writes(tenant_postgres, fresh_id):
    with (
        forebay.Pool(tenant_postgres.url("tenant_a")) as pool,
        pytest.raises(psycopg.errors.InFailedSqlTransaction),
    ):
        with pool.connection() as conn:
            conn.execute("INSERT INTO item VALUES (%s)", [fresh_id])
            for _ in conn.cursor().stream("SELECT generate_series(1, 100000000)"):
                break


async def test_a_timeout_that_rolls_sqlite_back_commits_no_half(sqlite_backend, two_ids):
    pool = sqlite_backend.pool(statement_timeout=0.05)
    for block in (pool.transaction, pool.connection):
        with pytest.raises(forebay.StatementTimeout):
            async with block("a") as lease:
                await lease.rows(f"INSERT INTO item VALUES ({two_ids})")
                with pytest.raises(forebay.StatementTimeout):
                    await lease.rows(f"INSERT INTO item SELECT * FROM ({sqlite_backend.slow_query})")
                await lease.rows(f"INSERT INTO item VALUES ({two_ids + 1})")
        assert stored(sqlite_backend, two_ids) == []


@pytest.mark.parametrize("block", ["transaction", "connection"])
async def test_a_caught_deadlock_commits_no_half(server_backend, two_ids, block):
    pool, both_locked = server_backend.pool(), asyncio.Barrier(2)
    if (pool.driver, block) == ("asyncpg", "connection"):
        block = "transaction"  # its statements would each have committed
    server_backend.admin("a", f"INSERT INTO item VALUES (-{two_ids}), (-{two_ids + 1})")

    async def transfer(own, other):
        async with getattr(pool, block)("a") as lease:
            await lease.rows(f"DELETE FROM item WHERE id = -{own}")
            await both_locked.wait()
            with suppress(Exception):
                await lease.rows(f"DELETE FROM item WHERE id = -{other}")
            with suppress(Exception):
                await lease.rows(f"INSERT INTO item VALUES ({own})")

    ends = await asyncio.gather(
        transfer(two_ids, two_ids + 1), transfer(two_ids + 1, two_ids), return_exceptions=True
    )
    assert sum(end is None for end in ends) == len(stored(server_backend, two_ids)) == 1


async def test_a_retry_after_a_deadlock_and_a_rollback_commits(server_backend, two_ids):
    pool, both_locked = server_backend.pool(), asyncio.Barrier(2)
    server_backend.admin("a", f"INSERT INTO item VALUES (-{two_ids}), (-{two_ids + 1})")

    async def transfer(own, other):
        async with pool.connection("a") as lease:
            await lease.rows("BEGIN")
            await lease.rows(f"DELETE FROM item WHERE id = -{own}")
            await both_locked.wait()
            with suppress(Exception):
                await lease.rows(f"DELETE FROM item WHERE id = -{other}")
            await lease.rows("ROLLBACK")
            await lease.rows(f"INSERT INTO item VALUES ({own})")

    await asyncio.gather(transfer(two_ids, two_ids + 1), transfer(two_ids + 1, two_ids))
    assert len(stored(server_backend, two_ids)) == 2


async def test_a_caught_loss_of_the_connection_is_raised_at_the_end(server_backend, two_ids):
    pool = server_backend.pool()
    block = pool.transaction if pool.driver == "asyncpg" else pool.connection
    ending = (
        "KILL CONNECTION_ID()" if "my" in pool.driver else "SELECT pg_terminate_backend(pg_backend_pid())"
    )
    with pytest.raises(Exception, match="not committed|closed"):
        async with block("a") as lease:
            await lease.rows(f"INSERT INTO item VALUES ({two_ids})")
            for sql in (ending, "SELECT 1"):
                with suppress(Exception):
                    await lease.rows(sql)
    assert not stored(server_backend, two_ids)


async def test_closing_the_connection_inside_a_transaction_is_an_error(backend, two_ids):
    with pytest.raises(Exception, match="closed"):
        async with backend.pool().transaction("a") as lease:
            await lease.rows(f"INSERT INTO item VALUES ({two_ids})")
            await lease.call(lease.conn.close)
    assert not stored(backend, two_ids)


async def test_a_lease_revoked_as_its_block_ends_raises(backend, two_ids):
    with pytest.raises(forebay.PoolClosed):
        async with backend.pool().transaction("a") as lease:
            await lease.rows(f"INSERT INTO item VALUES ({two_ids})")
            lease.lease.link.revoked = partial(forebay.PoolClosed, "the first of the janitor's two steps")
    assert not stored(backend, two_ids)


async def test_fetching_from_a_write_raises_nothing_once_it_is_committed(backend, two_ids):
    pool = backend.pool()
    assert await pool.call(pool.pool.fetchone, f"INSERT INTO item VALUES ({two_ids})", tenant="a") is None
    assert await pool.call(pool.pool.fetchall, f"INSERT INTO item VALUES ({two_ids + 1})", tenant="a") == []
    assert len(stored(backend, two_ids)) == 2


@pytest.mark.parametrize("call", ["lastval()", "LAST_INSERT_ID()", "last_insert_rowid()"])
async def test_a_lone_statement_cannot_ask_for_the_last_key(backend, call):
    pool = backend.pool()
    with pytest.raises(forebay.ConfigError, match="RETURNING"):
        await pool.call(pool.pool.fetchone, f"SELECT {call}", tenant="a")

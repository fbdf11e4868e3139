"""A handle does what the driver's connection does, dies at release, and passes nothing on."""

import asyncio
import io

import asyncpg
import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg.types import TypeInfo
from psycopg.types.string import TextLoader

import forebay
from tests.harness import until
from tests.postgres.conftest import collect, inside

TABLE_LOCKS = "SELECT count(*) FROM pg_locks WHERE relation = 't_a.item'::regclass"


async def test_psycopg_features_work_and_then_die(psycopg_db, fresh_id):
    pool = psycopg_db.pool()
    async with pool.connection("a") as lease:
        conn, call = lease.conn, lease.call
        assert isinstance(conn, psycopg.AsyncConnection if pool.asynchronous else psycopg.Connection)
        cursor, named = conn.cursor(), conn.cursor("named")
        async with inside(lease, cursor.copy("COPY item FROM STDIN")) as copy:
            await call(copy.write_row, [fresh_id])
        async with inside(lease, conn.pipeline()) as pipeline:
            await call(cursor.execute, "SELECT id FROM item WHERE id = %s", [fresh_id], prepare=True)
        assert await call(cursor.fetchall) == [(fresh_id,)]
        assert await collect(lease, conn.cursor().stream("SELECT name FROM owner")) == [("a",)]
        assert (await call(TypeInfo.fetch, conn, "mood")).name == "mood"
        await call(named.execute, "SELECT generate_series(1, 3)")
        step = named.__anext__ if pool.asynchronous else named.__next__
        assert await call(step) == (1,)
        by_hand = (psycopg.AsyncClientCursor if pool.asynchronous else psycopg.ClientCursor)(conn)
        await call(by_hand.execute, "SET work_mem = '77MB'")
    async with pool.connection("a") as lease:
        for use in (
            lambda: conn.execute("SELECT 1"),
            lambda: conn.pgconn,
            lambda: cursor.execute("SELECT 1"),
            lambda: by_hand.execute("SELECT 1"),
            cursor.fetchall,
            named.fetchone,
            step,
            pipeline.sync,
            copy.read,
        ):
            with pytest.raises(forebay.ConnectionReleased):
                await lease.call(use)
        assert await lease.value("SHOW work_mem") != "77MB"
    assert pool.stats().connects == 1
    named._closed = True  # or it warns when it is collected


async def test_psycopg_client_state_stays_with_its_tenant(psycopg_db):
    pool, heard = psycopg_db.pool(), []
    async with pool.connection("a") as lease:
        conn = lease.conn
        await lease.call(conn.set_autocommit, True)
        await lease.call(conn.set_read_only, True)
        conn.adapters.register_loader("int4", TextLoader)
        conn.add_notice_handler(heard.append)
        conn.add_notify_handler(heard.append)
        conn.row_factory, conn.prepare_threshold, conn.prepared_max = dict_row, 0, 1
        cursor = await lease.call(conn.execute, "SELECT 1 AS n")
        assert await lease.call(cursor.fetchone) == {"n": "1"}
    async with pool.connection("b") as lease:
        conn = lease.conn
        assert (conn.autocommit, conn.read_only, conn.prepare_threshold) == (False, None, 5)
        assert await lease.rows("SELECT 1") == [(1,)]
        await lease.rows("DO $$ BEGIN RAISE NOTICE 'secret'; END $$; LISTEN b; NOTIFY b")
    assert heard == []


async def test_psycopg_notifications_stay_with_their_lease(psycopg_db):
    pool = psycopg_db.pool(options={"autocommit": True})
    async with pool.connection("a") as lease:
        await lease.rows("LISTEN news")
        psycopg_db.admin("NOTIFY news, 'first'")
        [first] = await collect(lease, lease.conn.notifies(stop_after=1, timeout=5))
        assert first.payload == "first"
        psycopg_db.admin("NOTIFY news, 'unread'")
    async with pool.connection("b") as lease:
        await lease.rows("SELECT 1")
        assert await collect(lease, lease.conn.notifies(timeout=0)) == []


async def test_what_the_psycopg_hook_registers_serves_every_tenant(psycopg_db):
    pool = psycopg_db.pool(on_connect=lambda conn: conn.adapters.register_loader("int4", TextLoader))
    for tenant in "ab":
        assert await pool.call(pool.pool.fetchone, "SELECT 1", tenant=tenant) == ("1",)


async def test_an_unfinished_stream_does_not_reach_the_next_lease(psycopg_db):
    pool = psycopg_db.pool(options={"autocommit": True})
    async with pool.connection("a") as lease:
        rows = lease.conn.cursor().stream("SELECT name FROM owner, generate_series(1, 100000)")
        step = rows.__anext__ if pool.asynchronous else rows.__next__
        await lease.call(step)
    async with pool.connection("b") as lease:
        with pytest.raises(forebay.ConnectionReleased):
            await lease.call(step)
        assert await lease.value("SELECT name FROM owner") == "b"


async def test_asyncpg_features_work_and_then_die(asyncpg_db, fresh_id):
    pool = asyncpg_db.pool().pool
    async with pool.connection("a") as conn:
        assert isinstance(conn, asyncpg.Connection)
        await conn.copy_records_to_table("item", records=[(fresh_id,)])
        await conn.copy_from_query("SELECT name FROM owner", output=(output := io.BytesIO()))
        assert output.getvalue() == b"a\n"
        statement, fetch = await conn.prepare("SELECT name FROM owner"), conn.fetch
        assert await statement.fetchval() == "a"
        async with conn.transaction(), conn.transaction():
            cursor = await conn.cursor("SELECT generate_series(1, 3)")
            assert [row[0] for row in await cursor.fetch(2)] == [1, 2]
            assert [row[0] async for row in statement.cursor()] == ["a"]
        transaction = conn.transaction()
    async with pool.connection("a"):
        for use in (statement.fetch, cursor.fetchrow, transaction.start, lambda: fetch("SELECT 1")):
            with pytest.raises(forebay.ConnectionReleased):
                await use()
    async with pool.connection("b"):
        with pytest.raises(forebay.ConnectionReleased):
            await statement.fetch()
    assert pool.stats().connects == 1


async def test_asyncpg_client_state_stays_with_its_tenant(asyncpg_db):
    pool, heard = asyncpg_db.pool().pool, []

    def hear(*details):
        heard.append(details)

    async with pool.connection("a") as conn:
        await conn.add_listener("news", hear)
        await conn.execute("NOTIFY news, 'mine'")
        await until(lambda: heard)
        assert (heard[0][0], heard.pop()[3]) == (conn, "mine")
        conn.add_log_listener(hear)
        conn.add_query_logger(hear)
    async with pool.connection("b") as conn:
        await conn.execute("DO $$ BEGIN RAISE NOTICE 'secret'; END $$; LISTEN news; NOTIFY news")
        await asyncio.sleep(0)
        await conn.set_type_codec("int4", schema="pg_catalog", encoder=str, decoder=str)
        assert await conn.fetchval("SELECT 1") == "1"
    assert heard == []
    assert (await pool.fetchone("SELECT 1", tenant="a"))[0] == 1


async def test_asyncpg_holds_no_lock_for_a_statement_that_never_ran(asyncpg_db):
    pool = asyncpg_db.pool().pool
    async with pool.connection("a") as conn:
        await conn.prepare("SELECT * FROM item")
    assert asyncpg_db.admin(TABLE_LOCKS) == [(0,)]
    with pytest.raises(asyncpg.DataError):
        await pool.fetchall("SELECT * FROM item WHERE id = $1", ["text"], tenant="a")
    assert asyncpg_db.admin(TABLE_LOCKS) == [(0,)]
    assert pool.stats().connects == 1

"""A handle is the driver's connection until its release, and nothing afterwards."""

import importlib

import pytest

import forebay
from tests.harness import until

KINDS = ["Cursor", "DictCursor", "SSCursor", "SSDictCursor"]
MANY_ROWS = "SELECT REPEAT('x', 1000) FROM information_schema.collations a, information_schema.collations b"


def cursor_type(backend, name):
    return getattr(importlib.import_module(f"{backend.driver}.cursors"), name)


async def test_cursors_of_every_class_work_and_die_with_the_lease(backend):
    pool = backend.pool()
    for name in KINDS:
        kind = cursor_type(backend, name)
        async with pool.connection("a") as lease:
            conn = lease.conn
            assert isinstance(conn, importlib.import_module(backend.driver).Connection)
            for cursor in (by_hand := kind(conn), conn.cursor(kind)):
                assert isinstance(cursor, kind)
                assert cursor.connection is conn
                await lease.call(cursor.execute, "SELECT name FROM owner WHERE name = %s", ["a"])
                assert list(await lease.call(cursor.fetchall)) == [
                    {"name": "a"} if "Dict" in name else ("a",)
                ]
        for call in (
            (cursor.fetchall,),
            (cursor.execute, "SELECT 1"),
            (by_hand.execute, "SELECT 1"),
            (conn.commit,),
            (conn.thread_id,),
        ):
            with pytest.raises(forebay.ConnectionReleased):
                await pool.call(*call)
        await pool.call(cursor.close)
        conn.close()
    assert (await pool.owner("a"), pool.stats().connects) == ("a", 1)


async def test_batches_and_procedures(backend):
    backend.create(name := backend.user)
    backend.admin(name, "CREATE PROCEDURE twice(n int) BEGIN SELECT n * 2; INSERT INTO item VALUES (n); END")
    pool = backend.pool()
    async with pool.connection(name) as lease:
        cursor = lease.conn.cursor()
        assert await lease.call(cursor.executemany, "INSERT INTO item VALUES (%s)", [(1,), (2,)]) == 2
        await lease.call(cursor.callproc, "twice", [3])
        assert await lease.call(cursor.fetchone) == (6,)
    assert backend.admin(name, "SELECT id FROM item") == [(1,), (2,), (3,)]
    assert (await pool.owner("a"), pool.stats().connects) == ("a", 1)


@pytest.mark.filterwarnings("ignore:Previous unbuffered result")
@pytest.mark.parametrize("fails", [False, True])
async def test_unread_rows_never_reach_the_next_borrower(backend, fails):
    pool = backend.pool(max_connections=1, options={"autocommit": True})
    lease = await pool.connection("a")
    cursor = lease.conn.cursor(cursor_type(backend, "SSCursor"))
    await lease.call(cursor.execute, MANY_ROWS + " LIMIT 2000")
    await lease.call(cursor.fetchone)
    await lease.__aexit__(*((KeyError, KeyError(), None) if fails else (None, None, None)))
    assert await pool.owner("b") == "b"
    with pytest.raises(forebay.ConnectionReleased):
        await pool.call(cursor.fetchone)
    await until(lambda: backend.sockets() == 1)


async def test_an_error_while_reading_rows_retires_the_connection(backend):
    def refuse(_):
        raise KeyError

    pool = backend.pool(max_connections=1, options={"autocommit": True})
    async with pool.connection("a") as lease:
        getattr(lease.conn, "_decoders" if backend.asynchronous else "decoders")[253] = refuse
        with pytest.raises(KeyError):
            await lease.rows("SELECT name FROM owner UNION ALL SELECT 'z'")
    assert (await pool.owner("a"), pool.stats().connects) == ("a", 2)


async def test_what_a_borrower_assigns_ends_with_the_lease(backend):
    pool = backend.pool()
    async with pool.connection("a") as lease:
        kind = cursor_type(backend, "DictCursor")
        setattr(lease.conn, "_cursor_cls" if backend.asynchronous else "cursorclass", kind)
        getattr(lease.conn, "_decoders" if backend.asynchronous else "decoders")[253] = str.upper
        assert isinstance(lease.conn.cursor(), kind)
        assert await lease.call(lease.conn.query, "SELECT name FROM owner") == 1
    assert (await pool.owner("a"), pool.stats().connects) == ("a", 1)


async def test_a_handle_never_reconnects(backend):
    pool = backend.pool()
    async with pool.connection("a") as lease:
        backend.server.kill_sessions(backend.user)
        with pytest.raises(lease.conn.OperationalError):
            await lease.call(lease.conn.ping, True)
        with pytest.raises(forebay.Error, match="cannot reconnect"):
            await lease.call(lease.conn.connect)
        assert backend.sockets() == 0
    assert await pool.owner("a") == "a"


@pytest.mark.parametrize("backend", ["asyncmy"], indirect=True)
async def test_a_prepared_statement_dies_with_the_lease(backend):
    async with backend.pool().pool.connection("a") as conn:
        statement = await conn.prepare("SELECT name FROM owner WHERE 1 = ?")
        assert (await statement.execute([1])).rows == (("a",),)
    with pytest.raises(forebay.ConnectionReleased):
        await statement.execute([1])

"""What SQLite's borrowers can do with a handle, and what they cannot leave behind."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys
import threading
from unittest import mock

import aiosqlite
import pytest

import forebay
from testbed.waiting import eventually
from tests.harness import SqliteBackend, until


@pytest.fixture
def files(tmp_path):
    return SqliteBackend(False, tmp_path)


@pytest.fixture
def pool(files):
    with forebay.Pool(files.url("{tenant}"), max_connections=1, lock_timeout=0.02) as pool:
        yield pool


async def test_a_handle_has_the_drivers_type(sqlite_backend):
    async with sqlite_backend.pool().connection("a") as lease:
        module = aiosqlite if sqlite_backend.asynchronous else sqlite3
        assert isinstance(lease.conn, module.Connection)
        assert isinstance(await lease.call(lease.conn.cursor), module.Cursor)


def test_cursors_behave_as_the_drivers_own(pool):
    class Doubling(sqlite3.Cursor):
        def twice(self):
            return self.fetchone()[0] * 2

    with pool.connection("a") as conn:
        cursor = conn.executemany("INSERT INTO item VALUES (?)", ((n,) for n in range(1, 5)))
        assert (cursor.rowcount, cursor.connection, conn.total_changes) == (4, conn, 4)
        assert conn.execute("INSERT INTO item VALUES (:id)", {"id": 9}).lastrowid == 9
        cursor = conn.execute("SELECT id FROM item")
        assert (cursor.description[0][0], cursor.fetchmany(2), next(cursor)) == ("id", [(1,), (2,)], (3,))
        assert list(cursor) == [(4,), (9,)]
        assert conn.cursor(Doubling).execute("SELECT 4").twice() == 8
        with pytest.raises(conn.IntegrityError), conn:
            conn.execute("INSERT INTO item VALUES (9)")
        assert not conn.in_transaction


def test_everything_made_from_a_handle_dies_with_it_and_frees_the_file(pool, files):
    with pool.connection("a") as conn:
        conn.executescript("INSERT INTO item VALUES (1), (2), (3); CREATE TABLE t AS SELECT zeroblob(4) AS b")
        cursor, blob, dump = conn.execute("SELECT * FROM item"), conn.blobopen("t", "b", 1), conn.iterdump()
        next(cursor), next(dump), next(dump), next(dump)
    uses = [
        *(conn.cursor, conn.commit, conn.rollback, conn.iterdump, conn.interrupt, conn.__enter__),
        *(cursor.fetchone, cursor.fetchall, blob.read, dump.__next__),
        lambda: cursor.execute("SELECT 1"),
        lambda: conn.in_transaction,
        lambda: setattr(conn, "row_factory", None),
        lambda: blob.write(b"x"),
    ]
    for use in uses:
        with pytest.raises(forebay.ConnectionReleased):
            use()
    conn.close(), cursor.close(), blob.close()
    files.admin("a", "BEGIN EXCLUSIVE")
    assert pool.fetchone("SELECT count(*) FROM item", tenant="a") == (3,)
    assert pool.stats().connects == 1


async def test_an_async_cursor_dies_with_its_lease(files):
    async with forebay.AsyncPool(files.url("{tenant}")) as pool:
        async with pool.connection("a") as conn:
            async with conn.execute("SELECT name FROM owner") as cursor:
                assert [row async for row in cursor] == [("a",)]
            assert "CREATE TABLE item" in "".join([line async for line in conn.iterdump()])
            cursor = await conn.execute("SELECT 1")
        for use in (cursor.fetchall, conn.commit, conn.interrupt, lambda: conn.execute("SELECT 1")):
            with pytest.raises(forebay.ConnectionReleased):
                await use()


def test_a_blob_is_written_and_committed(pool, files):
    with pool.transaction("a") as conn:
        conn.execute("CREATE TABLE t AS SELECT zeroblob(4) AS b")
        with conn.blobopen("t", "b", 1) as blob:
            assert isinstance(blob, sqlite3.Blob)
            blob.write(b"ab")
            assert (len(blob), blob.tell(), blob[0:2]) == (4, 2, b"ab")
        left_open = conn.blobopen("t", "b", 1)
        left_open[2:] = b"cd"
    assert files.admin("a", "SELECT b FROM t") == [(b"abcd",)]


async def test_a_backup_goes_to_a_plain_connection_or_another_tenant(sqlite_backend):
    pool = sqlite_backend.pool()
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as copy:
        async with pool.connection("a") as source, pool.connection("b") as target:
            await source.call(source.conn.backup, copy)
            await source.call(source.conn.backup, target.conn)
        assert copy.execute("SELECT name FROM owner").fetchall() == [("a",)]
    assert await pool.owner("b") == "a"


async def test_a_row_factory_lasts_for_its_lease(sqlite_backend):
    pool = sqlite_backend.pool()
    async with pool.connection("a") as lease:
        lease.conn.row_factory, lease.conn.text_factory = sqlite3.Row, bytes
        cursor = await lease.call(lease.conn.execute, "SELECT name FROM owner")
        assert (await lease.call(cursor.fetchone))["name"] == b"a"
        await lease.rows("INSERT INTO item VALUES (1)")
    assert await pool.call(pool.pool.fetchone, "SELECT name FROM owner", tenant="a") == ("a",)
    assert pool.stats().connects == 1


@pytest.mark.parametrize(
    ("leave", "probe"),
    [
        ("PRAGMA query_only = 1", "PRAGMA query_only"),
        ("CREATE TEMP TABLE t (x)", "SELECT count(*) FROM sqlite_temp_master"),
        ("ATTACH ':memory:' AS other", "SELECT count(*) FROM pragma_database_list WHERE name = 'other'"),
    ],
)
async def test_session_state_ends_with_its_lease(sqlite_backend, leave, probe):
    pool = sqlite_backend.pool(max_connections=1)
    async with pool.connection("a") as lease:
        await lease.rows(leave)
        assert await lease.value(probe) == 1
    assert await pool.call(pool.pool.fetchone, probe, tenant="a") == (0,)


async def test_a_handle_that_its_borrower_closed_is_replaced(sqlite_backend):
    pool = sqlite_backend.pool(max_connections=1)
    async with pool.connection("a") as lease:
        await lease.call(lease.conn.close)
    await pool.assert_whole("a")


def test_what_the_hook_sets_up_lasts(files):
    def hook(conn):
        conn.row_factory = sqlite3.Row
        conn.create_function("double", 1, lambda n: n * 2)
        conn.execute("PRAGMA foreign_keys = 1")
        conn.execute("PRAGMA busy_timeout = 1234")

    sql = "SELECT double(2) AS n, * FROM pragma_foreign_keys, pragma_busy_timeout"
    with forebay.Pool(files.url("{tenant}"), on_connect=hook) as pool:
        for lane in (None, "background", None):
            row = pool.fetchone(sql, tenant="a", lane=lane)
            assert dict(row) == {"n": 4, "foreign_keys": 1, "timeout": 1234}
        assert pool.stats().connects == 1


def test_options_reach_the_driver(files):
    class Own(sqlite3.Connection):
        def answer(self):
            return 42

    options = {"isolation_level": None, "timeout": 0.25, "factory": Own}
    with forebay.Pool(files.url("{tenant}"), options=options) as pool, pool.connection("a") as conn:
        assert (conn.isolation_level, conn.answer()) == (None, 42)
        assert conn.execute("PRAGMA busy_timeout").fetchone() == (250,)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has `autocommit` since 3.12")
async def test_with_autocommit_off_every_lease_is_a_transaction(sqlite_backend):
    pool = sqlite_backend.pool(options={"autocommit": False})
    for item in (1, 2):
        with pytest.raises(KeyError):
            async with pool.connection("a") as lease:
                await lease.rows(f"INSERT INTO item VALUES ({item})")
                await lease.call(lease.conn.commit)
                await lease.rows(f"INSERT INTO item VALUES (-{item})")
                raise KeyError
    assert sqlite_backend.admin("a", "SELECT id FROM item") == [(1,), (2,)]


def test_execute_counts_the_rows_of_returning(pool):
    assert pool.execute("INSERT INTO item VALUES (1), (2), (3) RETURNING id", tenant="a") == 3
    assert pool.fetchone("DELETE FROM item WHERE id > 1 RETURNING id", tenant="a") == (2,)
    assert pool.fetchall("SELECT id FROM item", tenant="a") == [(1,)]


async def test_a_commit_that_fails_is_raised_and_rolled_back(sqlite_backend):
    sqlite_backend.admin("a", "CREATE TABLE part (item REFERENCES item DEFERRABLE INITIALLY DEFERRED)")
    pool = sqlite_backend.pool(on_connect=lambda conn: conn.execute("PRAGMA foreign_keys = 1"))
    with pytest.raises(sqlite3.IntegrityError):
        async with pool.connection("a") as lease:
            await lease.rows("INSERT INTO part VALUES (1)")
    assert await pool.call(pool.pool.fetchall, "SELECT * FROM part", tenant="a") == []


async def test_transactions_that_read_and_then_write_take_turns(sqlite_backend):
    pool = sqlite_backend.pool(lock_timeout=30, on_connect=lambda conn: conn.execute("PRAGMA synchronous=0"))

    async def append():
        async with pool.transaction("a") as lease:
            await lease.rows(f"INSERT INTO item VALUES ({await lease.value('SELECT count(*) FROM item')})")

    await asyncio.gather(*(append() for _ in range(6)))
    assert sqlite_backend.admin("a", "SELECT max(id) FROM item") == [(5,)]


async def test_close_does_not_wait_on_a_statement_that_is_inside_a_callback(files):
    pool = files.pool()
    lease, inside, leave = await pool.connection("a"), [], []

    def linger():
        inside.append(True)
        while not leave:
            pass

    lease.conn.create_function("linger", 0, linger)
    running = asyncio.create_task(lease.rows("SELECT linger()"))
    await until(lambda: inside)
    await pool.call(pool.pool.close, 0)
    leave.append(True)
    await asyncio.gather(running, return_exceptions=True)
    with contextlib.suppress(forebay.PoolClosed):
        await lease.release()
    assert pool.stats().open == 0


def test_a_file_that_cannot_be_opened_leaves_no_thread_and_no_noise(files):
    async def ask():
        async with forebay.AsyncPool(files.url("{tenant}")) as pool:
            with pytest.raises(forebay.UnknownTenant):
                await pool.execute("SELECT 1", tenant="nobody")

    before = set(threading.enumerate())
    with mock.patch("threading.excepthook") as crashed:
        for _ in range(20):
            asyncio.run(ask())
        eventually(lambda: set(threading.enumerate()) <= before)
    crashed.assert_not_called()


@pytest.mark.parametrize("pool_type", ["Pool", "AsyncPool"])
def test_many_files_fit_in_few_descriptors(files, pool_type):
    template = (files.directory / "a.db").read_bytes()
    for n in range(100):
        (files.directory / f"{n}.db").write_bytes(template)
    program = f"""if True:
        import asyncio, inspect, resource, forebay
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        async def main():
            pool = forebay.{pool_type}({files.url("{tenant}")!r})
            for n in range(100):
                row = pool.fetchone("SELECT name FROM owner", tenant=n)
                assert (await row if inspect.isawaitable(row) else row) == ("a",)
        asyncio.run(main())
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=50)


def test_calls_that_read_the_c_structure_raise_rather_than_crash(tmp_path):
    with forebay.Pool(f"sqlite:///{tmp_path}/one.db") as pool, pool.connection() as conn:
        with pytest.raises(sqlite3.ProgrammingError):
            sqlite3.Cursor(conn).execute("SELECT 1")
        with (
            contextlib.closing(sqlite3.connect(":memory:")) as plain,
            pytest.raises(sqlite3.ProgrammingError),
        ):
            plain.backup(conn)

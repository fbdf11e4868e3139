"""What a failed connect means, and which server a connect settles for."""

import asyncio
import contextlib
import ctypes
import gc
import os
import time

import asyncpg
import psycopg
import pytest

import forebay
import testbed
from forebay._core import Failure
from forebay._drivers import adapter, psycopg_scram, scram
from forebay._pool.runtime import drive
from forebay._tenancy.urls import parse
from tests.harness import release, until
from tests.postgres.conftest import DATABASE

WRITE = "CREATE TEMP TABLE written ()"


@pytest.fixture(scope="module")
def secure():
    with testbed.Postgres(max_connections=8, tls=True) as server:
        server.create_role("limited", connection_limit=0)
        with server.admin() as admin:
            admin.execute("CREATE DATABASE tight CONNECTION LIMIT 0")
        yield server


@pytest.fixture(scope="module")
def standby(secure):
    with secure.standby() as server:
        yield server


def url_of(db, server, database="postgres", user="app", ports=None):
    url = server.url(database, user, f"postgresql+{db.driver}")
    hosts = ",".join(f"{server.host}:{port}" for port in ports or [server.port])
    return url.replace(f"{server.host}:{server.port}", hosts)


async def failure(db, url, password=None):
    address = parse(url)
    link_type = adapter(db.driver, db.asynchronous)
    with pytest.raises(Exception) as caught:
        await link_type.connect(None, address, password or testbed.PASSWORD, {}, time.monotonic() + 5)
    return link_type.failure_of(caught.value)


@contextlib.contextmanager
def read_only(server):
    def switch(value):
        with server.admin() as admin:
            admin.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            admin.execute("SELECT pg_reload_conf()")
            testbed.eventually(lambda: admin.execute("SHOW transaction_read_only").fetchone() == (value,))

    switch("on")
    try:
        yield
    finally:
        switch("off")


@pytest.mark.parametrize("mode", ["disable", "prefer", "require"])
async def test_failures_are_told_apart(db, secure, mode):
    def url(**parts):
        return f"{url_of(db, secure, **parts)}?sslmode={mode}"

    assert await failure(db, url(), "wrong") is Failure.REFUSED
    assert await failure(db, url(database="nothing")) is Failure.UNKNOWN
    assert await failure(db, url(ports=[testbed.free_port()])) is Failure.SERVER_DOWN
    assert await failure(db, url(user="limited")) is Failure.SERVER_FULL
    assert await failure(db, url(database="tight")) is Failure.BUSY


async def test_a_full_server(db, secure):
    await until(lambda: secure.sessions() == 0)
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(secure.admin())
        assert await failure(db, url_of(db, secure)) is Failure.SERVER_FULL


async def test_tls_failures_are_refusals(db, secure, standby):
    assert await failure(db, db.url() + "?sslmode=require") is Failure.REFUSED
    for authority in (standby.ca_file, secure.directory / "missing.pem"):
        url = f"{url_of(db, secure)}?sslmode=verify-full&sslrootcert={authority}"
        assert await failure(db, url) is Failure.REFUSED


@pytest.fixture(scope="module")
def recovering(secure):
    server = secure.standby()
    server.settings = {**server.settings, "hot_standby": "off"}
    server._is_ready = lambda: "entering standby mode" in server.log_text()
    with server:
        yield server


async def test_a_server_that_is_starting_is_down(db, recovering):
    assert await failure(db, url_of(db, recovering)) is Failure.SERVER_DOWN


async def test_no_primary_among_the_hosts_is_down(db, standby):
    assert await failure(db, url_of(db, standby) + "?target_session_attrs=read-write") is Failure.SERVER_DOWN


async def test_the_writable_host_is_chosen(db, secure, standby):
    async def recovering(ports, query=""):
        pool = db.pool(url_of(db, secure, ports=ports) + query)
        return (await pool.call(pool.pool.fetchone, "SELECT pg_is_in_recovery()"))[0]

    assert not await recovering([standby.port, secure.port])
    assert await recovering([standby.port, testbed.free_port()])
    assert await recovering([standby.port, secure.port], "?target_session_attrs=any")


async def test_a_demoted_server_is_left(db, secure):
    with testbed.Relay(secure.port) as relay:
        pool = db.pool(url_of(db, secure, ports=[relay.port]), max_connections=2)
        async with pool.connection(), pool.connection():
            pass
        with read_only(secure):
            for _ in range(2):  # the second time on a connection that has never seen it writable
                with pytest.raises(Exception, match="read-only"):
                    await pool.call(pool.pool.execute, WRITE)
                await until(lambda: secure.sessions("app") == 0)
            relay.retarget(db.server.port)
            await pool.call(pool.pool.execute, WRITE)
        await db.close()


async def test_an_expected_refusal_retires_nothing(db, secure, standby):
    own, replica = db.pool(url_of(db, secure)), db.pool(url_of(db, standby))
    bound = db.pool(url_of(db, secure), settings={"default_transaction_read_only": "on"})
    for _ in range(2):
        with pytest.raises(Exception, match="read-only"):
            async with own.transaction() as lease:
                await lease.rows("SET TRANSACTION READ ONLY")
                await lease.rows(WRITE)
        for pool in (replica, bound):
            with pytest.raises(Exception, match="read-only"):
                await pool.call(pool.pool.execute, WRITE)
    assert [pool.stats().connects for pool in (own, replica, bound)] == [1, 1, 1]


async def test_a_login_derives_its_key_once_and_other_connections_keep_none(asyncpg_db, fresh_id):
    user = f"derived_{fresh_id}"
    asyncpg_db.server.create_role(user)
    before = scram.derive_key.cache_info()
    await (await asyncpg.connect(asyncpg_db.server.url("postgres", user))).close()
    assert scram.derive_key.cache_info() == before
    await release(await asyncpg_db.pool(asyncpg_db.url(user=user), max_connections=3).fill([None] * 3))
    after = scram.derive_key.cache_info()
    assert (after.misses - before.misses, after.hits - before.hits) == (1, 2)


async def test_a_session_killed_before_its_greeting_leaves_no_error_on_the_loop(asyncpg_db, caplog):
    deadline = time.monotonic() + 10
    link = await adapter("asyncpg", True).connect(
        None, parse(asyncpg_db.url()), testbed.PASSWORD, {}, deadline
    )
    last_words = b"SFATAL\0C57P01\0Mterminating connection\0\0"
    link.raw._protocol.data_received(b"E" + (len(last_words) + 4).to_bytes(4) + last_words)
    with pytest.raises(asyncpg.ConnectionDoesNotExistError):
        await link.greet(deadline)
    link.hang_up()
    link.disown()
    await asyncio.sleep(0)
    del link
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_libpq_gets_ready_keys_until_the_salt_changes(psycopg_db, fresh_id):
    if not psycopg_scram._USABLE:
        pytest.skip("needs libpq 18 on Linux")
    db, user = psycopg_db, f"keyed_{fresh_id}"
    db.server.create_role(user)

    async def used_keys(count):
        used = []
        for lease in (leases := await db.pool(db.url(user=user), max_connections=count).fill([None] * count)):
            assert "scram" not in lease.conn.info.dsn
            used.append(
                any(item.val for item in lease.conn.pgconn.info if item.keyword == b"scram_client_key")
            )
        await release(leases)
        return used

    assert await used_keys(4) == [False, False, True, True]
    with pytest.raises(forebay.UnknownTenant) as raised:
        await db.pool(db.url("missing_{tenant}", user)).connection("a")
    assert "scram_client_key" not in repr(raised.value.__cause__.pgconn)
    db.admin(f"ALTER ROLE {user} PASSWORD '{testbed.PASSWORD}'")
    assert await used_keys(4) == [False] * 4
    assert db.server.log_text().count(f'authentication failed for user "{user}"') == 1
    db.admin(f"ALTER ROLE {user} PASSWORD 'another'")
    with pytest.raises(forebay.Unavailable):
        await used_keys(1)


async def test_a_pooler_that_makes_up_salts_refuses_no_login(psycopg_db):
    with testbed.PgBouncer(psycopg_db.server, "transaction") as bouncer:
        await release(
            await psycopg_db.pool(psycopg_db.url(port=bouncer.port), max_connections=4).fill([None] * 4)
        )
        assert "authentication failed" not in bouncer.log_text()


async def test_a_connect_does_not_wait_for_a_thread_that_reads_through_c(psycopg_db, fresh_id):
    """As `input()` does on a terminal. It holds its stream's lock meanwhile."""
    db, user = psycopg_db, f"patient_{fresh_id}"
    db.server.create_role(user)
    libc, (reading, writing) = ctypes.CDLL(None), os.pipe()
    libc.fdopen.restype = ctypes.c_void_p
    libc.flockfile(stream := ctypes.c_void_p(libc.fdopen(reading, b"r")))

    def connect():
        with forebay.Pool(db.server.url("postgres", user), acquire_timeout=20) as pool:
            return pool.fetchone("SELECT 1")

    try:
        assert await asyncio.to_thread(connect) == (1,)
    finally:
        libc.funlockfile(stream)
        libc.fclose(stream)
        os.close(writing)


def test_keys_are_kept_for_one_host_and_a_logins_latest_password(monkeypatch):
    monkeypatch.setattr(psycopg_scram, "_USABLE", True)
    monkeypatch.setattr(psycopg_scram, "_logins", logins := {})
    assert not psycopg_scram.keys_of("one:5432,two:5432", "app", "secret").learning
    for number in range(300):
        psycopg_scram.keys_of("one:5432", "app", f"token {number}")
    assert [keys.password for keys in logins.values()] == ["token 299"]
    assert psycopg_scram.keys_of("one:5432", "other", "secret").learning


async def test_a_close_takes_no_bytes_from_a_call_in_progress(psycopg_db):
    async with psycopg_db.pool().connection("a") as lease:
        link = lease.conn._link
        link._pgconn.send_query(b"SELECT 7")
        link.enter()
        try:
            await link.io.readable(link._driver_fd, time.monotonic() + 10)
            assert not await link._ends_by(time.monotonic() + 0.02)
            assert not link.looks_alive()  # the answer is still there
        finally:
            link.leave()
        assert [link._pgconn.get_result().get_value(0, 0), link._pgconn.get_result()] == [b"7", None]


async def test_hanging_up_spares_the_descriptor_that_the_pools_own_statement_waits_on(psycopg_db):
    async with psycopg_db.pool().connection("a") as lease:
        link = lease.conn._link
        with psycopg_db.server.admin(DATABASE) as blocker:
            blocker.execute("SELECT pg_advisory_lock(41)")
            script = link.script("SELECT pg_advisory_xact_lock(41)", time.monotonic() + 30)
            sync = isinstance(lease.conn, psycopg.Connection)
            asking = asyncio.ensure_future(asyncio.to_thread(drive, script) if sync else script)
            await until(lambda: psycopg_db.admin("SELECT FROM pg_locks WHERE objid = 41 AND NOT granted"))
            link.hang_up()
        assert await asking == 1

"""Schemas, roles and settings on a shared socket, and the reset between leases."""

import pytest

import forebay
from forebay._drivers import postgres
from tests.harness import until

LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
STATE = """
    SELECT current_user::text, session_user::text, current_setting('work_mem'),
        coalesce(current_setting('app.left', true), ''), (SELECT name FROM owner),
        (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_cursors WHERE is_holdable),
        (SELECT count(*) FROM pg_prepared_statements WHERE from_sql)
"""


async def test_tenants_share_a_socket(db):
    pool = db.pool()
    assert [await pool.owner(tenant) for tenant in "abab"] == list("abab")
    assert pool.stats().connects == 1


async def test_roles_and_settings(db):
    pool = db.pool(db.url(), role="r_{tenant}", settings={"app.odd": "it's \\ 100% {tenant}"})
    rows = db.pool(db.url(), settings={"app.tenant": "{tenant}"})
    for tenant in "ab":
        async with pool.connection(tenant) as lease:
            assert await lease.value("SELECT current_user::text") == f"r_{tenant}"
            assert await lease.value("SHOW app.odd") == f"it's \\ 100% {tenant}"
        async with rows.connection(tenant) as lease:
            assert await lease.rows("SELECT * FROM note") == [(tenant,)]
    with pytest.raises(forebay.UnknownTenant):
        await pool.connection("nobody")
    async with pool.connection("a") as lease:
        assert await lease.value("SELECT current_user::text") == "r_a"
    assert pool.stats().connects == 1


async def test_a_rollback_never_restores_another_tenant(db):
    pool = db.pool()
    await pool.owner("a")
    async with pool.connection("b") as lease:
        for sql in ("BEGIN", "SAVEPOINT s", "ROLLBACK TO s", "ROLLBACK"):
            await lease.rows(sql)
            assert await lease.value("SELECT name FROM owner") == "b"


@pytest.mark.parametrize("schema", ["t_{tenant}", ["t_{tenant}", "public"]])
async def test_a_missing_schema_never_falls_through(db, schema):
    pool = db.pool(schema=schema)
    for name in ("nobody", "A", "a" + "x" * 61):
        assert await pool.owner("a") == "a"
        with pytest.raises(forebay.UnknownTenant):
            await pool.owner(name)
    assert await pool.owner("b") == "b"
    assert pool.stats().connects == 1


async def test_names_equal_in_63_bytes_stay_apart(db):
    name = "x" * 61
    db.admin(f"CREATE SCHEMA IF NOT EXISTS t_{name} AUTHORIZATION app")
    pool = db.pool()
    await (await pool.connection(name)).release()
    with pytest.raises(forebay.UnknownTenant):
        await pool.connection(name + "y")


@pytest.mark.parametrize("schema", ["t_{tenant}", ["t_{tenant}", "public"]])
async def test_a_dropped_schema_never_falls_through(db, schema):
    db.admin("CREATE SCHEMA t_gone AUTHORIZATION app CREATE VIEW owner AS SELECT 'gone' AS name")
    pool = db.pool(schema=schema)
    assert await pool.owner("gone") == "gone"
    db.admin("DROP SCHEMA t_gone CASCADE")
    with pytest.raises(Exception, match="does not exist|tenant"):
        await pool.owner("gone")


@pytest.mark.parametrize("next_tenant", "ab")
async def test_nothing_left_in_the_session_reaches_the_next_lease(db, next_tenant):
    pool = db.pool(db.url(user="postgres"), schema="t_{tenant}")
    async with pool.connection(next_tenant) as lease:
        fresh = await lease.rows(STATE)
    async with pool.connection("a") as lease:
        for sql in (
            "SELECT public.litter(1)",
            "SET work_mem = '77MB'",
            "LISTEN news",
            "DECLARE held CURSOR WITH HOLD FOR SELECT 1",
            "PREPARE mine AS SELECT 1",
            "SET SESSION AUTHORIZATION app",
            "SET ROLE r_a",
            "SET default_transaction_read_only = on",
        ):
            await lease.rows(sql)
    assert db.admin(LOCKS) == [(0,)]
    async with pool.connection(next_tenant) as lease:
        assert await lease.rows(STATE) == fresh
        with pytest.raises(Exception, match="lastval is not yet defined"):
            await lease.rows("SELECT lastval()")
    assert pool.stats().connects == 1


async def test_a_default_role_comes_back(db, fresh_id):
    user = f"defaulted_{fresh_id}"
    db.server.create_role(user)
    db.admin(f"GRANT r_a, r_b TO {user}; ALTER ROLE {user} SET role = r_a")
    pool = db.pool(db.url(user=user))
    for _ in range(2):
        async with pool.connection() as lease:
            assert await lease.value("SELECT current_user::text") == "r_a"
            await lease.rows("SET ROLE r_b")


async def test_a_failed_borrower_leaves_no_lock_and_no_write(db, fresh_id):
    pool = db.pool()
    with pytest.raises(KeyError):
        async with pool.transaction("a") as lease:
            await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
            await lease.rows("SELECT pg_advisory_lock(1)")
            raise KeyError
    assert db.admin(LOCKS) == [(0,)]
    async with pool.transaction("b"):
        pass
    assert db.admin(f"SELECT FROM t_a.item WHERE id = {fresh_id}") == []


async def test_plain_statements_cost_no_reset(db):
    pool = db.pool()
    await pool.owner("a")
    start = len(db.server.log_text())
    for _ in range(7):
        await pool.owner("a")
        async with pool.transaction("a") as lease:
            await lease.rows("SELECT count(*) FROM item")
            await lease.rows("SET LOCAL work_mem = '5MB'")
    assert "RESET" not in db.server.log_text()[start:]
    await pool.owner("b")
    assert db.server.log_text()[start:].count("RESET ALL") == 1


async def test_statement_caches_never_cross_schemas(db):
    db.admin("TRUNCATE t_a.odd, t_b.odd, t_a.feeling, t_b.feeling")
    pool = db.pool()
    second = "$2" if db.driver == "asyncpg" else "%s"
    insert = f"INSERT INTO odd VALUES ({db.placeholder}, {second})"
    feel = f"INSERT INTO feeling VALUES ({db.placeholder}) RETURNING mood"
    for _ in range(3):
        for tenant, row in [("a", (7 if db.driver == "asyncpg" else "7", 1)), ("b", ("007", 1.5))]:
            for _ in range(7):
                await pool.call(pool.pool.execute, insert, row, tenant=tenant)
                assert (await pool.call(pool.pool.fetchone, feel, [tenant], tenant=tenant))[0] == tenant
    assert db.admin("SELECT *, count(*) FROM t_b.odd GROUP BY 1, 2") == [("007", 1.5, 21)]
    assert db.admin("SELECT *, count(*) FROM t_a.odd GROUP BY 1, 2") == [(7, 1, 21)]
    assert pool.stats().connects == 1


async def test_a_stale_plan_fails_once(db):
    db.admin("DROP TABLE IF EXISTS t_a.wide; SET ROLE app; CREATE TABLE t_a.wide AS SELECT 1 AS n")
    pool = db.pool()

    async def read():
        async with pool.transaction("a") as lease:
            return await lease.value("SELECT * FROM wide")

    for _ in range(7):
        await read()
    db.admin("ALTER TABLE t_a.wide ALTER n TYPE text")
    with pytest.raises(Exception, match="cached"):
        await read()
    assert await read() == "1"


async def test_the_hook_holds_after_each_reset_and_the_binding_wins(db):
    def hook(conn):
        return conn.execute("SET TIME ZONE 'Asia/Tokyo'; SET search_path = public")

    pool = db.pool(on_connect=hook)
    for tenant in "aab":
        async with pool.connection(tenant) as lease:
            assert await lease.value("SHOW timezone") == "Asia/Tokyo"
            assert await lease.value("SELECT name FROM owner") == tenant
            await lease.rows("SET TIME ZONE 'UTC'")


async def test_a_socket_retires_after_many_schemas(db, monkeypatch):
    monkeypatch.setattr(postgres, "_MOST_SCHEMAS", 2)
    pool = db.pool()
    assert [await pool.owner(tenant) for tenant in "abba"] == list("abba")
    assert pool.stats().connects == 2


@pytest.mark.parametrize("scope", ["ROLE {user}", "ROLE {user} IN DATABASE shared", "DATABASE shared"])
async def test_only_a_chosen_timeout_overrides_the_servers(db, scope, fresh_id):
    user = f"timed_{fresh_id}"
    db.server.create_role(user)
    scope = scope.format(user=user)
    show = """SELECT current_setting('statement_timeout'), current_setting('lock_timeout'),
        current_setting('idle_in_transaction_session_timeout'), set_config('work_mem', '5MB', false)"""

    async def timeouts(**chosen):
        pool = db.pool(db.url(user=user), **chosen)
        first, after_reset = [tuple(await pool.call(pool.pool.fetchone, show))[:3] for _ in range(2)]
        assert first == after_reset
        return first

    assert await timeouts() == ("15s", "3s", "30s")
    db.admin(f"ALTER {scope} SET statement_timeout = '2min'; ALTER {scope} SET lock_timeout = 0")
    try:
        assert await timeouts() == ("2min", "0", "30s")
        assert await timeouts(statement_timeout=1) == ("1s", "0", "30s")
    finally:
        db.admin(f"ALTER {scope} RESET ALL")


async def test_a_startup_option_outranks_a_default_timeout(db):
    if db.driver == "asyncpg":
        options = {"server_settings": {"statement_timeout": "0"}}
    else:
        options = {"options": "-c statement_timeout=0"}
    async with db.pool(options=options).connection("a") as lease:
        assert await lease.value("SHOW statement_timeout") == "0"


async def test_each_timeout_has_its_own_type(db):
    pool = db.pool(statement_timeout=0.15, lock_timeout=0.03, idle_in_transaction_timeout=0.1)
    suffix = "Error" if db.driver == "asyncpg" else ""

    async def error_of(lease, sql, pause=False):
        with pytest.raises(Exception) as caught:
            async with lease:
                if pause:
                    pid = await lease.value("SELECT pg_backend_pid()")
                    await until(lambda: not db.admin(f"SELECT FROM pg_stat_activity WHERE pid = {pid}"))
                await lease.rows(sql)
        return caught.type.__name__.removesuffix(suffix)

    assert await error_of(pool.connection("a"), "SELECT pg_sleep(5)") == "QueryCanceled"
    with db.server.admin("shared") as other, other.transaction():
        other.execute("LOCK t_a.item")
        assert await error_of(pool.connection("a"), "SELECT * FROM item") == "LockNotAvailable"
    assert pool.stats().connects == 1
    assert await error_of(pool.transaction("a"), "SELECT 1", True) == "IdleInTransactionSessionTimeout"
    assert await pool.owner("a") == "a"

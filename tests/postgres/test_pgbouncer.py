"""Behind PgBouncer. Outside session mode it has one backend, so whatever a client leaves, the next finds."""

import asyncio
import io
import re

import psycopg
import pytest

import forebay
import testbed
from forebay._drivers.pooler import tracked
from tests.harness import until
from tests.postgres.conftest import DATABASE, collect, inside

STATE = """
    SELECT current_user, current_setting('search_path'), current_setting('statement_timeout'),
        coalesce(current_setting('app.left', true), ''), current_setting('jit'), (SELECT name FROM owner),
        (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')
"""
UNTOUCHED = ("app", '"$user", public', "0", "", "off", "public", 0, 0)


@pytest.fixture(scope="module")
def bouncers(schema_postgres):
    with (
        testbed.PgBouncer(schema_postgres, "session") as session,
        testbed.PgBouncer(schema_postgres, "transaction", default_pool_size=1) as transaction,
        testbed.PgBouncer(schema_postgres, "statement", default_pool_size=1) as statement,
    ):
        yield {"session": session, "transaction": transaction, "statement": statement}


@pytest.fixture(params=["session", "transaction", "statement"])
def any_mode(request, bouncers):
    return bouncers[request.param]


@pytest.fixture
def bouncer(bouncers):
    return bouncers["transaction"]


def behind(db, bouncer, **arguments):
    return db.pool(db.url(port=bouncer.port), **{"schema": "t_{tenant}"} | arguments)


def seen_by_another_client(bouncer):
    with psycopg.connect(bouncer.url(DATABASE), autocommit=True) as conn:
        return conn.execute(STATE).fetchone()


async def test_every_statement_is_bound_and_nothing_stays(db, any_mode):
    pool = behind(db, any_mode, max_connections=3, settings={"app.tenant": "{tenant}"})
    sql = "SELECT name, current_setting('statement_timeout'), column1 FROM owner, public.note"
    sql += f" WHERE 1 = {db.placeholder}"
    start = len(db.server.log_text())

    async def visit(tenant):
        for _ in range(7):
            assert await pool.owner(tenant) == tenant
            row = await pool.call(pool.pool.fetchone, sql, [1], tenant=tenant)
            assert tuple(row) == (tenant, "15s", tenant)

    await asyncio.gather(*map(visit, "abab"))
    with pytest.raises(forebay.UnknownTenant):
        await pool.owner("nobody")
    sent = db.server.log_text()[start:].replace("statement: SET client_encoding", "")
    restored = 'SESSION AUTHORIZATION DEFAULT|ROLE\\b|ALL\\b|"client_encoding"|"?application_name'
    assert not re.findall(rf"SET (?!LOCAL|{restored}).*|,false\)|execute (?!<unnamed>).*|WARN.*", sent)
    assert seen_by_another_client(any_mode) == UNTOUCHED


async def test_errors_leave_the_connection_usable(db, any_mode):
    pool = behind(db, any_mode, statement_timeout=0.05)
    for sql, params, message in [
        ("SELECT pg_sleep(5)", None, "statement timeout"),
        (f"SELECT pg_sleep({db.placeholder})", [5], "statement timeout"),
        (f"SELECT * FROM nothing WHERE 1 = {db.placeholder}", [1], "does not exist"),
        (f"SELECT 1 + {db.placeholder}", ["text"], "invalid input"),
    ]:
        with pytest.raises(Exception, match=message):
            await pool.call(pool.pool.execute, sql, params, tenant="a")
        assert seen_by_another_client(any_mode) == UNTOUCHED
        assert await pool.owner("a") == "a"
    assert pool.stats().connects == 1


async def test_roles_and_per_schema_types(db, any_mode):
    roles = behind(db, any_mode, schema=None, role="r_{tenant}")
    pool = behind(db, any_mode)
    for tenant in "ab":
        assert (await roles.call(roles.pool.fetchone, "SELECT current_user", tenant=tenant))[
            0
        ] == f"r_{tenant}"
        sql = f"SELECT {db.placeholder}::mood, name FROM owner"
        assert tuple(await pool.call(pool.pool.fetchone, sql, [tenant], tenant=tenant)) == (tenant, tenant)
    with pytest.raises(forebay.UnknownTenant):
        await roles.connection("nobody")
    assert seen_by_another_client(any_mode) == UNTOUCHED


async def test_each_transaction_of_a_lease_is_bound(db, bouncer):
    pool = behind(db, bouncer, **({} if db.driver == "asyncpg" else {"options": {"autocommit": True}}))
    async with pool.connection("a") as lease:
        for end in ("COMMIT", "ROLLBACK"):
            await lease.rows("BEGIN ISOLATION LEVEL SERIALIZABLE")
            await lease.rows("SET LOCAL statement_timeout = '1min'")
            await lease.rows("SAVEPOINT s")
            await lease.rows("ROLLBACK TO s")
            assert await lease.rows("SELECT name, current_setting('statement_timeout') FROM owner") == [
                ("a", "1min")
            ]
            await lease.rows(end)
            assert seen_by_another_client(bouncer) == UNTOUCHED
            assert await lease.value("SELECT name FROM owner") == "a"
    async with pool.transaction("b") as lease:
        await lease.rows("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        assert await lease.value("SELECT name FROM owner") == "b"


@pytest.mark.parametrize(
    "sql",
    [
        "SET search_path = t_b",
        "SELECT pg_advisory_lock(1)",
        "CREATE TEMP TABLE owner (name text)",
        "LISTEN news",
        "COMMIT; SELECT name FROM owner",
        "COMMIT AND CHAIN",
        "VACUUM item",
    ],
)
async def test_what_cannot_be_safe_is_refused(db, bouncer, sql):
    pool = behind(db, bouncer)
    with pytest.raises(forebay.ConfigError, match="behind a pooler"):
        await pool.call(pool.pool.execute, sql, tenant="a")
    assert seen_by_another_client(bouncer) == UNTOUCHED
    assert await pool.owner("a") == "a"


async def test_maintenance_runs_where_there_is_no_binding(db, any_mode):
    pool = behind(db, any_mode, schema=None)
    await pool.call(pool.pool.execute, "VACUUM t_a.item")
    assert await pool.call(pool.pool.execute, "SELECT 1 -- comment") == 1


async def test_hidden_state_is_cleared_with_its_transaction(db, bouncer):
    pool = behind(db, bouncer)
    for divisor in (1, 0):
        for way in ("text", "parameters", "transaction"):
            try:
                if way == "text":
                    assert (
                        await pool.call(pool.pool.execute, f"SELECT public.litter({divisor})", tenant="a")
                        == 1
                    )
                elif way == "parameters":
                    sql = f"SELECT public.litter({db.placeholder})"
                    assert (await pool.call(pool.pool.fetchone, sql, [divisor], tenant="a"))[0] == 1
                else:
                    async with pool.transaction("a") as lease:
                        await lease.rows(f"SELECT public.litter({divisor})")
            except Exception as error:
                assert (divisor, "division by zero" in str(error)) == (0, True)
            assert seen_by_another_client(bouncer) == UNTOUCHED
    assert pool.stats().connects == 1


@pytest.mark.parametrize("sql", ["SELECT * FROM public.littering", "INSERT INTO public.watched VALUES (1)"])
async def test_state_that_no_text_shows_reaches_no_other_tenant(db, bouncers, any_mode, sql):
    pool = behind(db, any_mode)
    look = """SELECT name, coalesce(current_setting('app.left', true), ''),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory') FROM owner WHERE 1 = """

    async def in_transaction():
        async with pool.transaction("b") as lease:
            await lease.rows("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            return (await lease.rows(look + "1"))[0]

    async def in_pipeline():
        async with pool.connection("b") as lease, inside(lease, lease.conn.pipeline()):
            return await lease.call((await lease.call(lease.conn.execute, look + "1")).fetchone)

    ways = [
        lambda: pool.call(pool.pool.fetchone, look + "1", tenant="b"),
        lambda: pool.call(pool.pool.fetchone, look + db.placeholder, [1], tenant="b"),
    ]
    if any_mode is not bouncers["statement"]:
        ways += [in_transaction] if db.driver == "asyncpg" else [in_transaction, in_pipeline]
    for way in ways:
        await pool.call(pool.pool.execute, sql, tenant="a")
        assert tuple(await way()) == ("b", "", 0)


async def test_nor_does_it_reach_the_central_database(db, bouncer):
    pool = behind(db, bouncer, central=db.url(port=bouncer.port), max_connections=2)
    await pool.call(pool.pool.execute, "SELECT * FROM public.littering", tenant="a")
    async with pool.central() as lease:
        assert await lease.value("SELECT coalesce(current_setting('app.left', true), '')") == ""


@pytest.mark.parametrize("schema", ["t_{tenant}", None])
async def test_lastval_is_never_another_clients(db, bouncer, schema):
    with psycopg.connect(bouncer.url(DATABASE), autocommit=True) as other:
        other.execute("INSERT INTO numbered DEFAULT VALUES")
    pool, tenant = behind(db, bouncer, schema=schema), schema and "b"
    with pytest.raises(Exception, match="not yet defined"):
        await pool.call(pool.pool.fetchone, "SELECT 1, lastval()", tenant=tenant)
    async with pool.transaction(tenant) as lease:
        own = await lease.value("INSERT INTO public.numbered DEFAULT VALUES RETURNING id")
        assert await lease.value("SELECT lastval()") == own


async def test_clearing_does_not_commit_half_a_pipeline(psycopg_db, bouncer, fresh_id):
    pool = behind(psycopg_db, bouncer, options={"autocommit": True})
    async with pool.connection("a") as lease:
        with pytest.raises(psycopg.errors.UniqueViolation):
            sql = "INSERT INTO public.numbered (n) VALUES (%s)"
            await lease.call(lease.conn.cursor().executemany, sql, [[fresh_id]] * 2)
    assert not psycopg_db.admin(f"SELECT FROM numbered WHERE n = {fresh_id}")


async def test_cleaning_keeps_the_clients_startup_settings(db, bouncer):
    name = {"application_name": "it's mine"}
    pool = behind(db, bouncer, options={"server_settings": name} if db.driver == "asyncpg" else name)
    await pool.call(pool.pool.execute, "SELECT public.litter(1)", tenant="a")
    assert (await pool.call(pool.pool.fetchone, "SHOW application_name", tenant="a"))[0] == "it's mine"


def test_cleaning_keeps_extra_tracked_settings_and_adopts_no_other_clients():
    """For `track_extra_parameters`, which came with PgBouncer 1.20."""
    session = {"default_transaction_read_only": "on", "IntervalStyle": "iso_8601", "search_path": "theirs"}
    reported = session | {"search_path": None}
    rows = [(name, value.encode().hex()) for name, value in session.items()]
    kept = tracked(rows, "-c default-transaction-read-only=true -c search_path=ours", reported.get)
    assert dict(kept) == {"default_transaction_read_only": "on"}


async def test_a_function_body_does_not_end_the_transaction(db, bouncer):
    async with behind(db, bouncer).transaction("a") as lease:
        await lease.rows("CREATE OR REPLACE FUNCTION one() RETURNS integer BEGIN ATOMIC SELECT 1; END")
        assert await lease.value("SELECT name FROM owner") == "a"


async def test_statement_mode_refuses_transactions(db, bouncers):
    pool = behind(db, bouncers["statement"])
    with pytest.raises(forebay.ConfigError, match="statement mode"):
        async with pool.transaction("a"):
            pass
    call = pool.call(pool.pool.fetchone, f"SELECT public.litter({db.placeholder})", [1], tenant="a")
    if db.driver == "asyncpg":
        with pytest.raises(forebay.ConfigError, match="statement mode"):
            await call
    else:
        assert await call == (1,)
        with pytest.raises(psycopg.errors.DivisionByZero):
            await pool.call(pool.pool.fetchone, "SELECT public.litter(%s)", [0], tenant="a")
        with pytest.raises(psycopg.Error, match="division by zero|failed and was rolled back"):
            await pool.call(pool.pool.fetchone, "SELECT public.litter(0)", tenant="a")
    assert seen_by_another_client(bouncers["statement"]) == UNTOUCHED
    assert await pool.owner("a") == "a"


async def test_a_hook_cannot_set_session_state(db, bouncer):
    pool = behind(db, bouncer, on_connect=lambda conn: conn.execute("SET search_path = t_b"))
    with pytest.raises(forebay.Error) as caught:
        await pool.owner("a")
    assert "behind a pooler" in f"{caught.value} {caught.value.__cause__}"
    assert seen_by_another_client(bouncer) == UNTOUCHED


async def test_a_missing_database_is_an_unknown_tenant(db, bouncer):
    with pytest.raises(forebay.UnknownTenant):
        await db.pool(db.url("tenant_{tenant}", port=bouncer.port)).connection(
            f"no{db.asynchronous:d}{db.driver}"
        )


@pytest.mark.parametrize("autocommit", [False, True])
async def test_psycopg_features(psycopg_db, bouncer, autocommit, fresh_id):
    pool = behind(psycopg_db, bouncer, options={"autocommit": autocommit})
    ids = [[fresh_id * 1000 + n] for n in range(3)]
    async with pool.connection("a") as lease:
        conn, call = lease.conn, lease.call
        cursor = (psycopg.AsyncClientCursor if pool.asynchronous else psycopg.ClientCursor)(conn)

        async def settled():
            await call(conn.commit)
            assert seen_by_another_client(bouncer) == UNTOUCHED

        await call(cursor.execute, "SELECT name FROM owner WHERE 1 = %s; SELECT 2", [1])
        assert (await call(cursor.fetchall), cursor.nextset(), cursor.nextset()) == ([("a",)], True, None)
        await settled()
        async with inside(lease, cursor.copy("COPY item FROM STDIN")) as copy:
            await call(copy.write_row, ids[0])
        await settled()
        await call(conn.cursor().executemany, "INSERT INTO item VALUES (%s)", ids[1:])
        await settled()
        assert await collect(lease, cursor.stream("SELECT name FROM owner, public.litter(1)")) == [("a",)]
        await settled()
        async with inside(lease, conn.pipeline()) as pipeline:
            reads = []
            for step in (pipeline.sync, conn.commit, lambda: conn.execute("COMMIT"), pipeline.sync):
                reads.append(await call(conn.execute, "SELECT name FROM owner", prepare=True))
                await call(step)
            async with inside(lease, conn.transaction()):
                reads.append(await call(conn.execute, "SELECT name FROM owner"))
                await call(conn.execute, "SELECT public.litter(1)")
        assert [await call(read.fetchall) for read in reads] == [[("a",)]] * 5
        await settled()
        async with inside(lease, conn.transaction()), inside(lease, conn.cursor("named")) as named:
            await call(named.execute, "SELECT name FROM owner")
            assert await call(named.fetchall) == [("a",)]
    assert psycopg_db.admin(f"SELECT count(*) FROM t_a.item WHERE id / 1000 = {fresh_id}") == [(3,)]


async def test_asyncpg_frees_the_backend_after_a_statement_that_never_ran(asyncpg_db, any_mode):
    pool = behind(asyncpg_db, any_mode).pool
    async with pool.connection("a") as conn:
        await conn.prepare("SELECT name FROM owner")
    assert await asyncio.to_thread(seen_by_another_client, any_mode) == UNTOUCHED
    assert (await pool.fetchone("SELECT name FROM owner", tenant="b"))[0] == "b"
    assert pool.stats().connects == 1


async def test_a_procedure_cannot_commit_its_way_out_of_the_binding(db, bouncer):
    pool = behind(db, bouncer)
    with pytest.raises(Exception, match="invalid transaction termination"):
        await pool.call(pool.pool.fetchall, "DO $$ BEGIN COMMIT; DELETE FROM owner; END $$", tenant="a")
    assert seen_by_another_client(bouncer) == UNTOUCHED


async def test_an_idle_transaction_times_out(db, bouncer):
    with pytest.raises(Exception) as caught:
        async with behind(db, bouncer, idle_in_transaction_timeout=0.1).transaction("a") as lease:
            pid = await lease.value("SELECT pg_backend_pid()")
            await until(lambda: not db.admin(f"SELECT FROM pg_stat_activity WHERE pid = {pid}"))
            await lease.rows("SELECT 1")
    assert caught.type.__name__.startswith("IdleInTransactionSessionTimeout")


async def test_asyncpg_features(asyncpg_db, bouncer, fresh_id):
    pool = behind(asyncpg_db, bouncer).pool
    ids = [[fresh_id * 1000 + n] for n in range(3)]
    async with pool.connection("a") as conn:
        statement = await conn.prepare("SELECT name FROM owner", name="mine")
        await conn.copy_records_to_table("item", records=ids[:1])
        await conn.executemany("INSERT INTO item VALUES ($1)", ids[1:])
        await conn.copy_from_query("SELECT name FROM owner", output=(output := io.BytesIO()))
        assert seen_by_another_client(bouncer) == UNTOUCHED
        assert (output.getvalue(), await statement.fetchval()) == (b"a\n", "a")
        await conn.prepare("SELECT 1")
        async with conn.transaction(isolation="serializable"):
            await conn.fetch("SELECT 2")
            assert (await (await statement.cursor()).fetchrow())[0] == "a"
            assert [row[0] async for row in conn.cursor("SELECT 'a'::mood")] == ["a"]
        for sql in ("SELECT pg_sleep(5)", "SELECT public.litter(1), pg_sleep(5)"):
            with pytest.raises(TimeoutError):
                await conn.fetch(sql, timeout=0.03)
            assert await conn.fetchval("SELECT name FROM owner") == "a"
        await conn.prepare("SELECT 3")
    assert await asyncio.to_thread(seen_by_another_client, bouncer) == UNTOUCHED
    assert asyncpg_db.admin(f"SELECT count(*) FROM t_a.item WHERE id / 1000 = {fresh_id}") == [(3,)]

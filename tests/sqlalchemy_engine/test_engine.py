import asyncio
import gc
import os
import weakref

import pytest
import sqlalchemy as sa
from sqlalchemy import event, text
from sqlalchemy.dialects.postgresql import HSTORE, JSONB
from sqlalchemy.ext.asyncio import AsyncSession

import forebay
from forebay.sqlalchemy import create_async_engine, create_engine, for_tenant, pool_of
from tests.harness import TENANTS, until
from tests.sqlalchemy_engine.conftest import blocking

OWNER = text("SELECT name FROM owner")


def value(engine, tenant, statement=OWNER):
    with forebay.tenant(tenant), engine.connect() as conn:
        return conn.scalar(text(statement) if isinstance(statement, str) else statement)


@blocking
def test_one_engine_and_one_cache_serve_every_tenant_within_the_budget(engines):
    engine, backend = engines(max_connections=2), engines.backend
    for tenant in TENANTS:
        assert value(engine, tenant) == tenant
        assert backend.server is None or backend.sockets() <= 2
    assert len(engine._compiled_cache) == 1
    with pytest.raises(forebay.NoTenant):
        engine.connect()
    with pytest.raises(forebay.UnknownTenant):
        value(engine, "nobody")
    assert value(for_tenant(engine, "b").execution_options(logging_token="x"), "a") == "b"


@blocking
def test_only_a_commit_writes_and_the_handle_dies_with_the_checkout(engines, fresh_id):
    view, insert = for_tenant(engines(), "a"), f"INSERT INTO item VALUES ({fresh_id})"
    raw = view.raw_connection()
    kept = raw.dbapi_connection
    raw.cursor().execute(insert)
    raw.close()
    assert not engines.backend.has_item(fresh_id)
    for dead in (raw, kept):
        with pytest.raises(forebay.ConnectionReleased):
            dead.cursor().execute("SELECT 1")
    with view.begin() as conn:
        conn.execute(text(insert))
        with pytest.raises(sa.exc.IntegrityError), conn.begin_nested():
            conn.execute(text(insert))
        assert conn.execute(text(f"UPDATE item SET id = id WHERE id = {fresh_id}")).rowcount == 1
    assert engines.backend.has_item(fresh_id)
    assert pool_of(view).stats().connects == 1


@blocking
def test_an_isolation_level_lasts_for_its_checkout_or_its_engine(engines, fresh_id):
    def is_written_without_commit(engine, item):
        with for_tenant(engine, "a").connect() as conn:
            conn.execute(text(f"INSERT INTO item VALUES ({item})"))
        return engines.backend.has_item(item)

    engine, always = engines(max_connections=1), engines(max_connections=1, isolation_level="AUTOCOMMIT")
    assert is_written_without_commit(engine.execution_options(isolation_level="AUTOCOMMIT"), -fresh_id * 10)
    assert not is_written_without_commit(engine, -fresh_id * 10 - 1)
    assert is_written_without_commit(always, -fresh_id * 10 - 2)
    assert is_written_without_commit(always, -fresh_id * 10 - 3)


@blocking
def test_events_fire_and_nothing_reaches_the_next_checkout(engines):
    engine, seen = engines(max_connections=1), []
    event.listen(engine, "connect", lambda _, record: record.info.update(ready=True))
    for name in ("first_connect", "connect", "checkout", "reset", "checkin"):
        event.listen(engine, name, lambda *_, name=name: seen.append(name))
    value(engine, "a"), value(engine, "a")
    assert [name for name in seen if "connect" not in name] == ["checkout", "reset", "checkin"] * 2
    assert seen[:2] == ["first_connect", "connect"]
    assert "connect" not in seen[seen.index("checkout") :]
    with for_tenant(engine, "a").begin() as conn:
        conn.info["secret"] = 1
        conn.execute(text("CREATE TEMPORARY TABLE owner AS SELECT 'left' AS name"))
    with for_tenant(engine, "a").connect() as conn:
        assert (conn.scalar(OWNER), conn.info) == ("a", {"ready": True})


@blocking
def test_what_a_connect_listener_sets_survives_a_reset(postgres_engines):
    engine = postgres_engines(max_connections=1)
    event.listen(
        engine, "connect", lambda conn, _: (conn.cursor().execute("SET work_mem = 77"), conn.commit())
    )
    with for_tenant(engine, "a").begin() as conn:
        conn.execute(text("SET work_mem = 99"))
    assert value(engine, "a", "SHOW work_mem") == "77kB"


@blocking
def test_a_connection_keeps_its_tenant_and_its_place_in_the_budget(engines):
    engine = engines(max_connections=1)
    with forebay.tenant("a"):
        conn = engine.connect()
    with conn, forebay.tenant("b"):
        with pytest.raises(sa.exc.InvalidRequestError, match="budget"):
            conn.detach()
        conn.invalidate()
        assert conn.scalar(OWNER) == "a"
    assert pool_of(engine).stats().connects == 2


@blocking
def test_a_killed_backend_costs_only_its_own_connection(postgres_engines):
    engine, pid = postgres_engines(), "SELECT pg_backend_pid()"
    other = value(engine, "b", pid)
    with for_tenant(engine, "a").connect() as conn:
        with pytest.raises(sa.exc.DBAPIError):
            conn.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))
        conn.rollback()
    assert (value(engine, "a"), value(engine, "b", pid)) == ("a", other)


@blocking
def test_dispose_closes_the_sockets_and_keeps_the_pool(server_engines):
    engine = server_engines()
    pool = pool_of(engine)
    value(engine, "a")
    engine.dispose()
    assert server_engines.backend.sockets() == 0
    assert (value(engine, "a"), pool_of(engine)) == ("a", pool)


@blocking
def test_reflection_looks_at_the_connection_s_own_tenant(server_engines):
    engine = server_engines()
    table = sa.Table(f"only_{server_engines.backend.user}", sa.MetaData(), sa.Column("id", sa.Integer))
    with for_tenant(engine, "a").begin() as a, for_tenant(engine, "b").begin() as b:
        table.create(a, checkfirst=True)
        assert [table.name in sa.inspect(conn).get_table_names() for conn in (a, b)] == [True, False]
        assert not sa.inspect(b).has_table(table.name)
        assert list(sa.Table(table.name, sa.MetaData(), autoload_with=a).c.keys()) == ["id"]
        table.drop(a)


@blocking
def test_schemas_cover_text_and_the_default_schema(postgres_engines):
    backend = postgres_engines.backend
    for name in "xy":
        schema = f"{backend.user}_{name}"
        backend.admin("a", f"CREATE SCHEMA {schema} AUTHORIZATION {backend.user}")
        backend.admin("a", f"CREATE VIEW {schema}.owner AS SELECT '{name}' AS name")
        backend.admin("a", f"GRANT ALL ON {schema}.owner TO PUBLIC")
    engine = postgres_engines(backend.url("a"), schema=backend.user + "_{tenant}", max_connections=1)
    for name in "xyx":
        assert value(engine, name) == name
        assert sa.inspect(for_tenant(engine, name)).default_schema_name == f"{backend.user}_{name}"


@blocking
def test_hstore_and_json_work_in_each_database(postgres_engines):
    for tenant in "ef":
        postgres_engines.backend.admin(tenant, "CREATE EXTENSION IF NOT EXISTS hstore")
    engine = postgres_engines(json_deserializer=lambda _: "mine")
    for tenant in "ef":
        assert value(engine, tenant, sa.select(sa.cast({"k": "v"}, HSTORE))) == {"k": "v"}
        assert value(engine, tenant, sa.select(sa.cast({"k": 1}, JSONB))) == "mine"


@blocking
def test_asyncpg_prepares_a_statement_once_for_many_checkouts(asyncpg_engines):
    engine = asyncpg_engines()
    prepared = "SELECT array_agg(name) FROM pg_prepared_statements WHERE statement LIKE '%pg_prepared%'"
    first = value(engine, "a", prepared)
    assert len(first) == 1
    assert value(engine, "a", prepared) == first


@blocking
def test_a_dropped_connection_gives_its_slot_back(engines):
    engine = engines(max_connections=1)
    for_tenant(engine, "a").connect().execute(OWNER).all()
    if engines.backend.asynchronous:  # the test's greenlet keeps the last thing that it awaited, a cursor
        engines.wait(asyncio.sleep(0))
    gc.collect()
    assert value(engine, "b") == "b"
    assert pool_of(engine).stats().abandoned == 1


@blocking
def test_a_lookup_needs_its_dialect(engines):
    url = engines.backend.url
    assert value(engines(url, dialect=url("a").partition(":")[0]), "c") == "c"
    with pytest.raises(forebay.ConfigError, match="dialect="):
        engines(url)


async def test_the_site_is_the_application_s_and_cancelling_frees_the_slot(asyncpg_engines):
    engine = create_async_engine(asyncpg_engines.backend.url("{tenant}"), max_connections=1)
    async with pool_of(engine) as pool:

        async def slow():
            async with AsyncSession(for_tenant(engine, "a")) as session:
                await session.execute(text("SELECT pg_sleep(30)"))

        task = asyncio.create_task(slow())
        await until(lambda: any(lease.in_database > 0.02 for lease in pool.stats().leases))
        assert pool.stats().leases[0].site.endswith(f"test_engine.py:{slow.__code__.co_firstlineno + 2}")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        async with for_tenant(engine, "b").connect() as conn:
            assert [row async for row in await conn.stream(OWNER)] == [("b",)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_connections(tenant_postgres):
    engine, pid = create_engine(tenant_postgres.url("tenant_{tenant}")), "SELECT pg_backend_pid()"
    with pool_of(engine) as pool:
        parents = value(engine, "a", pid)
        assert all("test_engine.py" in site.site for site in pool.stats().sites)
        if (child := os.fork()) == 0:
            try:
                engine.dispose(close=False)
                own = value(engine, "a", pid)
                engine.dispose()
                os._exit(int(own == parents))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert value(engine, "a", pid) == parents


def test_a_dropped_engine_lets_its_pool_go(tmp_path):
    engine = create_engine(sa.make_url(f"sqlite:///{tmp_path}/app.db"))
    assert value(engine, None, "SELECT 1") == 1
    pool = weakref.ref(pool_of(engine))
    del engine
    gc.collect()
    assert pool() is None


def test_arguments_that_cannot_work_are_refused():
    with pytest.raises(forebay.ConfigError, match="max_connections"):
        create_engine("sqlite:///app.db", pool_size=5)
    with pytest.raises(forebay.ConfigError, match="asyncpg"):
        create_engine("postgresql+asyncpg://app@db/app")
    with pytest.raises(forebay.ConfigError, match="no tenants"):
        for_tenant(create_engine("sqlite:///app.db"), "a")


@blocking
def test_a_do_connect_listener_is_refused_rather_than_ignored(engines):
    engine = engines()
    event.listen(engine, "do_connect", lambda *_: None)
    with pytest.raises(forebay.Error) as caught:
        value(engine, "a")
    assert "do_connect" in f"{caught.value} {caught.value.__cause__}"


@blocking
def test_a_changed_table_is_seen_by_a_cached_statement(postgres_engines):
    view = for_tenant(postgres_engines(max_connections=1), "a")
    table = sa.Table(f"grows_{postgres_engines.backend.user}", sa.MetaData(), sa.Column("id", sa.Integer))
    table.create(view)
    for columns in (["id"], ["id", "more"]):
        with view.begin() as conn:
            assert list(conn.execute(text(f"SELECT * FROM {table.name}")).keys()) == columns
            conn.execute(sa.DDL(f"ALTER TABLE {table.name} ADD COLUMN IF NOT EXISTS more integer"))

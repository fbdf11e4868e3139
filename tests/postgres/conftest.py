"""One database with a schema, a role and a row for each tenant, reached directly or through PgBouncer."""

import contextlib
import itertools

import pytest

import testbed
from tests.harness import Backend

DATABASE = "shared"
SETUP = """
    CREATE TABLE owner AS SELECT 'public' AS name;
    CREATE TABLE note AS VALUES ('a'), ('b');
    ALTER TABLE note ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own ON note USING (column1 = current_setting('app.tenant'));
    CREATE SEQUENCE counter;
    CREATE FUNCTION litter(divisor integer) RETURNS integer LANGUAGE plpgsql AS $$ BEGIN
        PERFORM set_config('app.left', 'behind', false), pg_advisory_lock(7), nextval('public.counter');
        CREATE TEMP TABLE IF NOT EXISTS owner AS SELECT 'litter' AS name;
        RETURN 1 / divisor;
    END $$;
    CREATE VIEW littering AS SELECT litter(1);
    CREATE TABLE numbered (id serial, n integer UNIQUE);
    CREATE FUNCTION on_write() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM public.litter(1);
        RETURN NULL;
    END $$;
    CREATE TABLE watched (n integer);
    CREATE CONSTRAINT TRIGGER late AFTER INSERT ON watched INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION on_write();
""" + "".join(
    f"""
    CREATE SCHEMA t_{tenant};
    CREATE TABLE t_{tenant}.owner AS SELECT '{tenant}' AS name;
    CREATE TABLE t_{tenant}.item (id integer PRIMARY KEY);
    CREATE TABLE t_{tenant}.odd (code {code}, amount {amount});
    CREATE TYPE t_{tenant}.mood AS ENUM ('calm', '{tenant}');
    CREATE TABLE t_{tenant}.feeling (mood t_{tenant}.mood);
    """
    for tenant, code, amount in [("a", "integer", "integer"), ("b", "text", "float8")]
)
_ids = itertools.count(1)


class Schemas(Backend):
    def __init__(self, name, server):
        super().__init__(name.removesuffix("-async"), "async" in name)
        self.server = server
        self.placeholder = "$1" if self.driver == "asyncpg" else "%s"

    def url(self, database=DATABASE, user="app", port=None):
        return self.server.url(database, user, f"postgresql+{self.driver}", port)

    def pool(self, source=None, **arguments):
        """One socket, so that each lease gets what the last one left."""
        defaults = {"max_connections": 1} if source else {"max_connections": 1, "schema": "t_{tenant}"}
        return super().pool(source or self.url(), **defaults | arguments)

    def admin(self, sql):
        with self.server.admin(DATABASE) as conn:
            cursor = conn.execute(sql)
            return cursor.fetchall() if cursor.description is not None else []


@contextlib.asynccontextmanager
async def inside(lease, manager):
    """`with manager` or `async with manager`, whichever the lease's driver takes."""
    names = ("__aenter__", "__aexit__") if hasattr(manager, "__aenter__") else ("__enter__", "__exit__")
    enter, leave = (getattr(manager, name) for name in names)
    value = await lease.call(enter)
    try:
        yield value
    except Exception as error:
        await lease.call(leave, type(error), error, error.__traceback__)
        raise
    await lease.call(leave, None, None, None)


async def collect(lease, rows):
    return [row async for row in rows] if hasattr(rows, "__aiter__") else await lease.call(list, rows)


@pytest.fixture
def fresh_id():
    return next(_ids)


@pytest.fixture(scope="session")
def schema_postgres():
    with testbed.Postgres(settings={"log_statement": "all"}) as server:
        server.create_databases([DATABASE], SETUP)
        with server.admin() as admin:
            admin.execute("CREATE ROLE r_a ROLE app; CREATE ROLE r_b ROLE app")
        yield server


def drivers(*names):
    @pytest.fixture(params=names)
    async def fixture(request, schema_postgres):
        backend = Schemas(request.param, schema_postgres)
        yield backend
        await backend.close()

    return fixture


db = drivers("psycopg", "psycopg-async", "asyncpg")
psycopg_db = drivers("psycopg", "psycopg-async")
asyncpg_db = drivers("asyncpg")

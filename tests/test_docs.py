"""Every ```python block of README.md and docs/*.md runs here, against real servers.

How to write a page:

- Its blocks run in order and share their names, in an empty directory. A block may `await` at its top level.
  Pools that are left in a name are closed afterwards. Use `assert` for what the text claims.
- Write URLs as `postgresql://app@db/...` or `mysql://app@db/...`, with any `+driver`. The host may also be
  `db1`, `db-eu` and so on, or `pgbouncer` (session mode). Login, host and port are replaced with a test
  server's, which is started only if the page needs it. A URL with any other host fails the test.
- The tenants are `acme` and `globex`. Each has `orders(id, total)` with the rows (1, 100) and (2, 250):

      PostgreSQL  databases tenant_acme and tenant_globex; schemas t_acme and t_globex in the database app
      MySQL       databases tenant_acme and tenant_globex
      SQLite      files tenants/acme.db and tenants/globex.db

- PostgreSQL's database `app` also has `orders`, `tenants(name, url)` with both tenants, and
  `notes(tenant, body)` with a row for each, under row-level security on the setting `app.tenant_id`.
  The role `app` may create databases, and may become the roles `r_acme` and `r_globex`.
- MongoDB is `mongodb://app@db/...`, a replica set where only `tenant_initech` may be created.
- Redis is `redis://cache`, and starts empty.
- Each page starts with fresh data.
"""

import ast
import asyncio
import contextlib
import re
import sqlite3
from pathlib import Path

import pytest

import forebay
import testbed
from forebay._observe import live

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SERVER_URL = re.compile(r"\b(?!sqlite|http)([a-z]+)(\+\w+)?://(?:[^@/\s\"']*@)?([^/\s\"']*)")
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())
]
TENANTS = ("acme", "globex")
DATABASES = [f"tenant_{tenant}" for tenant in TENANTS]
ORDERS = (
    "CREATE TABLE orders (id integer PRIMARY KEY, total integer);"
    "INSERT INTO orders VALUES (1, 100), (2, 250);"
)
SHARED = f"""
    {ORDERS}
    CREATE TABLE tenants (name text PRIMARY KEY, url text);
    CREATE TABLE notes (tenant text, body text);
    INSERT INTO notes VALUES ('acme', 'for acme'), ('globex', 'for globex');
    GRANT ALL ON orders, notes TO PUBLIC;
    ALTER TABLE notes ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY own ON notes USING (tenant = current_setting('app.tenant_id'));
"""


@pytest.fixture(scope="module")
def docs_postgres():
    with testbed.Postgres() as server:
        with server.admin() as admin:
            admin.execute("ALTER ROLE app CREATEDB")
            for tenant in TENANTS:
                admin.execute(f"CREATE ROLE r_{tenant} ROLE app")
        yield server


class Servers:
    """Prepares a server when a page first names it."""

    def __init__(self, request, stack):
        self._request, self._stack = request, stack
        self._ready = {}

    def rewrite(self, match):
        family, driver, host = match[1].replace("postgresql", "postgres"), match[2] or "", match[3]
        assert re.fullmatch(r"(db[\w-]*|pgbouncer|cache)(:\d+)?", host), (
            f"{match[0]} is not a documented host"
        )
        server = self._server("pgbouncer" if host.startswith("pgbouncer") else family)
        return f"{match[1]}{driver}://{server.url('x').split('/')[2]}"

    def _server(self, kind):
        if kind not in self._ready:
            self._ready[kind] = getattr(self, f"_prepare_{kind}")()
        return self._ready[kind]

    def _prepare_postgres(self):
        server = self._request.getfixturevalue("docs_postgres")
        self._stack.callback(server.drop_databases, [*DATABASES, "app"])
        server.create_databases(DATABASES, ORDERS)
        each = "".join(
            f"INSERT INTO public.tenants VALUES ('{tenant}', '{server.url(f'tenant_{tenant}')}');"
            f"CREATE SCHEMA t_{tenant}; SET search_path = t_{tenant}; {ORDERS}"
            for tenant in TENANTS
        )
        server.create_databases(["app"], SHARED + each)
        return server

    def _prepare_pgbouncer(self):
        return self._stack.enter_context(testbed.PgBouncer(self._server("postgres"), "session"))

    def _prepare_redis(self):
        return self._stack.enter_context(testbed.Valkey())

    def _prepare_mongodb(self):
        server = self._request.getfixturevalue("mongo_replica_set")
        self._stack.callback(self._stack.enter_context(server.admin()).drop_database, "tenant_initech")
        return server

    def _prepare_mysql(self):
        server = self._request.getfixturevalue("mysql")
        self._stack.callback(server.drop_databases, DATABASES)
        server.create_databases(DATABASES, ORDERS)
        return server


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(live, "_processes", {})  # or the exporters would see every earlier test's pools
    Path("tenants").mkdir()
    for tenant in TENANTS:
        with contextlib.closing(sqlite3.connect(f"tenants/{tenant}.db")) as conn:
            conn.executescript(ORDERS)
    text, names = page.read_text(), {"__name__": "__main__"}
    with contextlib.ExitStack() as stack, asyncio.Runner() as runner:
        servers = Servers(request, stack)
        try:
            for block in BLOCK.finditer(text):
                source = "\n" * text.count("\n", 0, block.start(1)) + SERVER_URL.sub(
                    servers.rewrite, block[1]
                )
                code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if (coroutine := eval(code, names)) is not None:
                    runner.run(coroutine)
        finally:
            for value in list(names.values()):
                if isinstance(value, forebay.Pool):
                    value.close(0)
                elif isinstance(value, forebay.AsyncPool):
                    runner.run(value.close(0))

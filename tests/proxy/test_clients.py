"""Real client programs, which log in with SCRAM."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import asyncpg
import platformdirs
import psycopg
import pytest

import forebay
from testbed import Missing
from tests.proxy.conftest import running
from tests.proxy.raw import DATABASE, USER, value

_NODE_POSTGRES = "pg@8"


@pytest.fixture(scope="module")
def proxy(backend):
    backend.create_databases(["relay_bench", "relay_restored"], owner=USER)
    with running(backend, default_pool_size=2, auth_type="scram-sha-256") as proxy:
        yield proxy


def _run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_psql(backend, proxy):
    script = "\\d items\nset search_path = texts;\n\\dt\nbegin;\ncopy codes from stdin;\nfrom psql\n\\.\n"
    script += "\\copy (select * from codes where code ~ 'psql') to stdout\nrollback;\n"
    direct, proxied = (
        _run(backend.bin / "psql", "-X", "-v", "ON_ERROR_STOP=1", server.url(DATABASE, USER), input=script)
        for server in (backend, proxy)
    )
    assert proxied == direct
    assert "from psql" in proxied


@pytest.fixture(scope="module")
def bench_url(backend, proxy):
    url = proxy.url("relay_bench", USER)
    _run(backend.bin / "pgbench", "--initialize", "--quiet", url)
    return url


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
def test_pgbench(backend, bench_url, protocol):
    # A thread for each client: pgbench blocks its thread while it prepares a statement.
    report = _run(backend.bin / "pgbench", "-n", "-M", protocol, "-c6", "-j6", "-t25", bench_url)
    assert "processed: 150/150" in report
    with psycopg.connect(bench_url) as conn:
        balance = value(conn, "select sum(abalance) from pgbench_accounts")
        assert balance == value(conn, "select sum(delta) from pgbench_history")


def test_pg_dump_and_pg_restore(backend, proxy, connect, tmp_path):
    source, copy = connect(proxy), proxy.url("relay_restored", USER)
    large_object = value(source, "select lo_from_bytea(0, 'large')")
    _run(backend.bin / "pg_dump", "--format=custom", "-f", tmp_path / "dump", proxy.url(DATABASE, USER))
    _run(backend.bin / "pg_restore", "--exit-on-error", "--jobs=3", "-d", copy, tmp_path / "dump")
    read = f"select count(*), md5(string_agg(name, '' order by id)), lo_get({large_object}) from items"
    assert connect(proxy, "relay_restored").execute(read).fetchone() == source.execute(read).fetchone()


def test_psycopg(proxy, connect):
    conn, notices = connect(proxy, prepare_threshold=0), []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    conn.execute("do $$begin raise notice 'hello'; end$$")
    with conn.pipeline():
        cursors = [conn.execute("select %s + 1", [number]) for number in range(50)]
    with conn.transaction(force_rollback=True), conn.cursor("named") as cursor:
        assert cursor.execute("select generate_series(1, 500)").fetchmany(2) == [(1,), (2,)]
    with pytest.raises(psycopg.errors.DivisionByZero), conn.pipeline():
        conn.execute("select 1 / %s", [0])
    assert [cursor.fetchone()[0] for cursor in cursors] == list(range(1, 51))
    assert (value(conn, "select %s + 1", 1), notices) == (2, ["hello"])


@pytest.mark.parametrize("cache", [100, 0])
async def test_asyncpg(proxy, cache):
    async def work(number):
        conn = await asyncpg.connect(proxy.url(DATABASE, USER), statement_cache_size=cache)
        try:
            await conn.execute(f"set app.number = {number}")
            for item in range(1, 15):
                sql = "select name, current_setting('app.number') from items where id = $1"
                assert tuple(await conn.fetchrow(sql, item)) == (f"item {item}", str(number))
            async with conn.transaction():
                rows = conn.cursor("select generate_series(1, 120)")
                assert sum([row[0] async for row in rows]) == 7260
                await conn.copy_records_to_table("codes", schema_name="numbers", records=[(number,)])
            await conn.executemany("insert into numbers.codes values ($1)", [(1,), (2,)])
            with pytest.raises(TimeoutError):
                await conn.execute("select pg_sleep(45)", timeout=0.05)
            assert await conn.fetchval("select 1") == 1
        finally:
            await conn.close()

    await asyncio.gather(*map(work, range(6)))


def test_the_librarys_own_pool(proxy):
    with forebay.Pool(proxy.url(DATABASE, USER), schema="{tenant}") as pool:
        for schema in ("texts", "numbers") * 2:
            assert pool.fetchone("select current_schema()", tenant=schema) == (schema,)


@pytest.fixture(scope="module")
def node_modules():
    if not (shutil.which("node") and shutil.which("npm")):
        raise Missing("node and npm are not on PATH")
    prefix = platformdirs.user_cache_path("forebay-testbed") / _NODE_POSTGRES.replace("@", "-")
    if not (prefix / "node_modules/pg").exists():
        prefix.mkdir(parents=True, exist_ok=True)
        _run("npm", "install", "--ignore-scripts", "--no-audit", "--prefix", prefix, _NODE_POSTGRES)
    return prefix / "node_modules"


def test_node_postgres(proxy, node_modules):
    script, environment = (
        Path(__file__).with_name("node_client.js"),
        {**os.environ, "NODE_PATH": node_modules},
    )
    assert _run("node", script, proxy.url(DATABASE, USER), env=environment) == "6 clients done\n"

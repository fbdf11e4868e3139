"""The plugin, in a pytest of its own."""

import re
import subprocess
import sys

import pytest

import testbed
from tests.test_docs import BLOCK

SUITE = """
import asyncio, socket, time, pytest, forebay

@pytest.mark.forebay(tenants=1, outside=None)
def test_apart(two_tenants):
    two_tenants.execute("create table notes (body text)")
    assert two_tenants.pool.execute("insert into notes values ('x')", tenant="acme") == 1

@pytest.mark.forebay(tenants=2, outside=5)
def test_declared(two_tenants):
    two_tenants.execute("create table notes (body text)")
    two_tenants.pool.execute("insert into notes values ('x')", tenant="acme")
    assert not two_tenants.pool.fetchall("select * from notes", tenant="globex")

def test_leak(two_tenants):
    two_tenants.pool.connection("acme").__enter__()

def test_slow(two_tenants):
    async def main():
        async with forebay.AsyncPool(two_tenants.url) as pool, pool.connection("acme"):
            await asyncio.sleep(0.15)
    asyncio.run(main())

def test_call(two_tenants):
    with socket.create_server(("127.0.0.1", 0)) as service, two_tenants.pool.connection("acme"):
        socket.create_connection(service.getsockname()).close()

@pytest.mark.forebay(tenants=1, outside=None)
def test_wander(two_tenants):
    for name in two_tenants.names:
        two_tenants.pool.execute("select 1", tenant=name)
"""


@pytest.mark.parametrize("server", [None, "postgres", "mysql"])
def test_the_plugin_fails_exactly_the_faulty_tests(server, request, tmp_path):
    page = (request.config.rootpath / "docs/testing.md").read_text()
    (tmp_path / "test_page.py").write_text(BLOCK.findall(page)[1])
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["forebay.testing"]')
    (tmp_path / "test_app.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-vv", "--basetemp", tmp_path / "a b"]
    if server == "mysql":
        mysql = request.getfixturevalue(server)
        command.append("--forebay-url=" + mysql.url(""))
    if server == "postgres":
        postgres = request.getfixturevalue(server)
        postgres.create_role("tester", createdb=True)
        command.append("--forebay-url=" + postgres.url("postgres", user="tester"))
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert "4 failed, 3 passed in" in output
    for test, fault in {
        "leak": r"test_app.py:\d+ was never released",
        "slow": r"outside work: \d+ ms",
        "call": "outside work: socket.connect",
        "wander": "visited 2 tenants, and declared 1",
    }.items():
        assert re.search(f"FAILED test_app.py::test_{test} .*{fault}", output), output
    assert testbed.PASSWORD not in output
    if server == "postgres":
        with postgres.admin() as admin:
            assert not admin.execute("select 1 from pg_database where datdba = 'tester'::regrole").fetchall()

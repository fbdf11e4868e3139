import pytest

import testbed
from tests.harness_mysql import MysqlBackend

DRIVERS = ["pymysql", "asyncmy"]


@pytest.fixture(scope="session", params=["mysql", "mariadb"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def odd_server():
    """No TLS, names that ignore case, and a default character set that is not the drivers'."""
    settings = {"lower_case_table_names": 1, "tls_version": "", "character_set_server": "latin1"}
    with testbed.MySQL("mysql", settings=settings) as server:
        yield server


@pytest.fixture(params=DRIVERS)
async def backend(request, server):
    backend = MysqlBackend(request.param, server)
    yield backend
    await backend.close()


@pytest.fixture(params=DRIVERS)
async def odd_backend(request, odd_server):
    backend = MysqlBackend(request.param, odd_server)
    yield backend
    await backend.close()


@pytest.fixture
def set_global(server):
    """Change a variable of the shared server for one test."""
    before = {}

    def change(name, value):
        before.setdefault(name, server.query(f"SELECT @@global.{name}")[0][0])
        server.query(f"SET GLOBAL {name} = %s", [value])

    yield change
    for name, value in before.items():
        server.query(f"SET GLOBAL {name} = %s", [value])

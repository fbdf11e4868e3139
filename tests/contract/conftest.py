"""The contract: what every driver must do. A test asks for the widest fixture that it applies to.

Servers keep their databases from test to test, so a test that writes to `item` uses `fresh_id`.
"""

import functools
import itertools

import pytest

from tests.harness import TENANTS, PostgresBackend, SqliteBackend
from tests.harness_mysql import MysqlBackend

POSTGRES = ["psycopg", "psycopg-async", "asyncpg"]
SQLITE = ["sqlite", "sqlite-async"]
MYSQL = ["pymysql", "asyncmy"]
SERVERS = [*POSTGRES, *MYSQL]
ALL = [*SERVERS, *SQLITE]

_ids = itertools.count(1)


@pytest.fixture
def fresh_id():
    return next(_ids)


@functools.cache  # each conftest that imports the fixture gets a copy of its own
def _with_tenants(postgres):
    postgres.create_databases([f"tenant_{tenant}" for tenant in TENANTS], PostgresBackend.SETUP)
    return postgres


@pytest.fixture(scope="session")
def tenant_postgres(postgres):
    return _with_tenants(postgres)


def build_backend(request):
    driver = request.param.removesuffix("-async")
    asynchronous = "async" in request.param
    if driver == "sqlite":
        return SqliteBackend(asynchronous, request.getfixturevalue("tmp_path"))
    if driver in MYSQL:
        return MysqlBackend(driver, request.getfixturevalue("mysql"))
    return PostgresBackend(driver, asynchronous, request.getfixturevalue("tenant_postgres"))


def backends(names):
    @pytest.fixture(params=names)
    async def fixture(request):
        backend = build_backend(request)
        yield backend
        await backend.close()

    return fixture


backend = backends(ALL)
async_backend = backends([name for name in ALL if "async" in name])
thread_backend = backends([name for name in ALL if "async" not in name])
server_backend = backends(SERVERS)
async_server_backend = backends([name for name in SERVERS if "async" in name])
postgres_backend = backends(POSTGRES)
sqlite_backend = backends(SQLITE)

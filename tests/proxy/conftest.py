"""Proxies in processes of their own, in front of the shared server."""

from contextlib import contextmanager

import psycopg
import pytest

from testbed.proxy import Proxy
from tests.proxy.raw import DATABASE, OTHER_DATABASE, USER, Raw

_SETUP = """
    create table items (id serial primary key, name text);
    insert into items (name) select 'item ' || n from generate_series(1, 100) n;
    create schema texts; create table texts.codes (code text);
    create schema numbers; create table numbers.codes (code integer);
    create function take_lock(key bigint) returns void language sql as 'select pg_advisory_lock(key)';
    create function hide(value text) returns text language sql
        as $$select set_config('hidden.value', value, false)$$;
"""


@pytest.fixture(scope="session")
def backend(postgres):
    postgres.create_role(USER)
    with postgres.admin() as admin:
        admin.execute(f"create role relay_reader; grant relay_reader to {USER}")
    postgres.create_databases([DATABASE, OTHER_DATABASE], _SETUP, owner=USER)
    return postgres


@contextmanager
def running(backend, mode="transaction", *options, **ini):
    """Clients need no password here. What the proxy did not expect fails the test."""
    with Proxy(backend, mode, *options, **{"auth_type": "trust", "log_connections": 0, **ini}) as proxy:
        yield proxy
        assert "Traceback" not in proxy.log_text(), proxy.log_text()


@pytest.fixture(scope="session")
def narrow(backend):
    """One socket for each database, so that every client gets the one that the last has used."""
    with running(backend, default_pool_size=1, query_wait_timeout=30, max_prepared_statements=5) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def wide(backend):
    with running(backend, default_pool_size=3, query_wait_timeout=30) as proxy:
        yield proxy


@pytest.fixture
def connect():
    """Opens psycopg connections in autocommit, and closes them afterwards."""
    opened = []

    def connect(server, database=DATABASE, **options):
        opened.append(psycopg.connect(server.url(database, USER), **{"autocommit": True, **options}))
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()


@pytest.fixture
def raw():
    opened = []

    def connect(server, **parameters):
        opened.append(Raw(server, **parameters))
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()

"""What the tests of faults have in common."""

import asyncio

import pytest

import testbed
from tests.harness import TENANTS, release, until


@pytest.fixture
def relay(server_backend):
    with testbed.Relay(server_backend.server.port) as relay:
        yield relay


async def borrow_whole_budget(pool, tenants=TENANTS):
    """Fails if a slot has been lost, or if a connection has been left unfit for use."""
    leases = await pool.fill(tenants := tenants[: pool.stats().max_connections])
    assert [await lease.value("SELECT name FROM owner") for lease in leases] == list(tenants)
    await release(leases)
    await until(lambda: pool.stats().in_use == pool.stats().waiting == 0)


def outcomes(*calls):
    return asyncio.gather(*calls, return_exceptions=True)

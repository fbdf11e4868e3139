"""What the tests of faults have in common."""

import asyncio
import contextlib

import pytest

import testbed
from tests.harness import TENANTS, until


@pytest.fixture
def relay(server_backend):
    with testbed.Relay(server_backend.server.port) as relay:
        yield relay


async def borrow_whole_budget(pool, tenants=TENANTS):
    """Fails if a slot has been lost, or if a connection has been left unfit for use."""
    async with contextlib.AsyncExitStack() as held:
        for tenant in tenants[: pool.stats().max_connections]:
            lease = await held.enter_async_context(pool.connection(tenant))
            assert await lease.value("SELECT name FROM owner") == tenant
    await until(lambda: pool.stats().in_use == pool.stats().waiting == 0)


def outcomes(*calls):
    return asyncio.gather(*calls, return_exceptions=True)

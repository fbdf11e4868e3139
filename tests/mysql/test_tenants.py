"""Tenants that share sockets, and names that must lead nowhere."""

import pytest

import forebay
from tests.harness import TENANTS


async def test_tenants_of_one_login_share_a_socket(backend):
    pool = backend.pool()
    assert [await pool.owner(tenant) for tenant in TENANTS] == list(TENANTS)
    assert (pool.stats().connects, backend.sockets()) == (1, 1)


async def test_a_lookup_shares_sockets_and_commands_can_go_one_by_one(backend):
    pool = backend.pool(lambda name: backend.url(name) + "?pipeline=off")
    assert [await pool.owner(tenant) for tenant in "aba"] == list("aba")
    with pytest.raises(forebay.UnknownTenant):
        await pool.owner("nobody")
    assert (await pool.owner("b"), pool.stats().connects) == ("b", 1)


async def test_a_missing_or_forbidden_database_is_unknown_and_closes_nothing(backend):
    backend.server.create_role(user := f"{backend.user}_only_a", database="tenant_a")
    backend.user = user
    pool = backend.pool(max_connections=1)
    for name in ("nobody", "b", "A", "a`; USE tenant_a; --", "x" * 60, "\N{GRINNING FACE}"):
        with pytest.raises(forebay.UnknownTenant):
            await pool.owner(name)
        assert await pool.owner("a") == "a"
    assert pool.stats().connects == 1


async def test_a_dropped_database_becomes_unknown(backend):
    backend.create(name := backend.user)
    pool = backend.pool()
    await pool.owner(name)
    backend.server.drop_databases([f"tenant_{name}"])
    with pytest.raises(Exception, match="1049|1146"):
        await pool.owner(name)
    with pytest.raises(forebay.UnknownTenant):
        await pool.owner(name)


async def test_system_databases_are_no_tenants(backend):
    url = backend.url("a").replace("tenant_a", "{tenant}")
    for pool in (backend.pool(url), backend.pool(lambda name: url.format(tenant=name))):
        for name in ("mysql", "sys", "INFORMATION_schema", "performance_schema"):
            with pytest.raises(forebay.UnknownTenant):
                await pool.call(pool.pool.fetchone, "SELECT 1", tenant=name)
        assert await pool.owner("tenant_a") == "a"


@pytest.mark.parametrize("spelling", ["a", "A"])
async def test_the_central_database_is_no_tenant(odd_backend, spelling):
    pool = odd_backend.pool(central=odd_backend.url(spelling))
    for name in "aA":
        with pytest.raises(forebay.UnknownTenant):
            await pool.owner(name)


async def test_the_central_database_is_served(backend):
    async with backend.pool(central=backend.url("a")).central() as lease:
        assert await lease.value("SELECT name FROM owner") == "a"


async def test_another_letter_case_is_another_tenant(odd_backend):
    pool = odd_backend.pool(max_connections=1)
    with pytest.raises(forebay.UnknownTenant):
        await pool.owner("A")
    assert (await pool.owner("a"), pool.stats().connects) == ("a", 1)


async def test_a_name_is_sent_in_the_connections_character_set(odd_backend):
    odd_backend.create(name := f"été_{odd_backend.user}")
    pool = odd_backend.pool()
    assert [await pool.owner(tenant) for tenant in ("a", name)] == ["a", name]


async def test_each_tenant_can_have_a_login(backend):
    backend.server.create_role(f"{backend.user}_a", database="tenant_a")
    pool = backend.pool(backend.url("{tenant}").replace(backend.user, backend.user + "_{tenant}"))
    assert await pool.owner("a") == "a"
    with pytest.raises(forebay.UnknownTenant):
        await backend.pool(backend.url("a").replace(backend.user, "{tenant}")).owner("root")

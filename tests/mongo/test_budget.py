"""What the server sees never passes the budget."""

import asyncio

import pytest

import forebay
from tests.harness import TENANTS, release
from tests.mongo.conftest import owner, visit

SLOW = {"$where": "sleep(30) || true"}


async def test_tenants_of_one_login_share_one_monitor(backend):
    subject = backend.pool(max_connections=5)
    leases = await subject.fill("abcd")
    assert backend.sockets() == 5
    with pytest.raises(forebay.AcquireTimeout):
        await subject.connection("e", timeout=0.05)
    await release(leases)
    await visit(subject, TENANTS * 3)
    assert (subject.stats().connects, subject.stats().evictions, backend.sockets()) == (4, 0, 5)


async def test_logins_take_turns_within_the_budget_and_a_lent_client_stays_open(backend):
    subject = backend.pool(backend.own_login, max_connections=6)
    async with subject.connection("a") as held:
        with backend.peak() as counts:
            for _ in range(4):
                await visit(subject, TENANTS[1:] * 2)
        assert subject.stats().evictions >= 8
        assert 4 <= max(counts) <= 6
        assert (await held.call(held.conn.owner.find_one))["name"] == "a"
    await subject.call(subject.pool.close)
    assert backend.sockets() == 0


async def test_a_handle_shared_by_many_callers_has_one_socket(backend):
    async with backend.pool().connection("a") as lease:
        find = lease.conn.owner.find_one
        calls = [find(SLOW) if backend.asynchronous else asyncio.to_thread(find, SLOW) for _ in range(4)]
        assert [found["name"] for found in await asyncio.gather(*calls)] == ["a"] * 4
        assert backend.sockets() == 2


async def test_shrinking_closes_sockets_of_a_live_client(backend):
    subject = backend.pool(max_connections=6)
    await release(await subject.fill("abcde"))
    subject.pool.resize(3)
    await subject.at_rest()
    assert backend.sockets() == 3
    with pytest.raises(forebay.ConfigError, match="too small"):
        subject.pool.resize(1)
    await visit(subject, TENANTS)


@pytest.mark.parametrize("asynchronous", [True])
async def test_a_cancelled_write_keeps_its_slot_until_the_server_has_finished(backend):
    subject = backend.pool(max_connections=3, max_per_tenant=2)

    async def write(item):
        async with subject.pool.connection("a") as db:
            await db.item.insert_one({"_id": item})

    with backend.peak() as counts:
        with backend.stall():
            writes = [asyncio.create_task(write(item)) for item in range(2)]
            await backend.running("insert", 2)
            for task in writes:
                task.cancel()
            await asyncio.wait(writes)
            with pytest.raises(forebay.AcquireTimeout):
                await subject.connection("b", timeout=0.3)
        await visit(subject, TENANTS)
    assert max(counts) == 3


@pytest.mark.parametrize("asynchronous", [True])
async def test_timeouts_inside_one_lease_do_not_pile_up_on_the_server(backend):
    async with backend.pool().pool.connection("a") as db:
        with backend.stall():
            for item in range(4):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(db.item.insert_one({"_id": item}), 0.05)
            assert backend.sockets() == 2
        assert (await db.owner.find_one())["name"] == "a"


@pytest.mark.parametrize("asynchronous", [True])
async def test_a_cancellation_at_any_step_loses_no_slot(backend):
    subject = backend.pool(backend.own_login, max_connections=4)
    with backend.peak() as counts:
        for steps in range(60):
            await visit(subject, "a" * (steps % 2))
            task = asyncio.create_task(owner(subject, "a"))
            for _ in range(steps // 4):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        await release(await subject.fill("bc"))
    assert max(counts) <= 4


async def test_a_budget_too_small_shows_the_sum(backend):
    with pytest.raises(forebay.ConfigError, match=r"1 monitor \+ 1 pooled socket = 2"):
        backend.pool(max_connections=1)
    with pytest.raises(forebay.ConfigError, match=r"\+ 2 kept for central= = 4"):
        backend.pool(max_connections=3, central=backend.server.url("central"))
    with pytest.raises(forebay.ConfigError, match="max_per_server=1"):
        backend.pool(max_per_server=1)
    by_lookup = backend.pool(backend.own_login, max_connections=1)
    for _ in range(2):
        with pytest.raises(forebay.ConfigError, match="too small"):
            await owner(by_lookup, "a")


async def test_options_that_would_escape_the_budget_are_refused(backend):
    with pytest.raises(forebay.ConfigError, match="loadBalanced"):
        backend.pool(backend.url() + "&loadBalanced=true")
    with pytest.raises(forebay.ConfigError, match="serverMonitoringMode"):
        backend.pool(options={"serverMonitoringMode": "stream"})


async def test_the_budget_replaces_the_drivers_pool_sizes(backend):
    for url, options in (
        ("&maxPoolSize=100&minPoolSize=20", {}),
        ("", {"maxpoolsize": 1, "minPoolSize": 20}),
    ):
        subject = backend.pool(backend.url() + url, options=options, max_connections=3)
        await release(await subject.fill("ab"))
        async with subject.connection("a") as lease:
            assert lease.conn.client.options.pool_options.min_pool_size == 0
        assert backend.sockets() == 3
        await subject.call(subject.pool.close)


async def test_the_cap_of_a_tenant_with_its_own_login_shrinks_as_more_are_live(backend):
    subject = backend.pool(backend.own_login, max_connections=15)
    await visit(subject, TENANTS[:4])
    assert repr(subject.pool.settings.max_per_tenant) == "logarithmic(12, floor=2)"
    leases = await subject.fill("a" * 6)
    with pytest.raises(forebay.AcquireTimeout) as caught:
        await subject.connection("a", timeout=0.05)
    assert caught.value.limit == "max_per_tenant"
    await release(leases)
    assert backend.pool(max_connections=15).pool.settings.max_per_tenant == 12
    assert backend.pool(backend.own_login, max_per_tenant=3).pool.settings.max_per_tenant == 3

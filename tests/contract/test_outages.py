"""Servers and networks that fail."""

# ruff: noqa: F811

import asyncio
import sys
import threading
import time

import pytest

import forebay
import testbed
from forebay._drivers import sockets
from forebay._pool import pooled
from tests.contract.conftest import POSTGRES
from tests.contract.faults import borrow_whole_budget, outcomes, relay  # noqa: F401
from tests.harness import TENANTS, PostgresBackend, until


def through(relay, backend, **arguments):
    return backend.pool(backend.url("{tenant}", port=relay.port), **arguments)


def age(pool, seconds):
    """Make the pool's connections look as if they had been quiet for that long."""
    for slot in list(pool.pool._engine.scheduler.slots):
        slot.payload.link.quiet_since -= seconds
        slot.payload.trusted_until -= seconds


def url_with_password(backend, password):
    return backend.url("{tenant}").replace(f":{testbed.PASSWORD}@", f":{password}@" if password else "@")


@pytest.mark.parametrize("crash", [False, True])
async def test_requests_ride_out_a_restart(own_postgres, crash):
    backends = [
        PostgresBackend(name.removesuffix("-async"), "async" in name, own_postgres) for name in POSTGRES
    ]
    pools = [backend.pool(max_connections=2, acquire_timeout=30) for backend in backends]
    for pool in pools:
        await borrow_whole_budget(pool)
    own_postgres.stop(crash=crash)
    requests = asyncio.gather(*(pool.owner(tenant) for pool in pools for tenant in "ab"))
    await until(lambda: all(pool.stats().connect_failures for pool in pools))
    await asyncio.to_thread(own_postgres.start)
    assert await requests == list("ab" * len(pools))
    for pool, backend in zip(pools, backends, strict=True):
        await borrow_whole_budget(pool)
        await backend.close()


@pytest.fixture(scope="module")
def own_postgres():
    with testbed.Postgres(settings={"synchronous_commit": "on"}) as server:
        server.create_databases(["tenant_a", "tenant_b"], PostgresBackend.SETUP)
        yield server


async def test_killed_idle_sessions_are_replaced_before_lending(server_backend):
    pool = server_backend.pool(max_connections=3)
    await borrow_whole_budget(pool)
    assert server_backend.server.kill_sessions(server_backend.user) == 3
    await borrow_whole_budget(pool)


async def test_a_transaction_whose_session_was_killed_fails_and_is_not_replayed(server_backend, fresh_id):
    pool = server_backend.pool(max_connections=1)
    lease = await pool.transaction("a")
    await lease.rows(f"INSERT INTO item VALUES ({fresh_id})")
    await asyncio.to_thread(server_backend.server.kill_sessions, server_backend.user)
    with pytest.raises(Exception) as raised:
        await lease.release()
    assert not isinstance(raised.value, forebay.Error | AssertionError)
    await borrow_whole_budget(pool)
    assert not server_backend.admin("a", f"SELECT id FROM item WHERE id = {fresh_id}")


@pytest.mark.parametrize("silently", [False, True])
async def test_flows_that_the_network_forgot_are_replaced_before_lending(server_backend, relay, silently):
    pool = through(relay, server_backend, max_connections=3)
    await borrow_whole_budget(pool)
    relay.forget(silently)
    age(pool, 3)
    assert await pool.owner("a", timeout=1) == "a"
    await borrow_whole_budget(pool)


async def test_a_black_hole_costs_a_deadline_and_no_slot(server_backend, relay):
    pool = through(relay, server_backend, max_connections=2)
    await borrow_whole_budget(pool)
    relay.hold()
    age(pool, 3)
    errors = await outcomes(*(pool.owner(tenant, timeout=0.3) for tenant in "abc"))
    assert all(isinstance(error, forebay.AcquireTimeout) for error in errors), errors
    relay.resume()
    await borrow_whole_budget(pool)


async def test_a_cancel_that_nobody_answers_still_frees_the_slot(async_server_backend, monkeypatch):
    monkeypatch.setattr(sockets, "_PATIENCE", dict.fromkeys(sockets._PATIENCE, 0.2))
    with testbed.Relay(async_server_backend.server.port) as network:
        pool = through(network, async_server_backend, max_connections=1, statement_timeout=0.5)
        await pool.owner("a")
        lease = await pool.connection("a")
        network.hold()

        async def query():
            try:
                await lease.rows("SELECT 1")
            except BaseException as error:
                await lease.__aexit__(type(error), error, None)
                raise

        task = asyncio.create_task(query())
        await until(lambda: b"SELECT 1" in network.sent or pool.stats().leases[0].in_database > 0.02)
        await until(lambda: not task.cancel())  # after one cancel, psycopg itself waits up to 10 s
        assert task.cancelled()
        await until(lambda: pool.stats().open + pool.stats().closing == 0)
        network.resume()
        await borrow_whole_budget(pool)


async def test_a_stuck_connect_does_not_block_recovery(server_backend, relay):
    pool = through(relay, server_backend)
    relay.hold("new")
    with pytest.raises(forebay.Unavailable):
        await pool.owner("a", timeout=0.05)
    relay.forget(silently=True)
    relay.resume()
    assert await pool.owner("a", timeout=3) == "a"
    assert pool.stats().opening == 1
    relay.stop()


async def test_a_dead_server_fails_fast_costs_others_nothing_and_comes_back(server_backend, relay):
    relay.refuse()
    pool = server_backend.pool(
        lambda name: server_backend.url(name, port=relay.port if name == "c" else None), max_connections=3
    )
    async with pool.connection("a"), pool.connection("b"):
        pass
    with pytest.raises(forebay.Unavailable) as first:
        await pool.owner("c", timeout=0.2)
    assert first.value.__cause__ is not None
    errors = await outcomes(*(pool.owner("c", timeout=0.2) for _ in range(20)))
    assert {type(error) for error in errors} == {forebay.Unavailable}  # none of them a timeout
    assert [await pool.owner("a"), await pool.owner("b")] == ["a", "b"]
    stats = pool.stats()
    assert (stats.connects, stats.evictions) == (2, 0)
    assert stats.connect_failures < 15
    relay.accept()
    async with asyncio.timeout(10):
        while await outcomes(pool.owner("c", timeout=0.2)) != ["c"]:
            await asyncio.sleep(0.01)


async def test_a_dead_server_does_not_keep_evicting_from_a_full_pool(server_backend):
    port = testbed.free_port()
    pool = server_backend.pool(
        lambda name: server_backend.url(name, port=port if name == "c" else None), max_connections=2
    )
    started = time.monotonic()
    for _ in range(10):
        async with pool.connection("a"), pool.connection("b"):
            pass
        with pytest.raises(forebay.Unavailable):
            await pool.owner("c", timeout=0.1)
    assert pool.stats().evictions <= 1 + (time.monotonic() - started) / 0.7


async def test_a_wrong_password_and_a_missing_database_give_their_cause_at_once(server_backend):
    with pytest.raises(forebay.Unavailable) as refused:
        await server_backend.pool(url_with_password(server_backend, "wrong")).owner("a", timeout=600)
    assert not isinstance(refused.value, forebay.AcquireTimeout)
    assert server_backend.user in str(refused.value.__cause__)
    with pytest.raises(forebay.UnknownTenant):
        await server_backend.pool().owner("nobody", timeout=600)


async def test_too_many_clients_is_back_pressure(server_backend):
    server_backend.user += "_limited"
    server_backend.server.create_role(server_backend.user, connection_limit=2)
    pool = server_backend.pool(max_connections=6, acquire_timeout=20)

    async def work(tenant):
        async with pool.connection(tenant) as lease:
            await until(lambda: pool.stats().connect_failures)
            return await lease.value("SELECT name FROM owner")

    assert await asyncio.gather(*map(work, TENANTS * 4)) == list(TENANTS * 4)
    assert pool.stats().connect_failures < 24


async def test_a_crowd_on_an_empty_pool_starts_few_handshakes(server_backend, relay):
    pool = through(relay, server_backend, max_connections=50)
    relay.hold("new")
    requests = asyncio.gather(*map(pool.owner, TENANTS * 5))
    await pool.waiting(30)
    assert pool.stats().opening <= 4
    relay.resume()
    assert await requests == list(TENANTS * 5)


async def test_lifetimes_are_spread_and_kept(backend):
    pool = backend.pool(max_connections=4, max_lifetime=0.5)
    await borrow_whole_budget(pool)
    lifetimes = {slot.expires_at - slot.opened_at for slot in list(pool.pool._engine.scheduler.slots)}
    assert all(0.39 < lifetime <= 0.501 for lifetime in lifetimes)
    assert len({round(lifetime, 9) for lifetime in lifetimes}) == len(lifetimes)
    await until(lambda: pool.stats().open == 0)
    assert await pool.owner("a") == "a"


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_provider_is_asked_at_each_connect_and_again_after_a_refusal(server_backend, kind):
    answers = ["expired", testbed.PASSWORD, "expired", testbed.PASSWORD]

    async def token():
        await asyncio.sleep(0)
        return answers.pop(0)

    provider = token if kind == "async" else lambda: answers.pop(0)
    pool = server_backend.pool(url_with_password(server_backend, None), password=provider)
    assert [await pool.owner("a"), await pool.owner("a")] == ["a", "a"]
    assert len(answers) == 2
    server_backend.server.kill_sessions(server_backend.user)
    age(pool, 0.01)
    assert await pool.owner("a") == "a"
    assert answers == []


@pytest.mark.parametrize("answer", [OSError('role "vault" does not exist'), b"bytes"])
async def test_a_providers_failure_is_not_taken_for_the_servers(server_backend, answer):
    def provider():
        if isinstance(answer, Exception):
            raise answer
        return answer

    pool = server_backend.pool(url_with_password(server_backend, None), password=provider)
    with pytest.raises(forebay.Unavailable, match="PasswordProviderFailed"):
        await pool.owner("a", timeout=600)


async def test_a_provider_that_hangs_keeps_no_slot(server_backend, monkeypatch):
    monkeypatch.setattr("forebay._pool.jobs._SHORTEST_CONNECT_TIMEOUT", 0.2)
    calls, never = [], threading.Event()

    def provider():
        calls.append(None)
        never.wait(30 if len(calls) == 1 else 0)
        return testbed.PASSWORD

    url = url_with_password(server_backend, None)
    pool = server_backend.pool(url, password=provider, max_connections=1, acquire_timeout=0.2)
    with pytest.raises(forebay.Unavailable, match="PasswordProviderFailed"):
        await pool.owner("a", timeout=10)
    monkeypatch.undo()
    assert await pool.owner("a", timeout=10) == "a"
    never.set()


@pytest.mark.parametrize("jump", [3600, -3600])
async def test_a_jump_of_the_wall_clock_brings_one_check(postgres_backend, monkeypatch, jump):
    with testbed.Relay(postgres_backend.server.port) as network:
        pool = through(network, postgres_backend, max_connections=1)
        await pool.owner("a")
        monkeypatch.setattr(pooled, "time", lambda: time.time() + jump)
        monkeypatch.setattr(pooled, "_PING_AFTER", 600)
        network.sent.clear()
        for _ in range(10):
            age(pool, 0.01)
            assert await pool.owner("a") == "a"
        assert network.sent.count(b"SELECT\0") == 1
        assert pool.stats().connects == 1


async def test_sockets_killed_during_a_suspension_are_replaced(server_backend, relay, monkeypatch):
    pool = through(relay, server_backend)
    await pool.owner("a")
    relay.forget(silently=True)
    monkeypatch.setattr(pooled, "time", lambda: time.time() + 3600)
    age(pool, 0.01)
    assert await pool.owner("a", timeout=1) == "a"


async def test_days_pass_between_two_checkouts(backend, monkeypatch):
    pool = backend.pool(max_connections=2)
    await pool.owner("a")
    for name, module in list(sys.modules.items()):
        if name.startswith("forebay.") and hasattr(module, "monotonic"):
            monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + 3 * 86_400)
    assert await pool.owner("a") == "a"
    assert pool.stats().connects == 2  # the first was past its lifetime
    await borrow_whole_budget(pool)
    await backend.close()


async def test_upkeep_survives_its_own_failure(backend, monkeypatch, caplog):
    pool = backend.pool(idle_timeout=0.05)
    engine = pool.pool._running()
    monkeypatch.setattr(engine.lookups, "expire", lambda now: 1 / 0)
    assert await pool.owner("a") == "a"
    await until(lambda: "upkeep failed" in caplog.text)
    monkeypatch.undo()
    assert await pool.owner("a") == "a"
    await until(lambda: pool.stats().open == 0)

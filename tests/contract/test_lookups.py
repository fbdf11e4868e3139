"""Tenants that a function finds."""

import asyncio
import collections
import threading

import pytest

import forebay
from forebay._pool import jobs, threads
from testbed import Relay
from tests.harness import TENANTS, release, until


class Directory:
    """A lookup that counts its calls, and answers only while `gate` is set."""

    def __init__(self, backend):
        self.urls = {tenant: backend.url(tenant) for tenant in TENANTS}
        self.calls = collections.Counter()
        self.gate = threading.Event()
        self.gate.set()

    def find(self, tenant):
        answer = self.urls.get(tenant)
        self.calls[tenant] += 1
        assert self.gate.wait(10)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    async def find_async(self, tenant):
        return await asyncio.to_thread(self.find, tenant)


@pytest.fixture
def directory(sqlite_backend):
    directory = Directory(sqlite_backend)
    yield directory
    directory.gate.set()


@pytest.fixture(params=["find", "find_async"])
def lookup(request, directory):
    return getattr(directory, request.param)


async def test_a_lookup_may_give_a_url_or_a_target(backend):
    pool = backend.pool({"x": backend.url("a"), "b": forebay.Target(backend.url("{tenant}"))}.get)
    assert (await pool.owner("x"), await pool.owner("b")) == ("a", "b")
    with pytest.raises(forebay.UnknownTenant):
        await pool.owner("c")


async def test_one_lookup_serves_all_who_ask_and_holds_up_nobody_else(sqlite_backend, directory, lookup):
    pool = sqlite_backend.pool(lookup)
    await pool.owner("b")
    directory.gate.clear()
    askers = asyncio.gather(*map(pool.owner, "a" * 8))
    await until(lambda: directory.calls["a"])
    assert await pool.owner("b") == "b"
    directory.gate.set()
    assert await askers == ["a"] * 8
    assert directory.calls == {"a": 1, "b": 1}


async def test_a_miss_is_remembered_briefly(sqlite_backend, directory, lookup):
    for ttl, calls in ((60, 1), (0, 3)):
        directory.calls.clear()
        pool = sqlite_backend.pool(lookup, lookup_miss_ttl=ttl)
        for _ in range(3):
            with pytest.raises(forebay.UnknownTenant):
                await pool.owner("new")
        assert directory.calls["new"] == calls


async def test_an_expired_answer_is_asked_for_again_and_keeps_its_connection(sqlite_backend, directory):
    pool = sqlite_backend.pool(directory.find, lookup_ttl=0.001)
    while directory.calls["a"] < 3:
        assert await pool.owner("a") == "a"
    assert pool.stats().connects == 1


async def test_a_tenant_that_moves_or_leaves_is_followed(sqlite_backend, directory):
    pool = sqlite_backend.pool(directory.find, lookup_ttl=1e-9)
    async with pool.connection("a") as before:
        directory.urls["a"] = directory.urls["b"]
        assert await pool.owner("a") == "b"
        assert await before.value("SELECT name FROM owner") == "a"
    await until(lambda: pool.stats().open == 1)
    del directory.urls["a"]
    with pytest.raises(forebay.UnknownTenant):
        await pool.owner("a")
    await until(lambda: pool.stats().open == 0)


async def test_invalidate_discards_an_answer_that_is_on_its_way(sqlite_backend, directory, lookup):
    pool = sqlite_backend.pool(lookup)
    directory.gate.clear()
    asker = asyncio.create_task(pool.owner("a"))
    await until(lambda: directory.calls["a"])
    directory.urls["a"] = directory.urls["b"]
    pool.pool.invalidate("a")
    directory.gate.set()
    assert await asker == "b"


async def test_a_failed_lookup_is_the_cause_and_is_not_remembered(sqlite_backend, directory, lookup):
    pool = sqlite_backend.pool(lookup)
    url, directory.urls["a"] = directory.urls["a"], OSError("directory.internal is down")
    with pytest.raises(forebay.Unavailable, match="^the tenant's lookup failed with OSError$") as raised:
        await pool.owner("a")
    assert raised.value.__cause__ is directory.urls["a"]
    directory.urls["a"] = url
    assert await pool.owner("a") == "a"


async def test_a_lookup_that_is_cancelled_from_within_fails_once(sqlite_backend):
    calls = []

    async def lookup(tenant):
        calls.append(tenant)
        raise asyncio.CancelledError

    with pytest.raises(forebay.Unavailable, match="CancelledError"):
        await sqlite_backend.pool(lookup).owner("a")
    assert calls == ["a"]


async def test_a_slow_lookup_counts_against_the_deadline_and_serves_the_next(
    sqlite_backend, directory, lookup
):
    pool = sqlite_backend.pool(lookup)
    directory.gate.clear()
    with pytest.raises(forebay.ConnectTimeout, match="lookup"):
        await pool.owner("a", timeout=0.02)
    directory.gate.set()
    assert await pool.owner("a") == "a"
    assert directory.calls["a"] == 1


async def test_a_lookup_that_hangs_gets_only_so_many_threads(sqlite_backend, monkeypatch):
    monkeypatch.setattr(jobs, "_SHORTEST_CONNECT_TIMEOUT", 0.02)
    monkeypatch.setattr(threads, "_MOST_HUNG_ALIKE", 2)
    hung, answers = [], threading.Event()

    def lookup(tenant):
        if tenant == "a":
            hung.append(tenant)
            answers.wait(60)
        return sqlite_backend.url(tenant)

    pool = sqlite_backend.pool(lookup, acquire_timeout=0.02)
    try:
        cause = None
        async with asyncio.timeout(30):
            while "have not returned" not in str(cause):
                with pytest.raises(forebay.Unavailable) as raised:
                    await pool.owner("a", timeout=10)
                cause = raised.value.__cause__
        assert len(hung) == 2
        monkeypatch.undo()
        assert await pool.owner("b", timeout=10) == "b"
    finally:
        answers.set()
    assert await pool.owner("a", timeout=10) == "a"


async def test_an_async_lookup_that_hangs_is_cancelled(sqlite_backend, monkeypatch):
    monkeypatch.setattr(jobs, "_SHORTEST_CONNECT_TIMEOUT", 0.02)
    ended = threading.Event()

    async def lookup(tenant):
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    with pytest.raises(forebay.Unavailable):
        await sqlite_backend.pool(lookup, acquire_timeout=0.02).owner("a", timeout=1)
    await until(ended.is_set)


async def test_cancelling_the_first_to_ask_does_not_cancel_the_lookup(async_backend):
    directory = Directory(async_backend)
    pool = async_backend.pool(directory.find_async)
    directory.gate.clear()
    first, second = (asyncio.create_task(pool.owner("a")) for _ in range(2))
    await until(lambda: directory.calls["a"])
    first.cancel()
    directory.gate.set()
    assert (await second, directory.calls["a"]) == ("a", 1)


async def test_close_ends_the_wait_for_a_lookup(sqlite_backend, directory):
    pool = sqlite_backend.pool(directory.find, acquire_timeout=30)
    directory.gate.clear()
    asker = asyncio.create_task(pool.owner("a"))
    await until(lambda: directory.calls["a"])
    await pool.call(pool.pool.close)
    with pytest.raises(forebay.PoolClosed):
        await asker


@pytest.mark.parametrize(("answer", "advice"), [(42, "must return"), ("oracle://x", "starts with")])
async def test_a_wrong_answer_says_what_is_wanted(sqlite_backend, answer, advice):
    with pytest.raises(forebay.ConfigError, match=advice):
        await sqlite_backend.pool(lambda _: answer).owner("a")


async def test_a_lookup_can_use_central_while_tenants_fill_the_budget(backend):
    found = []

    async def lookup(tenant):
        async with pool.central() as central:
            found.append((tenant, await central.value("SELECT name FROM owner"), forebay.current_tenant()))
        return backend.url(tenant)

    pool = backend.pool(lookup, central=backend.url("f"), max_connections=3)
    leases = await pool.fill("ab")
    with forebay.tenant("e"):
        waiters = asyncio.gather(*map(pool.owner, "cd"))
    await pool.waiting(2)
    await until(lambda: len(found) == 4)
    assert sorted(found) == [(tenant, "f", None) for tenant in "abcd"]
    await release(leases)
    assert await waiters == ["c", "d"]


async def test_each_server_has_its_own_cap(postgres_backend):
    port = postgres_backend.server.port
    with Relay(port) as east, Relay(port) as west:
        pool = postgres_backend.pool(
            lambda tenant: postgres_backend.url(tenant, (east if tenant in "abc" else west).port),
            max_per_server=2,
        )
        leases = await pool.fill("abd")
        with pytest.raises(forebay.AcquireTimeout, match="max_per_server") as raised:
            await pool.owner("c", timeout=0.02)
        assert raised.value.limit == "max_per_server"
        assert await pool.owner("e") == "e"
        await release(leases)
        assert await asyncio.gather(*map(pool.owner, TENANTS)) == list(TENANTS)
        assert (east.peak, west.peak) == (2, 2)
        await postgres_backend.close()


async def test_the_cache_of_tenants_is_bounded(sqlite_backend):
    pool = sqlite_backend.pool(lambda _: sqlite_backend.url("a"), max_cached_tenants=5)
    for tenant in range(20):
        await pool.owner(tenant)
    assert (pool.stats().tenants_remembered, pool.stats().connects) == (5, 1)

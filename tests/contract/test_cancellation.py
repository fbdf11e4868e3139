"""No cancellation or failure, wherever it strikes, loses a slot or overshoots the budget."""

import asyncio
import contextlib
import itertools
import random
import subprocess
import sys
import types

import anyio
import pytest

import forebay
from forebay._drivers import adapter
from testbed import Relay
from tests.harness import TENANTS, release, until


@types.coroutine
def cancelled_at(step, coroutine, *, repeatedly):
    """Run a coroutine, cancelling its task when it suspends for the `step`th time."""
    resume, value = coroutine.send, None
    for count in itertools.count():
        try:
            awaited = resume(value)
        except StopIteration:
            return count
        if count == step or (repeatedly and count > step):
            asyncio.current_task().cancel()
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


@pytest.mark.parametrize("repeatedly", [False, True], ids=["once", "repeatedly"])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
async def test_cancellation_at_every_await(async_backend, ending, repeatedly):
    pool = async_backend.pool(async_backend.url, max_connections=1)
    async_backend.admin("d", "DELETE FROM item")

    async def request(item):
        with contextlib.suppress(KeyError):
            async with pool.transaction("d") as lease:
                await lease.rows(f"INSERT INTO item VALUES ({item})")
                if ending == "rollback":
                    raise KeyError

    async def attempt(step):
        return await cancelled_at(step, request(step), repeatedly=repeatedly)

    for step in itertools.count():
        pool.pool.invalidate("d")  # so that each attempt looks up, connects and binds
        task = asyncio.create_task(attempt(step))
        await asyncio.wait([task])
        await pool.assert_whole("d")
        if not task.cancelled():
            break
    assert task.result() <= step, "a cancellation was swallowed"
    assert step >= 4
    # A cancelled commit may have landed; nothing before it has.
    committed = {item for (item,) in async_backend.admin("d", "SELECT id FROM item")}
    assert (step in committed and min(committed) >= step - 2) if ending == "commit" else not committed
    assert async_backend.server is None or async_backend.sockets() == 1


class Interrupt(BaseException):
    """As Ctrl-C, or a signal handler's exception."""


CALLERS_STEPS = ["bind", "begin", "commit", "rollback"]


@pytest.mark.parametrize("kind", [OSError, Interrupt])
async def test_failure_before_and_after_every_step(backend, monkeypatch, kind):
    link_type = adapter(backend.driver, backend.asynchronous)
    pool = backend.pool(max_connections=1)
    steps = CALLERS_STEPS if kind is Interrupt else ["greet", "finds", "close", *CALLERS_STEPS]
    for name, after in itertools.product(steps, [False, True]):
        if (name, after) == ("close", False) or (name == "finds" and "my" in backend.driver):
            continue  # the socket would stay open; MySQL finds a database by binding to it
        struck, real = [], getattr(link_type, name)

        async def failing(*args, real=real, struck=struck, after=after, **kwargs):
            if after or struck:
                result = await real(*args, **kwargs)
            if not struck:
                struck.append(True)
                raise kind
            return result

        with monkeypatch.context() as patch:
            patch.setattr(link_type, name, failing)
            if name in ("greet", "close"):
                pool.pool.invalidate("a")  # or a driver whose tenants share sockets would not reconnect
            with contextlib.suppress(kind, KeyError, forebay.Unavailable, forebay.UnknownTenant):
                # A tenant whose connect has just failed is refused without another try.
                tenant = {"finds": "nobody", "greet": "ef"[after]}.get(name, "b")
                async with pool.transaction(tenant) as lease:
                    await lease.rows("SELECT name FROM owner")
                    if name == "rollback":
                        raise KeyError
            await pool.at_rest()
        assert struck, name
        await pool.assert_whole("a")
        assert backend.server is None or await until(lambda: backend.sockets() == 1)


async def test_checks_that_keep_failing_end_at_the_deadline(backend, monkeypatch):
    async def failing(*args, **kwargs):
        raise OSError("from the check")

    pool = backend.pool(max_connections=1)
    with monkeypatch.context() as patch:
        patch.setattr(adapter(backend.driver, backend.asynchronous), "bind", failing)
        with pytest.raises(forebay.Unavailable) as raised:
            await pool.owner("a")
    assert str(raised.value.__cause__) == "from the check"
    await pool.assert_whole("a")


async def test_cancelled_waiters_leave_the_queue_at_once(async_backend):
    pool = async_backend.pool(max_connections=2)
    leases = await pool.fill("ab")
    waiters = [asyncio.create_task(pool.owner(tenant)) for tenant in "abcd" * 5]
    await pool.waiting(20)
    for waiter in waiters:
        waiter.cancel()
    await asyncio.wait(waiters)
    assert pool.stats().waiting == 0
    await release(leases)
    await pool.assert_whole("ab")
    assert pool.stats().connects == 2


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_grant_that_meets_a_cancel_goes_to_the_next_waiter(async_backend, cancel_first):
    pool = async_backend.pool(max_connections=1)
    async with pool.connection("a"):
        first, second = (asyncio.create_task(pool.owner("a")) for _ in range(2))
        await pool.waiting(2)
        if cancel_first:
            first.cancel()
    first.cancel()
    assert await second == "a"
    assert first.cancelled()
    assert pool.stats().connects == 1


@pytest.fixture
def relay(async_server_backend):
    with Relay(async_server_backend.server.port) as relay:
        yield relay


async def test_a_connect_outlives_its_cancelled_caller(async_server_backend, relay):
    pool = async_server_backend.pool(async_server_backend.url("{tenant}", relay.port), max_connections=1)
    relay.hold("replies")
    for tenant in "abc":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.owner(tenant), 0.02)
    relay.resume()
    await pool.assert_whole("a")
    assert (relay.peak, relay.total) == (1, 1)
    await async_server_backend.close()


@pytest.mark.parametrize("ended_by", [TimeoutError, forebay.ConnectTimeout])
async def test_a_binding_that_stalls_gives_its_slot_back(async_server_backend, relay, ended_by):
    pool = async_server_backend.pool(async_server_backend.url("{tenant}", relay.port), max_connections=2)
    await pool.owner("a")
    relay.hold("replies")
    request = pool.owner("a", lane="background", timeout=5 if ended_by is TimeoutError else 0.02)
    with pytest.raises(ended_by):
        await asyncio.wait_for(request, 0.02 if ended_by is TimeoutError else 5)
    relay.resume()
    await pool.assert_whole("ab")
    await async_server_backend.close()


async def test_the_reply_to_a_cancelled_query_reaches_nobody(async_server_backend, relay):
    pool = async_server_backend.pool(async_server_backend.url("{tenant}", relay.port), max_connections=1)
    await pool.owner("a")
    holding = asyncio.Event()

    async def first():
        async with pool.connection("a") as lease:
            relay.hold("replies")
            holding.set()
            await lease.rows("SELECT 'first'")

    task = asyncio.create_task(first())
    await holding.wait()
    task.cancel()
    second = asyncio.create_task(pool.pool.fetchone("SELECT 'second'", tenant="a"))
    await pool.waiting(1)
    relay.resume()
    assert tuple(await second) == ("second",)
    assert task.cancelled()
    assert pool.stats().connects == 2, "a session with a cancel on its way was lent again"
    await async_server_backend.close()


async def test_a_cancelled_scope_stops_its_query_on_the_server(async_backend):
    pool = async_backend.pool(max_connections=2)
    for _ in range(4):
        await pool.owner("a")
        with anyio.move_on_after(0.01) as scope:
            async with pool.transaction("a") as lease:
                await lease.rows(async_backend.slow_query)
        assert scope.cancelled_caught
        assert async_backend.server is None or async_backend.sockets() <= 2
    await pool.assert_whole("ab")
    assert async_backend.server is None or async_backend.sockets() == 2


@pytest.fixture
def cpu_load():
    spin = "import time\nend = time.monotonic() + 20\nwhile time.monotonic() < end: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        yield
        process.kill()


async def test_a_role_limited_to_the_budget_is_never_refused(postgres_backend, cpu_load):
    backend, chance = postgres_backend, random.Random(1)
    backend.admin("a", f"ALTER ROLE {backend.user} CONNECTION LIMIT 4")
    pool = backend.pool(max_connections=4, max_lifetime=0.3, acquire_timeout=30)

    async def client():
        while pool.stats().connects < 60:
            tenant, fate = chance.choice(TENANTS), chance.random()
            if fate < 0.4 and backend.asynchronous:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(chance.random() / 10):
                        await pool.pool.execute(backend.slow_query, tenant=tenant)
            elif fate < 0.6:
                with contextlib.suppress(forebay.AcquireTimeout, Interrupt):
                    async with pool.transaction(tenant, timeout=chance.random() / 10):
                        raise Interrupt
            else:
                assert await pool.owner(tenant) == tenant

    await asyncio.gather(*(client() for _ in range(12)))
    assert f'too many connections for role "{backend.user}"' not in backend.server.log_text()
    assert pool.stats().connect_failures == 0
    await pool.assert_whole("abcd")

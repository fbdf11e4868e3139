"""What the pool says about who holds it, and what it logs."""

import asyncio
import contextlib
import logging
import pickle
import re
import sys
import threading

import pytest

import forebay
from forebay._observe.log import Log
from forebay._observe.stats import describe
from tests.harness import TENANTS, SqliteBackend, logged, until


def next_line():
    return f"contract/test_accounting.py:{sys._getframe(1).f_lineno + 1}"


@pytest.fixture
def url(tmp_path):
    return SqliteBackend(False, tmp_path).url("{tenant}")


async def test_a_timeout_names_the_sites_that_hold_the_pool(url):
    async with forebay.AsyncPool(url, max_connections=3) as pool, contextlib.AsyncExitStack() as stack:
        for tenant in "ab":
            many = next_line()
            await stack.enter_async_context(pool.connection(tenant))
        one = next_line()
        await stack.enter_async_context(pool.connection("c"))
        with pytest.raises(forebay.AcquireTimeout) as raised:
            await asyncio.create_task(pool.execute("SELECT 1", tenant="d", timeout=0.02))
    error = pickle.loads(pickle.dumps(raised.value))
    assert re.sub(r"[\d.]+ m?s\b", "T", str(error)) == (
        "waited T for a connection: all 3 are in use and 1 request waits.\n"
        f"2 are held by {many} for T on average, T of it in the database.\n"
        f"1 is held by {one} for T, T of it in the database."
    )
    assert (error.in_use, error.waiting, error.limit, error.nested) == (3, 1, "max_connections", False)
    assert [(holders.site, holders.count) for holders in error.holders] == [(many, 2), (one, 1)]
    assert error.holders[0].held >= error.waited >= 0.02
    assert not isinstance(error, forebay.Unavailable)


def test_holders_read_as_documented():
    assert describe((forebay.Holders("shop/checkout.py:41", 27, 0.412, 0.004),)) == (
        "\n27 are held by shop/checkout.py:41 for 412 ms on average, 4 ms of it in the database."
    )


def test_the_site_is_the_applications_line_even_through_a_wrapper(url):
    @contextlib.contextmanager
    def database():
        with pool.connection("a") as conn:
            yield conn

    with forebay.Pool(url) as pool:
        wrapped = next_line()
        with database():
            pass
        for _ in range(2):
            helper = next_line()
            pool.fetchone("SELECT 1", tenant="a")
        assert {site.site: site.leases for site in pool.stats().sites} == {wrapped: 1, helper: 2}


async def test_waiting_holding_and_the_database_are_timed_apart(backend):
    pool = backend.pool(max_connections=1, statement_timeout=0.05)
    async with pool.connection("a") as lease:
        waiter = asyncio.create_task(pool.owner("a"))
        await pool.waiting(1)
        start = pool.stats().leases[0].held
        await until(lambda: pool.stats().leases[0].held > start + 0.05)
        assert pool.stats().leases[0].in_database == 0
        with pytest.raises(Exception, match="(?i)time"):
            await lease.rows(backend.slow_query)
    await waiter
    helper, block = sorted(pool.stats().sites, key=lambda site: site.in_database)
    assert 0.05 <= block.in_database <= block.held - 0.05
    assert helper.waited >= 0.1


def hold_warning(caplog):
    return until(lambda: logged(caplog, "has been held"))


async def test_a_long_hold_names_the_line_that_its_thread_is_on(url, caplog):
    done, lines = threading.Event(), []

    def hold():
        lines.append(next_line())
        with pool.connection("a"):
            lines.append(next_line())
            done.wait(10)

    with forebay.Pool(url, hold_warning=0.05) as pool:
        holder = asyncio.create_task(asyncio.to_thread(hold))
        await hold_warning(caplog)
        await until(lambda: pool.stats().leases[0].held > 0.2)
        done.set()
        await holder
    (warning,) = await hold_warning(caplog)
    assert re.fullmatch(f"a connection taken at {lines[0]} .* is now at {lines[1]}", warning)


async def test_a_long_hold_names_the_line_that_its_task_is_on(url, caplog):
    done, lines = asyncio.Event(), []

    async def call_another_service():
        lines.append(next_line())
        await done.wait()

    async def hold():
        lines.append(next_line())
        async with pool.connection("a"):
            await call_another_service()

    async with forebay.AsyncPool(url, hold_warning=0.05) as pool:
        holder = asyncio.create_task(hold())
        (warning,) = await hold_warning(caplog)
        done.set()
        await holder
    assert re.fullmatch(f"a connection taken at {lines[0]} .* is now at {lines[1]}", warning)


async def test_connects_and_evictions_are_logged_with_reasons_and_without_flooding(sqlite_backend, caplog):
    caplog.set_level(logging.INFO, "forebay")
    pool = sqlite_backend.pool(max_connections=1)
    for tenant in TENANTS * 5:
        await pool.owner(tenant)
    await pool.call(pool.pool.close)
    connects, evictions = logged(caplog, "cold connect for"), logged(caplog, "to make room")
    assert re.fullmatch(r".* 'a' took [\d.]+ ms \(live tenants: 1, cap per tenant: 1\)", connects[0])
    assert (len(connects), len(evictions), len(logged(caplog, "pool settings"))) == (10, 10, 1)
    await until(lambda: logged(caplog, "20 more cold connects"))


def test_lines_that_were_left_out_are_counted(caplog):
    log = Log()
    for _ in range(25):
        log.write("things", logging.WARNING, "a thing")
    log.write("others", logging.WARNING, "another")
    log.renew(float("inf"))
    log.write("things", logging.WARNING, "a thing")
    assert caplog.messages == [*["a thing"] * 10, "another", "15 more things in 10 s", "a thing"]

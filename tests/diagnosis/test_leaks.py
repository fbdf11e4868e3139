"""The forms that a leak takes, and what only looks like one."""

import asyncio
import contextlib
import gc
import sys
import threading

import pytest

import forebay
from tests.harness import until


def next_line():
    return f"diagnosis/test_leaks.py:{sys._getframe(1).f_lineno + 1}"


@pytest.fixture
def pool(tmp_path):
    pool = forebay.Pool(f"sqlite:///{tmp_path}/app.db", max_connections=3)
    yield pool
    pool.close(0)


def first(pool):
    return [(finding.code, finding.site) for finding in pool.diagnose()][:1]


def quiet_for(pool, seconds):
    return until(lambda: min(holder.quiet for holder in pool.report().holders) > seconds)


def test_connections_kept_in_a_list_are_blamed_and_not_the_caller_that_times_out(pool):
    kept = []
    for _ in range(3):
        line = next_line()
        kept.append(pool.connection().__enter__())
    with pytest.raises(forebay.AcquireTimeout):
        pool.execute("select 1", timeout=0.1)
    assert first(pool) == [("leak", line)]
    assert pool.diagnose()[0].figures["leaked"] == 3


async def test_one_whose_thread_has_ended_is_found_before_anybody_waits_and_until_it_is_back(pool):
    line = next_line()
    lease = pool.connection()
    thread = threading.Thread(target=lease.__enter__)
    thread.start()
    thread.join()
    await until(lambda: first(pool) == [("leak", line)])
    lease.__exit__(None, None, None)
    assert pool.diagnose() == []


async def test_one_that_the_collector_reclaimed_is_still_named(pool):
    line = next_line()
    pool.connection().__enter__()
    gc.collect()
    await until(lambda: first(pool) == [("leak", line)])
    assert pool.diagnose()[0].figures["abandoned"] == 1


async def test_connections_held_on_purpose_are_none(pool):
    def dependency():
        with pool.connection() as conn:
            yield conn

    paused = dependency()
    with pool.connection(), contextlib.ExitStack() as stack:
        stack.enter_context(pool.connection())
        next(paused)
        await quiet_for(pool, 0.6)
        assert sorted(holder.standing for holder in pool.report().holders) == [
            "block",
            "function",
            "suspended",
        ]
        assert pool.diagnose() == []
    paused.close()


async def test_a_task_that_blocks_its_loop_is_seen_on_its_line(tmp_path):
    found = []

    def look():
        while not found:
            found.extend(holder for holder in pool.report().holders if holder.line == line)
        seen.set()

    async def block():
        nonlocal line
        async with pool.connection():
            threading.Thread(target=look, daemon=True).start()
            line = next_line()
            assert seen.wait(20)

    line, seen = None, threading.Event()
    async with forebay.AsyncPool(f"sqlite:///{tmp_path}/app.db") as pool:
        await asyncio.create_task(block())
    assert found[0].standing == "block"

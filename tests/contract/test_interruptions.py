"""Exceptions, signals and collections that arrive in the middle of the pool's own code."""

import asyncio
import contextlib
import gc
import linecache
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

import forebay
from tests.contract.faults import borrow_whole_budget
from tests.harness import until

SOURCE = str(Path(forebay.__file__).parent)


class Interrupt(BaseException):
    """Stands for KeyboardInterrupt, which would stop the test's own event loop."""


class Tripwire:
    """Calls `strike` at the first line under `directory` that it has not struck before."""

    def __init__(self, directory, strike):
        self.struck = set()
        self.place = None
        self._directory, self._strike = directory, strike

    @contextlib.contextmanager
    def armed(self):
        earlier = sys.gettrace()
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def __call__(self, coroutine):
        """Trace a coroutine, and nothing else that its loop runs."""
        wire = self

        class Traced:
            def __await__(self):
                while True:
                    try:
                        with wire.armed():
                            future = coroutine.send(None)
                    except StopIteration:
                        return
                    yield future

        return Traced()

    def _enter(self, frame, event, argument):
        if self.place or not frame.f_code.co_filename.startswith(self._directory):
            return None
        visited = set()

        def at_line(frame, event, argument):
            place = frame.f_code.co_filename, frame.f_lineno
            if event == "line" and not self.place and place not in self.struck:
                # Python runs no signal handler at a `try` or as a `with` ends, and does not guard them.
                text = linecache.getline(*place).strip()
                if not text.startswith("try:") and not (text.startswith("with ") and place in visited):
                    self.place = place
                    self.struck.add(place)
                    self._strike()
            visited.add(place)
            return at_line

        # The collector runs these two whenever it likes, and Python discards what they raise.
        return None if frame.f_code.co_name in ("__del__", "_progress") else at_line


async def exercise(pool, wire, item):
    """A cold checkout that evicts, a warm one, a rollback and a commit."""
    insert, owner = f"INSERT INTO item VALUES ({item})", "SELECT name FROM owner"

    def on_threads():
        with wire.armed():
            assert pool.pool.fetchone(owner, tenant="c")[0] == "c"
            with pool.pool.connection("c"):
                pass
            with contextlib.suppress(KeyError), pool.pool.transaction("c") as conn:
                conn.cursor().execute(insert)
                raise KeyError
            with pool.pool.transaction("c"):
                pass

    async def on_the_loop():
        assert (await pool.pool.fetchone(owner, tenant="c"))[0] == "c"
        async with pool.pool.connection("c"):
            pass
        with contextlib.suppress(KeyError):
            async with pool.pool.transaction("c") as conn:
                cursor = conn if pool.driver == "asyncpg" else conn.cursor()
                await (cursor if hasattr(cursor, "execute") else await cursor).execute(insert)
                raise KeyError
        async with pool.pool.transaction("c"):
            pass

    with contextlib.suppress(Interrupt):
        await wire(on_the_loop()) if pool.asynchronous else on_threads()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_an_exception_at_any_line_loses_no_slot(backend, fresh_id, request):
    def interrupt():
        raise Interrupt

    # The rest is the same code for every driver, and costs less to repeat without a server.
    wire = Tripwire(SOURCE if backend.server is None else f"{SOURCE}/_drivers", interrupt)
    pool = backend.pool(max_connections=1, acquire_timeout=2, hold_warning=0.04)
    await pool.owner("a")
    reports = []
    loop = asyncio.get_running_loop()
    request.addfinalizer(partial(loop.set_exception_handler, loop.get_exception_handler()))
    loop.set_exception_handler(lambda _, report: reports.append(report["message"]))
    while True:
        wire.place = None
        try:
            await exercise(pool, wire, fresh_id)
            with contextlib.suppress(TimeoutError):
                await until(lambda: not pool.stats().in_use, 0.05)
            if pool.stats().in_use:
                gc.collect()  # struck before the release began, which leaves an abandoned handle
            await borrow_whole_budget(pool, "a" if backend.server is None else "c")
        except Exception as error:
            error.add_note(f"after an exception at {wire.place}")
            raise
        if wire.place is None:
            break
    gc.collect()
    assert len(wire.struck) > 20
    assert set(reports) <= {"Future exception was never retrieved"}  # struck just before its await
    assert not backend.admin("c", f"SELECT id FROM item WHERE id = {fresh_id}")


async def test_a_collection_inside_the_critical_section_reclaims_an_abandoned_lease(backend, caplog):
    pool = backend.pool(max_connections=2)
    await pool.owner("b")
    gc.disable()
    try:
        cycle = [await pool.connection("a")]
        cycle.append(cycle)
        await asyncio.sleep(0.01)
        del cycle
        with pool.pool._engine.lock:
            gc.collect()
    finally:
        gc.enable()
    await borrow_whole_budget(pool)
    assert pool.stats().abandoned == 1
    assert "abandoned" in caplog.text


async def test_ctrl_c_in_a_transaction_cancels_it_and_commits_nothing(thread_backend, fresh_id):
    def interrupt(*_):
        raise Interrupt

    pool = thread_backend.pool(max_connections=2)  # MySQL needs room to stop a statement
    earlier = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1])
    try:
        with pytest.raises(Interrupt), pool.pool.transaction("a") as conn:
            cursor = conn.cursor()
            cursor.execute(f"INSERT INTO item VALUES ({fresh_id})")
            timer.start()
            cursor.execute(thread_backend.slow_query)
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, earlier)
    await pool.at_rest()
    await borrow_whole_budget(pool)
    assert not thread_backend.admin("a", f"SELECT id FROM item WHERE id = {fresh_id}")
    assert thread_backend.server is None or thread_backend.sockets() == 2

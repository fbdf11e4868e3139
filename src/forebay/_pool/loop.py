"""The runtime of `AsyncPool`. At rest it owns no task."""

import asyncio
import inspect
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any, TypeVar

from forebay._observe.log import logger
from forebay._pool.runtime import Job
from forebay._pool.threads import Threads

T = TypeVar("T")

_COHORT = 0.1  # seconds of deadlines that share a timer
_LAST_JOBS = 2.0  # how long the end of an event loop waits for them


class Loop:
    def __init__(self, wind_down: Callable[[], Awaitable[None]]) -> None:
        self.loop: Any = None
        self.tasks: set[asyncio.Task[None]] = set()
        self._pid = os.getpid()
        self._wind_down = wind_down
        self._tend: Callable[[], float | None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._watch: AsyncGenerator[None, None] | None = None
        self._cohorts: dict[float, dict[Any, float]] = {}  # wakers with their deadlines
        self._threads = Threads()

    def waker(self) -> Any:
        return self.loop.create_future()

    def wake(self, waker: Any) -> None:
        if not waker.done():
            try:
                waker.set_result(None)
            except RuntimeError:  # its loop has closed
                pass

    async def wait(self, waker: Any, seconds: float) -> None:
        if seconds < 2 * _COHORT:
            timer = self.loop.call_later(seconds, self.wake, waker)
            try:
                await waker
            finally:
                timer.cancel()
            return
        # Most waits end long before their deadline, so a cohort shares one timer until that is near.
        deadline = monotonic() + seconds
        index = deadline // _COHORT
        cohort = self._cohorts.get(index)
        if cohort is None:
            cohort = self._cohorts[index] = {}
            self.loop.call_later(seconds - _COHORT, self._disband, self._cohorts, index, context=Context())
        cohort[waker] = deadline
        try:
            await waker
        finally:
            del cohort[waker]

    def _disband(self, cohorts: dict[float, dict[Any, float]], index: float) -> None:
        for waker, deadline in cohorts.pop(index).items():
            waker.get_loop().call_later(max(0.0, deadline - monotonic()), self.wake, waker)

    def spawn(self, job: Job, *args: object) -> None:
        task = self.loop.create_task(job(*args), name="forebay job", context=Context())
        self.tasks.add(task)
        task.add_done_callback(self._job_ended)

    def ring(self) -> None:
        if self.loop is not None:
            _call_soon(self.loop, self._tick)

    def start(self, tend: Callable[[], float | None]) -> None:
        """Called on each loop that the pool moves to."""
        self.loop, self._tend = asyncio.get_running_loop(), tend
        if self._watch is not None:
            with suppress(StopIteration, RuntimeError):
                self._watch.aclose().send(None)
        self.tasks, self._cohorts = set(), {}
        # `asyncio.run` closes the loop's generators last, which is our one chance to hang up on it.
        self._watch = self._until_shutdown(self.loop)
        try:
            self._watch.asend(None).send(None)
        except StopIteration:
            self.ring()

    def is_elsewhere(self) -> bool:
        return asyncio._get_running_loop() is not self.loop

    async def readable(self, fd: int, deadline: float) -> bool:
        loop, ready = self.loop, self.waker()
        loop.add_reader(fd, lambda: ready.done() or ready.set_result(True))
        try:
            await self.wait(ready, deadline - monotonic())
        finally:
            loop.remove_reader(fd)
        return bool(ready.result())

    async def within(self, work: Awaitable[T], deadline: float) -> T:
        async with asyncio.timeout(deadline - monotonic()):
            return await work

    async def call(self, function: Callable[..., Any], *args: object, blocks: bool = True) -> Any:
        if blocks and not inspect.iscoroutinefunction(function):
            result = await self._in_thread(function, *args)
        else:
            result = function(*args)
        return await result if inspect.isawaitable(result) else result

    async def _in_thread(self, function: Callable[..., Any], *args: object) -> Any:
        # Not the loop's executor: the application may have filled it, and the loop's shutdown joins it.
        loop, done = self.loop, self.waker()
        results: list[Any] = []
        errors: list[Exception] = []

        async def run() -> None:
            try:
                results.append(function(*args))
            except Exception as error:
                errors.append(error)
            _call_soon(loop, lambda: self.wake(done))

        self._threads.spawn(run)
        await done
        if errors:
            raise errors[0]
        return results[0]

    def _tick(self) -> None:
        if self._tend is None or self.is_elsewhere() or self._pid != os.getpid():
            return
        if self._timer is not None:
            self._timer.cancel()
        due = self._tend()
        if due is not None:
            self._timer = self.loop.call_later(max(0.001, due - monotonic()), self._tick)

    def _job_ended(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and isinstance(task.exception(), Exception):
            logger.error("a job of the pool failed", exc_info=task.exception())

    async def _until_shutdown(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self.loop is loop and not self.is_elsewhere() and self._pid == os.getpid():
                await self._finish()

    async def _finish(self) -> None:
        await asyncio.sleep(0)  # other generators end their leases as they close
        self._tick()
        await self._wind_down()
        # Leases that were cancelled with the loop have left their connections to jobs.
        deadline = monotonic() + _LAST_JOBS
        while running := [task for task in self.tasks if not task.done()]:
            if monotonic() >= deadline:
                return
            await asyncio.wait(running, timeout=deadline - monotonic())
        await self._wind_down()  # to stop a statement, a job may have opened another connection


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    try:
        loop.call_soon_threadsafe(callback, context=Context())
    except RuntimeError:  # it has closed
        pass

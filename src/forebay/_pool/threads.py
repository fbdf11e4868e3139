"""The runtime of `Pool`. Its threads are daemons, so that a stuck connect never holds up an exit."""

import asyncio
import inspect
import os
import queue
import select
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context
from time import monotonic
from typing import Any, TypeVar

from forebay._observe.log import logger
from forebay._pool.runtime import Job, drive

T = TypeVar("T")

_WORKER_LINGERS = 2.0
_MOST_HUNG, _MOST_HUNG_ALIKE = 256, 8

_calls: dict[object, tuple[object, float]] = {}  # running on threads: what was called, and its deadline
os.register_at_fork(after_in_child=_calls.clear)


class Threads:
    loop = None

    def __init__(self) -> None:
        self._pid = os.getpid()  # under gevent these threads are greenlets, which live on in a forked child
        self._alarm = self.waker()
        self._jobs: queue.SimpleQueue[tuple[Job, tuple[object, ...]]] = queue.SimpleQueue()
        self._spare_workers: list[None] = []  # an item for each worker that waits and has no job promised

    def waker(self) -> Any:
        lock = threading.Lock()
        lock.acquire()
        return lock

    def wake(self, waker: Any) -> None:
        try:
            waker.release()
        except RuntimeError:
            pass

    async def wait(self, waker: Any, seconds: float) -> None:
        waker.acquire(True, seconds)

    def spawn(self, job: Job, *args: object) -> None:
        self._jobs.put((job, args))
        try:
            self._spare_workers.pop()
        except IndexError:
            start_thread("forebay worker", self._work)

    def ring(self) -> None:
        self.wake(self._alarm)

    def start(self, tend: Callable[[], float | None]) -> None:
        start_thread("forebay janitor", lambda: self._keep_tending(tend))

    def is_elsewhere(self) -> bool:
        return False

    async def readable(self, fd: int, deadline: float) -> bool:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        return bool(poller.poll(max(0.0, deadline - monotonic()) * 1000))

    async def within(self, work: Awaitable[T], deadline: float) -> T:
        return await work  # a blocking step cannot be stopped from outside; each keeps its own deadline

    async def call(self, function: Callable[..., Any], *args: object, blocks: bool = True) -> Any:
        result = function(*args)
        if inspect.isawaitable(result):
            return asyncio.run(_awaited(result))
        return result

    def _work(self) -> None:
        while True:
            try:
                job, args = self._jobs.get(timeout=_WORKER_LINGERS)
            except queue.Empty:
                try:
                    self._spare_workers.pop()
                except IndexError:
                    pass
                if self._jobs.empty():  # a job is queued before it is promised, so none is missed
                    return
                continue
            if self._pid != os.getpid():
                return
            try:
                Context().run(drive, job(*args))
            except Exception:
                logger.exception("a job of the pool failed")
            del job, args
            self._spare_workers.append(None)

    def _keep_tending(self, tend: Callable[[], float | None]) -> None:
        while self._pid == os.getpid() and (due := tend()) is not None:
            self._alarm.acquire(True, max(0.0, due - monotonic()))


def bounded(function: Callable[..., Any], deadline: float) -> Callable[..., Any]:
    """A user's function that may hang. A thread cannot be stopped, so only so many are given to it."""

    async def wait_for(answer: Awaitable[T]) -> T:
        async with asyncio.timeout(deadline - monotonic()):
            return await answer

    async def call_async(*args: object) -> Any:
        return await wait_for(function(*args))

    def call(*args: object) -> Any:
        now, token = monotonic(), object()
        hung = [called for called, due in _calls.copy().values() if due < now]
        if len(hung) >= _MOST_HUNG or hung.count((function, args)) >= _MOST_HUNG_ALIKE:
            raise TimeoutError("too many earlier calls have not returned; give the function's I/O a timeout")
        _calls[token] = (function, args), deadline
        try:
            answer = function(*args)
        finally:
            _calls.pop(token, None)
        return wait_for(answer) if inspect.isawaitable(answer) else answer

    return call_async if inspect.iscoroutinefunction(function) else call


def start_thread(name: str, target: Callable[[], None]) -> None:
    pid = os.getpid()

    def run() -> None:
        Context().run(target)
        if os.getpid() != pid:  # a greenlet in a forked child, whose end `threading` would report as an error
            threading.Event().wait()

    threading.Thread(target=run, name=name, daemon=True).start()


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable

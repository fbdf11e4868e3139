"""`each_tenant`. The caller reads the tenants and runs the callbacks, and the visits run beside it."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Sized
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, TypeVar, cast

from forebay._core import BACKGROUND
from forebay._errors import ConfigError, Error, PoolClosed
from forebay._pool.engine import Engine
from forebay._pool.lease import observers
from forebay._pool.patience import Patience, current_patience
from forebay._pool.runtime import Signal, drive
from forebay._pool.sweep_results import Progress, Sweep, check_function, not_a_connection
from forebay._tenancy import checkpoint as checkpoints
from forebay._tenancy.context import TenantId, check_name, name_of, tenant

T = TypeVar("T")
Tenants = Iterable[TenantId] | AsyncIterable[TenantId]

_GROUPED_AT_ONCE = 512
_ERRORS_KEPT = 1000  # without `keep_results`
_READ_BETWEEN_PAUSES = 256  # skipping finished tenants must not hold up an event loop
_END = object()


@dataclass(eq=False, slots=True)
class _Call:
    """A visit to one tenant, or the lookup before it."""

    name: str
    is_visit: bool
    task: asyncio.Task[None] | None = None
    started: bool = False
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class Sweeper(Generic[T]):
    def __init__(
        self,
        engine: Engine,
        function: Callable[[str], T | Awaitable[T]],
        tenants: Tenants,
        *,
        concurrency: int | None = None,
        patience: float = 300.0,
        progress: Callable[[Progress], object] | None = None,
        stop_when: Callable[[Progress], object] | None = None,
        resume: Sweep[T] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        keep_results: bool = True,
    ) -> None:
        check_function(function)
        check_tenants(tenants, engine.config.asynchronous)
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise ConfigError(f"concurrency is {concurrency!r}; set it to a whole number from 1")
        if not all(callback is None or callable(callback) for callback in (progress, stop_when)):
            raise ConfigError("progress= and stop_when= are functions that take a forebay.Progress")
        if resume is not None and (not isinstance(resume, Sweep) or len(resume.results) < resume.succeeded):
            raise ConfigError("resume= takes an earlier sweep that kept its results; or use checkpoint=")
        self._engine, self._function = engine, function
        # Some collections, such as Django's query sets, can be read both ways.
        awaited = engine.config.asynchronous and isinstance(tenants, AsyncIterable)
        self._source: Any = (aiter if awaited else iter)(cast(Any, tenants))
        self._total = len(tenants) if isinstance(tenants, Sized) and not awaited else None
        self._concurrency, self._patience = concurrency, Patience(patience)
        self._progress, self._stop_when = progress, stop_when
        self._checkpoint_path, self._keep_results = checkpoint, keep_results
        self._checkpoint: checkpoints.Checkpoint | None = None
        self._sweep: Sweep[T] = Sweep()
        self._sweep.results.update(resume.results if resume is not None else {})
        self._read = 0
        self._exhausted = self._abandoned = False
        self._unfinished: dict[str, bool] = {}  # whether the pool knew the tenant before the sweep came
        self._to_locate: deque[str] = deque()
        self._groups: dict[object, list[str]] = {}
        self._to_visit: deque[str] = deque()
        self._running: dict[_Call, None] = {}
        self._ended = Signal(engine.runtime)

    async def run(self) -> Sweep[T]:
        self._engine.start()
        with ExitStack() as stack:
            if self._checkpoint_path is not None:
                self._checkpoint = stack.enter_context(checkpoints.held(self._checkpoint_path))
            try:
                while await self._step():
                    pass
            except BaseException as error:
                await self._abandon(cancel=not isinstance(error, Exception))
                raise
        return self._sweep

    async def _step(self) -> bool:
        if self._engine.closed:
            raise PoolClosed("the pool is closed")
        for call in [call for call in self._running if call.done]:
            del self._running[call]
            await self._collect(call)
        cap = self._engine.config.settings.lanes[BACKGROUND]
        has_room = len(self._running) < min(cap, self._concurrency or cap)
        if has_room and not self._sweep.stopped and await self._advance():
            return True
        if not self._running:
            return False
        await self._ended.until(lambda: any(call.done for call in self._running), monotonic() + 1)
        return True

    async def _advance(self) -> bool:
        """False if nothing can be done before a call ends."""
        if self._to_visit:
            self._launch(_Call(self._to_visit.popleft(), is_visit=True))
        elif self._to_locate:
            self._launch(_Call(self._to_locate.popleft(), is_visit=False))
        elif any(not call.is_visit for call in self._running):
            return False
        elif self._groups:
            self._to_visit.extend(name for group in self._groups.values() for name in group)
            self._groups.clear()
        elif self._exhausted:
            return False
        elif self._engine.config.source.lookup is None:  # a template has one endpoint, or one a tenant
            await self._take(self._to_visit, 1)
        else:
            cached = self._engine.config.settings.max_cached_tenants
            await self._take(self._to_locate, min(_GROUPED_AT_ONCE, cached // 4 + 1))
        return True

    async def _take(self, queue: deque[str], count: int) -> None:
        engine, sweep, source = self._engine, self._sweep, self._source
        while len(queue) < count:
            self._read += 1
            if self._read % _READ_BETWEEN_PAUSES == 0:
                await engine.runtime.wait(engine.runtime.waker(), 0)
            given = await anext(source, _END) if isinstance(source, AsyncIterator) else next(source, _END)
            if given is _END:
                self._exhausted = True
                return
            name = name_of(given)
            seen = name in self._unfinished or name in sweep.results or name in sweep.errors
            if seen or (self._checkpoint is not None and self._checkpoint.has(name)):
                sweep.skipped += 1
            else:
                self._unfinished[name] = name in engine.routes.known
                queue.append(name)

    def _launch(self, call: _Call) -> None:
        runtime, context = self._engine.runtime, copy_context()

        async def on_thread() -> None:
            context.run(drive, self._make(call))
            self._end(call)

        self._running[call] = None
        if runtime.loop is None:
            runtime.spawn(on_thread)
        else:
            call.task = task = runtime.loop.create_task(self._make(call), context=context)
            task.add_done_callback(lambda _: self._end(call))

    def _end(self, call: _Call) -> None:
        call.done = True
        self._ended.fire()

    async def _make(self, call: _Call) -> None:
        call.started = True  # before the check, so that `_abandon` waits for whatever passes it
        if self._abandoned:
            return
        try:
            check_name(call.name)
            call.result = await (self._visit(call) if call.is_visit else self._locate(call.name))
        except BaseException as error:
            call.error = error

    async def _locate(self, name: str) -> object:
        now = monotonic()
        route = await self._engine.lookups.ask(name, now, now + self._engine.config.settings.acquire_timeout)
        return route and route.endpoint

    async def _visit(self, call: _Call) -> Any:
        current_patience.set(self._patience)
        observers.add(call)
        try:
            with tenant(call.name):
                result = await self._engine.runtime.call(self._function, call.name, blocks=False)
        finally:
            observers.discard(call)
        if self._checkpoint is not None:
            try:
                self._checkpoint.add(call.name)
            except Error as error:
                raise _Fatal from error
        return result

    async def _collect(self, call: _Call) -> None:
        name, error, sweep, runtime = call.name, call.error, self._sweep, self._engine.runtime
        if not call.is_visit:  # a failed lookup is reported by the lease that needs it
            self._groups.setdefault(call.result, []).append(name)
            return
        if isinstance(error, asyncio.CancelledError) or not call.started:
            error = Error("something that the function awaited was cancelled")
        if isinstance(error, _Fatal) and error.__cause__ is not None:
            raise error.__cause__
        if isinstance(error, AttributeError) and error.obj is name:
            raise not_a_connection() from error
        if error is not None and not isinstance(error, Exception):
            raise error
        if not self._unfinished.pop(name):
            self._demote(name)
        if error is None:
            sweep.succeeded += 1
            if self._keep_results:
                sweep.results[name] = call.result
        else:
            sweep.failed += 1
            if self._keep_results or len(sweep.errors) < _ERRORS_KEPT:
                sweep.errors[name] = error
        step = Progress(name, call.result, error, sweep.succeeded, sweep.failed, sweep.skipped, self._total)
        if self._progress is not None:
            await runtime.call(self._progress, step, blocks=False)
        if self._stop_when is not None and await runtime.call(self._stop_when, step, blocks=False):
            sweep.stopped = True

    def _demote(self, name: str) -> None:
        """Make the route the first to leave the cache, or a long sweep would push out the regulars'."""
        with self._engine.lock:
            if name in (known := self._engine.routes.known):
                known.move_to_end(name, last=False)

    async def _abandon(self, *, cancel: bool) -> None:
        """Leave no call running. A thread cannot be cancelled, so its call ends by itself."""
        self._abandoned, self._patience.seconds = True, 0.0
        for call in self._running:
            if cancel and call.task is not None:
                call.task.cancel()
        try:
            while not await self._ended.until(
                lambda: all(call.done or not (call.started or call.task) for call in self._running),
                monotonic() + 1,
            ):
                pass
        finally:
            for call in self._running:
                if call.task is not None:
                    call.task.cancel()


class _Fatal(Exception):
    """Its cause is a failure of the sweep itself, and not one tenant's."""


def check_tenants(tenants: object, asynchronous: bool) -> None:
    if isinstance(tenants, str | bytes) or not isinstance(tenants, Iterable | AsyncIterable):
        raise ConfigError(
            f"tenants must be a list or another iterable of names, not {type(tenants).__name__}"
        )
    if not isinstance(tenants, Iterable) and not asynchronous:
        raise ConfigError("an async iterable of tenants needs forebay.AsyncPool")

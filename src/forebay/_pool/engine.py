"""One process's running pool: the scheduler, the lock around it, and the work that it gives out.

Under the lock nothing awaits, logs or calls the user's code. A finalizer or a signal handler can run
while its own thread holds the lock, so whatever they may reach asks `lock._is_owned()` and defers.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from math import inf
from random import Random
from time import monotonic
from typing import Any, TypeVar

from forebay._core import Reason, Scheduler, Slot
from forebay._errors import ConfigError, Error
from forebay._observe import channel, live
from forebay._observe.ledger import WINDOW, Ledger
from forebay._observe.log import Log
from forebay._observe.report import Report
from forebay._observe.stats import Counters
from forebay._pool import jobs, process, reporting
from forebay._pool.config import Config
from forebay._pool.fleet import Seat
from forebay._pool.janitor import Janitor
from forebay._pool.lookups import Lookups
from forebay._pool.loop import Loop
from forebay._pool.runtime import Runtime, Signal
from forebay._pool.threads import Threads
from forebay._pool.watch import Watch
from forebay._tenancy.routes import Routes

T = TypeVar("T")

_WIND_DOWN = 2.0


class Engine:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.pid = os.getpid()
        self.process = process.mark()
        self.runtime: Runtime = Loop(self._wind_down) if config.asynchronous else Threads()
        self.log = Log()
        self.watch = Watch()
        self.changed = Signal(self.runtime)  # fired when a job has ended
        self.resumed = Signal(self.runtime)  # fired when a drain has ended
        self.deferred: deque[Callable[[], object]] = deque()  # for the janitor to do
        self.lock: Any = threading.RLock()
        # Guarded by the lock:
        self.scheduler = Scheduler(config.limits, Random())
        self.routes = Routes(config.source, config.settings)
        self.lookups = Lookups(self)
        self.counters = Counters()
        self.ledger = Ledger(config.name, self.counters, monotonic(), self.lock)
        self.seat = Seat(self, config.fleet) if config.fleet else None
        self.drains: dict[str, int] = {}  # how many drains block each tenant
        self.closed = False
        self.abort_at = inf  # when `close` stops waiting for leases
        self.alarm_at = inf  # when the janitor is next due
        self._started = False

    @property
    def ended(self) -> bool:
        return self.closed and not self.scheduler.slots

    def report(self, window: float = WINDOW) -> Report:
        """Takes no lock."""
        return reporting.report(self, window)

    def apply(self, change: Callable[..., T], *args: object) -> T:
        """Call `change(scheduler, *args, now)` under the lock, then start the work that it left."""
        if self.lock._is_owned():
            raise self.reentered()
        try:
            with self.lock:
                try:
                    result = change(self.scheduler, *args, monotonic())
                    self.wake_waiters()
                    if self.seat is not None:
                        self.seat.notice(self.scheduler, result)
                except Error:
                    raise
                except BaseException:
                    self.mend()
                    raise
        finally:
            self.start_jobs()
        return result

    def mend(self) -> None:
        """Under the lock: recover from an exception, such as Ctrl-C, in the middle of a change."""
        self.scheduler = self.scheduler.rebuilt(monotonic())
        self.wake_waiters()

    def recover(self) -> None:
        """After an exception in code that takes the lock by hand: mend and let go, if it is held."""
        if self.lock._is_owned():
            try:
                self.mend()
            finally:
                self.lock.release()
        self.start_jobs()

    def reentered(self) -> Error:
        return Error("the pool was used by a finalizer or signal handler that interrupted the pool itself")

    def wake_waiters(self) -> None:
        woken = self.scheduler.woken
        while woken:
            if woken[0].waker is not None:
                self.runtime.wake(woken[0].waker)
            woken.popleft()

    def start_jobs(self) -> None:
        scheduler = self.scheduler
        while scheduler.jobs:
            try:
                slot = scheduler.jobs.popleft()
            except IndexError:
                break
            try:
                self.runtime.spawn(jobs.run, self, slot)
            except RuntimeError:  # no thread or loop to be had; the janitor offers the job again
                break
        if scheduler.supply.wake_at < self.alarm_at:
            self.alarm_at = scheduler.supply.wake_at
            self.runtime.ring()

    def defer(self, work: Callable[[], object]) -> None:
        """Takes no lock and does no I/O."""
        self.deferred.append(work)
        self.runtime.ring()

    def administer(self, work: Callable[[], object]) -> None:
        """Do something now if that is safe from here, else as soon as it is."""
        if self.lock._is_owned() or (self._started and self.runtime.is_elsewhere()):
            self.defer(work)
        else:
            work()

    def start(self) -> None:
        """Start the janitor, or follow the application to another event loop."""
        if self._started and not self.runtime.is_elsewhere():
            return
        self.config.announce()
        with self.lock:
            moving = self._started and self.runtime.is_elsewhere()
            if moving:
                self._check_loop_is_over()
            elif self._started:
                return
            orphans = list(self.scheduler.slots)
            if self.seat is not None and not self.closed:
                self.seat.join()
            self.runtime.start(Janitor(self).tend)
            self._started = True
        if moving:
            self.lookups.abandon_all()
            jobs.take_over(self, orphans)
        else:
            live.enrol(self, reporting.identity(self.config))
            channel.start()

    def retire(self, chosen: Callable[[Slot], bool], reason: Reason) -> list[Slot]:
        return self.apply(Scheduler.retire, chosen, reason)

    def invalidate(self, tenant: str) -> list[Slot]:
        def forget(scheduler: Scheduler, now: float) -> list[Slot]:
            self.routes.forget(tenant)
            self.lookups.abandon(tenant)
            return scheduler.expel(tenant, now)

        return self.apply(forget)

    def begin_closing(self, grace: float) -> None:
        def close(scheduler: Scheduler, now: float) -> None:
            self.closed, self.abort_at = True, min(self.abort_at, now + grace)
            scheduler.close(now)

        self.apply(close)
        self.lookups.abandon_all()
        self.resumed.fire()
        self.runtime.ring()

    def _check_loop_is_over(self) -> None:
        loop, scheduler = self.runtime.loop, self.scheduler
        busy = scheduler.queue.size or any(slot.holder is not None for slot in scheduler.slots)
        if loop.is_running() or (busy and not loop.is_closed()):
            raise ConfigError(
                "this AsyncPool is in use on another event loop, and its connections cannot move; "
                "build one pool for each loop that runs at the same time"
            )

    async def _wind_down(self) -> None:
        """The event loop is ending and takes its connections along. The pool may go on with another."""
        self.retire(lambda _: True, Reason.SHUTDOWN)
        self.scheduler.jobs.extend(slot for slot in list(self.scheduler.slots) if slot.job_due)
        self.start_jobs()
        slots = self.scheduler.slots
        await self.changed.until(
            lambda: all(slot.holder is not None and slot.payload.site for slot in slots),
            monotonic() + _WIND_DOWN,
        )

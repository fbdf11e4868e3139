"""A lease, from the request to the release.

`_enter` and `_exit` are the warm path, which never waits and is written for speed. Everything else goes
through the sequences `_acquire` and `_release`. The slot belongs to the lease's token, so ending a lease
twice does nothing.
"""

from __future__ import annotations

import logging
import threading
from asyncio import current_task, get_running_loop
from functools import partial
from os import getpid
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from forebay._core import Reason, Scheduler, Slot
from forebay._drivers.link import Fault, Fetch, Link
from forebay._errors import Error
from forebay._observe.sites import Site
from forebay._observe.ticks import BRIEF
from forebay._pool import checkout
from forebay._pool.jobs import own_deadline
from forebay._pool.pooled import Pooled
from forebay._pool.process import page
from forebay._pool.runtime import drive
from forebay._tenancy.targets import TenantRoute

if TYPE_CHECKING:
    from forebay._pool.base import BasePool
    from forebay._pool.engine import Engine

C = TypeVar("C")


# Whatever needs leases of a subclass: a sweep's calls, scopes, a test's watchers. While there is none,
# a checkout reads no context variable of theirs.
observers: set[object] = set()


class BaseLease:
    __slots__ = (
        "pool", "tenant", "route", "lane", "timeout", "site", "transactional", "bypasses_drain",
        "token", "handle", "engine", "slot", "link",
    )  # fmt: skip

    if not TYPE_CHECKING:
        # A property, since `__getattr__` would slow every attribute of the checkout path.
        @property
        def execute(self):
            raise AttributeError(
                "this is a lease, and its block gets the connection: `with pool.connection() as conn:`"
            )

        cursor = execute

    # Set by `BasePool._lease`, which spares every checkout the call of an `__init__`:
    pool: BasePool
    tenant: Any
    route: TenantRoute | None  # set where it does not depend on the tenant
    lane: str | None
    timeout: float | None
    site: Site
    transactional: bool
    bypasses_drain: bool
    token: object  # None unless entered
    handle: Any
    # Set on entering:
    engine: Engine
    slot: Slot | None
    link: Link

    def _enter(self, task: int = 0) -> Any:
        """The handle. For a task, None instead if `_acquire` must be awaited."""
        if self.token is not None:
            raise Error("this lease is already in use; ask the pool for another")
        engine = self.pool._engine
        if engine is None or engine.process != page[0]:
            engine = self.pool._running()
        self.engine = engine
        self.slot = slot = None
        lock = engine.lock
        if lock._is_owned():
            raise engine.reentered()
        try:
            self.token = token = object()
            lock.acquire()
            now = monotonic()
            route = self.route or engine.routes.known.get(self.tenant)
            if (
                route is not None
                and now < route.expires_at
                and not (engine.drains and route.tenant in engine.drains)
            ):
                self.slot = slot = engine.scheduler.take(route, self.lane, token, now)
            lock.release()
            if slot is not None:
                pooled: Pooled = slot.payload
                if pooled.ready_for is slot.flow and (
                    now < pooled.trusted_until or not pooled.needs_ping(now)
                ):
                    handle = self.lend(pooled, task or threading.get_ident(), 0.0, now)
                    if not self.transactional:
                        return handle
            return None if task else drive(self._acquire(threading.get_ident()))
        except BaseException:
            engine.recover()
            self._give_up()
            raise

    def _exit(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> Any:
        token = self.token
        if token is None:
            return False
        slot = self.slot
        try:
            link = self.link
            if (
                not (self.transactional or link.running or link.revoked or self.engine.lock._is_owned())
                and link.at_rest()
            ):
                link.take_back(self.handle)
                if not (link.dirty or link.fault):
                    self._give_back(slot, token, None)
                    self.token = self.handle = None
                    return False
            return self._exit_slowly(error)
        except BaseException:
            self._rescue(slot, token)
            raise

    def _exit_slowly(self, error: BaseException | None) -> Any:
        return drive(self._release(error))

    def lend(self, pooled: Pooled, holder: int, waited: float, now: float) -> Any:
        self.link = link = pooled.link
        link.clocked = 0.0
        pooled.holder = holder
        pooled.waited = waited
        pooled.taken_at = now
        pooled.site = self.site
        self.handle = handle = link.lend(self.token)
        return handle

    def _give_back(self, slot: Any, token: object, reason: Reason | None) -> None:
        engine, site = self.engine, self.site
        lock = engine.lock
        try:
            lock.acquire()
            if slot.holder is token:
                now = monotonic()
                pooled: Pooled = slot.payload
                if now >= engine.ledger.cut_at:
                    engine.ledger.cut(now)
                flow = slot.flow
                tally = site.tallies.get(flow.route)
                if tally is None:
                    tally = engine.ledger.tally(site, flow.route, flow.lane.background)
                held = now - pooled.taken_at
                tally.held += held
                if pooled.waited:
                    tally.had_waited += 1
                if held <= BRIEF:
                    tally.brief += 1
                else:
                    tally.longer += 1
                    engine.ledger.tick.holds.append(held)
                    if held > tally.longest:
                        tally.longest = held
                if pooled.link.clocked:
                    tally.in_database += pooled.link.in_database(now)
                pooled.site = None
                scheduler = engine.scheduler
                if not scheduler.release(slot, token, now, reason):
                    engine.wake_waiters()
                    lock.release()
                    if scheduler.jobs or scheduler.supply.wake_at < engine.alarm_at:
                        engine.start_jobs()
                    return
            lock.release()
        except BaseException:
            engine.recover()
            raise

    async def _acquire(self, holder: int) -> Any:
        if self.handle is None:
            await checkout.acquire(self, holder)
        if self.bypasses_drain:  # the tenant must be left with no socket again
            self.engine.apply(Scheduler.expel, self.route.tenant if self.route else self.tenant)
        if self.transactional:
            await self.link.begin(self.handle)
            self.link.atomic = True
        return self.handle

    async def _release(self, error: BaseException | None) -> bool:
        """True if `error` was the driver's way of asking for a quiet rollback."""
        if self.engine.pid != getpid():  # the session is the parent's
            self._end_handle()
            return False
        if self.engine.lock._is_owned() or (error is not None and not isinstance(error, Exception)):
            self._hand_over()
            return False
        quiet = error is not None and self.link.is_rollback_request(error)
        try:
            if error is None:
                await self._commit()
        except Exception:
            await self._tidy(*self._end_handle())
            raise
        await self._tidy(*self._end_handle())
        return quiet

    async def _commit(self) -> None:
        link = self.link
        if link.revoked is not None:
            was_open = link.in_transaction()  # read first: the close that ends it follows the judgement
            if self.transactional or (was_open if link.work_lost is None else link.work_lost):
                raise link.revoked()
        elif link.running:
            if self.transactional or link.commits:
                raise Error("the block ended while another thread or task was using its connection")
        elif self.transactional or (link.commits and not link.at_rest()):
            await link.commit(self.handle)
        elif link.in_transaction() and link.looks_alive():
            message = "the block at %s left a transaction open, which is rolled back; use pool.transaction()"
            self.engine.log.write("open transactions", logging.WARNING, message, self.site.name)

    async def _tidy(self, slot: Slot, token: object) -> None:
        """Roll back and reset as needed, then give the slot back, to be closed if any of that failed."""
        pooled: Pooled | None = slot.payload
        if pooled is None or slot.holder is not token:
            return
        link, clean = pooled.link, False
        link.atomic = False
        try:
            if not (link.running or link.revoked or link.fault is Fault.INTERRUPTED):
                deadline = own_deadline(self.engine)
                if not link.at_rest():
                    await link.rollback(deadline)
                if link.dirty and link.fault is None and pooled.route and pooled.timeouts:
                    ready_for = pooled.ready_for
                    await pooled.bind(pooled.route, pooled.timeouts, deadline)
                    pooled.ready_for = ready_for
                clean = link.fault is None and not link.dirty
        except TimeoutError:
            link.fault = Fault.INTERRUPTED
        except Exception:
            link.fault = link.fault or Fault.WORN
        except BaseException:
            link.fault = Fault.INTERRUPTED
            self._hand_over_slot(slot, token)
            raise
        if link.fault is Fault.STALE_SERVER:
            server = slot.endpoint.server
            self.engine.retire(lambda other: other.endpoint.server is server, Reason.RETIRED)
        self._give_back(slot, token, None if clean else Reason.BROKEN)

    def _give_up(self) -> None:
        """End a request that failed, wherever it had got to."""
        if self.handle is not None:
            self._hand_over()
        elif self.token is not None:
            token, self.token = self.token, None
            self.engine.administer(partial(self.engine.apply, checkout.withdraw, token))

    def _rescue(self, slot: Slot | None, token: object) -> None:
        """A release was itself interrupted. Whatever it did, make sure that the slot comes back."""
        if self.token is token:
            if slot is not None and slot.holder is token:
                self.link.fault = Fault.INTERRUPTED
            self._hand_over()
        elif slot is not None and slot.holder is token:
            self.link.fault = Fault.INTERRUPTED
            self._hand_over_slot(slot, token)

    def _end_handle(self) -> tuple[Slot, object]:
        slot, token = self.slot, self.token
        assert slot is not None
        if self.handle is not None:
            self.link.take_back(self.handle)
        self.handle = self.token = None
        return slot, token

    def _hand_over(self) -> None:
        self._hand_over_slot(*self._end_handle())

    def _hand_over_slot(self, slot: Slot, token: object) -> None:
        """Leave the rest to the pool. This neither waits nor locks, so it is safe anywhere."""
        self.engine.defer(partial(self._tidy_later, slot, token))

    def _tidy_later(self, slot: Slot, token: object) -> None:
        with self.engine.lock:
            if slot.holder is not token:
                return
            slot.holder = own = object()  # so that a slot handed over twice is tidied once
        self.engine.runtime.spawn(self._tidy, slot, own)


class Lease(BaseLease, Generic[C]):
    """A context manager that holds a connection for its block."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __enter__(self) -> C: ...
        def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

    else:
        __enter__, __exit__ = BaseLease._enter, BaseLease._exit

    def run(self, sql: Any, params: Any, fetch: Fetch) -> Any:
        with self as handle:
            return drive(self.link.run(handle, sql, params, fetch))


class AsyncLease(BaseLease, Generic[C]):
    """An asynchronous context manager that holds a connection for its block."""

    __slots__ = ()

    async def __aenter__(self) -> C:
        loop, engine = get_running_loop(), self.pool._engine
        if engine is None or loop is not engine.runtime.loop:
            self.pool._running().start()
        task = id(current_task(loop))
        earlier = self.token  # a lease entered twice must not end its first use
        try:
            handle: C = self._enter(task)
            return await self._acquire(task) if handle is None else handle
        except BaseException:
            if earlier is None:
                self._give_up()
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> Any:
        token = self.token
        if token is None:
            return False
        slot = self.slot
        try:
            # A task that is being collected ends its block from whichever thread runs the collector.
            if kind is GeneratorExit or self._exit(kind, error, None) is None:
                return await self._release(error)
            return False
        except BaseException:
            self._rescue(slot, token)
            raise

    def _exit_slowly(self, error: BaseException | None) -> Any:
        return None

    async def run(self, sql: Any, params: Any, fetch: Fetch) -> Any:
        async with self as handle:
            return await self.link.run(handle, sql, params, fetch)

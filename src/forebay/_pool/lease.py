"""A lease, from the request to the release.

`_take` and `_return` are the warm path, which never waits. Everything else goes through the sequences
`_acquire` and `_release`. The slot belongs to the lease's token, so ending a lease twice does nothing.
"""

from __future__ import annotations

import logging
from asyncio import current_task, get_running_loop
from functools import partial
from os import getpid
from threading import get_ident
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from forebay._core import Reason, Slot, Ticket
from forebay._drivers.link import Fault, Fetch
from forebay._errors import Error
from forebay._observe.sites import Site
from forebay._pool import checkout
from forebay._pool.jobs import own_deadline
from forebay._pool.pooled import Pooled
from forebay._pool.runtime import drive
from forebay._tenancy.targets import TenantRoute

if TYPE_CHECKING:
    from forebay._pool.engine import Engine
    from forebay._pool.pools import BasePool

C = TypeVar("C")


class BaseLease:
    __slots__ = (
        "pool", "tenant", "route", "lane", "timeout", "site", "transactional", "bypasses_drain",
        "engine", "token", "ticket", "slot", "pooled", "handle", "holder",
    )  # fmt: skip

    engine: Engine
    pooled: Pooled
    holder: int

    def __init__(
        self,
        pool: BasePool,
        tenant: Any,
        route: TenantRoute | None,
        lane: str | None,
        timeout: float | None,
        site: Site,
    ) -> None:
        self.pool = pool
        self.tenant = tenant
        self.route = route  # set where it does not depend on the tenant
        self.lane = lane
        self.timeout = timeout
        self.site = site
        self.transactional = self.bypasses_drain = False
        self.token: object = None
        self.ticket: Ticket | None = None
        self.slot: Slot | None = None
        self.handle: Any = None

    def _take(self, engine: Engine) -> Any:
        """A handle, if an idle connection is ready as it is."""
        lock = engine.lock
        if lock._is_owned():
            return None
        with lock:
            now = monotonic()
            route = self.route or engine.routes.known.get(self.tenant)
            lane = engine.scheduler.lanes.get(self.lane)
            if route is None or lane is None or route.expires_at <= now or route.tenant in engine.drains:
                return None
            try:
                self.slot = slot = engine.scheduler.take(route, lane, self.token, now)
            except BaseException:
                engine.mend()
                raise
        if slot is None:
            return None
        pooled: Pooled = slot.payload
        if pooled.ready_for is not slot.flow or (now > pooled.trusted_until and pooled.needs_ping(now)):
            return None
        return self.lend(pooled, 0.0, now)

    def lend(self, pooled: Pooled, waited: float, now: float) -> Any:
        self.pooled, link = pooled, pooled.link
        link.clocked = 0.0
        pooled.holder, pooled.waited, pooled.taken_at, pooled.site = self.holder, waited, now, self.site
        self.handle = link.lend(self.token)
        return self.handle

    async def _acquire(self) -> Any:
        if self.handle is None:
            await checkout.acquire(self)
        if self.transactional:
            await self.pooled.link.begin(self.handle)
        return self.handle

    def _give_up(self) -> None:
        """End a request that failed, wherever it had got to."""
        if self.handle is not None:
            self._hand_over()
        else:
            token, self.token = self.token, None
            self.engine.administer(partial(self.engine.apply, checkout.withdraw, self.ticket, token))
        self.ticket = self.slot = None

    def _return(self) -> bool:
        """End the lease if that needs no I/O."""
        link = self.pooled.link
        if link.running or link.fault or link.revoked or not link.at_rest() or self.engine.lock._is_owned():
            return False
        link.take_back(self.handle)
        if link.dirty or link.fault:
            return False
        self.handle = None
        self._give_back(self.slot, self.token, None)
        self.token = self.slot = None
        return True

    def _give_back(self, slot: Slot | None, token: object, reason: Reason | None) -> None:
        assert slot is not None
        engine, pooled, site = self.engine, slot.payload, self.site
        with engine.lock:
            if slot.holder is not token:
                return
            now = monotonic()
            held = now - pooled.taken_at
            site.leases += 1
            site.waited += pooled.waited
            site.held += held
            site.in_database += pooled.link.in_database(now) if pooled.link.running else pooled.link.clocked
            if held > site.longest_hold:
                site.longest_hold = held
            pooled.site = None
            scheduler = engine.scheduler
            try:
                if scheduler.release(slot, token, now, reason):
                    return
                engine.wake_waiters()
            except BaseException:
                engine.mend()
                raise
        engine.start_jobs()

    async def _release(self, error: BaseException | None) -> bool:
        """True if `error` was the driver's way of asking for a quiet rollback."""
        link, handle = self.pooled.link, self.handle
        if self.engine.pid != getpid():  # the session is the parent's
            self._end_handle()
            return False
        if self.engine.lock._is_owned() or (error is not None and not isinstance(error, Exception)):
            self._hand_over()
            return False
        quiet = error is not None and link.is_rollback_request(error)
        try:
            if error is None:
                await self._commit(handle)
        except Exception:
            await self._tidy(*self._end_handle())
            raise
        await self._tidy(*self._end_handle())
        return quiet

    async def _commit(self, handle: Any) -> None:
        link = self.pooled.link
        if link.revoked is not None:
            if link.work_lost:
                raise link.revoked()
        elif link.running:
            if self.transactional or link.commits:
                raise Error("the block ended while another thread or task was using its connection")
        elif self.transactional or (link.commits and not link.at_rest()):
            await link.commit(handle)
        elif link.in_transaction() and link.looks_alive():
            message = "the block at %s left a transaction open, which is rolled back; use pool.transaction()"
            self.engine.log.write("open transactions", logging.WARNING, message, self.site.name)

    def _end_handle(self) -> tuple[Pooled, Slot | None, object]:
        if self.handle is not None:
            self.pooled.link.take_back(self.handle)
        ended = self.pooled, self.slot, self.token
        self.handle = self.slot = self.token = None
        return ended

    def _hand_over(self) -> None:
        """Leave the rest to the pool. This neither waits nor locks, so it is safe anywhere."""
        engine = self.engine
        engine.defer(partial(engine.runtime.spawn, self._tidy, *self._end_handle()))

    def _rescue(self, slot: Slot | None, token: object) -> None:
        """A release was itself interrupted. Whatever it did, make sure that the slot comes back."""
        if slot is not None and slot.holder is token:
            self.slot, self.token = slot, token
            self.pooled.link.fault = Fault.INTERRUPTED
            self._hand_over()

    async def _tidy(self, pooled: Pooled, slot: Slot | None, token: object) -> None:
        """Roll back and reset as needed, then give the slot back, to be closed if any of that failed."""
        link, reason = pooled.link, Reason.BROKEN
        try:
            if not (link.running or link.revoked or link.fault is Fault.INTERRUPTED):
                deadline = own_deadline(self.engine)
                if not link.at_rest():
                    await link.rollback(deadline)
                if link.dirty and link.fault is None and pooled.route and pooled.timeouts:
                    ready_for = pooled.ready_for
                    await pooled.bind(pooled.route, pooled.timeouts, deadline)
                    pooled.ready_for = ready_for
                if link.fault is None and not link.dirty:
                    self._give_back(slot, token, None)
                    return
        except BaseException as error:
            if isinstance(error, TimeoutError) or not isinstance(error, Exception):
                link.fault = Fault.INTERRUPTED
            if not isinstance(error, Exception):
                self._give_back(slot, token, reason)
                raise
        if link.fault is Fault.STALE_SERVER and slot is not None:
            server = slot.endpoint.server
            self.engine.retire(lambda other: other.endpoint.server is server, Reason.RETIRED)
        self._give_back(slot, token, reason)

    def _start(self) -> Engine:
        if self.token is not None:
            raise Error("this lease is already in use; ask the pool for another")
        engine = self.pool._engine
        if engine is None or engine.pid != getpid():
            engine = self.pool._running()
        self.engine, self.token = engine, object()
        return engine


class Lease(BaseLease, Generic[C]):
    """A context manager that holds a connection for its block."""

    __slots__ = ()

    def __enter__(self) -> C:
        engine = self._start()
        try:
            self.holder = get_ident()
            handle: C = self._take(engine)
            if handle is None or self.transactional:
                handle = drive(self._acquire())
            return handle
        except BaseException:
            self._give_up()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> Any:
        slot, token = self.slot, self.token
        try:
            if self.handle is None or (not self.transactional and self._return()):
                return False
            return drive(self._release(error))
        except BaseException:
            self._rescue(slot, token)
            raise

    def run(self, sql: Any, params: Any, fetch: Fetch) -> Any:
        with self as handle:
            return drive(self.pooled.link.run(handle, sql, params, fetch))


class AsyncLease(BaseLease, Generic[C]):
    """An asynchronous context manager that holds a connection for its block."""

    __slots__ = ()

    async def __aenter__(self) -> C:
        engine = self._start()
        try:
            loop = get_running_loop()
            if loop is not engine.runtime.loop:
                engine.start()
            self.holder = id(current_task(loop))
            handle: C = self._take(engine)
            if handle is None or self.transactional:
                handle = await self._acquire()
            return handle
        except BaseException:
            self._give_up()
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> Any:
        slot, token = self.slot, self.token
        try:
            # A task that is being collected ends its block from whichever thread runs the collector.
            if self.handle is None or (
                not self.transactional and kind is not GeneratorExit and self._return()
            ):
                return False
            return await self._release(error)
        except BaseException:
            self._rescue(slot, token)
            raise

    async def run(self, sql: Any, params: Any, fetch: Fetch) -> Any:
        async with self as handle:
            return await self.pooled.link.run(handle, sql, params, fetch)

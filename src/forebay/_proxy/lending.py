"""Borrowing from the pool's engine with callbacks: a transaction costs no task, future or timer."""

from __future__ import annotations

from asyncio import get_running_loop
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, cast

from forebay._core import Outcome, Reason, Scheduler, Slot, Ticket
from forebay._core.supply import lacking
from forebay._errors import AcquireTimeout
from forebay._observe import ticks
from forebay._observe.sites import Site
from forebay._pool import explain
from forebay._pool.engine import Engine
from forebay._pool.fleet import Seat
from forebay._pool.waits import end_wait
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.group import Group
    from forebay._proxy.relay import Relay
    from forebay._proxy.server import Server

_SITES_KEPT = 256
_GRANTED = Outcome.GRANTED


class Borrower(Protocol):
    group: Group
    site: Site
    wait: Wait | None

    def granted(self, server: Server, now: float) -> None: ...
    def refused(self, error: WireError) -> None: ...


class Wait(ticks.Wait):
    """A borrower in line. It is its ticket's waker, for which the engine expects something like a future."""

    __slots__ = ("borrower", "group", "lender", "ticket")

    def __init__(self, lender: Lender, borrower: Borrower, now: float) -> None:
        self.lender, self.borrower = lender, borrower
        self.group = group = borrower.group  # where it is counted
        self.ticket: Ticket | None = None  # None while its database is paused
        ticks.Wait.__init__(self, borrower.site, id(borrower), now, group.route.tenant)
        borrower.wait = self
        lender.waits[self] = None
        group.waiting += 1

    def done(self) -> bool:
        return False

    def set_result(self, _: None) -> None:
        self.lender.wake(self)


class Lender:
    def __init__(self, relay: Relay, engine: Engine) -> None:
        self.engine = engine
        self.waits = cast("dict[Wait, None]", engine.ledger.waiting)  # oldest first; nobody else borrows
        self._relay = relay
        self._loop = get_running_loop()
        self._woken: deque[Wait] = deque()
        self._will_dispatch = False
        self._serving = False  # keeps a line of borrowers that give back at once from recursing
        self._sites: dict[str, Site] = {}
        self._other_sites = Site("(other clients)")

    def site(self, application: str) -> Site:
        """Diagnoses name a client's application where they would name a line of code."""
        if application not in self._sites and len(self._sites) < _SITES_KEPT:
            self._sites[application] = Site(f"client {application[:63]!r}")
        return self._sites.get(application, self._other_sites)

    def take(self, borrower: Borrower, now: float) -> Server | None:
        """If this returns None, the borrower will be called back."""
        engine, group = self.engine, borrower.group
        if not (group.paused or group.waiting):
            lock = engine.lock
            lock.acquire()
            try:
                slot = engine.scheduler.take(group.route, None, borrower, now)
            finally:
                lock.release()
            if slot is not None:
                server = self._lend(slot, borrower, 0.0, now)
                if not server.broken:
                    return server
                self.give_back(server, now)
        self._enqueue(Wait(self, borrower, now), now, False)
        return None

    def retry(self, borrower: Borrower, since: float, error: WireError) -> None:
        """Its server failed before it was used."""
        now = monotonic()
        if now - since >= self.engine.config.settings.acquire_timeout:
            borrower.refused(error)
        else:
            self._enqueue(Wait(self, borrower, now), now, True)

    def give_back(self, server: Server, now: float) -> None:
        engine, slot = self.engine, server.slot
        if slot is None:
            return
        server.slot = None
        pooled, ledger = slot.payload, engine.ledger
        if pooled is None or pooled.site is None:  # the pool has taken it back
            return
        reason = (
            Reason.BROKEN if server.broken else None if self._relay.rules.reuse_servers else Reason.LIFETIME
        )
        with engine.lock:
            if now >= ledger.cut_at:
                ledger.cut(now)
            route, held = slot.flow.route, now - pooled.taken_at
            tally = pooled.site.tallies.get(route) or ledger.tally(pooled.site, route, False)
            tally.held += held
            link = server.link
            tally.in_database += link.in_database(now) if link.running else link.clocked
            if pooled.waited:
                tally.had_waited += 1
            if held <= ticks.BRIEF:
                tally.brief += 1
            else:
                tally.longer += 1
                ledger.tick.holds.append(held)
                if held > tally.longest:
                    tally.longest = held
            pooled.site = None
            scheduler = engine.scheduler
            if scheduler.release(slot, slot.holder, now, reason):
                return
            woken = scheduler.woken
            # As a rule the socket has gone straight to the next in line, who is then served without delay.
            heir = woken.popleft() if len(woken) == 1 and not self._serving else None
            if woken:
                engine.wake_waiters()
        if scheduler.jobs or scheduler.supply.wake_at < engine.alarm_at:
            engine.start_jobs()
        if heir is not None:
            self._serving = True
            try:
                self._deliver(heir.waker, heir, now)
            finally:
                self._serving = False

    def withdraw(self, wait: Wait, refusal: str | None = None) -> None:
        self._leave_queue(wait)
        wait.refusal = refusal
        self._end(wait, monotonic())

    def reconsider(self) -> None:
        """After a pause, its end, or a change of destinations."""
        now = monotonic()
        for wait in list(self.waits):
            group = wait.borrower.group
            if wait.ticket is None or group.paused or wait.ticket.route is not group.route:
                self._leave_queue(wait)
                self._enqueue(wait, now, False)

    def expire(self, patience: float, now: float) -> None:
        while self.waits and now - (wait := next(iter(self.waits))).started >= patience:
            self.engine.counters.timeouts += 1
            error = WireError("53300", f"query_wait_timeout: {self._why(wait, now)}")
            self.withdraw(wait, "timeout")
            wait.borrower.refused(error)

    def lent(self) -> list[Server]:
        slots = list(self.engine.scheduler.slots)
        return [slot.payload.link.server for slot in slots if slot.payload and slot.payload.site]

    def is_wanted(self, server: Server) -> bool:
        """Whether somebody waits who could have a socket if this one were free."""
        own = server.slot.endpoint
        endpoints = {wait.ticket.flow.endpoint for wait in self.waits if wait.ticket and wait.ticket.flow}
        return any(endpoint is own or lacking(endpoint) in own.rooms for endpoint in endpoints)

    def is_overdue(self, server: Server, lent_before: float) -> bool:
        """Whether it was lent before that time, and is wanted back."""
        if server.slot.payload.taken_at > lent_before:
            return False
        return server.group.paused or server.close_needed or self.is_wanted(server)

    def retire(self, chosen: Callable[[Any], bool], reason: Reason = Reason.RETIRED) -> None:
        """Close, as they come free, the sockets whose addresses are chosen."""
        self.engine.retire(lambda slot: chosen(slot.endpoint.route.endpoint), reason)

    def discard(self, server: Server) -> None:
        """It was lost while nobody had it."""
        self.engine.retire(lambda slot: slot.payload and slot.payload.link is server.link, Reason.BROKEN)

    def wake(self, wait: Wait) -> None:
        """Under the engine's lock, so the borrower is called later."""
        self._woken.append(wait)
        if not self._will_dispatch:
            self._will_dispatch = True
            self._loop.call_soon(self._dispatch)

    def _enqueue(self, wait: Wait, now: float, first: bool) -> None:
        engine, group = self.engine, wait.borrower.group
        if group.paused or engine.closed:
            wait.ticket, wait.cause = None, "drain"
            return
        scheduler = engine.scheduler
        # This timeout only sets how long an outage is ridden out; `expire` ends the wait.
        timeout = engine.config.settings.acquire_timeout
        ticket = wait.ticket = Ticket(group.route, scheduler.lanes[None], wait.borrower, now, timeout, wait)
        with engine.lock:
            scheduler.enqueue(ticket, now, first=first)
            if ticket.outcome is not _GRANTED:
                if group.waiting == 1 or now >= group.explained_until:  # else it is that of those ahead
                    group.obstacle = explain.obstacle(scheduler, ticket, now)
                    group.explained_until = now + ticks.NOTICEABLE * (group.obstacle != "connect")
                wait.cause = group.obstacle
                if scheduler.queue.size > engine.ledger.tick.peak_waiting:
                    engine.ledger.note_depth(scheduler.queue.size)
                if isinstance(engine.seat, Seat):
                    engine.seat.notice(scheduler, ticket)
            if scheduler.woken:
                engine.wake_waiters()
        if scheduler.jobs or scheduler.supply.wake_at < engine.alarm_at:
            engine.start_jobs()

    def _dispatch(self) -> None:
        woken = self._woken
        try:
            while woken:
                wait = woken.popleft()
                ticket = wait.ticket
                if ticket is not None and ticket.outcome is not None:
                    self._deliver(wait, ticket, monotonic())
        finally:
            self._will_dispatch = bool(woken)
            if woken:
                self._loop.call_soon(self._dispatch)

    def _deliver(self, wait: Wait, ticket: Ticket, now: float) -> None:
        slot, borrower = ticket.slot, wait.borrower
        if slot is not None and not slot.payload.link.server.broken:
            self._end(wait, now)
            borrower.granted(self._lend(slot, borrower, wait.seconds, now), now)
        elif slot is not None or ticket.outcome is Outcome.MOVED:
            self._leave_queue(wait)
            self._enqueue(wait, now, True)
        else:
            shed = ticket.outcome is Outcome.SHED
            self.engine.counters.shed += shed
            if ticket.outcome is Outcome.UNREACHABLE:
                wait.cause = "outage"
            self.withdraw(wait, "shed" if shed else "unavailable" if wait.cause == "outage" else None)
            borrower.refused(_refusal(ticket, borrower.group))

    def _lend(self, slot: Slot, borrower: Borrower, waited: float, now: float) -> Server:
        pooled = slot.payload
        link = pooled.link
        link.clocked = 0.0
        pooled.holder, pooled.waited, pooled.taken_at = id(borrower), waited, now
        pooled.site = borrower.site
        server: Server = link.server
        server.slot = slot
        server.group.totals.assignments += 1
        return server

    def _end(self, wait: Wait, now: float) -> None:
        del self.waits[wait]
        wait.borrower.wait = wait.ticket = None
        group, ledger = wait.group, self.engine.ledger
        group.waiting -= 1
        wait.seconds = now - wait.started
        group.totals.wait_time += wait.seconds
        # In a busy tick most waits are like the one before, and only their length is recorded.
        alike = wait.borrower.site.waits
        like = alike.get(group)
        if (
            like is not None
            and like.cause is wait.cause
            and wait.refusal is None
            and (wait.seconds < ticks.NOTICEABLE or ledger.tick.strained)
        ):
            like.alike.append(wait.seconds)
        else:
            end_wait(self.engine, wait, now)
            if wait.refusal is None:
                wait.alike, alike[group] = [], wait

    def _leave_queue(self, wait: Wait) -> None:
        ticket, wait.ticket = wait.ticket, None

        def leave(scheduler: Scheduler, ticket: Ticket, now: float) -> None:
            scheduler.finish(ticket.holder, now)
            if (slot := ticket.slot) is not None and slot.holder is ticket.holder:
                scheduler.release(
                    slot, slot.holder, now, Reason.BROKEN if slot.payload.link.server.broken else None
                )

        if ticket is not None:
            self.engine.apply(leave, ticket)

    def _why(self, wait: Wait, now: float) -> str:
        """Its first line only: the rest names other clients."""
        if wait.ticket is None or wait.ticket.flow is None:
            return "the database is paused" if wait.ticket is None else "no server connection came in time"
        error: AcquireTimeout = self.engine.apply(
            explain.timeout, wait.ticket, wait.owner, now - wait.started
        )
        return str(error).partition("\n")[0]


def _refusal(ticket: Ticket, group: Group) -> WireError:
    if ticket.outcome is Outcome.SHED:
        return WireError("53300", "too many clients wait for a server connection")
    if ticket.outcome is Outcome.UNKNOWN:
        return WireError("3D000", f'database "{group.destination.name}" does not exist')
    if isinstance(ticket.cause, WireError):
        return WireError(ticket.cause.sqlstate, f"cannot connect to the server: {ticket.cause}")
    return WireError("08006", str(explain.unavailable(ticket.failure, ticket.cause)))

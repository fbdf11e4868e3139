"""The events that the scheduler answers: requests, releases, the ends of jobs, time and administration.

The caller serialises all calls. Work for it is left in `woken` and `jobs`, and `advance` is due at
`wake_at`. If a call is interrupted, the caller replaces the scheduler by `rebuilt()`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import inf
from random import Random

from forebay._core import outages
from forebay._core.eviction import VISIT_GAP, note_arrival
from forebay._core.model import (
    BACKGROUND,
    Endpoint,
    Failure,
    Lane,
    Limits,
    Outcome,
    Reason,
    Room,
    Route,
    Slot,
    Ticket,
)
from forebay._core.supply import at_cap, lacking, note_connect, overdue_after
from forebay._core.transitions import (
    CLOSING,
    GONE,
    IDLE,
    LENT,
    OPENING,
    PLANNED,
    VETTING,
    Transitions,
    is_planned,
)

_LIFETIME_JITTER = 0.2
_SERVER_FULL_FOR = 1.0


class Scheduler(Transitions):
    def __init__(self, limits: Limits, jitter: Random) -> None:
        super().__init__(limits)
        self._full_until = inf
        self._last_opened: Route | None = None
        self._closed = False
        self._jitter = jitter
        self.resize(limits, 0.0)

    @property
    def wake_at(self) -> float:
        return self.supply.wake_at

    @property
    def sockets(self) -> int:
        """What the servers may see now."""
        return self.registry.allowance.sockets

    @property
    def wanted(self) -> int:
        """The sockets that leases and admitted tickets could use now, were it not for the allowance."""
        limits, registry = self.limits, self.registry
        wanted, used = {False: 0, True: 0}, Counter[Room]()
        most = {False: limits.budget - limits.central, True: limits.central}
        for endpoint in registry.endpoints.values():
            server, route = endpoint.server, endpoint.route
            busy = endpoint.demand + endpoint.open - len(endpoint.idle)
            if busy and (left := most[route.central] - wanted[route.central]):
                caps = {server.room: registry.limit_of(server)} | {g: g.limit for g in endpoint.groups}
                sockets = int(min(busy + route.overhead, left, *(caps[room] - used[room] for room in caps)))
                used.update(dict.fromkeys(caps, sockets))
                wanted[route.central] += sockets
                if wanted == most:
                    break
        return wanted[False] + max(wanted[True], registry.kept if wanted[False] else 0)

    # Borrowers

    def take(self, route: Route, lane_name: str | None, holder: object, now: float) -> Slot | None:
        """The warm path: lend a slot that last served this very route and lane, if one is idle."""
        lane = self.lanes.get(lane_name)
        if lane is None or (flow := lane.flows.get(route)) is None or not flow.idle:
            return None
        tenant, slot = flow.tenant, flow.idle[-1]
        if tenant.permits >= self.queue.tenant_cap or lane.permits >= lane.cap or slot.expires_at <= now:
            return None
        slot.holder = holder
        slot.state = LENT
        slot.since = now
        flow.idle.pop()
        del flow.endpoint.idle[slot], self.idle[slot]
        tenant.permits += 1
        lane.permits += 1
        history = flow.history
        gap = now - history.seen_at
        if gap < VISIT_GAP:
            history.brief += gap
            history.seen_at = now
        else:
            note_arrival(history, now)
        return slot

    def enqueue(self, ticket: Ticket, now: float, *, first: bool = False) -> None:
        """Ask for a slot. The ticket may have its outcome at once."""
        flow = self._flow_of(ticket.route, ticket.lane, now)
        endpoint = flow.endpoint
        note_arrival(flow.history, now)
        self.queue.add(ticket, flow, now, first=first)
        if not endpoint.open and (outage := outages.current(endpoint, now)) is not None:
            self._changed[endpoint] = None
            costly = now < outages.may_evict_at(outage) and lacking(endpoint)
            if now >= outages.gives_up_at(ticket, outage) and (
                costly or not outages.allow_probe(outage, now)
            ):
                ticket.failure = outage.failure
                self._dismiss(ticket, Outcome.UNREACHABLE, now, outage.cause)
        if self._changed:
            self._settle(now)
        excess = self.queue.size - self.limits.max_waiting
        if excess > 0 and excess > self._about_to_be_served():
            longest = self.queue.longest_backlog(list(self.lanes.values()))
            if len(flow.tickets) >= len(longest.tickets):
                longest = flow
            self._dismiss(next(reversed(longest.tickets)), Outcome.SHED, now)
            self._settle(now)

    def finish(self, holder: object, now: float) -> None:
        """Withdraw the holder's ticket, if it still waits. Safe to repeat."""
        if (ticket := self.queue.tickets.get(holder)) is not None:
            self._dismiss(ticket, Outcome.WITHDRAWN, now)
            self._settle(now)

    def release(self, slot: Slot, holder: object, now: float, reason: Reason | None = None) -> bool:
        """End a lease; with a reason, close the socket too. Does nothing unless `holder` has the slot.

        Returns True if this certainly left no work for the caller.
        """
        flow = slot.flow
        if slot.holder is not holder or flow is None:
            return True
        flow.history.seen_at = slot.idle_since = now
        troubled = self._overdrawn or reason or slot.expires_at <= now
        if self.queue.size or troubled:
            if not troubled and not slot.endpoint.coming and (ticket := self.queue.pass_on(flow, slot)):
                self._lend(slot, ticket, now)
                return False
            self.queue.settle(flow, slot, now - slot.since)
            self.queue.return_permit(flow, now)
            slot.reason = reason or slot.reason
            self._offer(slot, now)
            self._settle(now)
            return False
        slot.state, slot.holder, slot.charge = IDLE, None, 0.0
        flow.tenant.permits -= 1
        flow.lane.permits -= 1
        flow.idle.append(slot)
        flow.endpoint.idle[slot] = self.idle[slot] = None
        return True

    # The results of jobs

    def opened(self, slot: Slot, payload: object, now: float) -> None:
        endpoint = slot.endpoint
        slot.payload, slot.state = payload, LENT
        self._stop_connecting(slot, endpoint)
        note_connect(endpoint.server, now - slot.since)
        outages.clear(endpoint)
        if not endpoint.open:
            endpoint.backlog_since = now  # waiting for the first socket is no case for a second
        endpoint.open += 1
        endpoint.history.exists = True
        endpoint.history.seen_at = slot.opened_at = slot.idle_since = slot.since = now
        lifetime = self.limits.max_lifetime * (1 - _LIFETIME_JITTER * self._jitter.random())
        slot.expires_at = min(slot.expires_at, now + lifetime)
        if not endpoint.route.central and slot.reason is None:
            self._last_opened = endpoint.route
        self._offer(slot, now, contested=False)
        self._settle(now)

    def open_failed(self, slot: Slot, failure: Failure, cause: BaseException, now: float) -> None:
        endpoint, server = slot.endpoint, slot.endpoint.server
        self._stop_connecting(slot, endpoint)
        self._remove(slot)
        if failure is Failure.UNKNOWN:
            self._does_not_exist(endpoint, cause, now)
        elif failure is not Failure.SILENT or not any(s.opened_at > slot.since for s in endpoint.slots):
            outages.record(endpoint, failure, cause, now, self._jitter)
            self._give_up(endpoint, now, waited=0.0)
            if server.outage is not None:
                for other in self.supply.homeless_at(server):
                    self._give_up(other, now, waited=0.0)
            elif failure is Failure.SERVER_FULL and server.room.planned:
                # Live on what the server has granted: until then a new socket replaces one of ours.
                server.room.limit = min(server.room.limit, server.room.planned)
                self._full_until = now + _SERVER_FULL_FOR
                self.supply.wake_by(self._full_until)
        self._settle(now)

    def vetted(self, slot: Slot, exists: bool | None, now: float) -> None:
        """`exists` is None if the slot broke before its server answered."""
        endpoint, slot.vets = slot.vets, None
        assert endpoint is not None
        self._stop_connecting(slot, endpoint)
        self._changed[slot.endpoint] = None
        if exists is None:
            slot.reason = Reason.BROKEN
        elif exists:
            endpoint.history.exists = True
            if endpoint.demand and not endpoint.open:
                self.supply.stand(endpoint, endpoint.backlog_since)  # it keeps its turn
        else:
            self._does_not_exist(endpoint, None, now)
        self._offer(slot, now, contested=False)
        self._settle(now)

    def closed(self, slot: Slot, now: float) -> None:
        self._remove(slot)
        self._settle(now)

    # Time and administration

    def advance(self, now: float) -> None:
        """Do what was due at `wake_at`."""
        supply = self.supply
        supply.wake_at = inf
        if now >= self._full_until:
            self._full_until = inf
            self.registry.apply(self.limits)
        supply.wake_by(self._full_until)
        while supply.deferred.members:
            due, endpoint = supply.deferred.first()
            if due > now:
                supply.wake_by(due)
                break
            supply.deferred.discard(endpoint)
            self._give_up(endpoint, now, waited=overdue_after(endpoint.server))
        self._settle(now)

    def sweep(self, now: float) -> int:
        """Close idle sockets that are too old or too long unused, and keep `min_idle` ready.

        Returns how many were closed as unused.
        """
        for slot in [slot for slot in self.idle if slot.expires_at <= now]:
            self._close(slot, Reason.LIFETIME)
        unused = [slot for slot in self.idle if now - slot.idle_since >= self.limits.idle_timeout]
        del unused[max(0, len(self.idle) - self.limits.min_idle) :]
        for slot in unused:
            self._close(slot, Reason.IDLE)
        self._settle(now)
        self._warm(now)
        return len(unused)

    def resize(self, limits: Limits, now: float) -> None:
        self.limits = limits
        self.registry.apply(limits)
        for name, cap in limits.lanes.items():
            lane = self.lanes.setdefault(name, Lane(name, background=name == BACKGROUND))
            lane.cap = cap
            self.queue.open_lane(lane, now)
        self._update_tenant_cap(now)
        self._limits_changed()
        self._settle(now)

    def allow(self, sockets: float, now: float, *, kept: int = 0) -> None:
        """Move the allowance, `kept` of it for central routes. Sockets above it close when they are free."""
        self.registry.allowance.limit, self.registry.kept = sockets, kept
        self.registry.fit_budget()
        self._limits_changed()
        self._settle(now)

    def retire(self, chosen: Callable[[Slot], bool], reason: Reason, now: float) -> list[Slot]:
        """Close the chosen slots: idle ones now, the others when they are next free."""
        slots = [slot for slot in self.slots if chosen(slot)]
        for slot in slots:
            if slot.state is IDLE:
                self._close(slot, reason)
            elif slot.state is PLANNED:
                self._unplan(slot)
            elif slot.state is not CLOSING:
                slot.expires_at, slot.reason = -inf, reason
        self._settle(now)
        return slots

    def expel(self, tenant: str, now: float) -> list[Slot]:
        """Send the tenant's waiters away and retire every socket that serves it."""
        live = self.registry.tenants.get(tenant)
        self._dismiss_all(live.flows if live else (), Outcome.MOVED, now)
        if self._last_opened is not None and self._last_opened.tenant == tenant:
            self._last_opened = None

        def serves_tenant(slot: Slot) -> bool:
            route = slot.flow.route if slot.flow else slot.endpoint.route
            return route.tenant == tenant and (slot.flow is not None or not slot.endpoint.shared)

        return self.retire(serves_tenant, Reason.RETIRED, now)

    def close(self, now: float) -> None:
        self._closed = True
        for lane in self.lanes.values():
            self._dismiss_all(lane.flows.values(), Outcome.MOVED, now)
        self.retire(lambda _: True, Reason.SHUTDOWN, now)

    def rebuilt(self, now: float) -> Scheduler:
        """A scheduler with the same slots and tickets, whose counts are derived from them afresh."""
        fresh = Scheduler(self.limits, self._jitter)
        fresh._closed, fresh.jobs = self._closed, self.jobs
        fresh.allow(self.registry.allowance.limit, now, kept=self.registry.kept)
        for slot in self.slots:
            if slot.state not in (PLANNED, GONE):
                fresh._adopt(slot, now)
        for ticket in (*self.woken, *self.queue.tickets.values()):
            if ticket.slot is not None and ticket.slot.holder is ticket.holder and ticket.slot.state is LENT:
                ticket.outcome = Outcome.GRANTED
            ticket.flow, ticket.outcome = None, ticket.outcome or Outcome.MOVED
            fresh.woken.append(ticket)
        fresh._overdrawn = True
        fresh._settle(now)
        return fresh

    def _about_to_be_served(self) -> int:
        """Tickets that wait only for a connect. They are no backlog, so `max_waiting` does not count them."""
        lent = [slot.endpoint.route.central for slot in self.slots if slot.state is LENT]
        admitted = sum(lane.permits for lane in self.lanes.values()) - len(lent)
        central = sum(end.demand for end in {s.endpoint for s in self.slots if s.endpoint.route.central})
        spare = self.registry.budget.limit - lent.count(False)
        return int(
            min(central, self.limits.central - lent.count(True)) + max(0, min(admitted - central, spare))
        )

    def _does_not_exist(self, endpoint: Endpoint, cause: BaseException | None, now: float) -> None:
        endpoint.history.exists, endpoint.history.outage = False, None
        self._dismiss_all(endpoint.waiting, Outcome.UNKNOWN, now, cause)

    def _give_up(self, endpoint: Endpoint, now: float, waited: float) -> None:
        """Fail the waiters of a dead endpoint that have had the patience asked of them."""
        self._changed[endpoint] = None
        outage = outages.current(endpoint, now)
        if outage is None or endpoint.open:
            return
        for ticket in [ticket for flow in endpoint.waiting for ticket in flow.tickets]:
            if now >= max(outages.gives_up_at(ticket, outage), ticket.arrived_at + waited):
                ticket.failure = outage.failure
                self._dismiss(ticket, Outcome.UNREACHABLE, now, outage.cause)

    def _warm(self, now: float) -> None:
        """Open sockets towards `min_idle`, in free room only."""
        route = self._last_opened
        if route is None or self._closed or self.queue.size or not self.limits.min_idle:
            return
        endpoints = [self.registry.endpoint_of(route, now), *self.registry.endpoints.values()]
        self._changed[endpoints[0]] = None
        for endpoint in endpoints:
            shortfall = self.limits.min_idle - sum(s.state in (IDLE, PLANNED, OPENING) for s in self.slots)
            usable = endpoint.history.exists and not endpoint.route.central
            in_service = endpoint is endpoints[0] or any(slot.reason is None for slot in endpoint.slots)
            if not usable or not in_service or outages.current(endpoint, now):
                continue
            for _ in range(shortfall):
                capped = at_cap(endpoint, self.queue.tenant_cap)
                if capped or lacking(endpoint) or not self.supply.has_place(endpoint.server, now):
                    break
                self._give_turn(endpoint, None, now)
        self._settle(now)

    def _adopt(self, slot: Slot, now: float) -> None:
        flow, slot.flow = slot.flow, None
        endpoint = slot.endpoint = self.registry.endpoint_of(slot.endpoint.route, now)
        self.slots[slot] = None
        endpoint.slots.append(slot)
        self._count(endpoint, planned=is_planned(slot), sockets=1)
        if slot.job_due:
            self.jobs.append(slot)
        if slot.state is OPENING:
            self._start_connecting(slot, endpoint)
        elif slot.state is not CLOSING:
            endpoint.open += 1
            if slot.state is VETTING and slot.vets is not None:
                slot.vets = self.registry.endpoint_of(slot.vets.route, now)
                self._start_connecting(slot, slot.vets)
            elif slot.state is LENT and slot.holder is not None and flow is not None:
                slot.flow = flow = self._flow_of(flow.route, self.lanes[flow.lane.name], now)
                flow.slots += 1
                flow.tenant.permits += 1
                flow.lane.permits += 1
            else:
                self._close(slot, Reason.BROKEN)

"""Every change to a slot or a ticket.

    PLANNED -> OPENING -> IDLE <-> LENT, VETTING
                  |         \\________|
                  v                  v
                 GONE  <-------- CLOSING

Rules that hold whenever a public method returns:

1. A slot counts against the budget from OPENING until GONE.
2. A LENT slot changes state only through its holder.
3. An endpoint with an idle slot has no admitted ticket: a released slot is handed over directly.
4. Work for the caller is left in `woken` and `jobs`, and `advance` is due at `wake_at`.

The caller serialises all calls. If one is interrupted, the scheduler is replaced by `rebuilt()`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from math import inf
from random import Random

from forebay._core import outages
from forebay._core.eviction import VISIT_GAP, note_arrival
from forebay._core.fair_queue import FairQueue
from forebay._core.model import (
    BACKGROUND,
    Endpoint,
    Failure,
    Flow,
    Lane,
    Limits,
    Outcome,
    Reason,
    Route,
    Slot,
    State,
    Ticket,
)
from forebay._core.registry import Registry
from forebay._core.supply import Supply, at_cap, lacking, note_connect, overdue_after

PLANNED, OPENING, IDLE, LENT, VETTING, CLOSING, GONE = State
_MAKES_ROOM = (Reason.EVICTED, Reason.YIELDED)
_LIFETIME_JITTER = 0.2
_SERVER_FULL_FOR = 1.0


class Scheduler:
    def __init__(self, limits: Limits, jitter: Random) -> None:
        self.limits = limits
        self.lanes: dict[str | None, Lane] = {None: Lane(None)}
        self.slots: dict[Slot, None] = {}
        self.idle: dict[Slot, None] = {}  # longest idle first
        self.woken: deque[Ticket] = deque()
        self.jobs: deque[Slot] = deque()  # slots to open, vet with or close, as their state says
        self.registry = Registry(limits)
        self._changed: dict[Endpoint, None] = {}  # whose demand or slots changed during this call
        self.queue = FairQueue(self._changed.setdefault)
        self.supply = Supply(self.registry.budget, self.idle)
        self._planned: list[Slot] = []
        self._overdrawn = False  # some limit is below what is planned, so released slots may have to close
        self._full_until = inf
        self._last_opened: Route | None = None
        self._closed = False
        self._jitter = jitter
        self.resize(limits, 0.0)

    @property
    def wake_at(self) -> float:
        return self.supply.wake_at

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
            if now >= outages.gives_up_at(ticket, outage) and not outages.allow_probe(outage, now):
                ticket.failure = outage.failure
                self._dismiss(ticket, Outcome.UNREACHABLE, now, outage.cause)
        self._settle(now)
        if self.queue.size > self.limits.max_waiting:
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
        if self.queue.size or self._overdrawn or reason or slot.expires_at <= now:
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
        endpoint.open += 1
        endpoint.history.exists = True
        endpoint.history.seen_at = slot.opened_at = slot.idle_since = slot.since = now
        lifetime = self.limits.max_lifetime * (1 - _LIFETIME_JITTER * self._jitter.random())
        slot.expires_at = min(slot.expires_at, now + lifetime)
        if not endpoint.route.central:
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
                for other in list(server.homeless.members):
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
        if exists is None:
            slot.reason = Reason.BROKEN
        elif exists:
            endpoint.history.exists = True
            if endpoint.demand and not endpoint.open:
                endpoint.server.homeless.put(endpoint, endpoint.backlog_since)  # it keeps its turn
                self.supply.servers.setdefault(endpoint.server)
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
        self._overdrawn = True
        self._settle(now)

    def retire(self, chosen: Callable[[Slot], bool], reason: Reason, now: float) -> list[Slot]:
        """Close the chosen slots: idle ones now, the others when they are next free."""
        slots = [slot for slot in self.slots if chosen(slot)]
        for slot in slots:
            if slot.state is IDLE:
                self._close(slot, reason)
            elif slot.state is PLANNED:
                self._planned.remove(slot)
                self._stop_connecting(slot, slot.endpoint)
                self._remove(slot)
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
        fresh._closed, fresh.woken, fresh.jobs = self._closed, self.woken, self.jobs
        for slot in self.slots:
            if slot.state not in (PLANNED, GONE):
                fresh._adopt(slot, now)
        for ticket in self.queue.tickets.values():
            ticket.flow, ticket.outcome = None, Outcome.MOVED
            fresh.woken.append(ticket)
        fresh._overdrawn = True
        fresh._settle(now)
        return fresh

    # Transitions

    def _offer(self, slot: Slot, now: float, *, contested: bool = True) -> None:
        """Decide what becomes of a slot that is open and free."""
        endpoint = slot.endpoint
        if slot.reason or slot.expires_at <= now:
            self._close(slot, slot.reason or Reason.LIFETIME)
        elif self._overdrawn and any(room.planned > room.limit for room in endpoint.server.rooms):
            self._close(slot, Reason.YIELDED)
        elif not endpoint.demand:
            slot.state, slot.holder = IDLE, None
            endpoint.idle[slot] = self.idle[slot] = None
            if slot.flow is not None:
                slot.flow.idle.append(slot)
        elif contested and not self._idle_serves(endpoint) and (claimant := self.supply.claimant(slot, now)):
            self._give_turn(claimant, slot, now)
        else:
            self._grant(slot, self.queue.next_flow(endpoint, slot, now), now)

    def _idle_serves(self, endpoint: Endpoint) -> bool:
        """Whether idle sockets can make room for whoever might claim a slot of `endpoint`."""
        if not self.supply.servers:
            return True
        return any(slot.endpoint.server is endpoint.server for slot in self.idle)

    def _grant(self, slot: Slot, flow: Flow, now: float) -> None:
        if slot.flow is not flow:
            previous, slot.flow, slot.bound_at = slot.flow, flow, now
            flow.slots += 1
            self._unbind(previous, now)
        ticket = self.queue.serve(flow, slot)
        self.woken.append(ticket)
        slot.holder, slot.state, slot.since = ticket.holder, LENT, now
        ticket.outcome = Outcome.GRANTED
        flow.endpoint.granted_at = now
        self._changed[flow.endpoint] = None

    def _give_turn(self, endpoint: Endpoint, victim: Slot | None, now: float) -> None:
        server = endpoint.server
        self.supply.took_turn(endpoint)
        self._changed[endpoint] = None
        if not endpoint.route.vouched and not endpoint.history.exists:
            # Ask before evicting, so that a name which leads nowhere costs nobody their socket.
            free = [victim, *self.idle] if victim else self.idle
            witness = next((slot for slot in free if slot.endpoint.server is server), None)
            if witness is not None:
                self._unidle(witness)
                witness.vets, witness.state, witness.since, witness.holder = endpoint, VETTING, now, None
                self._start_connecting(witness, endpoint)
                self._post(witness)
                return
        if victim is not None:
            self._close(victim, Reason.EVICTED if victim.state is IDLE else Reason.YIELDED)
        slot = Slot(endpoint, now)
        self.slots[slot] = None
        endpoint.slots.append(slot)
        self._count(endpoint, planned=1)
        self._start_connecting(slot, endpoint)
        self._planned.append(slot)
        if any(room.planned > room.limit for room in server.rooms):
            self._overdrawn = True

    def _close(self, slot: Slot, reason: Reason) -> None:
        endpoint = slot.endpoint
        self._unidle(slot)
        slot.reason, slot.job_due, slot.state, slot.holder = reason, True, CLOSING, None
        self.jobs.append(slot)
        endpoint.open -= 1
        if reason in _MAKES_ROOM:
            # Other closes may be slow, so their room is not promised until they end.
            self._count(endpoint, planned=-1)
        if slot.flow is not None:
            self._unbind(slot.flow, slot.idle_since)
        self._changed[endpoint] = None

    def _remove(self, slot: Slot) -> None:
        was_planned = slot.state is not CLOSING or slot.reason not in _MAKES_ROOM
        had_socket = slot.state is not PLANNED
        slot.state, slot.payload, slot.flow = GONE, None, None
        del self.slots[slot]
        slot.endpoint.slots.remove(slot)
        self._count(slot.endpoint, planned=-was_planned, sockets=-had_socket)
        self._changed[slot.endpoint] = None

    def _adopt(self, slot: Slot, now: float) -> None:
        flow, slot.flow = slot.flow, None
        endpoint = slot.endpoint = self.registry.endpoint_of(slot.endpoint.route, now)
        self.slots[slot] = None
        endpoint.slots.append(slot)
        self._count(endpoint, planned=slot.state is not CLOSING or slot.reason not in _MAKES_ROOM, sockets=1)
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

    def _dismiss(
        self, ticket: Ticket, outcome: Outcome, now: float, cause: BaseException | None = None
    ) -> None:
        flow = ticket.flow
        assert flow is not None
        ticket.outcome, ticket.cause = outcome, cause
        if outcome is not Outcome.WITHDRAWN:
            self.woken.append(ticket)
        self.queue.remove(ticket, flow, now)
        self._changed[flow.endpoint] = None
        self._drop_if_unused(flow, now)

    def _dismiss_all(
        self, flows: Iterable[Flow], outcome: Outcome, now: float, cause: BaseException | None = None
    ) -> None:
        for ticket in [ticket for flow in flows for ticket in flow.tickets]:
            self._dismiss(ticket, outcome, now, cause)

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
            if (
                not usable
                or outages.current(endpoint, now)
                or not (endpoint.open or endpoint is endpoints[0])
            ):
                continue
            for _ in range(shortfall):
                capped = at_cap(endpoint, self.queue.tenant_cap)
                if capped or lacking(endpoint) or not self.supply.has_place(endpoint.server, now):
                    break
                self._give_turn(endpoint, None, now)
        self._settle(now)

    def _settle(self, now: float) -> None:
        """Follow up every change until the rules hold again."""
        changed, supply = self._changed, self.supply
        while True:
            while changed:
                endpoint, _ = changed.popitem()
                if endpoint.idle and endpoint.demand:
                    self._serve_from_idle(endpoint, now)
                if endpoint.waiting and not endpoint.open and outages.current(endpoint, now):
                    supply.defer(endpoint, now + overdue_after(endpoint.server))
                supply.review(endpoint, self.queue.tenant_cap, now)
                if not endpoint.flows and not endpoint.slots and not endpoint.coming:
                    supply.deferred.discard(endpoint)
                    self.registry.drop_endpoint(endpoint)
            if self._overdrawn:
                self._repay(now)
            if self._planned:
                self._open_planned(now)
            if changed:
                continue
            turn = supply.next_turn(now) if supply.servers else None
            if turn is None:
                return
            self._give_turn(*turn, now)

    def _serve_from_idle(self, endpoint: Endpoint, now: float) -> None:
        while endpoint.idle and endpoint.demand:
            _, flow = endpoint.turns.first()
            slot = flow.idle[-1] if flow.idle else next(iter(endpoint.idle))
            if slot.expires_at <= now:
                self._close(slot, Reason.LIFETIME)
            else:
                self._unidle(slot)
                self._grant(slot, flow, now)

    def _repay(self, now: float) -> None:
        rooms = {room: None for slot in self.slots for room in slot.endpoint.server.rooms}
        for room in rooms:
            while room.planned > room.limit and (victim := self.supply.victim(room, now)):
                self._close(victim, Reason.EVICTED)
        self._overdrawn = any(room.planned > room.limit for room in rooms)

    def _open_planned(self, now: float) -> None:
        for slot in list(self._planned):
            endpoint = slot.endpoint
            cost = 1 if endpoint.sockets else 1 + endpoint.route.overhead
            if all(room.sockets + cost <= room.limit for room in endpoint.server.rooms):
                self._planned.remove(slot)
                slot.job_due, slot.state, slot.since = True, OPENING, now
                self.jobs.append(slot)
                self._count(endpoint, sockets=1)
                self._changed[endpoint] = None

    # Books

    def _flow_of(self, route: Route, lane: Lane, now: float) -> Flow:
        flow = lane.flows.get(route)
        if flow is None:
            flow = self.registry.add_flow(route, lane, now)
            flow.tag = self.queue.tag_of(route, flow.endpoint)
            self._update_tenant_cap(now)
        return flow

    def _unbind(self, flow: Flow | None, now: float) -> None:
        if flow is not None:
            flow.slots -= 1
            self._drop_if_unused(flow, now)

    def _drop_if_unused(self, flow: Flow, now: float) -> None:
        if not flow.slots and not flow.tickets:
            self.registry.drop_flow(flow)
            self.queue.forget(flow)
            self._update_tenant_cap(now)

    def _update_tenant_cap(self, now: float) -> None:
        caps = self.limits.tenant_caps
        cap = caps[max(0, min(self.registry.live_tenants, len(caps)) - 1)]
        if cap != self.queue.tenant_cap:
            self.queue.set_tenant_cap(cap, now)

    def _unidle(self, slot: Slot) -> None:
        if slot in self.idle:
            del self.idle[slot], slot.endpoint.idle[slot]
            if slot.flow is not None:
                slot.flow.idle.remove(slot)

    def _post(self, slot: Slot) -> None:
        slot.job_due = True
        self.jobs.append(slot)

    def _start_connecting(self, slot: Slot, endpoint: Endpoint) -> None:
        endpoint.coming += 1
        endpoint.server.connecting.append(slot)

    def _stop_connecting(self, slot: Slot, endpoint: Endpoint) -> None:
        endpoint.coming -= 1
        endpoint.server.connecting.remove(slot)
        self._changed[endpoint] = None

    def _count(self, endpoint: Endpoint, *, planned: int = 0, sockets: int = 0) -> None:
        overhead = endpoint.route.overhead
        was_planned, had_sockets = endpoint.planned > 0, endpoint.sockets > 0
        endpoint.planned += planned
        endpoint.sockets += sockets
        for room in endpoint.server.rooms:
            room.planned += planned + overhead * ((endpoint.planned > 0) - was_planned)
            room.sockets += sockets + overhead * ((endpoint.sockets > 0) - had_sockets)

"""Every change to a slot or a ticket.

    PLANNED -> OPENING -> IDLE <-> LENT, VETTING
                  |         \\________|
                  v                  v
                 GONE  <-------- CLOSING

Rules that hold whenever `_settle` returns:

1. A slot counts against the budget from OPENING until GONE.
2. A LENT slot changes state only through its holder.
3. An endpoint with an idle slot has no admitted ticket: a released slot is handed over directly.
4. Nobody waits for a socket that could be opened now.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from forebay._core import outages
from forebay._core.fair_queue import FairQueue
from forebay._core.model import (
    Endpoint,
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
from forebay._core.supply import Supply, overdue_after

PLANNED, OPENING, IDLE, LENT, VETTING, CLOSING, GONE = State
_GRANTED = Outcome.GRANTED
_MAKES_ROOM = (Reason.EVICTED, Reason.YIELDED)


def is_planned(slot: Slot) -> bool:
    """Whether it counts in `Room.planned`."""
    return slot.state is not CLOSING or slot.reason not in _MAKES_ROOM


def _is_overdrawn(endpoint: Endpoint) -> bool:
    return any(room.planned > room.limit for room in endpoint.rooms)


class Transitions:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lanes: dict[str | None, Lane] = {None: Lane(None)}
        self.slots: dict[Slot, None] = {}
        self.idle: dict[Slot, None] = {}  # longest idle first
        self.jobs: deque[Slot] = deque()  # slots to open, vet with or close, as their state says
        self.registry = Registry(limits)
        self._changed: dict[Endpoint, None] = {}  # whose demand or slots changed during this call
        self.queue = FairQueue(self._changed.setdefault)
        self.woken = self.queue.woken
        self.supply = Supply(self.registry.budget, self.registry.allowance, self.idle)
        self._planned: list[Slot] = []
        self._overdrawn = False  # some limit is below what is planned, so released slots may have to close

    def _offer(self, slot: Slot, now: float, *, contested: bool = True) -> None:
        """Decide what becomes of a slot that is open and free."""
        endpoint = slot.endpoint
        if slot.reason or slot.expires_at <= now:
            self._close(slot, slot.reason or Reason.LIFETIME)
        elif self._overdrawn and (contested or not endpoint.demand) and _is_overdrawn(endpoint):
            self._close(slot, Reason.YIELDED)
        elif not endpoint.demand:
            slot.state, slot.holder = IDLE, None
            endpoint.idle[slot] = self.idle[slot] = None
            if slot.flow is not None:
                slot.flow.idle.append(slot)
        elif contested and (claimant := self.supply.claimant(slot, now)):
            self._give_turn(claimant, slot, now)
        else:
            self._grant(slot, self.queue.next_flow(endpoint, slot, now), now)

    def _grant(self, slot: Slot, flow: Flow, now: float) -> None:
        if slot.flow is not flow:
            previous, slot.flow, slot.bound_at = slot.flow, flow, now
            flow.slots += 1
            self._unbind(previous, now)
        self._lend(slot, self.queue.serve(flow, slot), now)
        endpoint = flow.endpoint
        if not endpoint.demand or endpoint.coming:
            self._changed[endpoint] = None

    def _lend(self, slot: Slot, ticket: Ticket, now: float) -> None:
        slot.holder, slot.state, slot.since = ticket.holder, LENT, now
        ticket.outcome = _GRANTED
        slot.endpoint.granted_at = now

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
                witness.job_due = True
                witness.vets, witness.state, witness.since, witness.holder = endpoint, VETTING, now, None
                self._start_connecting(witness, endpoint)
                self.jobs.append(witness)
                self._changed[witness.endpoint] = None
                return
        if victim is not None:
            self._close(victim, Reason.EVICTED if victim.state is IDLE else Reason.YIELDED)
        slot = Slot(endpoint, now)
        self.slots[slot] = None
        endpoint.slots.append(slot)
        self._count(endpoint, planned=1)
        self._start_connecting(slot, endpoint)
        self._planned.append(slot)
        if _is_overdrawn(endpoint):
            self._overdrawn = True

    def _unplan(self, slot: Slot) -> None:
        self._planned.remove(slot)
        self._stop_connecting(slot, slot.endpoint)
        self._remove(slot)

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
        was_planned = is_planned(slot)
        had_socket = slot.state is not PLANNED
        slot.state, slot.payload, slot.flow = GONE, None, None
        del self.slots[slot]
        slot.endpoint.slots.remove(slot)
        self._count(slot.endpoint, planned=-was_planned, sockets=-had_socket)
        self._changed[slot.endpoint] = None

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
            turn = supply.next_turn(now) if supply.lines else None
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

    def _limits_changed(self) -> None:
        self._overdrawn = True
        for slot in self._planned[::-1]:
            if _is_overdrawn(slot.endpoint):
                self._unplan(slot)

    def _repay(self, now: float) -> None:
        for slot in [slot for slot in self._planned if not slot.endpoint.demand]:
            self._unplan(slot)
        rooms = {room: None for slot in self.slots for room in slot.endpoint.rooms}
        for room in rooms:
            while room.planned > room.limit and (victim := self.supply.victim(room, now)):
                self._close(victim, Reason.EVICTED)
        self._overdrawn = any(room.planned > room.limit for room in rooms)

    def _open_planned(self, now: float) -> None:
        for slot in list(self._planned):
            endpoint = slot.endpoint
            cost = 1 if endpoint.sockets else 1 + endpoint.route.overhead
            if all(room.sockets + cost <= room.limit for room in endpoint.rooms):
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
            if route.caps != flow.endpoint.route.caps:
                self.registry.regroup(flow.endpoint, route)
                self._changed.update((slot.endpoint, None) for slot in self.slots)
                self._limits_changed()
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
        cap = caps[0] if len(caps) == 1 else caps[max(0, min(self.registry.live_tenants, len(caps)) - 1)]
        if cap != self.queue.tenant_cap:
            self.queue.set_tenant_cap(cap, now)

    def _unidle(self, slot: Slot) -> None:
        if slot in self.idle:
            del self.idle[slot], slot.endpoint.idle[slot]
            if slot.flow is not None:
                slot.flow.idle.remove(slot)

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
        for room in endpoint.rooms:
            room.planned += planned + overhead * ((endpoint.planned > 0) - was_planned)
            room.sockets += sockets + overhead * ((endpoint.sockets > 0) - had_sockets)

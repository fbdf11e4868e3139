"""Who waits, and in what order.

A ticket passes two stages. The gate admits it once its tenant and its lane are under their caps. It
then waits at its endpoint, where flows take turns by time held (start-time fair queueing). Only admitted
tickets are demand for sockets, so a capped tenant or lane never causes a connect or an eviction.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from math import inf

from forebay._core.model import Endpoint, Flow, Lane, Route, Slot, Tenant, Ticket
from forebay._core.ranking import Ranking

# In seconds of waiting. The bound on debt is what keeps a heavy tenant from starving.
_LONGEST_DEBT = 1.0
_BINDING_TURN = 0.02  # how long a slot stays with one flow while others wait at its endpoint
BACKGROUND_DELAY = 0.25
_DEBTS_REMEMBERED = _TENANTS_REMEMBERED = 1024
_LOOKED_AT = 31
_SETTLED_AFTER = 0.25  # the longest turn of a contested socket


class FairQueue:
    def __init__(self, on_demand: Callable[[Endpoint], None]) -> None:
        self.tickets: dict[object, Ticket] = {}  # all that wait, by holder
        self.woken: deque[Ticket] = deque()  # a ticket comes here before it leaves `tickets`, so none is lost
        self.size = 0
        self.tenant_cap: float = inf
        self._on_demand = on_demand  # told of new demand that could put an endpoint in line for a socket
        self._capped: dict[Tenant, None] = {}  # tenants whose own cap holds tickets at the gate
        self._longest: Ranking[Flow] | None = None  # kept only while the queue is near its bound

    def add(self, ticket: Ticket, flow: Flow, now: float, *, first: bool = False) -> None:
        self.tickets[ticket.holder] = ticket
        ticket.flow = flow
        flow.tickets[ticket] = None
        if first:
            flow.tickets.move_to_end(ticket, last=False)
        flow.endpoint.waiting[flow] = None
        self.size += 1
        if self._longest is not None:
            self._longest.put(flow, -len(flow.tickets))
        if flow.tenant.permits >= self.tenant_cap and not flow.tenant.uncapped:
            self._capped[flow.tenant] = None
        elif flow.lane.permits >= flow.lane.cap:
            if flow not in flow.lane.gated.members:
                self._gate(flow)
        else:
            self._admit(flow, now)

    def remove(self, ticket: Ticket, flow: Flow, now: float) -> None:
        self._unlist(ticket, flow)
        if flow.admitted > len(flow.tickets):
            self._reduce_demand(flow)
            self.return_permit(flow, now)

    def serve(self, flow: Flow, slot: Slot) -> Ticket:
        """Take the flow's first ticket, whose permit passes to the lease."""
        ticket = next(iter(flow.tickets))
        ticket.slot = slot
        self.woken.append(ticket)
        self._unlist(ticket, flow)
        self._reduce_demand(flow)
        slot.charge = flow.last_hold
        self._charge(flow, slot.charge)
        return ticket

    def pass_on(self, flow: Flow, slot: Slot) -> Ticket | None:
        """A short cut for `return_permit` and `serve`, if the flow that released is the only one waiting."""
        tickets, tenant, lane = flow.tickets, flow.tenant, flow.lane
        if self.size != len(tickets) or self.size < 3:
            return None
        if tenant.permits > self.tenant_cap or lane.permits > lane.cap:
            return None
        if flow.admitted == self.size:  # else its permit goes to a ticket at the gate
            flow.admitted -= 1
            flow.endpoint.demand -= 1
            tenant.permits -= 1
            lane.permits -= 1
        ticket, _ = tickets.popitem(False)
        ticket.slot, ticket.flow = slot, None
        self.size -= 1
        self.woken.append(ticket)
        del self.tickets[ticket.holder]
        return ticket

    def next_flow(self, endpoint: Endpoint, slot: Slot, now: float) -> Flow:
        """Who gets `slot`. The endpoint must have demand."""
        own = slot.flow
        if own is not None and own.admitted:
            if own.admitted == endpoint.demand:
                return own
            if now - slot.bound_at < _BINDING_TURN and not own.lane.background:
                return own
        tag, flow = endpoint.turns.first()
        if tag > endpoint.clock:
            endpoint.clock = tag
        if not flow.route.leaves_caches or endpoint.last_hold > _BINDING_TURN:
            return flow
        # The first in line is passed over once for each socket at most, for one that this socket knows.
        if flow.route.tenant not in slot.served and flow.passed_over < endpoint.open:
            for other in endpoint.turns.near_front(_LOOKED_AT):
                if other.route.tenant in slot.served and not other.lane.background:
                    flow.passed_over += 1
                    return other
        flow.passed_over = 0
        if len(slot.served) < _TENANTS_REMEMBERED:
            slot.served.add(flow.route.tenant)
        return flow

    def settle(self, flow: Flow, slot: Slot, held: float) -> None:
        """Replace the estimate charged at the grant by the time really held."""
        endpoint = flow.endpoint
        flow.last_hold = endpoint.last_hold = held
        if endpoint.demand:
            if not flow.admitted and not slot.charge and flow.tag < endpoint.clock:
                flow.tag = endpoint.clock
            endpoint.clock += held / (len(endpoint.turns.members) + (not flow.admitted))
            self._charge(flow, held - slot.charge)
        slot.charge = 0.0

    def return_permit(self, flow: Flow, now: float) -> None:
        tenant, lane = flow.tenant, flow.lane
        tenant.permits -= 1
        lane.permits -= 1
        if flow in lane.gated.members:
            self._gate(flow)
        if lane.gated.members:
            self.open_lane(lane, now)
        if tenant in self._capped:
            self._open_tenant(tenant, now)

    def set_tenant_cap(self, cap: float, now: float) -> None:
        raised, self.tenant_cap = cap > self.tenant_cap, cap
        if raised:
            for tenant in list(self._capped):
                self._open_tenant(tenant, now)

    def open_lane(self, lane: Lane, now: float) -> None:
        while lane.gated.members and lane.permits < lane.cap:
            _, flow = lane.gated.first()
            lane.gated.discard(flow)
            if len(flow.tickets) == flow.admitted:
                continue
            if not self._has_room(flow.tenant):
                self._capped[flow.tenant] = None
                continue
            self._admit(flow, now)
            if len(flow.tickets) > flow.admitted:
                self._gate(flow)

    def longest_backlog(self, lanes: list[Lane]) -> Flow:
        """The queue must not be empty."""
        if self._longest is None:
            self._longest = Ranking()
            for lane in lanes:
                for flow in lane.flows.values():
                    if flow.tickets:
                        self._longest.put(flow, -len(flow.tickets))
        while True:
            key, flow = self._longest.first()
            if -key == len(flow.tickets):
                return flow
            self._longest.put(flow, -len(flow.tickets))

    def tag_of(self, route: Route, endpoint: Endpoint) -> float:
        return endpoint.debts.pop(route, 0.0) if endpoint.debts else 0.0

    def forget(self, flow: Flow) -> None:
        """A flow has left, with no ticket and no slot. Its debt waits for its return."""
        endpoint = flow.endpoint
        if not flow.tenant.flows:
            self._capped.pop(flow.tenant, None)
        if endpoint.shared and flow.tag > endpoint.clock and not flow.lane.background:
            if endpoint.debts is None:
                endpoint.debts = OrderedDict()
            endpoint.debts[flow.route] = flow.tag
            if len(endpoint.debts) > _DEBTS_REMEMBERED:
                endpoint.debts.popitem(last=False)

    def _has_room(self, tenant: Tenant) -> bool:
        return tenant.permits < self.tenant_cap or tenant.uncapped

    def _gate(self, flow: Flow) -> None:
        flow.lane.gated.put(flow, flow.admitted + flow.slots - len(flow.idle))

    def _open_tenant(self, tenant: Tenant, now: float) -> None:
        while self._has_room(tenant):
            chosen, earliest = None, inf
            for flow in tenant.flows:
                if len(flow.tickets) == flow.admitted:
                    continue
                if flow.lane.permits >= flow.lane.cap:
                    if flow not in flow.lane.gated.members:
                        self._gate(flow)
                    continue
                due = next(iter(flow.tickets)).arrived_at + BACKGROUND_DELAY * flow.lane.background
                if due < earliest:
                    chosen, earliest = flow, due
            if chosen is None:
                self._capped.pop(tenant, None)
                return
            self._admit(chosen, now)

    def _admit(self, flow: Flow, now: float) -> None:
        endpoint = flow.endpoint
        flow.tenant.permits += 1
        flow.lane.permits += 1
        if not endpoint.demand:
            endpoint.backlog_since = endpoint.granted_at = now
        endpoint.demand += 1
        flow.admitted += 1
        if flow.admitted == 1:
            if flow.tag < endpoint.clock:
                flow.tag = endpoint.clock
            self._charge(flow, 0.0)
        if endpoint.line is not None and endpoint in endpoint.line.growing:
            return
        if endpoint.idle or not endpoint.groups or endpoint.open < endpoint.groups[0].limit:
            self._on_demand(endpoint)
        elif now - endpoint.slots[0].opened_at > _SETTLED_AFTER:
            endpoint.server.cramped_at = now

    def _charge(self, flow: Flow, seconds: float) -> None:
        endpoint = flow.endpoint
        # While others are served, the clock moves this far in one second.
        pace = (endpoint.open or 1) / (len(endpoint.turns.members) or 1)
        tag, ceiling = flow.tag, endpoint.clock + _LONGEST_DEBT * pace
        if flow.lane.background:
            tag = max(tag, endpoint.clock + max(BACKGROUND_DELAY * pace, 8 * endpoint.last_hold))
        tag += seconds
        flow.tag = tag = tag if tag < ceiling else ceiling
        if flow.admitted:
            endpoint.turns.put(flow, tag)

    def _reduce_demand(self, flow: Flow) -> None:
        flow.admitted -= 1
        flow.endpoint.demand -= 1
        if not flow.admitted:
            flow.endpoint.turns.discard(flow)

    def _unlist(self, ticket: Ticket, flow: Flow) -> None:
        del flow.tickets[ticket], self.tickets[ticket.holder]
        ticket.flow = None
        self.size -= 1
        if not flow.tickets:
            del flow.endpoint.waiting[flow]
            flow.lane.gated.discard(flow)
        if self._longest is not None:
            if not flow.tickets:
                self._longest.discard(flow)
            if not self.size:
                self._longest = None

"""A state machine holds the scheduler to the promises, against books that it keeps for itself."""

import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from math import inf
from random import Random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from forebay._core import BACKGROUND, Failure, Limits, Outcome, Reason, Route, Scheduler, State, Ticket

ROUTES = [
    Route("a", "a", "s1"),
    Route("b", "b", "s1", vouched=False),
    Route("c", "c", "s2"),
    Route("d", "shared", "s1"),
    Route("e", "shared", "s1"),
    Route("f", "monitored", "s2", overhead=1),
    Route("g", "g1", "s1", caps=(("database g", 2), ("login 1", 2))),
    Route("g", "g2", "s1", caps=(("database g", 2), ("pool g2", 1))),
    Route("h", "h1", "s2", caps=(("login 1", 2),)),
    Route("/central", "central", "s1", central=True),
]
LANES = [None, None, BACKGROUND, "reports"]
picks = st.integers(0, 63)
limit_sets = st.builds(
    lambda budget, caps, per_server, background, reports, max_waiting, min_idle: Limits(
        budget=budget + 1,
        tenant_caps=caps,
        lanes={BACKGROUND: background, "reports": reports},
        per_server=per_server,
        central=1,
        central_server="s1",
        max_waiting=max_waiting,
        min_idle=min_idle,
        idle_timeout=20,
        max_lifetime=60,
    ),
    st.integers(2, 5),
    st.sampled_from([(inf,), (1,), (2,), (3, 2, 1)]),
    st.sampled_from([inf, 2, 3]),
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([3, 100]),
    st.integers(0, 2),
)


class Interrupt(BaseException):
    pass


class Promises(RuleBasedStateMachine):
    @initialize(limits=limit_sets)
    def start(self, limits):
        self.scheduler = Scheduler(limits, Random(0))
        self.now, self.allowance = 0.0, inf
        self.largest_budget = limits.budget  # that many more may wait for a connect
        self.waiting, self.leases, self.jobs = [], [], []
        self.sockets = {}  # what the servers see: slot -> route
        self.caps_changed = len(limits.tenant_caps) > 1

    def collect(self):
        scheduler = self.scheduler
        while scheduler.jobs:
            slot = scheduler.jobs.popleft()
            if not slot.job_due:
                continue
            slot.job_due = False
            assert slot not in [ticket.slot for ticket in self.leases], "a connection in use was taken away"
            self.jobs.append(slot)
            if slot.state is State.OPENING:
                self.sockets[slot] = slot.endpoint.route
                self.check_room_for(slot.endpoint.route)
        while scheduler.woken:
            ticket = scheduler.woken.popleft()
            if ticket not in self.waiting:
                continue
            self.waiting.remove(ticket)
            if ticket.outcome is Outcome.GRANTED:
                assert ticket.slot not in [other.slot for other in self.leases] + self.jobs, "lent twice"
                assert self.sockets[ticket.slot].endpoint == ticket.route.endpoint, (
                    "lent to the wrong endpoint"
                )
                self.leases.append(ticket)

    def seen(self, chosen):
        routes = [route for route in self.sockets.values() if chosen(route)]
        return len(routes) + sum({route.endpoint: route.overhead for route in routes}.values())

    def check_room_for(self, new):
        limits = self.scheduler.limits
        assert self.seen(lambda route: True) <= self.allowance
        for cap in new.caps:
            assert self.seen(lambda route, cap=cap: cap in route.caps) <= cap[1]
        if new.central:
            assert self.seen(lambda route: route.central) <= limits.central
        else:
            assert self.seen(lambda route: not route.central) <= limits.budget - limits.central
            on_server = self.seen(lambda route: route.server == new.server and not route.central)
            assert on_server <= limits.per_server - (new.server == "s1")

    @rule(route=st.sampled_from(ROUTES), lane=st.sampled_from(LANES), count=st.integers(1, 5))
    def ask(self, route, lane, count):
        for _ in range(count):
            ticket = Ticket(route, self.scheduler.lanes[lane], object(), self.now, 5.0)
            self.waiting.append(ticket)
            if slot := self.scheduler.take(route, lane, ticket.holder, self.now):
                ticket.slot, ticket.outcome = slot, Outcome.GRANTED
                self.scheduler.woken.append(ticket)
            else:
                self.scheduler.enqueue(ticket, self.now)
            self.collect()

    @precondition(lambda self: self.waiting)
    @rule(pick=picks)
    def cancel(self, pick):
        ticket = self.waiting.pop(pick % len(self.waiting))
        for _ in range(2):
            self.scheduler.finish(ticket.holder, self.now)
        self.collect()

    @precondition(lambda self: self.leases)
    @rule(pick=picks, reason=st.sampled_from([None, None, None, Reason.BROKEN]))
    def release(self, pick, reason):
        ticket = self.leases.pop(pick % len(self.leases))
        for _ in range(2):
            self.scheduler.release(ticket.slot, ticket.holder, self.now, reason)
            self.collect()

    @precondition(lambda self: self.jobs)
    @rule(pick=picks, failure=st.sampled_from([None] * 12 + list(Failure)))
    def end_job(self, pick, failure):
        slot = self.jobs.pop(pick % len(self.jobs))
        if slot.state is State.VETTING:
            self.scheduler.vetted(slot, {None: True, Failure.UNKNOWN: False}.get(failure), self.now)
        elif slot.state is State.CLOSING:
            del self.sockets[slot]
            self.scheduler.closed(slot, self.now)
        elif failure:
            del self.sockets[slot]
            self.scheduler.open_failed(slot, failure, OSError(), self.now)
        else:
            self.scheduler.opened(slot, object(), self.now)
        self.collect()

    @rule()
    def end_all_jobs(self):
        for _ in range(200):
            if not self.jobs:
                return
            self.end_job(0, None)
        raise AssertionError("sockets open and close without end")

    @rule(seconds=st.sampled_from([0.001, 0.05, 0.6, 30]))
    def pass_time(self, seconds):
        end = self.now + seconds
        while self.scheduler.wake_at <= end:
            self.now = max(self.now, self.scheduler.wake_at)
            self.scheduler.advance(self.now)
            assert self.scheduler.wake_at > self.now, "the timer spins"
            self.collect()
        self.now = end

    @rule()
    def sweep(self):
        self.scheduler.sweep(self.now)
        self.collect()

    @rule(limits=limit_sets)
    def resize(self, limits):
        self.caps_changed = True
        self.largest_budget = max(self.largest_budget, limits.budget)
        self.scheduler.resize(replace(limits, max_waiting=self.scheduler.limits.max_waiting), self.now)
        self.collect()

    @rule(sockets=st.sampled_from([0, 1, 2, 3, inf, inf]))
    def allow(self, sockets):
        self.allowance = sockets
        self.scheduler.allow(sockets, self.now)
        self.collect()

    @rule(route=st.sampled_from(ROUTES))
    def expel(self, route):
        self.scheduler.expel(route.tenant, self.now)
        self.collect()

    @precondition(lambda self: self.leases)
    @rule(pick=picks, line=st.integers(1, 150))
    def interrupt_a_release(self, pick, line):
        ticket = self.leases.pop(pick % len(self.leases))

        def trace(frame, event, _):
            nonlocal line
            if not frame.f_globals["__name__"].startswith("forebay"):
                return None
            line -= event == "line"
            if not line:
                raise Interrupt
            return trace

        earlier = sys.gettrace()
        with suppress(Interrupt):
            sys.settrace(trace)
            try:
                self.scheduler.release(ticket.slot, ticket.holder, self.now)
            finally:
                sys.settrace(earlier)
        self.scheduler = self.scheduler.rebuilt(self.now)
        self.scheduler.release(ticket.slot, ticket.holder, self.now, Reason.BROKEN)
        self.collect()

    @invariant()
    def caps_and_the_queues_bound_hold(self):
        limits = self.scheduler.limits
        assert len(self.waiting) == self.scheduler.queue.size <= limits.max_waiting + self.largest_budget
        assert self.scheduler.sockets == self.seen(lambda route: True)
        assert self.scheduler.wanted or not self.waiting
        if not self.caps_changed:
            by_tenant = Counter(ticket.route.tenant for ticket in self.leases if not ticket.route.central)
            assert max(by_tenant.values(), default=0) <= limits.tenant_caps[0]
            for name, cap in limits.lanes.items():
                assert sum(ticket.lane.name == name for ticket in self.leases) <= cap

    @rule()
    def nobody_waits_who_could_be_served(self):
        for _ in range(4):
            self.end_all_jobs()
            self.pass_time(0.6)
        self.end_all_jobs()
        limits = self.scheduler.limits
        assert self.scheduler.sockets <= self.allowance or not self.scheduler.idle
        for ticket in self.waiting:
            route, lane = ticket.route, ticket.lane.name

            def claims(chosen, ticket=ticket):
                return sum(chosen(other) for other in self.leases + self.waiting if other is not ticket)

            def lacks_room(chosen, limit, route=route):
                routes = [route, *(lease.route for lease in self.leases if chosen(lease.route))]
                return len(routes) + sum({r.endpoint: r.overhead for r in routes}.values()) > limit

            if route.central:
                full = lacks_room(lambda other: other.central, limits.central)
            else:
                full = lacks_room(
                    lambda other: not other.central, limits.budget - limits.central
                ) or lacks_room(
                    lambda other, route=route: other.server == route.server and not other.central,
                    limits.per_server - (route.server == "s1"),
                )
            full |= lacks_room(lambda other: True, self.allowance)
            full |= any(lacks_room(lambda other, cap=cap: cap in other.caps, cap[1]) for cap in route.caps)
            # An endpoint that needs two sockets keeps its turn until both are free.
            behind_a_larger = any(other.route.overhead for other in self.waiting if other is not ticket)
            at_tenant_cap = (
                claims(lambda other, route=route: other.route.tenant == route.tenant)
                >= self.scheduler.queue.tenant_cap
            )
            at_lane_cap = claims(lambda other, lane=lane: other.lane.name == lane) >= limits.lanes.get(
                lane, inf
            )
            assert full or behind_a_larger or at_tenant_cap or at_lane_cap

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        self.scheduler.resize(replace(self.scheduler.limits, per_server=inf), self.now)
        self.allow(inf)
        for _ in range(300):
            if not self.waiting and not self.leases:
                break
            self.end_all_jobs()
            while self.leases:
                self.release(0, None)
            self.pass_time(0.05)
        assert not self.waiting, "somebody starves"
        self.scheduler.close(self.now)
        self.collect()
        self.end_all_jobs()
        registry = self.scheduler.registry
        assert not (self.sockets or self.scheduler.slots or registry.tenants or registry.endpoints)
        assert registry.budget.sockets == registry.budget.planned == 0
        assert not any(lane.permits or lane.flows for lane in self.scheduler.lanes.values())


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=200, stateful_step_count=60, report_multiple_bugs=False)

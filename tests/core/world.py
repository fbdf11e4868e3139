"""A server and its clients in virtual time, around the real scheduler."""

import heapq
import itertools
from collections import Counter
from random import Random

from forebay._core import Limits, Outcome, Route, Scheduler, State, Ticket


class World:
    """Runs the scheduler's jobs after fixed delays. `fails` maps an endpoint or server to a Failure."""

    def __init__(self, budget, *, connect=0.01, shared=False, **limits):
        self.scheduler = Scheduler(Limits(budget, **limits), Random(0))
        self.now = 0.0
        self.connect, self.shared = connect, shared
        self.fails, self.missing, self.routes = {}, set(), {}
        self.connects, self.held, self.closed = Counter(), Counter(), []
        self.most_connecting = self.most_sockets = 0
        self._events, self._order, self._callbacks = [], itertools.count(), {}

    def route(self, tenant, **details):
        if tenant not in self.routes:
            self.routes[tenant] = Route(tenant, "db" if self.shared else tenant, **details)
        return self.routes[tenant]

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def ask(self, tenant, hold=None, *, lane=None, timeout=5.0, then=None):
        """A request. Without `hold`, it keeps its slot until `release`."""
        ticket = Ticket(self.route(tenant), self.scheduler.lanes[lane], object(), self.now, timeout)
        self._callbacks[ticket] = hold, then
        self.scheduler.enqueue(ticket, self.now)
        self.after(timeout, lambda: self.scheduler.finish(ticket.holder, self.now))
        self._pump()
        return ticket

    def release(self, ticket):
        self.scheduler.release(ticket.slot, ticket.holder, self.now)
        self._pump()

    def saturate(self, tenant, callers, hold, lane=None):
        def again():
            self.ask(tenant, hold, lane=lane, timeout=1e6, then=again)

        for _ in range(callers):
            again()

    def visit(self, tenant, hold=0.001, **details):
        """One request from start to end. Returns how long it waited."""
        ended, asked_at = [], self.now
        ticket = self.ask(tenant, hold, then=lambda: ended.append(self.now), **details)
        while not ended and ticket.outcome in (None, Outcome.GRANTED):
            self.run(0.0005)
        assert ended, ticket.outcome
        return ended[0] - hold - asked_at

    def run(self, seconds):
        end = self.now + seconds
        self._pump()
        while True:
            event_at = self._events[0][0] if self._events else float("inf")
            due = min(event_at, self.scheduler.wake_at)
            if due > end:
                break
            self.now = max(self.now, due)
            if due == event_at:
                heapq.heappop(self._events)[2]()
            else:
                self.scheduler.advance(self.now)
            self._pump()
        self.now = end

    def count(self, *states):
        return sum(slot.state in states for slot in self.scheduler.slots)

    def _pump(self):
        scheduler = self.scheduler
        while scheduler.jobs:
            self._start(scheduler.jobs.popleft())
        self.most_connecting = max(self.most_connecting, self.count(State.OPENING))
        self.most_sockets = max(self.most_sockets, len(scheduler.slots) - self.count(State.PLANNED))
        while scheduler.woken:
            ticket = scheduler.woken.popleft()
            hold, then = self._callbacks.pop(ticket)
            ticket.waker = self.now
            if ticket.outcome is Outcome.GRANTED and hold is not None:
                self.after(hold, lambda ticket=ticket, hold=hold, then=then: self._end(ticket, hold, then))

    def _end(self, ticket, hold, then):
        self.held[ticket.route.tenant] += hold
        self.release(ticket)
        if then:
            then()

    def _start(self, slot):
        scheduler, route = self.scheduler, slot.endpoint.route
        slot.job_due = False
        if slot.state is State.CLOSING:
            self.closed.append((route.endpoint, slot.reason, self.now))
            self.after(self.connect / 10, lambda: scheduler.closed(slot, self.now))
        elif slot.state is State.VETTING:
            exists = slot.vets.route.endpoint not in self.missing
            self.after(self.connect / 20, lambda: scheduler.vetted(slot, exists, self.now))
        else:
            self.connects[route.endpoint] += 1
            self.after(self.connect, lambda: self._connected(slot, route))

    def _connected(self, slot, route):
        if failure := self.fails.get(route.endpoint) or self.fails.get(route.server):
            self.scheduler.open_failed(slot, failure, OSError(), self.now)
        else:
            self.scheduler.opened(slot, object(), self.now)

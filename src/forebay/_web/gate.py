"""The admission gate: the pool's scheduler, lending permits in place of sockets."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from random import Random
from time import monotonic

from forebay._core import Limits, Outcome, Route, Scheduler, State, Ticket
from forebay._errors import Overloaded

_HOLDS_AVERAGED = 100
_NEARLY_FULL = 0.75
_SLACK = 1.25  # the pace wavers, and each dip would otherwise cost a waiting request its place


@functools.lru_cache(maxsize=4096)
def _route(tenant: str) -> Route:
    return Route(tenant, endpoint="permits")


class Gate:
    """Safe from any thread. Each ticket from `ask` must go to `leave`."""

    def __init__(self, permits: int, per_tenant: int, max_waiting: int, max_wait: float) -> None:
        self.max_wait = max_wait
        self._max_waiting = self._bound = max_waiting
        self._lock = threading.Lock()
        self._scheduler = Scheduler(Limits(permits, (per_tenant,), max_waiting=max_waiting), Random())
        self._mean_hold = 0.0

    def ask(self, tenant: str | None, wake: Callable[[], object]) -> Ticket:
        """If the ticket has no outcome yet, `wake` is called when it gets one, from any thread."""
        with self._lock:
            scheduler, now = self._scheduler, monotonic()
            if scheduler.queue.size:
                self._bound_queue()
            ticket = Ticket(_route(tenant or ""), scheduler.lanes[None], object(), now, self.max_wait)
            if self._has_its_share(ticket):
                ticket.outcome = Outcome.SHED
                return ticket
            scheduler.enqueue(ticket, now)
            self._follow_up(now)
            ticket.waker = wake
        return ticket

    def resize(self, permits: int, per_tenant: int, max_waiting: int, max_wait: float) -> None:
        with self._lock:
            now, self.max_wait, self._max_waiting = monotonic(), max_wait, max_waiting
            self._scheduler.resize(Limits(permits, (per_tenant,), max_waiting=max_waiting), now)
            self._follow_up(now)

    @property
    def waiting(self) -> int:
        return self._scheduler.queue.size

    def check(self, ticket: Ticket) -> None:
        """After the wait: raise unless the ticket holds a permit."""
        if ticket.outcome is not Outcome.GRANTED:
            raise Overloaded("more requests wait than can be served in time")

    def leave(self, ticket: Ticket) -> None:
        """Give up the place in the queue or the permit. Safe to repeat."""
        with self._lock:
            now, slot = monotonic(), ticket.slot
            ticket.waker = None
            self._scheduler.finish(ticket.holder, now)
            if slot is not None and slot.holder is ticket.holder:
                self._mean_hold += (min(now - slot.since, self.max_wait) - self._mean_hold) / _HOLDS_AVERAGED
                self._scheduler.release(slot, ticket.holder, now)
            self._follow_up(now)

    def _bound_queue(self) -> None:
        """Keep what can be served in half of `max_wait`, so that the rest is refused now, and not then."""
        limits = self._scheduler.limits
        per_second = limits.tenant_caps[0] / max(self._mean_hold, 1e-6)
        self._bound = min(self._max_waiting, max(limits.budget, int(per_second * self.max_wait / 2)))
        if (most := min(self._max_waiting, int(self._bound * _SLACK))) != limits.max_waiting:
            self._scheduler.limits = replace(limits, max_waiting=most)

    def _has_its_share(self, ticket: Ticket) -> bool:
        """Of a queue that is nearly full. A full one makes room by refusing a request that has waited."""
        flow, bound = ticket.lane.flows.get(ticket.route), self._bound
        if flow is None or not flow.tickets or self.waiting < bound * _NEARLY_FULL:
            return False
        return (len(flow.tickets) + 1) * len(flow.endpoint.waiting) > bound

    def _follow_up(self, now: float) -> None:
        scheduler = self._scheduler
        if scheduler.wake_at <= now:
            scheduler.advance(now)
        while scheduler.jobs:  # a permit opens and closes at once
            slot = scheduler.jobs.popleft()
            slot.job_due = False
            if slot.state is State.CLOSING:
                scheduler.closed(slot, now)
            else:
                scheduler.opened(slot, None, now)
        while scheduler.woken:
            if (wake := scheduler.woken.popleft().waker) is not None:
                wake()

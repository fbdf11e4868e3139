"""Virtual time, a server whose cores are shared by whatever runs on it, and the real scheduler on both."""

from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from random import Random
from typing import Any, NamedTuple

from forebay._core import Limits, Outcome, Route, Scheduler, Slot, State, Ticket

_SWEEP_INTERVAL = 1.0
_CLOSE_SHARE = 0.1  # of a connect's time: a slot is free only once the server has let go


class Costs(NamedTuple):
    """Seconds on an unloaded server. The CPU is part of the connect's time, or of the hold."""

    connect_time: float
    connect_cpu: float = 0.0
    request_cpu: float = 0.0
    cores: float = inf


@dataclass(slots=True)
class Tally:
    requests: int = 0
    connects: int = 0
    failures: int = 0
    waits: list[float] = field(default_factory=list)  # of the requests that waited at all


class World:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.now = 0.0
        self.effort = 0  # roughly the real time spent, in warm requests; unlike a clock, it repeats
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()
        self._running: list[tuple[float, int, float, float, Callable[[Any], None], Any]] = []
        self._load = 0.0  # the sum of the running jobs' weights
        self._progress = self._progress_at = 0.0  # the CPU that a job running since the start would have had
        self._speed, self._done_at = 1.0, inf

    def at(self, when: float, action: Callable[[Any], None], argument: object) -> None:
        heappush(self._events, (when, next(self._order), action, argument))

    def work(
        self, seconds: float, cpu: float, weight: float, then: Callable[[Any], None], argument: object
    ) -> None:
        """A job that takes `seconds` alone. It stands for `weight` such jobs, in processes not simulated."""
        if not cpu:
            heappush(self._events, (self.now + seconds, next(self._order), then, argument))
            return
        self._catch_up()
        job = (self._progress + cpu, next(self._order), weight, max(0.0, seconds - cpu), then, argument)
        heappush(self._running, job)
        self._share(weight)

    def run_until(self, end: float) -> None:
        """With `inf`, until nothing is left to happen."""
        events = self._events
        while True:
            if events and events[0][0] <= end and events[0][0] < self._done_at:
                self.now, _, action, argument = heappop(events)
                action(argument)
            elif self._done_at <= end and self._running:
                self.now = self._done_at
                self._catch_up()
                _, _, weight, rest, action, argument = heappop(self._running)
                self._share(-weight)
                self.at(self.now + rest, action, argument)
            else:
                break
        if end < inf:
            self.now = end

    def _catch_up(self) -> None:
        self._progress += (self.now - self._progress_at) * self._speed
        self._progress_at = self.now

    def _share(self, weight: float) -> None:
        self._load += weight
        self.effort += 1
        if jobs := len(self._running):
            rivals = self._load * (jobs - 1) / jobs
            self._speed = min(1.0, self.costs.cores / (1 + rivals))
            self._done_at = self.now + max(0.0, self._running[0][0] - self._progress) / self._speed
        else:
            self._done_at = inf


class VirtualPool:
    """One process's pool. It runs the scheduler's jobs as the pool's runtime would, without the I/O."""

    def __init__(
        self, world: World, weight: float, limits: Limits, timeout: float, route_of: Callable[[int], Route]
    ) -> None:
        self.scheduler = Scheduler(limits, Random(0))
        self.tally = Tally()
        self._world, self._weight, self._timeout, self._route_of = world, weight, timeout, route_of
        self._alarm_at, self._sweep_at = inf, 0.0

    def request(self, tenant: int, hold: float) -> None:
        world, scheduler, now = self._world, self.scheduler, self._world.now
        if now >= self._sweep_at:  # a sweep matters only to the next request, so none runs before it
            self._sweep_at = now + _SWEEP_INTERVAL
            world.effort += 2 + len(scheduler.idle) // 20
            scheduler.sweep(now)
            self._pump()
        self.tally.requests += 1
        route = self._route_of(tenant)
        if slot := scheduler.take(route, None, self, now):
            world.effort += 1
            world.work(hold, world.costs.request_cpu, self._weight, self._release, slot)
            return
        world.effort += 5
        ticket = Ticket(route, scheduler.lanes[None], object(), now, self._timeout, (hold, self.tally))
        scheduler.enqueue(ticket, now)
        if ticket.outcome is None:
            world.at(now + self._timeout, self._time_out, ticket)
        self._pump()

    def _release(self, slot: Slot) -> None:
        if not self.scheduler.release(slot, slot.holder, self._world.now):
            self._pump()

    def _time_out(self, ticket: Ticket) -> None:
        if ticket.outcome is None:
            self.scheduler.finish(ticket.holder, self._world.now)
            self._answered(ticket)
            self._pump()

    def _opened(self, slot: Slot) -> None:
        self.scheduler.opened(slot, None, self._world.now)
        self._pump()

    def _closed(self, slot: Slot) -> None:
        self.scheduler.closed(slot, self._world.now)
        self._pump()

    def _ring(self, when: float) -> None:
        if when == self._alarm_at:
            self._alarm_at = inf
            self._world.effort += 1
            self.scheduler.advance(self._world.now)
            self._pump()

    def _answered(self, ticket: Ticket) -> None:
        world, (hold, tally) = self._world, ticket.waker
        if world.now > ticket.arrived_at:
            tally.waits.append(world.now - ticket.arrived_at)
        if ticket.outcome is Outcome.GRANTED:
            world.work(hold, world.costs.request_cpu, self._weight, self._release, ticket.slot)
        else:
            tally.failures += 1

    def _pump(self) -> None:
        world, scheduler, costs = self._world, self.scheduler, self._world.costs
        while scheduler.jobs:
            slot = scheduler.jobs.popleft()
            slot.job_due = False
            if slot.state is State.CLOSING:
                world.at(world.now + costs.connect_time * _CLOSE_SHARE, self._closed, slot)
            else:
                self.tally.connects += 1
                world.effort += 15 + min(64, len(scheduler.idle)) // 4
                world.work(costs.connect_time, costs.connect_cpu, self._weight, self._opened, slot)
        while scheduler.woken:
            self._answered(scheduler.woken.popleft())
        if scheduler.wake_at < self._alarm_at:
            # Never this very instant, at which rounding could leave the same thing not quite due.
            self._alarm_at = max(scheduler.wake_at, world.now + 1e-6)
            world.at(self._alarm_at, self._ring, self._alarm_at)

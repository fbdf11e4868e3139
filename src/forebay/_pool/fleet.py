"""A pool's seat in a fleet: it tells the member what the pool needs, and holds the pool to its share."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from forebay._core import Failure, Reason, Scheduler, Slot, State, Ticket, current_outage
from forebay._fleet import Fleet
from forebay._fleet.member import Member
from forebay._fleet.records import Usage
from forebay._fleet.sharing import PROFILE_WEIGHTS
from forebay._pool.errands import using_last_room
from forebay._pool.threads import start_thread

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

_IN_USE_FOR = 0.25  # a socket that was released this recently is between two uses
_CHURNS_FOR = 5.0
_NESTS_FOR = 60.0
_REFUSED_FOR = 1.0
_SPARE = 2


class Seat:
    def __init__(self, engine: Engine, fleet: Fleet) -> None:
        self.fleet = fleet
        self.log = engine.log
        self._config = engine.config
        self._engine = weakref.ref(engine)  # a pool that is dropped after its event loop can never close
        self._member: Member | None = None
        # Guarded by the engine's lock:
        self._share = self._sockets = self._evictions = self._failures = 0
        self._unit = 1  # what a first socket costs, with its monitors
        self._is_hungry = False
        self._waiters: dict[int, Ticket] = {}  # by thread or task
        self._churned_at = self._nested_at = self._refused_at = -inf
        self._nesting = 0

    @property
    def outage(self) -> str | None:
        """Why the coordinator is out of reach, if it is. Takes no lock."""
        member = self._member
        return member.failure if member and not member.stake.in_touch else None

    def join(self) -> None:
        if self._member is None:
            member = Member(self.fleet, self)
            start_thread("forebay fleet", member.run)
            self._member = member

    def notice(self, scheduler: Scheduler, result: object) -> None:
        """Under the lock, after each change. Wakes the member if a slot is needed, or can be given back."""
        if isinstance(result, Ticket) and result.flow is not None:
            self._waiters[self._caller()] = result
            self._unit = max(self._unit, 1 + result.route.overhead)
            urgent = not self._is_hungry and result.flow.admitted > 0 and self._is_full(scheduler)
        else:
            has_given_back = self._sockets > max(self._share, scheduler.sockets)
            urgent = has_given_back or (not scheduler.slots and self.is_over())
        if urgent and self._member is not None:
            self._member.nudge()

    def shortage(self, scheduler: Scheduler) -> str | None:
        """Under the lock: why a request still waits, if the fleet is the cause."""
        if self._member is None or self._share >= scheduler.wanted or not self._is_full(scheduler):
            return None
        stake = self._member.stake
        limit = stake.summary.limit or self.fleet.max_connections
        share = f"this process has {self._share} of the fleet's {limit} connections"
        if failure := self.outage:
            return f"{share}, and can get no more while the fleet's coordinator is out of reach ({failure}),"
        if stake.summary.recovering:
            pause = f"{self.fleet._timing.grace:g} to {self.fleet._timing.recovery:g} s"
            return f"{share}, its coordinator is new or has restarted and gives holders {pause} to register,"
        if not stake.summary.limit:
            return f"{share}, the fleet's coordinator has yet to answer,"
        return f"{share}, other processes hold the rest" if self._share < limit else share

    # The rest is for the member's thread.

    def weight(self) -> float:
        return self.fleet.weight or PROFILE_WEIGHTS[self._config.settings.profile]

    def is_over(self) -> bool:
        if (engine := self._engine()) is None:
            return True
        with engine.lock:
            return engine.ended and engine not in using_last_room

    def allow(self, sockets: int) -> None:
        if (engine := self._engine()) is not None:
            with engine.lock:
                self._share = sockets
                self._enforce(engine.scheduler)
            self._follow_up(engine)

    def usage(self) -> Usage:
        if (engine := self._engine()) is None:
            return Usage()
        with engine.lock:
            self._enforce(engine.scheduler)
            usage = self._usage(engine, monotonic())
            self._sockets, self._is_hungry = usage.sockets, usage.demand > self._share
        self._follow_up(engine)
        return usage

    def _enforce(self, scheduler: Scheduler) -> None:
        registry, kept = scheduler.registry, self._kept(scheduler)
        for_tenants, allowance = max(0, self._share - kept), self._share
        if kept and registry.budget.sockets > for_tenants:
            # The room for central() goes last, since the leases that must end first may yet need it.
            allowance = max(allowance, min(int(registry.allowance.limit), registry.budget.sockets + kept))
        wanted = allowance, max(kept, allowance - for_tenants)
        if wanted != (registry.allowance.limit, registry.kept):
            scheduler.allow(allowance, monotonic(), kept=wanted[1])

    def _follow_up(self, engine: Engine) -> None:
        """Waking and jobs belong on the pool's event loop, which may be busy or may have stopped."""
        scheduler = engine.scheduler
        has_work = scheduler.woken or scheduler.jobs or scheduler.wake_at < engine.alarm_at
        if has_work and self._catch_up not in list(engine.deferred):
            engine.administer(self._catch_up)

    def _catch_up(self) -> None:
        if (engine := self._engine()) is not None:
            engine.apply(lambda *_: None)

    def _usage(self, engine: Engine, now: float) -> Usage:
        scheduler = engine.scheduler
        budget, kept, slots = scheduler.limits.budget, self._kept(scheduler), scheduler.slots
        to_go_on = self._needed_to_go_on(scheduler, now)
        depth = self._nesting if now - self._nested_at < _NESTS_FOR else 0
        least = min(budget, kept + max(self._unit, depth, to_go_on))
        stalled = bool(to_go_on) and self._is_full(scheduler)

        demand = scheduler.wanted
        resting = [slot for slot in scheduler.idle if now - slot.idle_since < _IN_USE_FOR]
        demand += _room_for(resting, 0 if demand else kept)
        if scheduler.queue.size:  # a broken socket may take long to close
            demand += sum(slot.state is State.CLOSING and slot.reason is Reason.BROKEN for slot in slots)
        demand = demand and max(demand, least)

        warm = max(
            demand, _room_for(slots, kept), scheduler.limits.min_idle and scheduler.limits.min_idle + kept
        )
        if engine.counters.evictions != self._evictions and scheduler.queue.size + len(resting):
            self._churned_at = now
        self._evictions = engine.counters.evictions
        if now - self._churned_at < _CHURNS_FOR:
            warm += self._unit
        most = max(least, warm + max(_SPARE, warm // 2))
        if engine.closed:
            warm = most = scheduler.sockets and scheduler.sockets + 1  # for stopping a statement on MySQL

        sockets = scheduler.sockets + (engine in using_last_room)
        if scheduler.registry.allowance.limit > self._share:
            sockets = max(sockets, int(scheduler.registry.allowance.limit))
        demand, warm, most = (min(wish, budget) for wish in (demand, warm, most))
        opening = sum(slot.state is State.OPENING for slot in slots)
        return Usage(sockets, least, demand, warm, most, stalled, self._is_refused(engine, now), opening)

    def _is_refused(self, engine: Engine, now: float) -> bool:
        if engine.counters.connect_failures != self._failures:
            self._failures = engine.counters.connect_failures
            outages = (current_outage(end, now) for end in engine.scheduler.registry.endpoints.values())
            if any(outage and outage.failure in (Failure.SERVER_FULL, Failure.BUSY) for outage in outages):
                self._refused_at = now
        return now - self._refused_at < _REFUSED_FOR

    def _needed_to_go_on(self, scheduler: Scheduler, now: float) -> int:
        """The room that tenants need if each lease is held by a caller that waits for another, or else 0."""
        waiters = self._waiters = {
            caller: ticket for caller, ticket in self._waiters.items() if ticket.outcome is None
        }
        lent = [s for s in scheduler.slots if s.state is State.LENT and not s.endpoint.route.central]
        if not lent or not all(slot.payload.site and slot.payload.holder in waiters for slot in lent):
            return 0
        nesting = Counter(s.payload.holder for s in lent if not waiters[s.payload.holder].route.central)
        if not nesting:
            return 0  # central() has its own room
        # From now on the pool takes its turns with enough for one such caller.
        self._nesting, self._nested_at = (max(nesting.values()) + 1) * self._unit, now
        return _room_for(lent, 0) + self._unit

    def _kept(self, scheduler: Scheduler) -> int:
        central = self._config.source.central_route
        return 1 + central.overhead if central and scheduler.limits.central else 0

    def _is_full(self, scheduler: Scheduler) -> bool:
        allowance, budget = scheduler.registry.allowance, scheduler.registry.budget
        room = min(allowance.limit - allowance.planned, self._share - self._kept(scheduler) - budget.planned)
        return room < self._unit

    def _caller(self) -> int:
        """As a lease names its holder."""
        return id(asyncio.current_task()) if self._config.asynchronous else threading.get_ident()


def _room_for(slots: Iterable[Slot], kept: int) -> int:
    """The share that these sockets take, with their monitors and the room that tenants leave to central()."""
    room: Counter[bool] = Counter()
    for endpoint, count in Counter(slot.endpoint for slot in slots).items():
        room[endpoint.route.central] += count + endpoint.route.overhead
    return room[False] + max(room[True], kept if room[False] else 0)

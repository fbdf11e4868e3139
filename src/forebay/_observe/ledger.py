"""One pool's record of its own use.

A checkout adds to the current tick and does no more. The janitor folds finished ticks into periods.
A reader takes no lock and changes nothing, so it works from any thread, whatever else is stuck.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from forebay._core import Route
from forebay._observe.distinct import Distinct
from forebay._observe.report import Counts, Holder, Outage, Period, ServerUse, combine
from forebay._observe.sites import Site
from forebay._observe.stats import Counters, SiteStats
from forebay._observe.ticks import (
    NOT_QUEUEING,
    TICK,
    Served,
    Tally,
    Tick,
    Wait,
    outlasted,
    summarize,
    tenant_of,
    waited,
)

WINDOW, LONGEST_WINDOW = 30.0, 60.0

_BACKLOG = 30  # ticks. Beyond it the janitor is stuck, and a checkout folds them.
_TENANTS_EXACT, _TENANTS_OF_A_SITE, _SITES_FOLLOWED = 4096, 256, 128
_LONGEST_ACTIVITY = 3600.0  # how long a tenant counts as active where there is no idle_timeout
_FORGET_EVERY = 10.0
_LONGEST_FLUSH = 0.1
_REPLACED_WITHIN = 2.0
_read_counters = attrgetter(*(field.name for field in fields(Counts)))

#: Each is called with a pool's name, "wait", "hold" or "connect", and durations, from the pool's janitor.
taps: list[Callable[[str, str, Sequence[float]], None]] = []


class Queue(Protocol):
    @property
    def waiting(self) -> int: ...


class Failing(NamedTuple):
    outage: Outage
    server: Hashable
    since: float
    last: float


class _Strain(NamedTuple):
    lasts: bool = False  # the latest tick was strained
    until: float = -inf  # when requests last queued


class _Folded(NamedTuple):
    """Replaced whole, so that a reader sees each tick exactly once."""

    first: Tick  # the oldest that is not in here
    total: Period
    periods: tuple[tuple[float, Period, Period], ...]  # when it ended, all of it, and its strained part
    sites: dict[str, SiteStats]
    strain: _Strain


class Reading(NamedTuple):
    total: Period
    recent: Period
    strained: Period
    active_tenants: int
    active_endpoints: int


class Ledger:
    def __init__(self, name: str, counters: Counters, now: float, lock: Any = None) -> None:
        self.name = name
        self.lock: Any = lock or threading.RLock()  # the engine's
        self.active_for = _LONGEST_ACTIVITY
        self.waiting: dict[Wait, None] = {}
        self.gates: WeakSet[Queue] = WeakSet()
        self.look_at = 0.0  # when holders are next worth looking at
        self.grew_at = self.replaced_at = -inf  # when a connection was last added, and last replaced
        self.survey_at: dict[Hashable, float] = {}  # when each server was last asked about its use
        self.servers: dict[Hashable, tuple[float, ServerUse]] = {}
        self.failing: dict[Hashable, Failing] = {}  # by endpoint
        self._counters = counters
        # Guarded by the engine's lock:
        self.tick = Tick(0, now, _read_counters(counters), 0)
        self.cut_at = now + TICK
        # Written only while folding:
        self._folding = threading.Lock()
        self._folded = _Folded(self.tick, Period(), (), {}, _Strain())
        self._tenants, self._endpoints = Distinct(_TENANTS_EXACT), Distinct(_TENANTS_EXACT)
        self._tenants_of: dict[str, Distinct] = {}
        self._forget_at = now + _FORGET_EVERY
        self._untapped: deque[Tick] = deque(maxlen=10 * _BACKLOG)

    # Writing

    def tally(self, site: Site, route: Route, background: bool) -> Tally:
        """Under the engine's lock."""
        tally = Tally(site, route, background)
        self.tick.tallies.append(tally)
        site.tallies[route] = tally
        return tally

    def served(self, site: Site, route: str | None) -> Served:
        served = site.routes[route] = Served(site, route)
        self.tick.served.append(served)
        return served

    def cut(self, now: float) -> None:
        """Under the engine's lock: begin the next tick."""
        tick = self.tick
        records: list[Tally | Served | Wait] = [*tick.tallies, *tick.served, *tick.waits]
        for record in records:
            if (site := record.site) is not None:
                site.begin_tick()
        tick.strained = tick.strained or self._is_strained(now)
        waiting = len(self.waiting) + self.waiting_at_gate()
        tick.next = self.tick = Tick(tick.serial + 1, now, _read_counters(self._counters), waiting, waiting)
        self.cut_at = now + TICK
        if tick.serial - self._folded.first.serial > _BACKLOG:
            self.fold(now)

    def end_wait(self, wait: Wait) -> None:
        tick = self.tick
        tick.waits.append(wait)
        if wait.cause not in NOT_QUEUEING and wait.delayed:
            tick.strained = True

    def is_growing(self, now: float) -> bool:
        """Whether a connect now adds to the pool, as opposed to replacing something."""
        return now - self.replaced_at > _REPLACED_WITHIN

    def note_depth(self, waiting: int) -> None:
        if waiting > self.tick.peak_waiting:
            self.tick.peak_waiting = waiting

    def fold(self, now: float) -> None:
        if self._folding.locked():  # by another thread, or by the one that a finalizer has interrupted
            return
        with self._folding:
            folded = self._folded
            *ticks, current = self._unfolded(folded)
            if not ticks:
                return
            whole, strained, strain = self._summarize(ticks, folded.strain, now)
            periods = [entry for entry in folded.periods if entry[0] > now - LONGEST_WINDOW]
            if periods and int(periods[-1][0]) == int(current.start):  # one a second is enough
                _, earlier, earlier_strained = periods.pop()
                periods.append(
                    (current.start, combine([earlier, whole]), combine([earlier_strained, strained]))
                )
            else:
                periods.append((current.start, whole, strained))
            self._note_visits(ticks, now)
            total = combine([folded.total, _totals(whole)])
            sites = _site_totals(folded.sites, ticks)
            self._folded = _Folded(current, total, tuple(periods), sites, strain)
            if taps:
                self._untapped.extend(ticks)

    def flush(self, *, whole: bool = True) -> None:
        """Fold, and feed the taps. `whole` ends the current tick early. Safe from any thread."""
        lock, due = self.lock, whole or monotonic() >= self.cut_at
        if due and not lock._is_owned() and lock.acquire(timeout=_LONGEST_FLUSH):
            try:
                self.cut(monotonic())
            finally:
                lock.release()
        self.fold(monotonic())
        self._feed_taps()

    def _feed_taps(self) -> None:
        """A brief hold is given as the mean of its kind."""
        ticks = []
        with suppress(IndexError):  # another thread may be feeding too
            while True:
                ticks.append(self._untapped.popleft())
        tallies = [tally for tick in ticks for tally in tick.tallies]
        holds = [hold for tick in ticks for hold in tick.holds]
        if brief := sum(tally.brief for tally in tallies):
            holds += [max(0.0, sum(tally.held for tally in tallies) - sum(holds)) / brief] * brief
        waits = waited(wait for tick in ticks for wait in tick.waits)
        waits += [0.0] * sum(tally.brief + tally.longer - tally.had_waited for tally in tallies)
        connects = [seconds for tick in ticks for seconds in tick.connects]
        for kind, durations in (("wait", waits), ("hold", holds), ("connect", connects)):
            for tap in list(taps) if durations else ():
                tap(self.name, kind, durations)

    def _note_visits(self, ticks: list[Tick], now: float) -> None:
        for site, route, at in _visits(ticks):
            self._tenants.add(route.tenant, at)
            self._endpoints.add(route.endpoint, at)
            if site not in self._tenants_of and len(self._tenants_of) < _SITES_FOLLOWED:
                self._tenants_of[site] = Distinct(_TENANTS_OF_A_SITE)
            if (visited := self._tenants_of.get(site)) is not None:
                visited.add(route.tenant, at)
        if now >= self._forget_at:
            self._forget_at = now + _FORGET_EVERY
            self._tenants.forget(now - self.active_for)
            self._endpoints.forget(now - self.active_for)
            for visited in self._tenants_of.values():
                visited.forget(now - LONGEST_WINDOW)
            self._tenants_of = {site: visited for site, visited in self._tenants_of.items() if visited}

    def keep_tenants_for(self, idle_timeout: float | None) -> None:
        self.active_for = min(idle_timeout or inf, _LONGEST_ACTIVITY)

    # Reading

    def read(self, window: float, now: float) -> Reading:
        folded, since = self._folded, now - window
        ticks = self._unfolded(folded)
        fresh = [tick for tick in ticks if tick.next is None or tick.next.start > since]
        whole, strained, _ = self._summarize(fresh, folded.strain, now)
        older = summarize(ticks[: -len(fresh)], now, ())
        periods = [entry for entry in folded.periods if entry[0] > since]
        recent = combine([*(entry[1] for entry in periods), whole])
        visits = list(_visits(ticks))
        visited = defaultdict(list)
        for site, route, at in visits:
            if at >= since - TICK:
                visited[site].append(route.tenant)
        sites = tuple(
            replace(site, tenants=self._tenants_of.get(site.name, _NOBODY).count(since, visited[site.name]))
            for site in recent.sites
        )
        active_since = now - self.active_for
        routes = [route for _, route, at in visits if at >= active_since]
        return Reading(
            combine([folded.total, _totals(older), _totals(whole)]),
            replace(recent, sites=sites),
            combine([*(entry[2] for entry in periods), strained]),
            self._tenants.count(active_since, (route.tenant for route in routes)),
            self._endpoints.count(active_since, (route.endpoint for route in routes)),
        )

    def total(self, now: float) -> Period:
        folded = self._folded
        fresh = summarize(self._unfolded(folded), now, _read_counters(self._counters))
        return combine([folded.total, _totals(fresh)])

    def site_totals(self) -> list[SiteStats]:
        folded = self._folded
        return [site for site in _site_totals(folded.sites, self._unfolded(folded)).values() if site.leases]

    def waiting_at_gate(self) -> int:
        gates = [reference() for reference in self.gates.data.copy()]  # type: ignore[attr-defined]
        return sum(gate.waiting for gate in gates if gate is not None)

    def _is_strained(self, now: float) -> bool:
        """Whether somebody has been queueing for a whole tick."""
        return any(w.cause not in NOT_QUEUEING and now - w.started > TICK for w in self.waiting.copy())

    def _unfolded(self, folded: _Folded) -> list[Tick]:
        ticks = [folded.first]
        while (tick := ticks[-1].next) is not None:
            ticks.append(tick)
        return ticks

    def _summarize(self, ticks: list[Tick], strain: _Strain, now: float) -> tuple[Period, Period, _Strain]:
        calm: list[Tick] = []
        strained: list[Tick] = []
        late: list[Holder] = []
        spells, (was_strained, until) = 0, strain
        for tick in ticks:
            is_strained = tick.strained or (tick.next is None and self._is_strained(now))
            (strained if is_strained else calm).append(tick)
            spells += is_strained and not was_strained
            was_strained = is_strained
            if not is_strained:
                late += outlasted(tick, until)
            else:  # a tick in which nothing happens goes on after its queue has gone
                until = tick.next.start if tick.next and tick.next.waiting else tick.start + TICK
        counts = _read_counters(self._counters)
        part = replace(summarize(strained, now, counts), spells=spells)
        whole = combine([summarize(calm, now, counts), part])
        return whole, replace(part, outlasted=tuple(late)), _Strain(was_strained, until)


_NOBODY = Distinct(1)


def _totals(period: Period) -> Period:
    return Period(period.seconds, period.counts, period.wait, period.hold, period.connect, period.in_database)


def _visits(ticks: list[Tick]) -> Iterator[tuple[str, Route, float]]:
    """Those of the background lane are left out: they make the pool keep no socket."""
    for tick in ticks:
        at = tick.next.start if tick.next else tick.start + TICK
        for tally in tick.tallies:
            if not tally.background and tenant_of(tally.route):
                yield tally.site.name, tally.route, min(at, tick.start + TICK)


def _site_totals(before: dict[str, SiteStats], ticks: list[Tick]) -> dict[str, SiteStats]:
    tallies: defaultdict[str, list[Tally]] = defaultdict(list)
    waits: defaultdict[str, float] = defaultdict(float)
    for tick in ticks:
        for tally in tick.tallies:
            tallies[tally.site.name].append(tally)
        for wait in tick.waits:
            if wait.site is not None and wait.refusal is None:
                waits[wait.site.name] += wait.seconds + sum(wait.alike or ())
    totals = dict(before)
    for name in {*tallies, *waits}:
        old, new = totals.get(name) or SiteStats(name, 0, 0.0, 0.0, 0.0, 0.0), tallies[name]
        totals[name] = SiteStats(
            name,
            old.leases + sum(tally.brief + tally.longer for tally in new),
            old.waited + waits[name],
            old.held + sum(tally.held for tally in new),
            old.in_database + sum(tally.in_database for tally in new),
            max([old.longest_hold, *(max(t.longest, t.held / (t.brief + t.longer or 1)) for t in new)]),
        )
    return totals

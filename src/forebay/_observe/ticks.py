"""The raw record of about a tenth of a second, and how such records become a `Period`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from heapq import nlargest
from typing import Any

from forebay._core import Route
from forebay._observe.histogram import BOUNDS, Histogram
from forebay._observe.report import Counts, Holder, Period, Usage, Waits, top_usage
from forebay._observe.sites import Site

TICK = 0.1
BRIEF = BOUNDS[0]  # a hold this short is only counted
NOTICEABLE = 0.005  # a wait this long has delayed its request
# What can hold a request up without the pool being short of anything.
NOT_QUEUEING = frozenset({"connect", "outage", "lookup", "drain", "background"})
_NAMES_WEIGHED = 64  # the heaviest, of which a period keeps fewer


@dataclass(eq=False, slots=True)
class Tally:
    """The leases of one site and one route that ended in one tick."""

    site: Site
    route: Route
    background: bool
    brief: int = 0
    longer: int = 0
    had_waited: int = 0
    held: float = 0.0
    in_database: float = 0.0
    longest: float = 0.0


@dataclass(eq=False, slots=True)
class Wait:
    """A checkout that found no connection ready."""

    site: Site | None  # None at the gate
    owner: int  # a thread's ident or a task's id
    started: float
    tenant: str | None = None
    cause: str = "connect"
    seconds: float = 0.0
    refusal: str | None = None  # "timeout", "shed" or "unavailable"
    outer: Site | None = None  # of a lease that its owner holds meanwhile
    alike: list[float] | None = None  # the seconds of later waits that differ in nothing else

    @property
    def delayed(self) -> bool:
        return self.refusal is not None or self.seconds >= NOTICEABLE


@dataclass(eq=False, slots=True)
class Served:
    """The requests or tasks of one route that ended in one tick, and held longest at one site."""

    site: Site
    route: str | None
    requests: int = 0  # not the tasks
    leases: int = 0
    held: float = 0.0
    in_database: float = 0.0
    waited: float = 0.0
    longest: float = 0.0
    tenants: int = 0  # the most that one visited


@dataclass(eq=False, slots=True)
class Tick:
    serial: int
    start: float
    counts: tuple[int, ...]  # the pool's counters at its start
    waiting: int  # and the length of the queues
    peak_waiting: int = 0
    strained: bool = False
    next: Tick | None = None
    tallies: list[Tally] = field(default_factory=list)
    holds: list[float] = field(default_factory=list)  # all but the brief
    waits: list[Wait] = field(default_factory=list)
    connects: list[float] = field(default_factory=list)
    served: list[Served] = field(default_factory=list)
    sightings: list[Usage] = field(default_factory=list)  # more about a site


class _Accounts(defaultdict[str, "defaultdict[str, Any]"]):
    """The fields of a `Usage` for each name."""

    def __init__(self) -> None:
        super().__init__(lambda: defaultdict(int))

    def top(self, more: Iterable[Usage] = ()) -> tuple[Usage, ...]:
        names = sorted(self, key=lambda name: -self[name]["held"] - self[name]["waited"])[:_NAMES_WEIGHED]
        return top_usage([[Usage(name, **self[name]) for name in names], more])


def tenant_of(route: Route) -> str | None:
    return None if route.central else route.tenant or None


def summarize(ticks: Sequence[Tick], now: float, counts: tuple[int, ...]) -> Period:
    """Only reads. The last tick may still be growing, and then ends with `now` and `counts`."""
    if not ticks:
        return Period()
    tallies = [tally for tick in ticks for tally in tick.tallies]
    waits = [wait for tick in ticks for wait in tick.waits]
    sites, tenants = _Accounts(), _heaviest_tenants(tallies, waits)
    brief = unwaited = 0
    held = in_database = 0.0
    for tally in tallies:
        short, leases, slow = tally.brief, tally.brief + tally.longer, tally.had_waited
        brief, unwaited = brief + short, unwaited + leases - slow
        held, in_database = held + tally.held, in_database + tally.in_database
        site, tenant = sites[tally.site.name], tenants.get(tenant_of(tally.route) or "")
        for account in (site,) if tenant is None else (site, tenant):
            account["leases"] += leases
            account["held"] += tally.held
            account["in_database"] += tally.in_database
            account["background"] += leases * tally.background
            account["longest_hold"] = max(account["longest_hold"], tally.longest, tally.held / (leases or 1))
    causes = _add_waits(waits, sites, tenants)
    routes = _add_served([served for tick in ticks for served in tick.served], sites)
    hold = Histogram.of([hold for tick in ticks for hold in tick.holds], zeros=brief)
    ends = [(tick.next.start, tick.next.counts) if tick.next else (now, counts) for tick in ticks]
    changes = (map(int.__sub__, end, tick.counts) for tick, (_, end) in zip(ticks, ends, strict=True))
    return Period(
        seconds=sum(max(0.0, end - tick.start) for tick, (end, _) in zip(ticks, ends, strict=True)),
        counts=Counts(*map(sum, zip(*changes, strict=True))),
        wait=Histogram.of(waited(waits), zeros=unwaited),
        hold=replace(hold, sum=held, max=max(hold.max, held / (hold.count or 1))),
        connect=Histogram.of([seconds for tick in ticks for seconds in tick.connects]),
        in_database=in_database,
        sites=sites.top(sighting for tick in ticks for sighting in tick.sightings),
        routes=routes.top(),
        tenants=tenants.top(),
        waits=causes,
        peak_waiting=max(tick.peak_waiting for tick in ticks),
        surge=max(0, *(tick.peak_waiting - tick.waiting for tick in ticks)),
    )


def outlasted(tick: Tick, moment: float) -> Iterator[Holder]:
    """The long leases that ended in this tick and were already held at an earlier moment."""
    for tally in list(tick.tallies):
        if tally.held >= (longest := tally.longest) > max(TICK, tick.start - moment):
            in_database = longest * tally.in_database / tally.held
            holder = Holder(tally.site.name, longest, in_database, tenant=tenant_of(tally.route))
            yield from [holder] * min(tally.longer, round(tally.held / longest))


def waited(waits: Iterable[Wait]) -> list[float]:
    """The durations of those for a connection."""
    durations: list[float] = []
    for wait in waits:
        if wait.site is not None:
            durations.append(wait.seconds)
            durations += wait.alike or ()
    return durations


def _heaviest_tenants(tallies: list[Tally], waits: list[Wait]) -> _Accounts:
    """An empty account for each. One for every tenant would keep the garbage collector busy."""
    weights: defaultdict[str, float] = defaultdict(float)
    for tally in tallies:
        if tenant := tenant_of(tally.route):
            weights[tenant] += tally.held
    for wait in waits:
        if wait.tenant:
            weights[wait.tenant] += wait.seconds + sum(wait.alike or ())
    accounts = _Accounts()
    for tenant in nlargest(_NAMES_WEIGHED, weights, key=weights.__getitem__):
        accounts[tenant] = defaultdict(int)
    return accounts


def _add_waits(waits: list[Wait], sites: _Accounts, tenants: _Accounts) -> tuple[Waits, ...]:
    causes = _Accounts()
    for wait in waits:
        alike = wait.alike or ()
        seconds = wait.seconds + sum(alike)
        delays = [each for each in alike if each >= NOTICEABLE] + [wait.seconds] * wait.delayed
        delayed = len(delays)
        cause = causes[wait.cause]
        cause["count"] += 1 + len(alike)
        cause["seconds"] += seconds
        cause["delayed"] += delayed
        cause["delay"] += sum(delays)
        cause["timeouts"] += wait.refusal == "timeout"
        cause["shed"] += wait.refusal == "shed"
        for account in (wait.tenant and tenants.get(wait.tenant), wait.site and sites[wait.site.name]):
            if isinstance(account, dict):
                account["waited"] += seconds
                account["delayed"] += delayed * (wait.cause not in NOT_QUEUEING)
        if wait.site is not None and wait.outer is not None:
            sites[wait.outer.name]["nested"] += seconds
            sites[wait.outer.name]["inner_site"] = wait.site.name
    return tuple(Waits(name, **account) for name, account in causes.items())


def _add_served(ended: list[Served], sites: _Accounts) -> _Accounts:
    routes = _Accounts()
    pairs: defaultdict[tuple[str, str], float] = defaultdict(float)
    for served in ended:
        account = sites[served.site.name]
        account["requests"] += served.requests
        account["tenants_a_request"] = max(account["tenants_a_request"], served.tenants)
        if served.route is not None:
            pairs[served.site.name, served.route] += served.held
            account = routes[served.route]
            for name in ("requests", "leases", "held", "in_database", "waited"):
                account[name] += getattr(served, name)
            account["longest_hold"] = max(account["longest_hold"], served.longest)
            account["tenants_a_request"] = max(account["tenants_a_request"], served.tenants)
    for name, route in sorted(pairs, key=pairs.__getitem__):  # the heaviest comes last, and stays
        sites[name]["route"], routes[route]["site"] = route, name
    return routes

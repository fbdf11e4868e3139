"""Requests, stated or logged, dealt out to the processes that are simulated."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import accumulate, compress, pairwise
from math import exp, expm1, log, sqrt
from random import Random
from typing import NamedTuple

from forebay._plan.trace import Trace
from forebay._tenancy.replicas import replica_for

MOST_PROCESSES = 16
_STATED_REQUESTS, _MOST_STATED_REQUESTS = 24_000, 600_000
_MOST_HASHES = 300_000


class Layout(NamedTuple):
    replicas: int
    processes: int  # in each
    sticky: bool

    @property
    def groups(self) -> int:
        """Sets of processes within which a request may go anywhere."""
        return self.replicas if self.sticky else 1

    @property
    def group_size(self) -> int:
        return self.replicas * self.processes // self.groups


@dataclass(frozen=True)
class Stated:
    rate: float
    tenants: int
    skew: float
    hold: float
    hold_spread: float
    sweep_every: float | None


@dataclass(frozen=True)
class Workload:
    times: Sequence[float]
    tenants: Sequence[int]
    holds: Sequence[float]
    processes: Sequence[int]
    weights: list[float]  # how many real processes' requests each simulated one's stand for
    share: float  # of all requests, the part that is here
    active: float  # A, in the process where it is highest
    busiest: float  # the share of all requests that the busiest process gets
    warm_up: int = 0  # the first requests, which are not counted


def _groups_of(names: Sequence[str], loads: Sequence[float], layout: Layout, rng: Random) -> list[int]:
    """`replica_for` costs a hash for each replica, so the quietest of very many tenants are placed by lot."""
    if layout.groups == 1:
        return [0] * len(names)
    replicas = {f"replica-{number + 1}": number for number in range(layout.groups)}
    listed = list(replicas)
    groups = rng.choices(range(layout.groups), k=len(names))
    for tenant in nlargest(_MOST_HASHES // len(listed), range(len(names)), key=loads.__getitem__):
        groups[tenant] = replicas[replica_for(names[tenant], listed)]
    return groups


def _sample(
    groups: Sequence[int], loads: Sequence[float], layout: Layout
) -> tuple[list[int], list[float], list[float]]:
    """The group and weight of each simulated process, and each group's load for one of its processes.

    Processes are ranked by load and cut into strata. The middle one stands for each, but the busiest is
    a stratum by itself, since it breaks first.
    """
    each = [0.0] * layout.groups
    for group, load in zip(groups, loads, strict=True):
        each[group] += load / layout.group_size
    ranked = sorted(
        (group for group in range(layout.groups) if each[group]), key=each.__getitem__, reverse=True
    )
    size, total = layout.group_size, len(ranked) * layout.group_size
    strata = min(total, MOST_PROCESSES)
    if layout.groups > 1 and total > strata:
        cuts = [0, *(1 + (total - 1) * step // (strata - 1) for step in range(strata))]
    else:
        cuts = [total * step // strata for step in range(strata + 1)]
    before = [0.0, *accumulate(each[group] * size for group in ranked)]

    def load_before(process: int) -> float:
        whole, part = divmod(process, size)
        return before[whole] + (part and part * each[ranked[whole]])

    chosen = [ranked[(first + last) // 2 // size] for first, last in pairwise(cuts)]
    weights = [
        max(1.0, (load_before(last) - load_before(first)) / each[group]) if last - first > 1 else 1.0
        for (first, last), group in zip(pairwise(cuts), chosen, strict=True)
    ]
    return chosen, weights, each


def _members(chosen: Sequence[int]) -> dict[int, list[int]]:
    return {group: [process for process, own in enumerate(chosen) if own == group] for group in chosen}


def _deal(
    tenants: Sequence[int], groups: Sequence[int], chosen: Sequence[int], size: int, rng: Random
) -> "array[int]":
    """A process for each request, or -1 where it falls to one that is not simulated."""
    members, draw = _members(chosen), rng.random
    seats = {group: own + [-1] * (size - len(own)) for group, own in members.items()}
    nowhere = [-1] * size
    by_tenant = [seats.get(group, nowhere) for group in groups]
    return array("b", (by_tenant[tenant][int(draw() * size)] for tenant in tenants))


def from_stated(stated: Stated, layout: Layout, idle_timeout: float, capacity: float) -> Workload:
    """Poisson arrivals, Zipf tenants and log-normal holds."""
    rng = Random(0)
    loads = [rank**-stated.skew for rank in range(1, stated.tenants + 1)]
    whole = sum(loads)
    groups = _groups_of([f"t{number:04}" for number in range(stated.tenants)], loads, layout, rng)
    chosen, weights, each = _sample(groups, loads, layout)
    members = _members(chosen)
    here = [
        load * len(members.get(group, ())) / layout.group_size
        for group, load in zip(groups, loads, strict=True)
    ]
    share = sum(here) / whole
    rate = stated.rate * share

    # Long enough for several sweeps, and for each process to have filled its pool many times over.
    sweeps = 6 * rate * (stated.sweep_every or 0)
    count = int(
        min(
            _MOST_STATED_REQUESTS,
            max(_STATED_REQUESTS, len(chosen) * max(3000, 60 * min(capacity, stated.tenants)), sweeps),
        )
    )
    times = list(accumulate(rng.expovariate(rate) for _ in range(count)))
    tenants = rng.choices(range(stated.tenants), here, k=count)
    processes = [rng.choice(members[groups[tenant]]) for tenant in tenants]
    if stated.sweep_every:
        merged = sorted([*zip(times, tenants, processes, strict=True), *_sweeps(stated, times[-1])])
        times = [time for time, _, _ in merged]
        tenants = [tenant for _, tenant, _ in merged]
        processes = [process for _, _, process in merged]
    sigma = sqrt(log(1 + stated.hold_spread**2))
    holds = [stated.hold * exp(rng.gauss(-(sigma**2) / 2, sigma)) for _ in times]

    expected = [0.0] * layout.groups
    for group, load in zip(groups, loads, strict=True):
        expected[group] -= expm1(-stated.rate * load / whole / layout.group_size * idle_timeout)
    active = stated.tenants if stated.sweep_every else max(1.0, *expected)
    return Workload(
        times, tenants, holds, processes, weights, share, active, max(each) / whole, len(times) // 3
    )


def _sweeps(stated: Stated, until: float) -> list[tuple[float, int, int]]:
    """One process visits every tenant, one after another, wherever routing would send them."""
    assert stated.sweep_every
    visits: list[tuple[float, int, int]] = []
    step = min(stated.hold * 2, stated.sweep_every / stated.tenants)
    start = stated.sweep_every / 2
    while start < until and len(visits) < _MOST_STATED_REQUESTS:
        visits += [(start + tenant * step, tenant, 0) for tenant in range(stated.tenants)]
        start += stated.sweep_every
    return visits


def from_trace(trace: Trace, layout: Layout, idle_timeout: float) -> Workload:
    rng = Random(0)
    loads = [0] * len(trace.names)
    for tenant in trace.tenants:
        loads[tenant] += 1
    groups = _groups_of(trace.names, loads, layout, rng)
    chosen, weights, each = _sample(groups, loads, layout)
    times, tenants, holds = trace.times, trace.tenants, trace.holds
    processes = _deal(tenants, groups, chosen, layout.group_size, rng)
    if -1 in processes:
        here = bytes(process >= 0 for process in processes)
        if not any(here):  # a short log over very many processes
            here, processes[0] = b"\1", 0
        times, holds = (array("d", compress(column, here)) for column in (times, holds))
        tenants, processes = (array("i", compress(column, here)) for column in (tenants, processes))
    active = _most_active(times, tenants, processes, idle_timeout)
    whole = len(trace.times)
    return Workload(times, tenants, holds, processes, weights, len(times) / whole, active, max(each) / whole)


def _most_active(
    times: Sequence[float], tenants: Sequence[int], processes: Sequence[int], window: float
) -> int:
    """The most distinct tenants that one process served within any `window` seconds."""
    last_seen: list[dict[int, int]] = [{} for _ in range(MOST_PROCESSES)]
    most = oldest = 0
    for index, (time, tenant, process) in enumerate(zip(times, tenants, processes, strict=True)):
        while times[oldest] < time - window:
            seen = last_seen[processes[oldest]]
            if seen[tenants[oldest]] == oldest:
                del seen[tenants[oldest]]
            oldest += 1
        seen = last_seen[process]
        seen[tenant] = index
        if len(seen) > most:
            most = len(seen)
    return most


def busiest_second(times: Sequence[float]) -> tuple[int, int]:
    """The first request of the fullest whole second, and the one after its last."""
    best, first = (0, 0), 0
    while first < len(times):
        last = bisect_left(times, times[first] // 1 + 1, first + 1)
        if last - first > best[1] - best[0]:
            best = first, last
        first = last
    return best

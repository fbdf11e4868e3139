"""Runs a workload through pools in virtual time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from random import Random
from typing import Protocol

from forebay._plan.virtual import Costs, Tally, World
from forebay._plan.workload import Workload, busiest_second

ALWAYS_WHOLE = 50_000
_EFFORT = 550_000  # for one replay, in the units of `World.effort`
_STRETCHES = 24


class Pool(Protocol):
    tally: Tally

    def request(self, tenant: int, hold: float) -> None: ...


@dataclass(frozen=True)
class Setup:
    costs: Costs
    make_pool: Callable[[World, float], Pool]


@dataclass(frozen=True)
class Result:
    """Estimates for all processes and all counted requests."""

    requests: float
    connects: float
    failures: float
    waits: dict[str, float]
    simulated: int  # the requests that were really run


class Run:
    def __init__(self, setup: Setup, weights: Sequence[float]) -> None:
        self.world = World(setup.costs)
        self.pools = [setup.make_pool(self.world, weight) for weight in weights]
        self._weights = weights

    def count_afresh(self) -> list[tuple[Tally, float]]:
        for pool in self.pools:
            pool.tally = Tally()
        return [(pool.tally, weight) for pool, weight in zip(self.pools, self._weights, strict=True)]

    def play(self, load: Workload, first: int, last: int, until_effort: float = inf) -> int:
        """Go on from where the last request left off. Returns the first request that was not run."""
        world, pools, times = self.world, self.pools, load.times
        tenants, holds, processes = load.tenants, load.holds, load.processes
        shift = world.now - times[max(0, first - 1)]
        for index in range(first, last):
            world.run_until(times[index] + shift)
            pools[processes[index]].request(tenants[index], holds[index])
            if world.effort >= until_effort:
                return index + 1
        return last


def percentiles(tallies: Sequence[tuple[Tally, float]], shares: Iterable[float]) -> list[float]:
    waits = sorted(((wait, weight) for tally, weight in tallies for wait in tally.waits), reverse=True)
    requests = sum(tally.requests * weight for tally, weight in tallies)
    found = []
    for share in shares:
        above = requests * (1 - share) + 1e-6
        found.append(next((wait for wait, weight in waits if (above := above - weight) < 0), 0.0))
    return found


def _stretches(load: Workload) -> list[tuple[int, int]]:
    """Of uneven length, so that they keep step with no periodic job. The busiest second has its own."""
    first, last = load.warm_up, len(load.times)
    if last <= ALWAYS_WHOLE:
        return [(first, last)]
    rng = Random(0)
    inner = (
        first + int((step + rng.random() - 0.5) / _STRETCHES * (last - first))
        for step in range(1, _STRETCHES)
    )
    return list(
        pairwise(sorted({first, *inner, *(max(first, cut) for cut in busiest_second(load.times)), last}))
    )


def replay(setup: Setup, load: Workload) -> Result:
    """Each stretch of a long workload runs until its share of the effort is spent, and stands for its rest.

    Warm requests are cheap, so a workload with rare connects runs almost whole. One with many is cut the
    most, but gives many connects to count and soon forgets its past. Pools keep their state over a cut.
    """
    run, count = Run(setup, load.weights), len(load.times)
    world = run.world
    run.play(load, 0, load.warm_up, _EFFORT)
    spent_at = inf if count <= ALWAYS_WHOLE else world.effort + _EFFORT
    tallies: list[tuple[Tally, float]] = []
    simulated = 0
    for first, last in _stretches(load):
        allowance = max(
            _EFFORT / _STRETCHES / 2, (spent_at - world.effort) * (last - first) / (count - first)
        )
        # What follows a start or a cut is not typical, so it stands only for itself.
        tallies += run.count_afresh()
        settled = run.play(load, first, last, world.effort + allowance / 4)
        typical = run.count_afresh()
        reached = run.play(load, settled, last, world.effort + allowance * 3 / 4)
        stands_for = (last - settled) / max(1, reached - settled) or 1
        tallies += [(tally, weight * stands_for) for tally, weight in typical]
        simulated += reached - first
    world.run_until(inf)
    shares = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1.0}
    return Result(
        requests=sum(tally.requests * weight for tally, weight in tallies),
        connects=sum(tally.connects * weight for tally, weight in tallies),
        failures=sum(tally.failures * weight for tally, weight in tallies),
        waits=dict(zip(shares, percentiles(tallies, shares.values()), strict=True)),
        simulated=simulated,
    )

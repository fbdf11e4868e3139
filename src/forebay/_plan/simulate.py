"""Runs a workload through pools in virtual time: as it is, and at rising rates until it breaks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from math import inf, sqrt
from random import Random
from statistics import fmean
from typing import NamedTuple, Protocol

from forebay._plan.virtual import Costs, Tally, World
from forebay._plan.workload import Workload, busiest_second

ALWAYS_WHOLE = 50_000
_EFFORT = 700_000  # for one replay, in the units of `World.effort`
_STRETCHES = 24
_LATE_SHARE = 0.01
_TRIAL_REQUESTS = 3000, 12_000
_STEADY_SLOPE = 0.04  # waits that grow faster than this share of the time passing show a backlog
_PRECISION = 1.05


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


class Trial(NamedTuple):
    rate: float
    p99: float
    held: bool


class _Run:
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


def _percentiles(tallies: Sequence[tuple[Tally, float]], shares: Iterable[float]) -> list[float]:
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
    run, count = _Run(setup, load.weights), len(load.times)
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
        waits=dict(zip(shares, _percentiles(tallies, shares.values()), strict=True)),
        simulated=simulated,
    )


def _trial(setup: Setup, load: Workload, order: Sequence[int], rate: float, max_wait: float) -> Trial:
    """The workload's mix as Poisson arrivals, in four quarters of which the first warms the pools."""
    run, rng = _Run(setup, load.weights), Random(1)
    world, here = run.world, rate * load.share
    least, most = _TRIAL_REQUESTS
    quarter = int(min(most, max(least, 1000 * len(run.pools), here * 8 * max_wait))) // 4
    requests = cycle(order)
    quarters = []
    for part in range(4):
        quarters.append(run.count_afresh())
        pace = here if part else min(here, quarter / (40 * setup.costs.connect_time))
        for index in islice(requests, quarter):
            world.run_until(world.now + rng.expovariate(pace))
            run.pools[load.processes[index]].request(load.tenants[index], load.holds[index])
    # Arrivals go on uncounted while the last are served: an emptying queue would flatter them.
    run.count_afresh()
    for index in islice(requests, min(quarter // 2, int(here * max_wait))):
        world.run_until(world.now + rng.expovariate(here))
        run.pools[load.processes[index]].request(load.tenants[index], load.holds[index])
    world.run_until(inf)
    counted = [each for tallies in quarters[1:] for each in tallies]
    [p99] = _percentiles(counted, [1 - _LATE_SHARE])
    [early], [late] = (_percentiles(quarters[part], [0.95]) for part in (1, 3))
    grows = late - early > _STEADY_SLOPE * 2 * quarter / here
    return Trial(rate, p99, p99 <= max_wait and not grows and not any(tally.failures for tally, _ in counted))


def breaking_rate(setup: Setup, load: Workload, ceiling: float, max_wait: float) -> tuple[float, list[Trial]]:
    """The highest steady rate with no failure, no growing backlog and 99% of waits within `max_wait`.

    `ceiling` is a rate that cannot be passed. The result is 0 if even a thousandth of it fails.
    """
    count, most = len(load.times), 2 * _TRIAL_REQUESTS[1]
    first = max(0, min(busiest_second(load.times)[0] - most // 2, count - most))
    order = range(first, min(count, first + most))
    trials: list[Trial] = []
    held, failed, step = 0.0, ceiling, _PRECISION**4
    while failed > held * _PRECISION and failed > ceiling / 1000:
        rate = sqrt(held * failed) if held else failed / step
        step = min(4.0, step**2)
        trials.append(_trial(setup, load, order, rate, max_wait))
        held, failed = (rate, failed) if trials[-1].held else (held, rate)
    return held, sorted(trials)


def mean_hold(holds: Sequence[float]) -> float:
    return max(1e-6, fmean(holds))

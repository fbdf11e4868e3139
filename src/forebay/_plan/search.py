"""The search for the breaking rate: trials of a workload's mix as steady Poisson arrivals."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice
from math import inf, sqrt
from random import Random
from typing import NamedTuple

from forebay._plan.simulate import Run, Setup, percentiles
from forebay._plan.workload import Workload, busiest_second

_LATE_SHARE = 0.01
_STEADY_SLOPE = 0.04  # waits that grow faster than this share of the time passing show a backlog
_PRECISION = 1.05
_SHORTEST, _USUAL, _LONGEST = 3000, 8000, 48_000  # requests in a trial
_LENGTH_IN_WAITS = 4  # a shorter trial is a burst, which a pool can absorb at any rate
_EFFORT = 1_300_000  # in the units of `World.effort`
_LONG_WORKLOAD = 200_000  # has taken long enough to read and replay
_MOST_WARMED = 5000


class Trial(NamedTuple):
    rate: float
    p99: float
    held: bool


@dataclass
class Search:
    setup: Setup
    load: Workload
    max_wait: float
    slots: int  # of one process
    resident: int  # the tenants that one process keeps connected
    effort: int = 0

    def __post_init__(self) -> None:
        count, most = len(self.load.times), _LONGEST
        first = max(0, min(busiest_second(self.load.times)[0] - most // 2, count - most))
        self._mix = range(first, min(count, first + most))
        # From the whole workload: the mix's own would foretell the trial's rare tenants.
        step = count // _LONG_WORKLOAD + 1
        visits = Counter(zip(self.load.processes[::step], self.load.tenants[::step], strict=True))
        self._regulars = visits.most_common(min(_MOST_WARMED, self.resident * len(self.load.weights)))

    def breaking_rate(self, ceiling: float) -> tuple[float, list[Trial]]:
        """The highest rate with no failure, no growing backlog and 99% of waits within `max_wait`.

        `ceiling` is a rate that cannot be passed. The result is 0 if even a ten-thousandth of it fails.
        """
        trials: list[Trial] = []
        allowed = _EFFORT / 2 if len(self.load.times) > _LONG_WORKLOAD else _EFFORT
        held, failed, step = 0.0, ceiling, _PRECISION**4
        while failed > max(held * _PRECISION, ceiling / 10_000):
            if self.effort > allowed and failed < held * _PRECISION**4:
                return sqrt(held * failed), sorted(trials)
            rate = sqrt(held * failed) if held else failed / step
            step = min(4.0, step**3)
            trials.append(self._judge(rate))
            held, failed = (rate, failed) if trials[-1].held else (held, rate)
        return held, sorted(trials)

    def _judge(self, rate: float) -> Trial:
        """Lengthen the trial until it is long against its own waits. One that cannot be has not held."""
        here = rate * self.load.share
        count = min(_USUAL, max(_SHORTEST, 1000 * len(self.load.weights), here * 8 * self.max_wait))
        while True:
            trial = self._trial(rate, int(count) // 4)
            needed = here * trial.p99 * _LENGTH_IN_WAITS
            if needed <= count or trial.p99 > self.max_wait:
                return trial
            if needed > _LONGEST:
                return trial._replace(held=False)
            count = min(_LONGEST, needed * 1.3)

    def _warmed(self) -> Run:
        """Pools that have grown to their size, and then met their commonest tenants."""
        load, run = self.load, Run(self.setup, self.load.weights)
        world, connect_time = run.world, self.setup.costs.connect_time
        sockets = min(_MOST_WARMED, self.slots * len(run.pools))
        for index in islice(cycle(self._mix), sockets):
            run.pools[load.processes[index]].request(load.tenants[index], (sockets + 1) * connect_time)
            world.run_until(world.now + connect_time)
        world.run_until(inf)
        for (process, tenant), _ in reversed(self._regulars):
            run.pools[process].request(tenant, 0.0)
            world.run_until(world.now + 2 * connect_time)
        return run

    def _trial(self, rate: float, quarter: int) -> Trial:
        load, run, rng = self.load, self._warmed(), Random(1)
        world, here, requests = run.world, rate * load.share, cycle(self._mix)

        def offer(count: int) -> None:
            for index in islice(requests, count):
                world.run_until(world.now + rng.expovariate(here))
                run.pools[load.processes[index]].request(load.tenants[index], load.holds[index])

        offer(quarter)
        quarters = []
        for _ in range(3):
            quarters.append(run.count_afresh())
            offer(quarter)
            counted = [each for tallies in quarters for each in tallies]
            if percentiles(counted, [1 - 3 * _LATE_SHARE])[0] > self.max_wait:
                break  # no later quarter can make up for it
        else:
            # Arrivals go on uncounted while the last are served: an emptying queue would flatter them.
            run.count_afresh()
            offer(min(quarter // 2, int(here * self.max_wait)))
        world.run_until(inf)
        self.effort += world.effort
        [p99] = percentiles(counted, [1 - _LATE_SHARE])
        [early], [late] = (percentiles(quarters[part], [0.95]) for part in (0, -1))
        grows = late - early > _STEADY_SLOPE * 2 * quarter / here
        failed = any(tally.failures for tally, _ in counted)
        return Trial(rate, p99, p99 <= self.max_wait and not grows and not failed)

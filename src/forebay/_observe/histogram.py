"""Durations, counted in fixed buckets so that any two histograms can be added."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from operator import sub

#: Upper bounds in seconds, inclusive, from 0.1 ms to 750 s. They hold the usual bounds of metrics systems.
BOUNDS = tuple(
    float(f"{step}e{power}") for power in range(-4, 3) for step in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7.5)
)
BUCKETS = len(BOUNDS) + 1
_EMPTY = (0,) * BUCKETS


@dataclass(frozen=True, slots=True)
class Histogram:
    counts: tuple[int, ...] = _EMPTY  # not cumulative; the last has no upper bound
    sum: float = 0.0
    max: float = 0.0

    def __post_init__(self) -> None:
        if len(self.counts) != BUCKETS:
            raise ValueError(f"a histogram has {BUCKETS} buckets, not {len(self.counts)}")

    @classmethod
    def of(cls, durations: Iterable[float], zeros: int = 0) -> Histogram:
        values = sorted(durations)
        if not values:
            return cls((zeros, *_EMPTY[1:]))
        below = [-zeros, *(bisect_right(values, bound) for bound in BOUNDS), len(values)]
        return cls(tuple(map(sub, below[1:], below)), sum(values), values[-1])

    @classmethod
    def merge(cls, parts: Iterable[Histogram]) -> Histogram:
        used = [part for part in parts if any(part.counts)]
        if len(used) < 2:
            return used[0] if used else cls()
        counts = tuple(map(sum, zip(*(part.counts for part in used), strict=True)))
        return cls(counts, sum(part.sum for part in used), max(part.max for part in used))

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float:
        return self.sum / (self.count or 1)

    def up_to(self, bound: float) -> int:
        """How many took at most `bound`. Exact if that is one of BOUNDS."""
        return sum(self.counts[: bisect_left(BOUNDS, bound) + 1])

    def quantile(self, share: float) -> float:
        """Interpolated within a bucket. 0 if nothing was counted."""
        rank = share * self.count
        for index, count in enumerate(self.counts):
            if count and rank <= count:
                if not index:  # most of these are zeros, which interpolation would inflate
                    return min(self.mean, BOUNDS[0] * rank / count)
                low, high = BOUNDS[index - 1], min((*BOUNDS, self.max)[index], self.max)
                return low + (high - low) * rank / count
            rank -= count
        return 0.0

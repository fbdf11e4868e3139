"""Synthetic traffic and its statistics, for the demo and the benchmarks."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence


def tenant_names(count: int) -> list[str]:
    return [f"t{number:04}" for number in range(count)]


def zipf(tenants: Sequence[str], rng: random.Random, exponent: float = 1.0) -> Iterator[str]:
    """Endless picks, the tenant of rank k weighted k ** -exponent. Exponent 0 is uniform."""
    weights = list(itertools.accumulate(k**-exponent for k in range(1, len(tenants) + 1)))
    while True:
        yield from rng.choices(tenants, cum_weights=weights, k=64)


def percentile(values: Sequence[float], share: float) -> float:
    """The nearest-rank percentile, or NaN without values."""
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else math.nan

"""This process's counters and histograms as whole numbers, in the form that a service's book adds up."""

from dataclasses import asdict

from forebay._observe import live

Counts = dict[str, dict[str, int]]  # by pool, then by what is counted

#: The upper bounds that the exporters use, in seconds. Each is one of the pool's own, so counts are exact.
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)
TIMINGS = ("wait", "hold", "connect")
MICROSECONDS = 1_000_000

_MOST_POOLS = 100


def label(pool: str, known: list[str]) -> str:
    """The first pools to be seen are added to `known` and keep their names. The rest share one."""
    if pool not in known and len(known) < _MOST_POOLS:
        known.append(pool)
    return pool if pool in known else live.OTHER_POOLS


def counts() -> Counts:
    found = {}
    for name, total in live.totals().items():
        found[name] = numbers = asdict(total.counts)
        for timing in TIMINGS:
            histogram = getattr(total, timing)
            numbers |= {f"{timing} {bound}": histogram.up_to(bound) for bound in BOUNDS}
            numbers[f"{timing} count"] = histogram.count
            numbers[f"{timing} sum"] = round(histogram.sum * MICROSECONDS)
    return found

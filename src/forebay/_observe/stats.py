"""Snapshots of a pool. Times are in seconds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from forebay._errors import Holders
from forebay._observe.histogram import Histogram
from forebay._observe.regime import Regime

_SITES_DESCRIBED = 3


@dataclass(frozen=True, slots=True)
class LeaseStats:
    """A lease that is held now."""

    site: str
    tenant: str | None
    lane: str | None
    waited: float
    held: float
    in_database: float


@dataclass(frozen=True, slots=True)
class SiteStats:
    """Totals of the finished leases from one call site."""

    site: str
    leases: int
    waited: float
    held: float
    in_database: float
    longest_hold: float


@dataclass(frozen=True, slots=True)
class Percentiles:
    p50: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, histogram: Histogram) -> Self:
        return cls(histogram.quantile(0.5), histogram.quantile(0.95), histogram.quantile(0.99), histogram.max)


@dataclass(slots=True)
class Counters:
    connects: int = 0
    connect_failures: int = 0
    evictions: int = 0
    timeouts: int = 0
    shed: int = 0
    abandoned: int = 0
    gate_shed: int = 0
    server_refusals: int = 0
    discarded: int = 0


@dataclass(frozen=True, slots=True)
class Stats:
    max_connections: int
    open: int  # in_use + idle
    in_use: int
    idle: int
    opening: int
    closing: int
    waiting: int
    live_tenants: int
    tenant_cap: int
    tenants_remembered: int
    connects: int
    connect_failures: int
    evictions: int
    timeouts: int
    shed: int
    abandoned: int
    gate_shed: int
    server_refusals: int
    discarded: int
    leases: tuple[LeaseStats, ...]  # longest held first
    sites: tuple[SiteStats, ...]  # most time held first
    # Over the last 30 s:
    wait: Percentiles
    hold: Percentiles
    longest_hold: float  # leases that are still held count too
    ceiling: float | None  # N / T: the most leases a second at the mean hold
    active_tenants: int  # A: those served within idle_timeout
    regime: Regime


def by_site(leases: Iterable[LeaseStats]) -> tuple[Holders, ...]:
    groups: dict[str, list[LeaseStats]] = defaultdict(list)
    for lease in leases:
        groups[lease.site].append(lease)
    holders = (
        Holders(site, len(group), fmean(x.held for x in group), fmean(x.in_database for x in group))
        for site, group in groups.items()
    )
    return tuple(sorted(holders, key=lambda holder: (-holder.count, -holder.held)))


def describe(holders: tuple[Holders, ...]) -> str:
    return "".join(
        f"\n{holder.count} {'is' if holder.count == 1 else 'are'} held by {holder.site} "
        f"for {duration(holder.held)}{' on average' * (holder.count > 1)}, "
        f"{duration(holder.in_database)} of it in the database."
        for holder in holders[:_SITES_DESCRIBED]
    )


def duration(seconds: float) -> str:
    if 0.00005 <= seconds < 0.00095:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.0f} ms"

"""What one pool in one process knows about itself, in the form that other processes get.

Times are in seconds. A number's field says how `merge` combines it: by sum, unless it is marked otherwise.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import cache
from operator import attrgetter
from statistics import mode
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from forebay._observe.histogram import Histogram
from forebay._observe.regime import Regime, regime

T = TypeVar("T")

VERSION = 1
TOP = 32  # how many sites, routes, tenants and endpoints a report names
_HOLDERS_KEPT, _OUTLASTED_KEPT = 1000, 200


def _by(rule: Callable[[Sequence[Any]], Any], default: Any) -> Any:
    return field(default=default, metadata={"merge": rule})


def _first(values: Sequence[T]) -> T:
    return next(filter(None, values), values[0])


def commonest(values: Iterable[str | None]) -> str | None:
    given = list(filter(None, values))
    return mode(given) if given else None


def combine(parts: Sequence[T]) -> T:
    """One record from several of a kind, field by field."""
    if len(parts) == 1:
        return parts[0]
    kind = type(parts[0])
    read, rules = _rules(kind)  # type: ignore[arg-type]
    return kind(
        *(rule(column) for rule, column in zip(rules, zip(*map(read, parts), strict=True), strict=True))
    )


@cache
def _rules(kind: type) -> tuple[Callable[[Any], Any], list[Callable[[Any], Any]]]:
    return attrgetter(*(f.name for f in fields(kind))), [f.metadata.get("merge", sum) for f in fields(kind)]


def _by_name(weight: Callable[[Any], float]) -> Callable[[Iterable[Iterable[Any]]], tuple[Any, ...]]:
    def rule(lists: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
        groups = defaultdict(list)
        for records in lists:
            for record in records:
                groups[record.name].append(record)
        merged = (combine(sorted(group, key=weight, reverse=True)) for group in groups.values())
        return tuple(sorted(merged, key=weight, reverse=True)[:TOP])

    return rule


@dataclass(frozen=True, slots=True)
class Usage:
    """The finished leases, and the waits, of one call site, route or tenant."""

    name: str = _by(_first, "")
    leases: int = 0
    held: float = 0.0
    in_database: float = 0.0
    waited: float = 0.0
    longest_hold: float = _by(max, 0.0)
    delayed: int = 0  # requests that waited noticeably, or in vain
    nested: float = 0.0  # of `held`, the time spent waiting for a second connection
    background: int = 0  # of `leases`, those in the background lane
    requests: int = 0  # web requests or tasks whose longest hold it was
    tenants: int = _by(max, 0)  # the distinct tenants of a site, or the most that one request visited
    tenants_a_request: int = _by(max, 0)
    site: str | None = _by(_first, None)  # where a route holds longest
    route: str | None = _by(_first, None)  # the route that holds longest at a site
    line: str | None = _by(commonest, None)  # where a site's holders were seen outside the database
    inner_site: str | None = _by(_first, None)  # where they asked for a second connection
    abandoned: int = 0
    idle_transactions: int = 0  # sightings, a second apart, of a transaction that did nothing


top_usage = _by_name(lambda usage: usage.held + usage.waited + usage.abandoned + usage.idle_transactions)


@dataclass(frozen=True, slots=True)
class Waits:
    """The requests that one thing held up."""

    name: str = _by(_first, "")  # a setting such as max_connections, or "connect", or "gate"
    count: int = 0
    seconds: float = 0.0
    delayed: int = 0
    delay: float = 0.0  # of `seconds`, the part of those delayed
    timeouts: int = 0
    shed: int = 0


@dataclass(frozen=True, slots=True)
class Counts:
    connects: int = 0
    connect_failures: int = 0
    evictions: int = 0
    timeouts: int = 0
    shed: int = 0
    abandoned: int = 0
    gate_shed: int = 0  # refused by the middleware, before they reached the pool
    server_refusals: int = 0  # connects that failed for too many connections
    discarded: int = 0  # connections closed as broken, or past max_lifetime


@dataclass(frozen=True, slots=True)
class Holder:
    """A lease that is held now."""

    site: str
    held: float
    in_database: float = 0.0
    waited: float = 0.0
    quiet: float = 0.0  # since its last statement ended; 0 during one
    line: str | None = None  # where its thread or task is now
    route: str | None = None
    tenant: str | None = None
    lane: str | None = None
    pid: int = 0
    owner: int = 0  # equal for the leases of one thread or task
    in_transaction: bool = False
    waits_at: str | None = None  # the site at which its owner waits for another connection
    waits_for: float = 0.0
    # What will release it. "request": its request or task is running. "block": the `with` that took it is.
    # "suspended": that `with` is in a paused generator. "function": the function that took it is running.
    # "moved on": none of those, though its thread or task lives. "ended": that has ended, or its request has.
    standing: str = "block"


def _joined(lists: Sequence[Sequence[T]]) -> tuple[T, ...]:
    return tuple(item for items in lists for item in items)


def longest_held(lists: Sequence[Sequence[Holder]]) -> tuple[Holder, ...]:
    return tuple(sorted(_joined(lists), key=lambda holder: -holder.held)[:_HOLDERS_KEPT])


@dataclass(frozen=True, slots=True)
class Period:
    """What happened in some stretch of time."""

    seconds: float = 0.0  # summed over processes, so a count divided by it is a rate for one process
    counts: Counts = _by(combine, Counts())  # noqa: RUF009
    wait: Histogram = _by(Histogram.merge, Histogram())  # noqa: RUF009
    hold: Histogram = _by(Histogram.merge, Histogram())  # noqa: RUF009
    connect: Histogram = _by(Histogram.merge, Histogram())  # noqa: RUF009
    in_database: float = 0.0
    sites: tuple[Usage, ...] = _by(top_usage, ())
    routes: tuple[Usage, ...] = _by(top_usage, ())
    tenants: tuple[Usage, ...] = _by(top_usage, ())
    waits: tuple[Waits, ...] = _by(_by_name(attrgetter("seconds")), ())
    peak_waiting: int = _by(max, 0)
    surge: int = _by(max, 0)  # the most that the queue grew in a tenth of a second
    spells: int = 0  # how often waiting began after a calm
    # Of a strained period: long leases that were held in it but ended later, so are in no figure above.
    outlasted: tuple[Holder, ...] = _by(lambda lists: longest_held(lists)[:_OUTLASTED_KEPT], ())


@dataclass(frozen=True, slots=True)
class Outage:
    """An endpoint whose connects have failed since the last one that worked."""

    name: str = _by(_first, "")  # server and database
    tenant: str | None = _by(_first, None)
    reason: str = _by(_first, "")
    failures: int = 0
    seconds: float = _by(max, 0.0)


@dataclass(frozen=True, slots=True)
class ServerUse:
    """What a server said about its connections, from all clients."""

    name: str = _by(_first, "")
    limit: int = _by(max, 0)  # less reserved slots
    used: int = _by(max, 0)


@dataclass(frozen=True, slots=True)
class Cap:
    name: str = _by(_first, "")  # a setting of the proxy, such as pool_size
    size: int = _by(max, 0)


largest_caps = _by_name(attrgetter("size"))


@dataclass(frozen=True, slots=True)
class Limits:
    """Of one process, also in a merged report."""

    max_connections: int = _by(max, 0)
    capacity: int = _by(max, 0)  # leases at once: the budget, less the central part and MongoDB's monitors
    central_connections: int = _by(max, 0)
    tenant_cap: int = _by(max, 0)
    max_per_server: int = _by(max, 0)  # 0 is none
    fleet: int = _by(max, 0)  # its max_connections; 0 outside one
    groups: tuple[Cap, ...] = _by(largest_caps, ())  # those that are full
    background_lane: int = _by(max, 0)
    min_idle: int = _by(max, 0)
    max_waiting: int = _by(max, 0)
    acquire_timeout: float = _by(max, 0.0)
    idle_in_transaction_timeout: float = _by(max, 0.0)


@dataclass(frozen=True, slots=True)
class Gauges:
    in_use: int = 0
    idle: int = 0
    opening: int = 0
    closing: int = 0
    waiting: int = 0
    waiting_at_gate: int = 0
    live_tenants: int = _by(max, 0)
    active_tenants: int = _by(max, 0)  # A: those that one process has served within idle_timeout
    active_endpoints: int = _by(max, 0)  # the same, counting tenants that can share a socket as one


@dataclass(frozen=True, slots=True)
class Report:
    name: str = _by(_first, "")
    pids: tuple[int, ...] = _by(lambda lists: tuple(sorted(set(_joined(lists)))), ())
    program: str = _by(_first, "")
    server: str = _by(_first, "")  # "postgresql://db:5432"; empty if a lookup chooses it
    pools: int = 1  # how many reports were merged into this one
    at: float = _by(max, 0.0)  # Unix time
    window: float = _by(max, 0.0)  # how far `recent` reaches back
    limits: Limits = _by(combine, Limits())  # noqa: RUF009
    budget: int = 0  # max_connections, summed
    gauges: Gauges = _by(combine, Gauges())  # noqa: RUF009
    total: Period = _by(combine, Period())  # since the start: counts and histograms only  # noqa: RUF009
    recent: Period = _by(combine, Period())  # noqa: RUF009
    strained: Period = _by(combine, Period())  # the part of `recent` when requests waited  # noqa: RUF009
    queued: Period = _by(combine, Period())  # the waits that have not ended yet  # noqa: RUF009
    holders: tuple[Holder, ...] = _by(longest_held, ())
    outages: tuple[Outage, ...] = _by(_by_name(attrgetter("failures")), ())
    servers: tuple[ServerUse, ...] = _by(_by_name(lambda server: server.used - server.limit), ())
    fleet_outage: str | None = _by(_first, None)  # why its coordinator is out of reach
    built_at: str | None = _by(_first, None)  # the line that built the pool
    rebuilds: int = _by(max, 0)  # pools like it that the same line built in the window, and hardly used

    @property
    def regime(self) -> Regime:
        return regime(self.gauges.active_endpoints, self.limits.capacity)

    def to_json(self) -> dict[str, Any]:
        """For `json.dumps`."""
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, data: object) -> Report:
        """From `json.loads`. Raises ValueError for another version or shape."""
        version = data.get("version") if isinstance(data, Mapping) else None
        if version != VERSION:
            raise ValueError(f"the report's version is {version!r}, and this forebay reads {VERSION}")
        report: Report = _load(cls, data, "report")
        return report


def merge(reports: Iterable[Report]) -> list[Report]:
    """One report for each pool name and server, across the processes that have such a pool."""
    groups = defaultdict(list)
    for report in reports:
        groups[report.name, report.server].append(report)
    return [combine(groups[key]) for key in sorted(groups)]


_hints = cache(get_type_hints)


def _load(kind: Any, value: Any, where: str) -> Any:
    if isinstance(kind, UnionType):
        return (
            None
            if value is None
            else _load(next(k for k in get_args(kind) if k is not NoneType), value, where)
        )
    if get_origin(kind) is tuple and isinstance(value, list | tuple):
        item = get_args(kind)[0]
        return tuple(_load(item, each, where) for each in value)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, Mapping):
        hints = _hints(kind)
        return kind(**{name: _load(hint, value.get(name), f"{where}.{name}") for name, hint in hints.items()})
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{where} cannot be a {type(value).__name__}")

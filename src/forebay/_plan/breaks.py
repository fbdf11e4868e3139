"""Where the peak passes the server's limit, and which setting moves that.

The peak never falls as a count or a size rises, so every answer is a bisection over the real sum.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

from forebay._plan.demand import demand, overflow, pool_size, sockets
from forebay._plan.libraries import FOREBAY, WINDOW
from forebay._plan.model import MOST_REPLICAS, Fleet, Plan, Service
from forebay._plan.values import LARGEST

Change = Callable[[int], Plan]


@dataclass(frozen=True)
class Lever:
    """A setting, and the same plan at other values of it."""

    owner: str
    setting: str
    value: float
    least: int
    change: Change
    most: int = LARGEST


@dataclass(frozen=True)
class Move:
    owner: str
    setting: str
    value: float
    to: int
    breaks_at: int | None


@dataclass(frozen=True)
class Break:
    """`at` is the first count that does not fit. None means that no count is too many."""

    of: str  # "tenants" or "replicas"
    service: str | None
    at: int | None
    moved_by: Move | None


@dataclass(frozen=True)
class Room:
    """The largest value of one setting with which the plan fits, all else equal."""

    owner: str
    setting: str
    value: float
    can_fit: bool
    fits_up_to: float | None


def fits(plan: Plan) -> bool:
    return demand(plan).peak <= plan.database.usable


def _first_failure(change: Change, least: int, most: int) -> int | None:
    if fits(change(most)):
        return None
    return least + bisect_left(range(least, most), True, key=lambda value: not fits(change(value)))


def _changed(plan: Plan, table: str, entry: Any, key: str, value: int) -> Plan:
    entries: Any = tuple(
        replace(each, **{key: value}) if each.name == entry.name else each for each in getattr(plan, table)
    )
    return replace(plan, **{table: entries})


def with_tenants(plan: Plan, count: int) -> Plan:
    return replace(plan, tenants=replace(plan.tenants, count=count))


def with_replicas(plan: Plan, service: Service, count: int) -> Plan:
    return _changed(plan, "services", service, "max_replicas", count)


def _with_fleet_budget(plan: Plan, fleet: Fleet, budget: int) -> Plan:
    """A member without a size of its own follows its fleet's."""
    services = (
        replace(each, fleet_budget=budget) if each.fleet == fleet.name else each for each in plan.services
    )
    return _changed(replace(plan, services=tuple(services)), "fleets", fleet, "max_connections", budget)


def _least_budget(plan: Plan, service: Service) -> int:
    return service.central + 1 + bool(plan.database.monitors)


def _service_levers(plan: Plan, service: Service) -> Iterator[Lever]:
    def lever(key: str, value: float, least: int, most: int = LARGEST, shown: str = "") -> Lever:
        return Lever(
            service.name, shown or key, value, least, partial(_changed, plan, "services", service, key), most
        )

    if service.pool == WINDOW:
        base, floor = service.window_rule
        yield lever("window", service.window, 1)
        yield lever("floor", floor, 1, base)
        yield lever("base", base, floor, 10_000)
        if service.central:
            yield lever("central", service.central, 1)
    else:
        least = _least_budget(plan, service) if service.pool == FOREBAY else 1
        yield lever("size", pool_size(service), least, shown=service.library.calls_size)
        if overflow(service):
            yield lever("overflow", overflow(service), 0)
    if service.processes > 1:
        yield lever("processes", service.processes, 1)


def levers(plan: Plan) -> list[Lever]:
    """Those of the largest parts of the peak, since a plan of hundreds has no use for every one."""
    parts = sorted(demand(plan).parts, key=lambda part: part.sockets.deploying, reverse=True)[:6]
    largest = {(part.kind, part.name) for part in parts}
    found = [
        lever
        for service in plan.services
        if ("service", service.name) in largest
        for lever in _service_levers(plan, service)
    ]
    for fleet in plan.fleets:
        if ("fleet", fleet.name) in largest:
            members = [each for each in plan.services if each.fleet == fleet.name]
            least = max((_least_budget(plan, each) for each in members), default=1)
            change = partial(_with_fleet_budget, plan, fleet)
            found.append(Lever(fleet.name, "max_connections", fleet.max_connections, least, change))
    for proxy in plan.proxies:
        if ("proxy", proxy.name) in largest:
            change = partial(_changed, plan, "proxies", proxy, "max_connections")
            if proxy.kind == FOREBAY:
                found.append(Lever(proxy.name, "max_connections", proxy.budget, 1, change))
            else:
                found.append(
                    Lever(proxy.name, "max_user_connections", proxy.max_connections or inf, 1, change)
                )
                change = partial(_changed, plan, "proxies", proxy, "pool_size")
                found.append(Lever(proxy.name, "default_pool_size", proxy.per_database, 1, change))
    return found


def _room(lever: Lever) -> Room:
    failure = _first_failure(lever.change, lever.least, lever.most)
    beyond = inf if lever.most == LARGEST else lever.most
    largest = beyond if failure is None else failure - 1 if failure > lever.least else None
    return Room(lever.owner, lever.setting, lever.value, largest is not None, largest)


def rooms(plan: Plan) -> list[Room]:
    return [_room(lever) for lever in levers(plan)]


def _lower_values(plan: Plan) -> Iterator[tuple[Lever, int]]:
    """For each setting, the largest value that fits if that is a cut, and else half of it."""
    for lever in levers(plan):
        if (largest := _room(lever).fits_up_to) is not None and largest < lever.value:
            yield lever, int(largest)
        elif lever.value > lever.least:
            yield lever, max(lever.least, 10 if lever.value == inf else int(lever.value) // 2)


def _break(
    plan: Plan,
    lower: list[tuple[Lever, int]],
    of: str,
    service: str | None,
    find: Callable[[Plan], int | None],
) -> Break:
    at = find(plan)
    if at is None:
        return Break(of, service, None, None)
    moves = (Move(each.owner, each.setting, each.value, to, find(each.change(to))) for each, to in lower)
    best = max(moves, key=lambda move: move.breaks_at or inf, default=None)
    return Break(of, service, at, best if best and (best.breaks_at or inf) > at else None)


def _tenant_break(plan: Plan) -> int | None:
    return _first_failure(partial(with_tenants, plan), 1, LARGEST)


def _replica_break(service: Service, plan: Plan) -> int | None:
    return _first_failure(partial(with_replicas, plan, service), 1, MOST_REPLICAS)


def breaks(plan: Plan) -> list[Break]:
    """For the tenant count, and for the replicas of up to a dozen services, the largest first."""
    services = sorted(plan.services, key=lambda each: sockets(plan, each).deploying, reverse=True)[:12]
    lower = list(_lower_values(plan))
    return [
        _break(plan, lower, "tenants", None, _tenant_break),
        *(_break(plan, lower, "replicas", each.name, partial(_replica_break, each)) for each in services),
    ]

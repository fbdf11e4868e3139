"""Sizes to start from, and whether a proxy is needed."""

from dataclasses import dataclass, replace
from math import ceil, inf, sqrt

from forebay._plan import demand
from forebay._plan.breaks import fits
from forebay._plan.demand import TIMES
from forebay._plan.libraries import FOREBAY, WINDOW
from forebay._plan.model import Plan, Service
from forebay._plan.predict import Prediction
from forebay._plan.values import figure, plural, span

_HEADROOM = 1.25
_USUAL_SIZE = 10


@dataclass(frozen=True)
class Size:
    """Sockets for one process of a service."""

    service: str
    now: float
    needed: int | None  # by its traffic
    room: int  # the most that fit, if every service shrinks or grows alike
    recommended: int | None  # None if not even the least fits


@dataclass(frozen=True)
class ProxyAdvice:
    needed: bool
    reason: str


def starting_size(plan: Plan) -> int | None:
    cores = plan.database.cores
    return cores and cores * 2 + plan.database.spindles


def _client_cost(plan: Plan, service: Service) -> int:
    """The sockets that one more endpoint takes: its first, and its monitors."""
    return 1 + (bool(plan.database.monitors) if service.pool == FOREBAY else plan.database.monitors)


def _least(plan: Plan, service: Service) -> int:
    """The fewest sockets that a process can be set to, short of changing its design."""
    cost = _client_cost(plan, service)
    pools = (plan.tenants.count or 1) if service.per_tenant else 1
    return (service.central and service.central + cost - 1) + pools * cost


def _needed(plan: Plan, service: Service, prediction: Prediction) -> int:
    """Little's law for the busiest process at the peak, plus three standard deviations of that count."""
    outcome = prediction.planned
    busy = prediction.peak_rate * outcome.busiest_process_share * prediction.hold
    connects = prediction.peak_rate * outcome.busiest_process_share * outcome.cold_connects_per_request
    busy += connects * plan.database.connect_time
    return _least(plan, service) - 1 + max(2, ceil(busy + 3 * sqrt(busy)))


def _wish(plan: Plan, service: Service, prediction: Prediction | None) -> int:
    """What a process would have on a server without limit: enough for its load and its active tenants."""
    if prediction is None:
        now = demand.ceiling(plan, service).sockets
        return max(_least(plan, service), int(now) if now < inf else starting_size(plan) or _USUAL_SIZE)
    others = prediction.planned.active_tenants - 1 if prediction.own_sockets and not service.per_tenant else 0
    return _needed(plan, service, prediction) + others * _client_cost(plan, service)


def _peak_processes(plan: Plan, service: Service) -> float:
    return demand.replicas(plan, service).deploying * service.processes


def _direct(plan: Plan) -> list[Service]:
    return [each for each in plan.services if not (each.proxy or each.fleet) and each.most_replicas]


def _spare(plan: Plan) -> float:
    """The usable slots that fleet budgets, proxies and fixed uses leave."""
    parts = demand.demand(plan).parts
    return plan.database.usable - sum(part.sockets.deploying for part in parts if part.kind != "service")


def sizes(plan: Plan, predictions: list[Prediction]) -> list[Size]:
    """Each service gets its load's need, or else its least. The rest goes by what each lacks of its wish."""
    services, predicted = _direct(plan), {each.service: each for each in predictions}
    now = {each: demand.ceiling(plan, each).sockets for each in services}
    needs = {each: _needed(plan, each, predicted[each.name]) for each in services if each.name in predicted}
    wishes = {each: _wish(plan, each, predicted.get(each.name)) for each in services}
    if not fits(plan):  # none grows beyond its need while others must shrink
        wishes = {each: int(min(wish, max(now[each], needs.get(each, 0)))) for each, wish in wishes.items()}

    def total(sockets: dict[Service, int]) -> float:
        return sum(_peak_processes(plan, each) * sockets[each] for each in services)

    least, slots = {each: _least(plan, each) for each in services}, _spare(plan)
    if total(least | needs) <= slots:
        least |= needs
    lacks = {each: max(1, wishes[each] - least[each]) for each in services}
    scale = (slots - total(least)) / (total(lacks) or 1)
    found = []
    for each in services:
        room = least[each] + int(lacks[each] * scale + 1e-9) if scale >= 0 else 0
        found.append(Size(each.name, now[each], needs.get(each), room, min(room, wishes[each]) or None))
    return found


def proxy_advice(plan: Plan, recommended: list[Size]) -> ProxyAdvice:
    if plan.proxies:
        without = replace(
            plan, proxies=(), services=tuple(replace(each, proxy=None) for each in plan.services)
        )
        peak = figure(demand.demand(without).peak)
        if fits(without):
            return ProxyAdvice(False, f"Without the proxy the peak would be {peak}, which fits.")
        return ProxyAdvice(True, f"Keep it: without the proxy the peak would be {peak}.")
    if fits(plan):
        return ProxyAdvice(False, "The peak fits without one.")
    spare = _spare(plan)
    if spare < 1 or not recommended:
        return ProxyAdvice(False, "Fixed uses and fleet budgets alone fill the server: lower those.")
    if all(size.recommended and size.recommended >= (size.needed or 2) for size in recommended):
        price = any((size.recommended or 0) < min(plan.endpoints, size.now) for size in recommended)
        colder = " They keep fewer tenants connected, so more requests will wait for a connect." * price
        return ProxyAdvice(False, f"Smaller pools, as recommended, are enough.{colder}")
    if all(each.pool in (FOREBAY, WINDOW) for each in _direct(plan)):
        change = (
            "Replace the tenant window with forebay, and give"
            if any(each.pool == WINDOW for each in _direct(plan))
            else "Give"
        )
        budget = f"forebay.Fleet(max_connections={figure(spare)})".replace(",", "")
        return ProxyAdvice(False, f"{change} all processes one budget, {budget}: an even split is too small.")
    processes = plural(sum(_peak_processes(plan, each) for each in _direct(plan)), "process", "processes")
    problem = f"{processes} at the peak cannot each have a useful pool from {figure(spare)} slots."
    remedy = {
        "postgresql": f"Put forebay proxy or PgBouncer in front, with a budget of {figure(spare)}.",
        "mysql": "forebay proxy speaks only PostgreSQL; use one for MySQL, such as ProxySQL.",
        "mongodb": "forebay proxy speaks only PostgreSQL; share one client a process, or run fewer.",
    }
    return ProxyAdvice(True, f"{problem} {remedy[plan.database.engine]}")


def remarks(plan: Plan, predictions: list[Prediction]) -> list[str]:
    found = list(plan.notes)
    peak = demand.demand(plan).peak
    if not fits(plan) and peak < inf:
        found.append(
            f"To keep the pools as they are, raise the server's max_connections to"
            f" {figure(peak + plan.database.kept_back)}. Each connection costs it memory."
        )
    for proxy in plan.proxies:
        clients, most = demand.clients_of(plan, proxy).deploying, proxy.max_clients
        if clients > most * proxy.replicas:
            found.append(
                f"{proxy.name} may get {figure(clients)} clients and accepts {figure(most)} {TIMES}"
                f" {plural(proxy.replicas, 'replica')}: raise its max_client_conn."
            )
    for fleet in plan.fleets:
        members = [each for each in plan.services if each.fleet == fleet.name]
        least = sum(_peak_processes(plan, each) * plan.least_share(each) for each in members)
        if least > fleet.max_connections:
            found.append(
                f"At the peak the processes of {fleet.name} need {figure(least)} sockets to serve at once,"
                f" and share {figure(fleet.max_connections)}. Busy ones take turns, at a connect each:"
                " a proxy serves better."
            )
    for service in plan.services:
        if plan.endpoints > 1 and "per_tenant" in service.library.keys and not service.per_tenant:
            found.append(
                f"{service.name} is counted as one pool, which reaches one tenant's database or login."
                " If it keeps a pool for each tenant, set per_tenant = true."
            )
    for prediction in predictions:
        found += _on_traffic(plan, prediction)
    return found


def _on_traffic(plan: Plan, prediction: Prediction) -> list[str]:
    found, name, planned = [], prediction.service, prediction.planned
    random, sticky = prediction.random, prediction.sticky
    if planned.breaking_rate < prediction.peak_rate * _HEADROOM:
        verb = "cannot keep up" if planned.breaking_rate < prediction.rate else "has little headroom"
        found.append(
            f"{name} {verb}: it breaks at {figure(planned.breaking_rate)} requests a second, and gets up to"
            f" {figure(prediction.peak_rate)}. Shorten its holds, or give it more sockets."
        )
    if outside := plan.traffic.outside:
        found.append(
            f"{span(outside)} of each hold is outside the database: release the connection before that."
        )
    if prediction.own_sockets and planned.regime != "resident":
        if plan.tenants.sweep_every:
            found.append(
                f"The sweep makes every tenant active in {name}: use an owner index, or each_tenant."
            )
        if (
            not plan.routing.sticky
            and sticky.cold_connects_per_request < 0.8 * random.cold_connects_per_request
        ):
            cut = 1 - sticky.cold_connects_per_request / random.cold_connects_per_request
            found.append(
                f"Sticky routing would save {name} {cut:.0%} of its cold connects. Its busiest process would"
                f" get {sticky.busiest_process_share / random.busiest_process_share:.1f} times an even share."
            )
        found.append(
            f"A process of {name} serves {figure(planned.active_tenants)} tenants and keeps"
            f" {figure(prediction.resident_tenants)} connected. Tenants that share sockets, as forebay's do"
            " with a schema each, pay no cold connects."
        )
    return found

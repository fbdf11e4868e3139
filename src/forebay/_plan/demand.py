"""How many connections a plan can ask of the server, with the working."""

from bisect import bisect_right
from dataclasses import astuple, dataclass
from functools import lru_cache
from math import inf

from forebay._plan.libraries import FOREBAY, WINDOW
from forebay._plan.model import Plan, Proxy, Service
from forebay._plan.values import figure, plural

TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Ceiling:
    """One process's sockets on one server."""

    pooled: float
    monitors: int
    working: str

    @property
    def sockets(self) -> float:
        return self.pooled + self.monitors


@dataclass(frozen=True)
class Scale:
    """A quantity in the steady state, at the autoscaler's maximum, and in a deploy at that maximum."""

    steady: float
    scaled: float
    deploying: float

    def __add__(self, other: "Scale") -> "Scale":
        return Scale(self.steady + other.steady, self.scaled + other.scaled, self.deploying + other.deploying)

    def times(self, factor: float) -> "Scale":
        return Scale(*(each and each * factor for each in (self.steady, self.scaled, self.deploying)))

    def at_most(self, cap: float) -> "Scale":
        return Scale(min(self.steady, cap), min(self.scaled, cap), min(self.deploying, cap))


NOTHING = Scale(0, 0, 0)


@dataclass(frozen=True)
class Part:
    """Something that holds the server's connections: a service, a fleet budget, a proxy or a fixed number."""

    name: str
    kind: str
    sockets: Scale
    working: str


@dataclass(frozen=True)
class Demand:
    parts: list[Part]
    total: float
    peak: float


def pool_size(service: Service) -> float:
    """The most connections of one pool, overflow apart."""
    if service.pool == FOREBAY:
        return _budget(service)
    return service.size or (max(4, service.cpus) if service.pool == "pgxpool" else service.library.size)


def overflow(service: Service) -> float:
    given = service.overflow
    return service.library.overflow if given is None else inf if given == -1 else given


@lru_cache(maxsize=1024)
def _budget(service: Service) -> int:
    return service.size or service.settings().max_connections


def _window_sizes(service: Service, pools: int) -> list[tuple[int, int]]:
    """Runs of (size, how many) as a window fills. The rule only falls, so each run's end is bisected."""
    rule, runs, live = service.rule, [], 1
    while live <= pools:
        size = rule(live)
        last = live - 1 + bisect_right(range(live, pools + 1), -size, key=lambda count: -rule(count))
        runs.append((size, last - live + 1))
        live = last + 1
    return runs


def window_sockets(service: Service) -> int:
    """The pooled sockets of a full window."""
    return service.central + sum(size * count for size, count in _window_sizes(service, service.window))


def ceiling(plan: Plan, service: Service) -> Ceiling:
    size, tenants = pool_size(service), plan.tenants.count
    if service.pool == FOREBAY:
        return Ceiling(
            size, 0, f"a budget of {figure(size)}" + ", monitors included" * bool(plan.database.monitors)
        )
    if service.pool == WINDOW:
        pools = min(service.window, tenants or service.window)
        runs = _window_sizes(service, pools)
        pooled: float = service.central + sum(size * count for size, count in runs)
        terms = [f"{service.central} central"] * bool(service.central)
        working = " + ".join(terms + [f"{plural(count, 'pool')} of {size}" for size, count in runs])
        clients = pools + bool(service.central)
    else:
        clients = (tenants or 1) if service.per_tenant else 1
        extra = overflow(service)
        pooled = clients * (size + extra)
        working = f"{service.library.calls_size} {figure(size)}"
        if extra:
            working += f" + {figure(extra)} overflow"
        if service.per_tenant:
            working = f"{plural(clients, 'tenant')} {TIMES} ({working})"
    if each := plan.database.monitors:
        working += f" + {plural(clients, 'client')} {TIMES} {plural(each, 'monitor')}"
    return Ceiling(pooled, clients * each, working)


def replicas(plan: Plan, service: Service) -> Scale:
    most = service.most_replicas
    return Scale(service.replicas, most, most + (most and (service.surge or plan.deploy.surge).of(most)))


def sockets(plan: Plan, service: Service) -> Scale:
    """Before any fleet budget or proxy caps them."""
    return replicas(plan, service).times(service.processes * ceiling(plan, service).sockets)


def proxy_ceiling(plan: Plan, proxy: Proxy) -> tuple[float, str]:
    pools = plan.endpoints
    if proxy.kind == FOREBAY and proxy.budget <= pools * proxy.per_database:
        return proxy.budget, f"a budget of {figure(proxy.budget)}"
    working = f"{plural(pools, 'pool')} of {proxy.per_database}"
    # max_user_connections is PgBouncer's only cap across databases, and it counts each login apart.
    if cap := proxy.max_connections:
        logins = pools if plan.tenants.layout == "login" else 1
        working += f", capped at {figure(cap)}" + " for each login" * (logins > 1)
        return min(pools * proxy.per_database, cap * logins), working
    return pools * proxy.per_database, working


def clients_of(plan: Plan, proxy: Proxy) -> Scale:
    return sum((sockets(plan, each) for each in plan.services if each.proxy == proxy.name), NOTHING)


def service_part(plan: Plan, service: Service) -> Part:
    each, count = ceiling(plan, service), replicas(plan, service)
    working = (
        f"{figure(each.sockets)} {TIMES} {plural(service.processes, 'process', 'processes')}"
        f" {TIMES} {plural(count.steady, 'replica')}; at the peak"
        f" {figure(count.scaled)} + {figure(count.deploying - count.scaled)} in a deploy"
    )
    return Part(service.name, "service", sockets(plan, service), working)


def _proxy_part(plan: Plan, proxy: Proxy) -> Part:
    each, working = proxy_ceiling(plan, proxy)
    most = Scale(proxy.replicas, proxy.replicas, proxy.replicas + proxy.surge.of(proxy.replicas)).times(each)
    clients = clients_of(plan, proxy)
    # A server connection outlives its client, so only a single pool is also bounded by its clients.
    if plan.endpoints == 1:
        most = Scale(*map(min, astuple(most), astuple(clients)))
    working += f" {TIMES} {plural(proxy.replicas, 'replica')}, for up to {figure(clients.deploying)} clients"
    return Part(proxy.name, "proxy", most, f"a proxy with {working}")


def demand(plan: Plan) -> Demand:
    holders = [(each.fleet, service_part(plan, each)) for each in plan.services if not each.proxy]
    holders += [(each.fleet, _proxy_part(plan, each)) for each in plan.proxies]
    parts = [part for fleet, part in holders if fleet is None]
    for fleet in plan.fleets:
        wanted = sum((part.sockets for name, part in holders if name == fleet.name), NOTHING)
        working = f"a fleet budget of {figure(fleet.max_connections)} for up to {figure(wanted.deploying)}"
        parts.append(Part(fleet.name, "fleet", wanted.at_most(fleet.max_connections), working))
    parts += [
        Part(each.name, "other", Scale(1, 1, 1).times(each.connections), "as stated") for each in plan.others
    ]
    whole = sum((part.sockets for part in parts), NOTHING)
    if plan.deploy.together or whole.scaled == inf:
        return Demand(parts, whole.steady, whole.deploying)
    largest = max(part.sockets.deploying - part.sockets.scaled for part in parts)
    return Demand(parts, whole.steady, whole.scaled + largest)


def slots(plan: Plan, service: Service) -> float:
    """The N of N / T: how many requests one process can serve at once."""
    if service.pool == FOREBAY:
        return pool_size(service) - service.central - bool(plan.database.monitors)
    return ceiling(plan, service).pooled - service.central


def hold_time(plan: Plan, service: Service) -> float | None:
    if service.hold:
        return service.hold
    return plan.traffic.hold and plan.traffic.hold + plan.traffic.outside


def timeouts(service: Service) -> tuple[float, float]:
    """For an acquire, and for an idle connection."""
    if service.pool == FOREBAY:
        settings = service.settings()
        return settings.acquire_timeout, settings.idle_timeout or inf
    library = service.library
    return service.acquire_timeout or library.acquire_timeout, service.idle_timeout or library.idle_timeout

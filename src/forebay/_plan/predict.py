"""What a service's traffic will meet: the plan turned into a simulation, for each way of routing."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import inf
from statistics import fmean, median

from forebay._core import Limits, Route
from forebay._fleet.records import Usage
from forebay._fleet.sharing import PROFILE_WEIGHTS, Bid, divide
from forebay._observe.regime import regime
from forebay._plan import demand
from forebay._plan.libraries import FOREBAY, WINDOW
from forebay._plan.model import Database, Fleet, Plan, Proxy, Service
from forebay._plan.search import Search, Trial
from forebay._plan.simulate import Pool, Setup, replay
from forebay._plan.trace import Trace
from forebay._plan.values import figure, plural, span
from forebay._plan.virtual import Costs, VirtualPool, World
from forebay._plan.window import WindowPool, WindowRules
from forebay._plan.workload import MOST_PROCESSES, Layout, Stated, busiest_second, from_stated, from_trace
from forebay._tenancy.mongodb import MONITORS

ASSUMED_HOLD = 0.005
_CONNECT_CPU = 0.012  # PostgreSQL's, with SCRAM
_USUAL_IDLE_TIMEOUT = 300.0
_PGBOUNCER_WAIT, _PGBOUNCER_IDLE = 120, 600  # its query_wait_timeout and server_idle_timeout
_MOST_SLOTS = 10_000  # stands in for a pool without a limit


@dataclass(frozen=True)
class Outcome:
    """One way of routing. Counts are for all of the service's processes."""

    active_tenants: int
    regime: str
    cold_connects: int | None  # over a trace; stated traffic has no end
    cold_connects_per_second: float
    cold_connects_per_request: float
    failed_share: float
    wait: dict[str, float]
    breaking_rate: float
    busiest_process_share: float
    simulated_requests: int
    trials: list[Trial]


@dataclass(frozen=True)
class Prediction:
    service: str
    model: str
    rate: float
    peak_rate: float
    hold: float
    tenants: int
    resident_tenants: float  # how many a process can keep connected
    own_sockets: bool  # each tenant needs sockets of its own
    routing: str  # the plan's
    random: Outcome
    sticky: Outcome
    notes: list[str]

    @property
    def planned(self) -> Outcome:
        return self.sticky if self.routing == "sticky" else self.random


@dataclass(frozen=True)
class Subject:
    """The pools that hold the server's sockets for a service: its own, or its proxy's."""

    model: str
    replicas: int
    processes: int
    slots: float
    resident: float
    own_sockets: bool
    idle_timeout: float
    make_pool: Callable[[World, float], Pool]
    notes: tuple[str, ...] = ()


def costs_of(database: Database) -> Costs:
    connects, requests = database.connects_per_second, database.requests_per_second
    if not (database.cores or connects or requests):
        return Costs(database.connect_time)
    cores = database.cores or 1
    usual = min(_CONNECT_CPU, database.connect_time) if database.cores else 0.0
    return Costs(
        database.connect_time, cores / connects if connects else usual, cores / (requests or inf), cores
    )


def subject_of(plan: Plan, service: Service) -> Subject:
    proxy = plan.proxy_of(service)
    if proxy is None:
        return _scheduled(plan, service) if service.pool == FOREBAY else _first_come(plan, service)
    note = "The figures are for the proxy's pool, under this service's traffic alone, in transaction mode."
    if proxy.kind == FOREBAY:
        subject = _scheduled(plan, _proxy_pools(plan, proxy))
        return replace(subject, notes=(note, *subject.notes))
    sockets, _ = demand.proxy_ceiling(plan, proxy)
    shared = plan.tenants_share_sockets
    window, size = min(sockets, plan.endpoints), min(proxy.per_database, sockets)
    # Under a cap that binds, PgBouncer's pools shrink to what their tenants use, which is mostly one socket.
    rules = WindowRules(
        window, lambda _: size, shared, timeout=_PGBOUNCER_WAIT, connection_idle=_PGBOUNCER_IDLE
    )
    notes = (note, "PgBouncer is modelled as an LRU of pools, so near its cap the waits are too low.")
    return Subject(
        "an LRU model",
        proxy.replicas,
        1,
        sockets,
        window,
        not shared,
        _PGBOUNCER_IDLE,
        lambda world, weight: WindowPool(world, weight, rules),
        notes,
    )


def _proxy_pools(plan: Plan, proxy: Proxy) -> Service:
    size = int(demand.proxy_ceiling(plan, proxy)[0])
    return Service(
        proxy.name, replicas=proxy.replicas, size=size, max_per_tenant=proxy.pool_size, fleet=proxy.fleet
    )


def _fleet_share(plan: Plan, fleet: Fleet, service: Service) -> int:
    """What the fleet's own rule gives a process of `service` when every process wants all it may have."""
    pools = (*plan.services, *(_proxy_pools(plan, each) for each in plan.proxies if each.fleet))
    members = [each for each in pools if each.fleet == fleet.name]
    if sum(each.replicas * each.processes for each in members) > min(fleet.max_connections, _MOST_SLOTS):
        return 0
    processes = [each for each in members for _ in range(each.replicas * each.processes)]
    bids = [
        Bid(
            Usage(least=plan.least_share(each), demand=int(demand.pool_size(each))),
            each.weight or PROFILE_WEIGHTS[each.profile],
        )
        for each in processes
    ]
    shares = zip(processes, divide(fleet.max_connections, bids), strict=True)
    return min((share for each, share in shares if each == service), default=0)


def _scheduled(plan: Plan, service: Service) -> Subject:
    settings = service.settings(tenants=(plan.tenants.count or 1) > 1)
    overhead = MONITORS if plan.database.engine == "mongodb" else 0
    budget, notes = settings.max_connections, []
    if fleet := next((each for each in plan.fleets if each.name == service.fleet), None):
        share = _fleet_share(plan, fleet, service)
        if share < budget:
            budget = max(share, service.central + overhead + 1)
            notes.append(
                f"Each process has {budget} of the fleet's {fleet.max_connections}, as when all are busy."
                + (" Real ones would have to take turns, and wait longer." if budget > share else "")
            )
    limits = Limits(
        budget=budget,
        tenant_caps=settings.tenant_caps(),
        lanes=settings.lanes,
        central=settings.central_connections,
        max_waiting=settings.max_waiting,
        idle_timeout=settings.idle_timeout or inf,
        max_lifetime=settings.max_lifetime or inf,
    )
    shared = plan.tenants_share_sockets

    @cache
    def route_of(tenant: int) -> Route:
        return Route(str(tenant), None if shared else tenant, overhead=overhead)

    room = budget - service.central
    return Subject(
        "forebay's scheduler",
        service.replicas,
        service.processes,
        room - overhead,
        room // (1 + overhead),
        not shared,
        limits.idle_timeout,
        lambda world, weight: VirtualPool(world, weight, limits, settings.acquire_timeout, route_of),
        tuple(notes),
    )


def _first_come(plan: Plan, service: Service) -> Subject:
    library = service.library
    timeout, idle = demand.timeouts(service)
    if service.pool == WINDOW:
        rules = WindowRules(service.window, service.rule, timeout=timeout, tenant_idle=idle)
    else:
        size, extra = demand.pool_size(service), demand.overflow(service)
        kept = size if extra else library.kept
        rules = WindowRules(inf, lambda _: size + extra, not service.per_tenant, kept, timeout, idle)
    return Subject(
        "an LRU model" if service.pool == WINDOW else "a first-come model",
        service.replicas,
        service.processes,
        demand.slots(plan, service),
        min(rules.window, plan.tenants.count or 1) if service.per_tenant else min(rules.window, _MOST_SLOTS),
        not rules.shared,
        idle if idle < inf else _USUAL_IDLE_TIMEOUT,
        lambda world, weight: WindowPool(world, weight, rules),
    )


def rate_of(plan: Plan, service: Service) -> float | None:
    return service.rate or (plan.traffic.rate if service.name == plan.served.name else None)


def _with_holds(plan: Plan, service: Service, trace: Trace) -> Trace:
    known = [hold for hold in trace.holds[:: len(trace.holds) // 10_000 + 1] if hold >= 0]
    usual = service.hold or plan.traffic.hold or (median(known) if known else ASSUMED_HOLD)
    notes, outside = list(trace.notes), plan.traffic.outside
    if lacking := sum(hold < 0 for hold in trace.holds):
        notes.append(
            f"No duration in {plural(lacking, 'request')}: each holds for {span(usual)}. --hold sets that."
        )
    holds = array("d", ((usual if hold < 0 else hold) + outside for hold in trace.holds))
    return replace(trace, holds=holds, notes=notes)


def predict(plan: Plan, service: Service, trace: Trace | None) -> Prediction | None:
    subject = subject_of(plan, service)
    if not subject.replicas:
        return None
    source: Trace | Stated
    if trace is not None:
        source = trace = _with_holds(plan, service, trace)
        first, last = busiest_second(trace.times)
        peak, tenants, hold = max(trace.rate, last - first), len(trace.names), max(1e-6, fmean(trace.holds))
    elif (rate := rate_of(plan, service)) and (held := demand.hold_time(plan, service)):
        peak, tenants, hold = rate, plan.tenants.count or 1, held
        source = Stated(
            rate, tenants, plan.tenants.skew, hold, plan.traffic.hold_spread, plan.tenants.sweep_every
        )
    else:
        return None
    layout = Layout(subject.replicas, subject.processes, sticky=False)
    random = sticky = _outcome(plan, subject, source, layout, hold)
    if subject.replicas > 1 and tenants > 1:
        sticky = _outcome(plan, subject, source, layout._replace(sticky=True), hold)

    notes = [*subject.notes, *(trace.notes if trace else ())]
    if (processes := subject.replicas * subject.processes) > MOST_PROCESSES:
        notes.append(
            f"{MOST_PROCESSES} of the {figure(processes)} processes are simulated, and stand for the rest."
        )
    if trace and (run := min(random.simulated_requests, sticky.simulated_requests)) < len(trace.times):
        notes.append(
            f"Sampled: {figure(run)} of the {figure(len(trace.times))} requests were simulated,"
            " from all over the trace, and the counts are scaled up."
        )
    if not plan.database.requests_per_second:
        notes.append(
            "Queries are taken not to slow each other down. Set requests_per_second from forebay tune."
        )
    if not (plan.database.cores or plan.database.connects_per_second):
        notes.append("Connects are taken not to slow each other down. Set cores, or connects_per_second.")
    return Prediction(
        service=service.name,
        model=subject.model,
        rate=source.rate,
        peak_rate=peak,
        hold=hold,
        tenants=tenants,
        resident_tenants=subject.resident,
        own_sockets=subject.own_sockets and tenants > 1,
        routing="sticky" if plan.routing.sticky else "random",
        random=random,
        sticky=sticky,
        notes=notes,
    )


def _outcome(plan: Plan, subject: Subject, source: Trace | Stated, layout: Layout, hold: float) -> Outcome:
    slots = int(min(subject.slots, _MOST_SLOTS))
    resident = int(subject.resident) if subject.own_sockets else 1
    if isinstance(source, Trace):
        load = from_trace(source, layout, subject.idle_timeout)
    else:
        load = from_stated(source, layout, subject.idle_timeout, resident)
    setup = Setup(costs_of(plan.database), subject.make_pool)
    result = replay(setup, load)
    ceiling = min(slots / hold / load.busiest, plan.database.requests_per_second or inf)
    search = Search(setup, load, plan.traffic.max_wait, slots, resident)
    breaks_at, trials = search.breaking_rate(ceiling)
    each, active = result.connects / result.requests, round(load.active)
    return Outcome(
        active_tenants=active,
        regime=regime(active if subject.own_sockets else 1, subject.resident),
        cold_connects=round(each * len(source.times)) if isinstance(source, Trace) else None,
        cold_connects_per_second=each * source.rate,
        cold_connects_per_request=each,
        failed_share=result.failures / result.requests,
        wait=result.waits,
        breaking_rate=breaks_at,
        busiest_process_share=load.busiest,
        simulated_requests=result.simulated,
        trials=trials,
    )

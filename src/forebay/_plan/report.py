"""Everything that is worked out from a plan, and its JSON."""

from dataclasses import asdict, dataclass, replace
from math import inf
from typing import Any

from forebay._plan import advice, demand
from forebay._plan.breaks import Break, Room, breaks, fits, rooms
from forebay._plan.model import FORMAT, Plan, Service
from forebay._plan.predict import Prediction, predict, rate_of
from forebay._plan.trace import Trace, TraceOptions, read_trace


@dataclass(frozen=True)
class Load:
    """N / T and Little's law for one service."""

    service: str
    hold: float
    slots: float
    capacity_per_process: float
    capacity: float
    rate: float | None
    busy: float | None


@dataclass(frozen=True)
class Report:
    plan: Plan
    demand: demand.Demand
    loads: list[Load]
    breaks: list[Break]
    rooms: list[Room]
    predictions: list[Prediction]
    sizes: list[advice.Size]
    proxy: advice.ProxyAdvice
    remarks: list[str]
    trace: Trace | None

    @property
    def fits(self) -> bool:
        return fits(self.plan)


def build(plan: Plan, options: TraceOptions | None = None, *, simulate: bool = True) -> Report:
    trace = read_trace(plan.traffic.trace, options or TraceOptions()) if plan.traffic.trace else None
    if trace and len(trace.names) > (plan.tenants.count or 0):
        plan = replace(plan, tenants=replace(plan.tenants, count=len(trace.names)))
    simulated = (
        predict(plan, each, trace if each is plan.served else None) for each in plan.services if simulate
    )
    predictions = [each for each in simulated if each]
    sizes = advice.sizes(plan, predictions)
    return Report(
        plan=plan,
        demand=demand.demand(plan),
        loads=[load for each in plan.services if (load := _load(plan, each, predictions))],
        breaks=breaks(plan),
        rooms=rooms(plan),
        predictions=predictions,
        sizes=sizes,
        proxy=advice.proxy_advice(plan, sizes),
        remarks=advice.remarks(plan, predictions),
        trace=trace,
    )


def _load(plan: Plan, service: Service, predictions: list[Prediction]) -> Load | None:
    rate, hold = rate_of(plan, service), demand.hold_time(plan, service)
    for prediction in predictions:
        if prediction.service == service.name:
            rate, hold = prediction.rate, prediction.hold
    if not hold:
        return None
    slots, processes = demand.slots(plan, service), service.replicas * service.processes
    whole = processes and slots * processes
    for part in demand.demand(plan).parts:
        if (part.kind, part.name) in (("fleet", service.fleet), ("proxy", service.proxy)):
            slots, whole = min(slots, part.sockets.steady), min(whole, part.sockets.steady)
    return Load(
        service.name, hold, slots, _whole(slots / hold), _whole(whole / hold), rate, rate and rate * hold
    )


def _whole(rate: float) -> float:
    """A ceiling is rounded down, except where that would leave nothing of it."""
    return int(rate + 1e-9) if 10 <= rate < inf else rate


def cluster_sockets(plan: Plan, service: Service) -> tuple[float, float]:
    """One process's sockets on all members of a replica set: reading from the primary, and from every one."""
    members, each = plan.database.members, demand.ceiling(plan, service)
    monitors = each.monitors or 1  # forebay's are inside its budget
    return each.sockets + (members - 1) * monitors, members * each.sockets


def _service_json(plan: Plan, service: Service) -> dict[str, object]:
    each, sockets, library = demand.ceiling(plan, service), demand.sockets(plan, service), service.library
    found: dict[str, object] = {
        "name": service.name,
        "pool": service.pool,
        "per_process": each.sockets,
        "pooled": each.pooled,
        "monitors": each.monitors,
        "working": each.working,
        "processes": service.processes,
        "replicas": service.replicas,
        "peak_replicas": demand.replicas(plan, service).deploying,
        "total": sockets.steady,
        "peak": sockets.deploying,
        "fleet": service.fleet,
        "proxy": service.proxy,
        **dict(zip(("acquire_timeout", "idle_timeout"), demand.timeouts(service), strict=True)),
        "lifetime": library.lifetime,
    }
    if plan.database.members > 1:
        found["cluster"] = dict(
            zip(("primary_reads", "ceiling"), cluster_sockets(plan, service), strict=True)
        )
    return found


def as_json(report: Report) -> Any:
    plan = report.plan
    simulations = [asdict(each) for each in report.predictions]
    for simulation in simulations:
        for routing in ("random", "sticky"):
            simulation[routing]["trials"] = [trial._asdict() for trial in simulation[routing]["trials"]]
    return _finite(
        {
            "version": FORMAT,
            "fits": report.fits,
            "total": report.demand.total,
            "peak": report.demand.peak,
            "usable": plan.database.usable,
            "engine": plan.database.engine,
            "max_connections": plan.database.limit,
            "reserved": plan.database.kept_back,
            "services": [_service_json(plan, each) for each in plan.services],
            "parts": [
                {
                    "name": part.name,
                    "kind": part.kind,
                    "total": part.sockets.steady,
                    "peak": part.sockets.deploying,
                    "working": part.working,
                }
                for part in report.demand.parts
            ],
            "load": [asdict(each) for each in report.loads],
            "starting_size": advice.starting_size(plan),
            "worst_wait": plan.retry and plan.retry.worst_wait,
            "breaks": [asdict(each) for each in report.breaks],
            "settings": [asdict(each) for each in report.rooms],
            "sizes": [asdict(each) for each in report.sizes],
            "proxy": asdict(report.proxy),
            "remarks": report.remarks,
            "trace": report.trace
            and {
                "requests": len(report.trace.times),
                "tenants": len(report.trace.names),
                "seconds": report.trace.times[-1],
            },
            "simulations": simulations,
        }
    )


def _finite(value: object) -> object:
    """JSON has no infinity, so what has no limit is null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    if isinstance(value, float):
        return None if value == inf else int(value) if value.is_integer() else round(value, 6)
    return value

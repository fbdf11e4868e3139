"""The report in words and tables, for the terminal and the page alike. Nothing here is escaped yet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf

from forebay._plan import advice, demand
from forebay._plan.breaks import Break
from forebay._plan.demand import TIMES
from forebay._plan.predict import Outcome, Prediction
from forebay._plan.report import Report, cluster_sockets
from forebay._plan.values import figure, plural, span


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    numeric: range = range(0)


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    blocks: list[str | Table]
    notes: list[str] = field(default_factory=list)


def verdict(report: Report) -> str:
    total, peak, usable = report.demand.total, report.demand.peak, report.plan.database.usable
    if peak == inf:
        return f"Does not fit: a pool has no limit, and the server has {figure(usable)} usable connections."
    margin = f"{figure(usable - peak)} to spare" if report.fits else f"{figure(peak - usable)} too many"
    return (
        f"{'Fits' if report.fits else 'Does not fit'}: the peak is {figure(peak)} of {figure(usable)} usable"
        f" connections, {margin}. The steady state is {figure(total)}."
    )


def sections(report: Report) -> list[Section]:
    found = [
        _connections(report),
        Section("load", "Load", [*_load(report)]),
        _breaks(report),
        *(_simulation(report, each) for each in report.predictions),
        _advice(report),
    ]
    return [section for section in found if section.blocks]


def _connections(report: Report) -> Section:
    plan, database = report.plan, report.plan.database
    per_process, notes = [], []
    for service in plan.services:
        each = demand.ceiling(plan, service)
        via = ""
        if cap := service.proxy or service.fleet:
            via = f"; {demand.service_part(plan, service).working}; capped by {cap}"
        per_process.append([service.name, figure(each.sockets), f"{service.pool}: {each.working}{via}"])
        if database.members > 1:
            usual, most = cluster_sockets(plan, service)
            notes.append(
                f"On all {database.members} members a process of {service.name} holds {figure(usual)},"
                f" or up to {figure(most)} if it reads from secondaries. The limit is for each member."
            )
    parts = [
        [part.name, figure(part.sockets.steady), figure(part.sockets.deploying), part.working]
        for part in report.demand.parts
    ]
    how = "the most replicas, " + (
        "all deploying at once" if plan.deploy.together else "one deploy at a time"
    )
    default = "" if database.max_connections else f" ({database.engine}'s default)"
    limit = f"max_connections {figure(database.limit)}{default} less {database.kept_back} reserved"
    parts += [
        ["Total", figure(report.demand.total), figure(report.demand.peak), f"the peak has {how}"],
        ["Usable", figure(database.usable), figure(database.usable), limit],
    ]
    tables: list[str | Table] = [
        Table(["Service", "A process", "Working"], per_process, range(1, 2)),
        Table(["Holder", "Steady", "Peak", "Working"], parts, range(1, 3)),
    ]
    return Section("connections", "Connections", tables, notes)


def _load(report: Report) -> Iterator[str]:
    plan = report.plan
    for load in report.loads:
        whole = f", and all together {figure(load.capacity)}" * (load.capacity != load.capacity_per_process)
        if load.slots < inf:
            yield (
                f"{load.service}: {plural(load.slots, 'connection')} / {span(load.hold)}: a process"
                f" serves at most {figure(load.capacity_per_process)} requests a second{whole}."
            )
        if load.rate and load.busy:
            yield (
                f"{load.service}: {figure(load.rate)} a second {TIMES} {span(load.hold)} keeps"
                f" {plural(round(load.busy, 6), 'connection')} busy."
            )
    if retry := plan.retry:
        yield (
            f"Worst wait on a dead database: {plural(retry.attempts, 'attempt')} {TIMES}"
            f" {span(retry.timeout)} + {plural(retry.attempts - 1, 'gap')} {TIMES} {span(retry.gap)}"
            f" = {span(retry.worst_wait)}."
        )


def _break(found: Break) -> str:
    subject = f"Replicas of {found.service}" if found.service else "Tenants"
    noun = found.of.removesuffix("s")
    if found.at is None:
        return f"{subject}: no number of them passes the limit."
    where = f"the peak passes the limit at {plural(found.at, noun)}"
    if found.at == 1:
        where = f"the peak is over the limit even with 1 {noun}"
    if (move := found.moved_by) is None:
        return f"{subject}: {where}."
    effect = f"moves that to {figure(move.breaks_at)}" if move.breaks_at else "lets any number fit"
    return (
        f"{subject}: {where}. {move.setting} = {move.to} in {move.owner}, now {figure(move.value)}, {effect}."
    )


def _breaks(report: Report) -> Section:
    blocks: list[str | Table] = [_break(each) for each in report.breaks]
    rows = [
        [
            room.owner,
            room.setting,
            figure(room.value),
            "not by itself"
            if room.fits_up_to is None
            else "any"
            if room.fits_up_to == inf
            else figure(room.fits_up_to),
        ]
        for room in report.rooms
    ]
    if rows:
        blocks.append(Table(["In", "Setting", "Now", "Fits up to"], rows, range(2, 4)))
    return Section("breaks", "Where it breaks", blocks)


def _simulation(report: Report, prediction: Prediction) -> Section:
    measures: dict[str, Callable[[Outcome], str]] = {
        "Active tenants a process (A)": lambda each: figure(each.active_tenants),
        "Regime": lambda each: each.regime,
        "Cold connects in the trace": lambda each: figure(each.cold_connects or 0),
        "Cold connects a second": lambda each: figure(each.cold_connects_per_second),
        "Cold connects for 100 requests": lambda each: figure(each.cold_connects_per_request * 100),
        "Wait p50": lambda each: span(each.wait["p50"]),
        "Wait p95": lambda each: span(each.wait["p95"]),
        "Wait p99": lambda each: span(each.wait["p99"]),
        "Timed out or shed": lambda each: f"{figure(each.failed_share * 100)}%",
        "Breaks at, requests a second": lambda each: figure(float(f"{each.breaking_rate:.3g}")),
    }
    is_trace = prediction.random.cold_connects is not None
    if not is_trace:
        del measures["Cold connects in the trace"]
    header = [
        f"{each.capitalize()} routing" + " (planned)" * (each == prediction.routing)
        for each in ("random", "sticky")
    ]
    outcomes = [prediction.random, prediction.sticky]
    allowed = span(report.plan.traffic.max_wait)
    notes = [
        f"It breaks where over 1% of requests wait more than {allowed}, one fails, or a backlog grows.",
        *prediction.notes,
    ]
    if prediction.sticky is prediction.random:
        header, outcomes = ["Any routing"], outcomes[:1]
        notes.append("With one replica, or one tenant, sticky routing changes nothing.")
    traffic = f"{figure(prediction.rate)} requests a second"
    if is_trace and report.trace:
        traffic = (
            f"{plural(len(report.trace.times), 'request')} over {span(report.trace.times[-1])}, {traffic} on"
            f" average and {figure(prediction.peak_rate)} at most,"
        )
    summary = (
        f"{traffic} for {plural(prediction.tenants, 'tenant')}, held {span(prediction.hold)} on average,"
        f" through {prediction.model}. A connect takes {span(report.plan.database.connect_time)}."
    )
    rows = [[label, *map(show, outcomes)] for label, show in measures.items()]
    blocks: list[str | Table] = [summary, Table(["", *header], rows, range(1, 3))]
    if prediction.own_sockets and prediction.resident_tenants:
        resident = prediction.resident_tenants
        blocks.append(
            f"A process keeps up to {plural(resident, 'tenant')} connected. Cold starts begin when A"
            " passes that, and thrashing at over twice as many."
        )
    return Section(f"simulation {prediction.service}", f"Simulation of {prediction.service}", blocks, notes)


def _advice(report: Report) -> Section:
    database = report.plan.database
    blocks: list[str | Table] = []
    if size := advice.starting_size(report.plan):
        blocks.append(
            f"Start from {plural(database.cores or 0, 'core')} {TIMES} 2 +"
            f" {plural(database.spindles, 'spindle')} = {size} connections at work, for the whole"
            " application. forebay tune measures it."
        )
    rows = [
        [
            each.service,
            figure(each.now),
            figure(each.needed) if each.needed else "not stated",
            figure(each.room),
            figure(each.recommended) if each.recommended else "none fits",
        ]
        for each in report.sizes
    ]
    if rows:
        blocks.append(
            Table(["Sockets a process", "Now", "Load needs", "Room for", "Recommended"], rows, range(1, 5))
        )
    blocks.append(
        f"{'A proxy is needed' if report.proxy.needed else 'No proxy is needed'}. {report.proxy.reason}"
    )
    return Section("advice", "Recommendations", [*blocks, *report.remarks])

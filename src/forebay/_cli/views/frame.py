"""One screen of `top`, as lines that fit a given width and height."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from math import ceil

from rich.text import Text

from forebay._cli.text import literal
from forebay._cli.views import wording
from forebay._cli.views.figures import grid, shortened, span
from forebay._cli.views.scene import Patient, Scene
from forebay._observe.evidence import counted
from forebay._observe.finding import printable
from forebay._observe.report import Report, Usage

_BLOCKS = " ▁▂▃▄▅▆▇█"
_LEAST_SCALE = 0.001  # so that microseconds do not look like mountains
_SIDE_BY_SIDE = 110
_GUTTER = 4

Panel = Callable[[int, int], list[Text]]  # from a width and a number of rows to a header and those rows


def overview(scene: Scene, chosen: Patient | None, width: int, most: int) -> list[Text]:
    """The fleet, the findings that belong to no pool, and the list of pools if there are several."""
    lines = [literal(wording.fleet_summary(scene.fleet))] if scene.fleet else []
    lines += [literal(f"{finding.code}: {finding.summary}", "red") for finding in scene.findings]
    lines += [literal(f"Not seen: {each.what}. {each.mend}", "yellow") for each in scene.unseen[:2]]
    if len(scene.patients) > 1:
        index = next((index for index, each in enumerate(scene.patients) if each is chosen), 0)
        first = max(0, min(index - most // 2, len(scene.patients) - most))
        shown = scene.patients[first : first + most]
        header = "application", "pool", "used", "waiting", "wait p99", "idle", "processes", "findings"
        table = grid(header, [_pool_row(each, each is chosen) for each in shown], width, names=2)
        for line, patient in zip(table[1:], shown, strict=True):
            line.stylize("reverse " * (patient is chosen) + "red" * bool(patient.findings))
        lines += table
    return [*lines, Text()] if lines else []


def _pool_row(patient: Patient, chosen: bool) -> tuple[object, ...]:
    report = patient.report
    return (
        ("> " if chosen else "  ") + patient.application.title,
        report.name,
        f"{report.gauges.in_use}/{wording.budget(report)}",
        report.gauges.waiting,
        span(report.recent.wait.quantile(0.99)),
        report.gauges.idle,
        patient.application.sharing(report),
        len(patient.findings),
    )


def detail(
    scene: Scene, patient: Patient | None, waits: Sequence[float | None], width: int, height: int
) -> list[Text]:
    lines, rows = [], []
    if patient is not None:
        report = patient.report
        processes = counted(patient.application.sharing(report), "process")
        lines += _flowed([patient.application.title, f"pool {report.name}", processes], width, "bold")
        lines += [_meter(report, width), *_flowed(wording.use_now(report).split(", "), width)]
        lines += _flowed(wording.use_lately(report), width, "dim")[: max(0, height // 8)]
        lines += [literal(f"{each.code}: {each.summary}", "red") for each in patient.findings[:2]]
        lines += _chart(waits, width, max(1, min(5, height // 9)))
        holds = [(each, min(each.held, report.window)) for each in report.holders]
        tenants = _usage_rows(report.recent.tenants, ((each.tenant, held) for each, held in holds))
        sites = _usage_rows(report.recent.sites, ((each.site, held) for each, held in holds))
        usage = [
            (len(each), partial(_usage, name, each))
            for name, each in (("tenant", tenants), ("call site", sites))
        ]
        rows += [usage] if width >= _SIDE_BY_SIDE and tenants else [[each] for each in usage if each[0]]
        rows.append([(len(report.holders), partial(_holders, report))])
    if scene.fleet:
        rows.append([(len(scene.fleet.members), partial(wording.fleet_members, scene.fleet))])
    return lines + _panels(rows, width, height - len(lines))


def _panels(rows: Sequence[Sequence[tuple[int, Panel]]], width: int, height: int) -> list[Text]:
    """Share the height between rows of panels. What a short one does not need goes to the others."""
    gap = int(height >= 5 * len(rows))
    wanted, given = [max(count for count, _ in row) for row in rows], [0] * len(rows)
    for _ in range(height - (1 + gap) * len(rows)):
        if short := [index for index in range(len(rows)) if given[index] < wanted[index]]:
            given[min(short, key=given.__getitem__)] += 1
    lines = []
    for row, count in zip(rows, given, strict=True):
        each = (width - _GUTTER * (len(row) - 1)) // len(row)
        beside = zip_longest(*(panel(each, count) for _, panel in row), fillvalue=Text(" " * each))
        lines += [Text()] * gap + [Text(" " * _GUTTER).join(parts) for parts in beside]
    return lines


def _flowed(parts: Sequence[str], width: int, style: str = "") -> list[Text]:
    lines: list[Text] = []
    for part in (Text(shortened(printable(part), width), style) for part in parts):
        if lines and lines[-1].cell_len + 2 + part.cell_len <= width:
            lines[-1].append(", ").append(part)
        else:
            lines.append(part)
    return lines


def _meter(report: Report, width: int) -> Text:
    now = report.gauges
    whole = max(wording.budget(report), now.in_use + now.idle, 1)
    used, opened = (ceil(width * count / whole) for count in (now.in_use, now.in_use + now.idle))
    return Text.assemble(
        ("█" * used, "red" if now.waiting else "green"),
        ("▒" * (opened - used), "cyan"),
        ("·" * (width - opened), "dim"),
    )


def _chart(waits: Sequence[float | None], width: int, height: int) -> list[Text]:
    shown = list(waits)[-width:]
    peak = max((wait or 0.0 for wait in shown), default=0.0)
    now = span(shown[-1]) if shown and shown[-1] is not None else "-"
    steps = (len(_BLOCKS) - 1) * height
    levels = [0 if wait is None else max(1, round(steps * wait / max(peak, _LEAST_SCALE))) for wait in shown]
    return [Text.assemble(("wait p99", "bold"), f" now {now}, peak {span(peak)}")] + [
        Text("".join(_BLOCKS[max(0, min(8, level - 8 * row))] for level in levels).rjust(width), "yellow")
        for row in reversed(range(height))
    ]


def _usage_rows(
    usages: Sequence[Usage], unfinished: Iterable[tuple[str | None, float]]
) -> list[Sequence[str]]:
    """The shares count leases that are still held, or a leak would come last."""
    finished = {usage.name: usage for usage in usages}
    held = {usage.name: usage.held for usage in usages}
    for name, seconds in unfinished:
        if name is not None:
            held[name] = held.get(name, 0.0) + seconds
    rows: list[Sequence[str]] = []
    whole = sum(held.values()) or 1.0
    for name, seconds in sorted(held.items(), key=lambda item: -item[1]):
        usage = finished.get(name, Usage())
        hold, in_database = (
            span(each / usage.leases) if usage.leases else "-" for each in (usage.held, usage.in_database)
        )
        # No mean can be given of the waits: those that ended in a refusal belong to no lease.
        rows.append(
            (name, f"{seconds / whole:.0%}", hold, span(usage.waited), in_database, f"{usage.leases:,}")
        )
    return rows


def _usage(kind: str, rows: Sequence[Sequence[str]], width: int, most: int) -> list[Text]:
    return grid((kind, "share", "hold", "waited", "in db", "leases"), rows[:most], width)


def _holders(report: Report, width: int, most: int) -> list[Text]:
    rows = [
        (each.site, each.tenant or "", span(each.held), span(each.in_database), each.pid)
        for each in report.holders[:most]
    ]
    return grid((f"held now: {len(report.holders)}", "tenant", "for", "in db", "pid"), rows, width, names=2)

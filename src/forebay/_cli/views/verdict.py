"""What `doctor` concludes, of processes or of a server, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from forebay._cli.text import literal
from forebay._cli.views import wording
from forebay._cli.views.scene import Patient, Scene
from forebay._examine.report import Cell, Examination, Table, Unseen
from forebay._observe.evidence import counted
from forebay._observe.finding import Finding

_VERSION = 1
_WIDEST = 100
_MEMBERS_SHOWN = 20
_STATUS = ("healthy", "findings", "error")


@dataclass(frozen=True, slots=True)
class Verdict:
    scene: Scene = field(default_factory=Scene)
    examination: Examination | None = None

    @property
    def findings(self) -> list[tuple[Finding, Patient | None]]:
        general = [*self.scene.findings, *(self.examination.findings if self.examination else ())]
        of_pools = [(finding, patient) for patient in self.scene.patients for finding in patient.findings]
        return [*of_pools, *((finding, None) for finding in general)]

    @property
    def unseen(self) -> list[Unseen]:
        return self.examination.unseen if self.examination else self.scene.unseen

    @property
    def exit_code(self) -> int:
        return 2 if self.scene.nothing else int(bool(self.findings))

    def to_json(self) -> dict[str, Any]:
        scene = self.scene
        return {
            "version": _VERSION,
            "status": _STATUS[self.exit_code],
            "error": scene.nothing,
            "findings": [
                {
                    **finding.to_json(),
                    "application": patient and patient.application.title,
                    "pool": patient and patient.report.name,
                }
                for finding, patient in self.findings
            ],
            "unseen": [asdict(each) for each in self.unseen],
            "applications": [
                {
                    "name": application.title,
                    "directory": application.directory,
                    "processes": [
                        {"host": each.identity.host, "pid": each.identity.pid}
                        for each in application.processes
                    ],
                    "pools": [_pool_json(patient) for patient in scene.of(application)],
                }
                for application in scene.applications
            ],
            "fleet": scene.fleet and _fleet_json(asdict(scene.fleet)),
            "server": self.examination and self.examination.as_json(),
        }


def _pool_json(patient: Patient) -> dict[str, Any]:
    report, recent = patient.report, patient.report.recent
    return {
        "name": report.name,
        "server": report.server,
        "processes": patient.application.sharing(report),
        "max_connections": report.budget,
        **asdict(report.gauges),
        "regime": report.regime,
        "recent": {
            "seconds": report.window,
            "leases": recent.hold.count,
            **asdict(recent.counts),
            **{f"wait_p{rank}": recent.wait.quantile(rank / 100) for rank in (50, 99)},
            **{f"hold_p{rank}": recent.hold.quantile(rank / 100) for rank in (50, 99)},
        },
        "findings": [finding.to_json() for finding in patient.findings],
    }


def _fleet_json(fleet: dict[str, Any]) -> dict[str, Any]:
    for member in fleet["members"]:
        member["answered"] = member.pop("report") is not None
    return fleet


def show(verdict: Verdict) -> None:
    page, scene = _Page(wording.open_console(stderr=bool(verdict.scene.nothing))), verdict.scene
    if scene.nothing:
        page.console.print(literal(scene.nothing), soft_wrap=True)  # it may end in a command to paste
    if scene.fleet and scene.fleet.members:
        page.section(wording.fleet_summary(scene.fleet))
        for line in wording.fleet_members(scene.fleet, min(page.width, 72), _MEMBERS_SHOWN):
            page.console.print(line)
        page.more(len(scene.fleet.members) - _MEMBERS_SHOWN)
    for application in scene.applications:
        processes = counted(len(application.processes), "process")
        page.section(f"{application.title} in {application.directory}: {processes}")
        for patient in scene.of(application):
            page.pool(patient)
    if verdict.examination:
        page.server(verdict.examination)
    page.findings(scene.findings, 0)
    if verdict.unseen:
        page.section("Not seen")
    for each in verdict.unseen:
        page.say(f"{each.what.rstrip('.')}. {each.mend}", 2)
        page.statements(each.statements)
    if not scene.nothing:
        count = len(verdict.findings)
        if count:
            page.section(f"{counted(count, 'finding')}.", "red")
        elif verdict.unseen:
            page.section("No findings in what could be seen.", "yellow")
        else:
            page.section("No findings.", "green")


class _Page:
    def __init__(self, console: Console) -> None:
        self.console, self.width = console, min(console.width, _WIDEST)
        self._begun = False

    def say(self, text: str | Text, indent: int = 0) -> None:
        self._begun = True
        text = literal(text) if isinstance(text, str) else text
        for line in text.wrap(self.console, max(10, self.width - indent), overflow="fold"):
            line.rstrip()
            self.console.print(Text(" " * indent) + line, soft_wrap=True)

    def section(self, title: str, style: str = "") -> None:
        if self._begun:
            self.console.print()
        self.say(literal(title, f"bold {style}"))

    def more(self, count: int) -> None:
        if count > 0:
            self.say(literal(f"and {count:,} more", "dim"))

    def statements(self, statements: Iterable[str]) -> None:
        for statement in statements:  # never wrapped, so that they can be pasted
            self.console.print(literal(f"    {statement}", "cyan"), soft_wrap=True)

    def findings(self, findings: Iterable[Finding], indent: int) -> None:
        for finding in findings:
            self.console.print()
            self.say(
                Text.assemble(literal(finding.code, "bold red"), literal(f": {finding.summary}")), indent
            )
            details = {
                "At": finding.site,
                "Line": finding.line if finding.line != finding.site else None,
                "Route": finding.route,
                "Tenant": finding.tenant,
                "Remedy": finding.remedy,
                "Price": finding.price,
            }
            for label, value in details.items():
                if value:
                    self.say(Text.assemble((f"{label}: ", "bold"), literal(value)), indent + 2)

    def pool(self, patient: Patient) -> None:
        report = patient.report
        where = "" if report.server.rpartition("://")[2] in report.name else f" on {report.server}"
        self.say(f"Pool {report.name}{where}: {wording.use_now(report)}", 2)
        self.say(literal(", ".join(wording.use_lately(report)), "dim"), 2)
        self.findings(patient.findings, 4)

    def server(self, examination: Examination) -> None:
        self.section(f"{examination.product} at {examination.server}")
        for table in _condensed(examination.tables):
            self.table(table)
        self.findings(examination.findings, 0)
        if examination.advice:
            self.section("Advice")
        for advice in examination.advice:
            self.say(advice.summary, 2)
            self.statements(advice.statements)

    def table(self, table: Table) -> None:
        self.section(table.title)
        rows = [[_cell(value) for value in row] for row in table.rows]
        if self.console.width < 10 * len(table.columns):  # too narrow for columns: a paragraph for each row
            for row in rows:
                first, *rest = zip(table.columns, row, strict=True)
                self.say(": ".join(first), 2)
                self.say(", ".join(f"{name}: {value}" for name, value in rest if value), 4)
        else:
            shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for index, name in enumerate(table.columns):
                is_text = any(isinstance(row[index], str) for row in table.rows)
                shown.add_column(literal(name), justify="left" if is_text else "right", overflow="fold")
            for row in rows:
                shown.add_row(*map(literal, row))
            self.console.print(shown)
        self.more(table.omitted)


def _condensed(tables: Iterable[Table]) -> Iterator[Table]:
    """Without the empty ones, and with those that count the same things by different fields as one."""
    for (subject, columns), group in groupby(
        (table for table in tables if table.rows),
        key=lambda table: (table.title.partition(" by ")[0], table.columns[1:]),
    ):
        if len(alike := list(group)) == 1:
            yield alike[0]
            continue
        rows: list[tuple[Cell, ...]] = []
        for table in alike:
            rows += [(f"{table.columns[0]} {name}", *counts) for name, *counts in table.rows]
            if table.omitted:
                rows.append((f"and {table.omitted:,} more", *(None for _ in columns)))
        yield Table(subject, ("by", *columns), rows)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}"
    return "" if value is None else str(value)

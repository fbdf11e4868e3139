"""The lines that `doctor` and `top` share."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from forebay._cli.views.figures import grid, span
from forebay._observe.evidence import counted
from forebay._observe.report import Report

if TYPE_CHECKING:
    from forebay._fleet import FleetView


def open_console(*, stderr: bool = False) -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a tenant's name may be beyond the terminal's encoding
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def budget(report: Report) -> int:
    """What the merged pools may hold together. In a fleet, each one's own limit may be the whole fleet's."""
    return min(report.budget, report.limits.fleet or report.budget)


def use_now(report: Report) -> str:
    now = report.gauges
    extras = {"at the gate": now.waiting_at_gate, "opening": now.opening, "closing": now.closing}
    return (
        f"{now.in_use:,} of {budget(report):,} in use, {now.idle:,} idle, {now.waiting:,} waiting"
        + "".join(f", {count:,} {label}" for label, count in extras.items() if count)
    )


def use_lately(report: Report) -> list[str]:
    recent, active = report.recent, report.gauges.active_tenants
    parts = [
        f"{counted(recent.hold.count, 'lease')} in the last {report.window:.0f} s",
        f"wait p99 {span(recent.wait.quantile(0.99))}",
        f"hold p99 {span(recent.hold.quantile(0.99))}",
        counted(recent.counts.connects, "connect"),
        counted(recent.counts.timeouts, "timeout"),
    ]
    return parts + [f"{counted(active, 'active tenant')} ({report.regime})"] * bool(active)


def fleet_summary(fleet: FleetView) -> str:
    return (
        f"Fleet {fleet.name}: {fleet.held:,} of {fleet.limit:,} slots held by "
        f"{counted(len(fleet.members), 'member')}"
    ) + ", recovering the coordinator's data" * fleet.recovering


def fleet_members(fleet: FleetView, width: int, most: int) -> list[Text]:
    members = sorted(fleet.members, key=lambda each: (-each.demand, -each.held, each.host, each.pid))[:most]
    return grid(
        ("member", "held", "share", "demand", "sockets", "weight"),
        [(f"{m.host}:{m.pid}", m.held, m.share, m.demand, m.sockets, f"{m.weight:g}") for m in members],
        width,
    )

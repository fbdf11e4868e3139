"""The lines of the results table, and the machine that they were measured on."""

import math
import os
import platform
import re
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

PACKAGES = ["psycopg", "psycopg-pool", "asyncpg", "asyncmy", "uvloop"]


@dataclass(frozen=True)
class Target:
    """A bound on forebay's figure divided by the peer's."""

    bound: float
    higher_is_better: bool = True

    def is_met(self, ratio):
        return ratio >= self.bound if self.higher_is_better else ratio <= self.bound

    def __str__(self):
        return f"{'≥' if self.higher_is_better else '≤'} {self.bound:g}x"


def at_least(bound):
    return Target(bound)


def at_most(bound):
    return Target(bound, higher_is_better=False)


@dataclass(frozen=True)
class Line:
    workload: str
    figures: dict[str, str]
    ratio: float | None = None
    target: Target | str = ""
    met: bool | None = None
    values: dict[str, float] = field(default_factory=dict)


def compare(workload, figures, unit, target, *, against=None, remarks=None):
    """Set forebay's figure against that of the peer named, or else the best peer's."""
    peers = [value for name, value in figures.items() if name != "forebay" and against in (None, name)]
    shown = {name: f"{number(value)}{unit}{(remarks or {}).get(name, '')}" for name, value in figures.items()}
    if "forebay" not in figures or not peers:
        return Line(workload, shown, target=target)
    best = max(peers) if target.higher_is_better else min(peers)
    # A peer that scored nothing shows a fault in the run, not a win.
    ratio = figures["forebay"] / best if best else math.nan
    return Line(workload, shown, ratio, target, target.is_met(ratio), figures)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def note(text):
    print(text, file=sys.stderr, flush=True)


def table(lines, server_versions):
    rows = [["Workload", "Figures", "Ratio", "Target", "Result"], ["---"] * 5]
    rows += [
        [
            line.workload,
            "; ".join(f"{name} {figure}" for name, figure in line.figures.items()),
            "" if line.ratio is None else f"{line.ratio:.2f}x",
            str(line.target),
            {True: "met", False: "**missed**", None: ""}[line.met],
        ]
        for line in lines
    ]
    software = [
        f"{platform.python_implementation()} {platform.python_version()}",
        *server_versions,
        *(f"{package} {version(package)}" for package in PACKAGES),
    ]
    return "\n".join(
        [
            *(f"| {' | '.join(row)} |" for row in rows),
            "",
            f"{_processor()}, {os.cpu_count()} cores for clients and servers together, {platform.system()}.",
            f"{', '.join(software)}.",
        ]
    )


def _processor():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()

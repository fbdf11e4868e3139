"""The measurements, and what may be concluded from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import median
from typing import Any

from forebay._observe.evidence import counted
from forebay._tune.knee import knee_of
from forebay._tune.worker import Tally

FORMAT_VERSION = 1

_FULL_PROCESS = 0.75  # of a core, beyond which threads queue for the GIL
_SHARE_OF_MACHINE = 0.3  # beyond which a server on the same machine lacks the cores that the generator takes
_STARVED = 0.2
_NOISY = 0.25
_UNCONFIRMED = 0.15  # more than the margin by which a knee is chosen


def rate_of(tallies: Sequence[Tally]) -> float:
    return sum(tally.rate for tally in tallies)


@dataclass(frozen=True, slots=True)
class Point:
    connections: int
    throughput: float  # runs a second, in the median pass
    spread: float  # between the fastest and the slowest pass, as a share of the throughput
    doubt: float  # between the median pass and the nearest other, likewise
    p50: float | None
    p99: float | None
    conflicts: int
    generator_cores: float
    busiest_process: float  # its share of one core
    starved: float  # the share of the clients' time spent waiting for a core

    @classmethod
    def of(cls, connections: int, passes: Sequence[Sequence[Tally]]) -> Point:
        """Each pass has a tally from each process."""
        rates = [rate_of(each) for each in passes]
        latencies = sorted(value for each in passes for tally in each for value in tally.latencies)
        p50, p99 = (latencies[int(share * len(latencies))] if latencies else None for share in (0.5, 0.99))
        return cls(
            connections,
            median(rates),
            (max(rates) - min(rates)) / (median(rates) or 1),
            min((high - low for low, high in pairwise(sorted(rates))), default=0.0) / (median(rates) or 1),
            p50,
            p99,
            sum(tally.conflicts for each in passes for tally in each),
            median(sum(tally.cores for tally in each) for each in passes),
            median(max(tally.cores for tally in each) for each in passes),
            median(sum(tally.starved for tally in each) for each in passes) / connections,
        )


@dataclass(frozen=True, slots=True)
class Curve:
    server: str
    points: list[Point]
    verdict: str  # "knee", "no-knee" or "generator-bound"
    knee: int | None
    summary: str
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        setting = self.knee and {"max_connections": self.knee}
        return {"version": FORMAT_VERSION, **asdict(self), "setting": setting}


def knee_among(points: Sequence[Point]) -> int | None:
    return knee_of([point.connections for point in points], [point.throughput for point in points])


def conclude(server: str, points: list[Point], ceiling: str, shared_cores: int | None) -> Curve:
    """`ceiling` is what kept the count from going higher. `shared_cores` is for a server on this machine."""
    knee = knee_among(points)
    notes = []
    spread = median(point.spread for point in points)
    noise = f"Passes differ by {spread:.0%}. Raise --seconds, or measure at a quieter time."
    unconfirmed = median(point.doubt for point in points) > _UNCONFIRMED
    if spread > _NOISY and not unconfirmed:
        notes.append(noise)
    if conflicts := sum(point.conflicts for point in points):
        notes.append(f"{conflicts:,} runs lost a deadlock or a serialization conflict, and are not counted.")
    last = points[-1]
    judged = next((point for point in points if point.connections == knee), last)
    if cause := _generator_limit(judged, shared_cores):
        summary = (
            f"No knee can be named: at {_connections(judged)} the load generator {cause}, so the curve shows"
            f" its limit. The server can do at least {_rate(max(point.throughput for point in points))}."
        )
        return Curve(server, points, "generator-bound", None, summary, notes)
    if judged.starved >= _STARVED:
        notes.append(
            f"The generator shares the server's machine, and waited for a core {judged.starved:.0%} of the"
            " time. The figures may be low; another machine would give truer ones."
        )
    if unconfirmed:
        return Curve(server, points, "no-knee", None, f"No knee can be told from the noise. {noise}", notes)
    if knee is None:
        summary = (
            f"No knee was reached: the curve had not levelled off by {_connections(last)}"
            f" ({_rate(last.throughput)}). {ceiling}"
        )
        return Curve(server, points, "no-knee", None, summary, notes)
    summary = (
        f"The knee is at {_connections(judged)}: {_rate(judged.throughput)}."
        f" {last.connections} give {last.throughput / judged.throughput:.0%} of that"
    )
    if last.p50 and judged.p50:
        summary += f", at {last.p50 / judged.p50:.1f} times the median latency"
    return Curve(server, points, "knee", knee, summary + ".", notes)


def _generator_limit(point: Point, shared_cores: int | None) -> str | None:
    if shared_cores and point.generator_cores >= _SHARE_OF_MACHINE * shared_cores:
        return f"took {point.generator_cores:.1f} of the {shared_cores} cores that it shares with the server"
    if point.busiest_process >= _FULL_PROCESS:
        return f"had a process that was {point.busiest_process:.0%} busy"
    # Beside a saturated server the generator is bound to wait for cores; anywhere else it should not.
    if not shared_cores and point.starved >= _STARVED:
        return f"waited for a core {point.starved:.0%} of the time"
    return None


def _connections(point: Point) -> str:
    return counted(point.connections, "connection")


def _rate(throughput: float) -> str:
    return f"{runs(throughput)} runs a second"


def runs(throughput: float) -> str:
    return f"{throughput:,.{int(throughput < 100)}f}"

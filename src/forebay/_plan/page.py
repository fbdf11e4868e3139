"""The report as one HTML file. Charts are placed in percentages, so their text keeps its size on a phone."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise
from math import ceil, floor, inf, log10

from jinja2 import Environment, StrictUndefined

from forebay._plan.breaks import with_replicas, with_tenants
from forebay._plan.demand import demand
from forebay._plan.predict import Prediction
from forebay._plan.report import Report
from forebay._plan.sections import sections, verdict
from forebay._plan.trace import Trace
from forebay._plan.values import figure

Point = tuple[float, float]
_POINTS = 60
_MOST_CURVES = 3


@dataclass(frozen=True)
class Bars:
    title: str
    bars: list[tuple[str, float, str]]  # a label, the length in percent, and the value
    limit: tuple[str, float] | None = None


@dataclass(frozen=True)
class Lines:
    title: str
    across: str
    series: dict[str, list[Point]]  # in percent, like the ticks
    x_ticks: list[tuple[str, float]]
    y_ticks: list[tuple[str, float]]
    limit: tuple[str, float] | None
    here: tuple[str, float] | None
    dotted: bool


def _ticks(most: float) -> list[float]:
    """Up to five round steps, of which the last covers `most`."""
    power = 10.0 ** floor(log10(most / 5))
    step = next(power * each for each in (1, 2, 5, 10, 20) if power * each * 5 >= most)
    return [step * index for index in range(ceil(most / step - 1e-9) + 1)]


def _lines(
    title: str,
    across: str,
    series: dict[str, list[Point]],
    limit: tuple[str, float] | None = None,
    here: tuple[str, float] | None = None,
    *,
    dotted: bool = False,
) -> Lines:
    points = [point for each in series.values() for point in each]
    xs = _ticks(max(here[1] if here else 0, *(x for x, _ in points)) or 1)
    ys = _ticks(max(limit[1] * 1.1 if limit else 0, *(y for _, y in points)) or 1)
    return Lines(
        title,
        across,
        {name: [(x / xs[-1] * 100, y / ys[-1] * 100) for x, y in each] for name, each in series.items()},
        [(figure(x), x / xs[-1] * 100) for x in xs],
        [(figure(y), y / ys[-1] * 100) for y in ys],
        limit and (limit[0], limit[1] / ys[-1] * 100),
        here and (here[0], here[1] / xs[-1] * 100),
        dotted,
    )


def _bars(title: str, values: Sequence[tuple[str, float]], limit: tuple[str, float] | None = None) -> Bars:
    most = max([value for _, value in values if value < inf] + [limit[1] if limit else 0]) * 1.05 or 1
    bars = [(label, min(100, value / most * 100), figure(value)) for label, value in values]
    return Bars(title, bars, limit and (limit[0], limit[1] / most * 100))


def _counts(most: int) -> Iterable[int]:
    return sorted({1 + (most - 1) * step // _POINTS for step in range(_POINTS + 1)})


def _break_charts(report: Report, limit: tuple[str, float]) -> Iterator[Lines]:
    plan = report.plan
    services = {each.name: each for each in plan.services}
    for found in report.breaks[: 1 + _MOST_CURVES]:
        service = services.get(found.service or "")
        now = service.most_replicas if service else plan.tenants.count
        counts = _counts(ceil(max(5, (found.at or 0) * 1.5, (now or 0) * 1.5, 0 if service or now else 40)))
        plans = (with_replicas(plan, service, n) if service else with_tenants(plan, n) for n in counts)
        points = [(float(n), demand(each).peak) for n, each in zip(counts, plans, strict=True)]
        if all(peak < inf for _, peak in points) and points[0][1] != points[-1][1]:
            across = f"most replicas of {service.name}" if service else "tenants"
            yield _lines(
                f"Peak connections by {across}",
                across,
                {"peak": points},
                limit,
                ("planned", now) if now else None,
            )


def _trace_chart(trace: Trace) -> Lines:
    length = trace.times[-1]
    unit, size = ("hours", 3600) if length > 10_800 else ("minutes", 60) if length > 300 else ("seconds", 1)
    edges = [length * step / _POINTS for step in range(_POINTS + 1)]
    points = [
        (
            (start + end) / 2 / size,
            (bisect_left(trace.times, end) - bisect_left(trace.times, start)) / (end - start),
        )
        for start, end in pairwise(edges)
    ]
    return _lines("Requests a second in the trace", unit, {"requests": points})


def _simulation_charts(report: Report, prediction: Prediction) -> Iterator[Lines | Bars]:
    outcomes = {"random": prediction.random, "sticky": prediction.sticky}
    if prediction.sticky is prediction.random:
        outcomes = {"any routing": prediction.random}
    else:
        cold = [(name, each.cold_connects_per_request * 100) for name, each in outcomes.items()]
        yield _bars("Cold connects for 100 requests", cold)
    allowed = report.plan.traffic.max_wait * 1000
    series = {
        name: sorted(
            (rate, min(p99 * 1000, 2 * allowed))
            for rate, p99, *_ in [(prediction.rate, each.wait["p99"]), *each.trials]
        )
        for name, each in outcomes.items()
    }
    is_cut = any(wait == 2 * allowed for points in series.values() for _, wait in points)
    title = "Wait p99 by rate, in ms" + f", cut off at {figure(2 * allowed)}" * is_cut
    yield _lines(
        title, "requests a second", series, ("max_wait", allowed), ("now", prediction.rate), dotted=True
    )
    if report.trace and prediction.random.cold_connects is not None:
        yield _trace_chart(report.trace)


def render(report: Report, printable: Callable[[object], str]) -> str:
    """`printable` defuses what escaping leaves, such as a mark that would reverse the figures after it."""
    usable = report.plan.database.usable
    limit = (f"{figure(usable)} usable", float(usable))
    parts = sorted(report.demand.parts, key=lambda part: part.sockets.deploying, reverse=True)[:12]
    totals = [("Steady", report.demand.total), ("Peak", report.demand.peak)]
    shares = [(f"{part.name} at the peak", part.sockets.deploying) for part in parts if len(parts) > 1]
    charts: dict[str, list[Lines | Bars]] = {
        "connections": [_bars("Connections against the server's limit", totals + shares, limit)],
        "breaks": [*_break_charts(report, limit)],
        **{f"simulation {each.service}": [*_simulation_charts(report, each)] for each in report.predictions},
    }
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(
        fits=report.fits, verdict=verdict(report), sections=sections(report), charts=charts
    )

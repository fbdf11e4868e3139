"""The curve as text: a row for each count, with a bar for throughput and one for latency."""

from forebay._tune.curve import Curve, runs

_HEADER = ("conns", "runs/s", "p50 ms", "p99 ms")
_MARK = " < knee"
_SHORTEST_BAR, _LONGEST_BAR = 6, 40


def plot(curve: Curve, width: int, block: str) -> list[str]:
    points = curve.points
    rows = [_HEADER] + [
        (
            str(point.connections),
            runs(point.throughput),
            *("-" if value is None else f"{value * 1000:,.2f}" for value in (point.p50, point.p99)),
        )
        for point in points
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = width - sum(widths) - 2 * len(widths) - len(_MARK) - 2
    # A narrow terminal keeps the throughput's bar, and a narrower one only the figures.
    second = min(room // 3, _LONGEST_BAR) if room // 3 >= _SHORTEST_BAR else 0
    first = max(0, min(room - second, _LONGEST_BAR))
    throughput = _bars([point.throughput for point in points], first, block)
    latency = _bars([point.p99 or 0 for point in points], second, block)
    marks = ["", *(_MARK * (point.connections == curve.knee) for point in points)]
    lines = []
    for row, fast, slow, mark in zip(rows, ["", *throughput], ["", *latency], marks, strict=True):
        count, rate, p50, p99 = (cell.rjust(size) for cell, size in zip(row, widths, strict=True))
        lines.append(f"{count}  {rate} {fast + mark:{first + len(_MARK)}}  {p50}  {p99} {slow}".rstrip())
    return lines


def _bars(values: list[float], width: int, block: str) -> list[str]:
    top = max(values) or 1
    return [block * round(width * value / top) for value in values]

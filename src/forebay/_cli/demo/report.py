"""The demo's output. It fits 40 columns and has no control codes when piped."""

import shutil
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import click

from forebay._cli.demo.load import Outcome
from forebay._cli.traffic import percentile

_STEPS = 100


def say(text: str, indent: str = "") -> None:
    width = min(shutil.get_terminal_size().columns, 80) - 1
    click.echo(textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent))


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Show a bar, moved by calling the result with the share done."""
    bar = click.progressbar(
        length=_STEPS, label=label, bar_template="%(label)-16s [%(bar)s] %(info)s", width=12
    )
    bar.show_eta = False
    with bar:
        yield lambda share: bar.update(int(share * _STEPS) - bar.pos)
        bar.update(_STEPS - bar.pos)


def _latency(outcome: Outcome, share: float) -> str:
    if not outcome.latencies:
        return "-"
    milliseconds = percentile(outcome.latencies, share) * 1000
    return f"{milliseconds:,.{2 if milliseconds < 10 else 0}f}"


_LINES: dict[str, Callable[[Outcome], str]] = {
    "requests served": lambda outcome: f"{len(outcome.latencies):,}",
    "  a second": lambda outcome: f"{len(outcome.latencies) / outcome.seconds:,.0f}",
    "requests failed": lambda outcome: f"{outcome.failures.total():,}",
    "connects": lambda outcome: f"{outcome.connects:,}",
    "peak connections": lambda outcome: f"{outcome.peak:,}",
    "p50 latency, ms": lambda outcome: _latency(outcome, 0.5),
    "p99 latency, ms": lambda outcome: _latency(outcome, 0.99),
}


def compare(outcomes: Mapping[str, Outcome]) -> None:
    click.secho("\n" + " " * 17 + "".join(f"{name:>11}" for name in outcomes), bold=True)
    for label, figure in _LINES.items():
        click.echo(f"{label:17}" + "".join(f"{figure(each):>11}" for each in outcomes.values()))
    for name, outcome in outcomes.items():
        if outcome.failures:
            click.echo(f"\nWhy {name} requests failed:")
        for cause, count in outcome.failures.most_common():
            say(f"{count:,}: {cause}", indent="  ")
    click.echo()

"""Runs benchmarks. The table goes to standard output, each trial to standard error."""

import os
import resource
import time
import traceback
from pathlib import Path

import click
import uvloop

from bench import (
    checkout,
    churn,
    diagnosis,
    django_views,
    fairness,
    fleet,
    interfaces,
    mongo,
    overload,
    planning,
    proxy,
    recovery,
    scale,
    sqlalchemy_engine,
    throughput,
)
from bench.chart import draw
from bench.lab import Lab
from bench.report import Line, note, table

BENCHMARKS = {
    **churn.BENCHMARKS,
    "checkout": checkout.warm,
    "one-tenant": throughput.one_tenant,
    "noisy": fairness.noisy,
    "sweep": fairness.sweep,
    "scale": scale.scale,
    "one-query": throughput.one_query,
    "schemas": throughput.schemas,
    "restart": recovery.restart,
    **mongo.BENCHMARKS,
    **sqlalchemy_engine.BENCHMARKS,
    **django_views.BENCHMARKS,
    **overload.BENCHMARKS,
    **interfaces.BENCHMARKS,
    **diagnosis.BENCHMARKS,
    **planning.BENCHMARKS,
    **fleet.BENCHMARKS,
    **proxy.BENCHMARKS,
}
POSITIVE = click.FloatRange(0, min_open=True)


@click.command(epilog=f"Names: {', '.join(BENCHMARKS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[NAME]...")
@click.option("--only", multiple=True, help="Run only contestants whose name starts so. Repeatable.")
@click.option("--rate", type=POSITIVE, help="One trial at this many requests a second, in place of a search.")
@click.option("--seconds", type=POSITIVE, help="The counted length of each trial.")
@click.option(
    "--keep",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep PostgreSQL's data in this directory, for the next run to reuse.",
)
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the headline workload's result in this SVG file.",
)
def main(names, only, rate, seconds, keep, chart):
    """Run the named benchmarks, or all, and print a Markdown table.

    The exit status is 1 if one of them broke. A missed target is a result, not a failure.
    """
    os.environ.setdefault("TESTBED_CONDA", "1")  # the same server versions on every machine
    # PgBouncer's clients for 1,000 tenants need more files than the usual soft limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    lines, broken = [], False
    with Lab(only=only, rate=rate, seconds=seconds, keep=keep) as lab:
        for name in names or BENCHMARKS:
            note(f"== {name}")
            start = time.monotonic()
            try:
                lines += uvloop.run(BENCHMARKS[name](lab))
                if name == "headline" and chart:
                    draw(lines[-1].values, chart)
            except Exception as error:
                traceback.print_exc()
                lines.append(Line(name, {"broke": type(error).__name__}))
                broken = True
            note(f"   took {time.monotonic() - start:.0f} s")
        click.echo(table(lines, lab.versions))
    raise SystemExit(broken)


if __name__ == "__main__":
    main(prog_name="python -m bench")

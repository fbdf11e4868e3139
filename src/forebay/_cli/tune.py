"""`forebay tune`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from forebay._cli.options import NoAnswer

if TYPE_CHECKING:
    from forebay._tune.curve import Curve
    from forebay._tune.sweep import Options


def _seconds(context: click.Context, option: click.Parameter, value: float) -> float:
    if not 0 < value <= 600:  # click's own range lets NaN through
        raise click.BadParameter("must be above 0 and at most 600.")
    return value


@click.command(context_settings={"allow_extra_args": True, "show_default": True})
@click.argument("url")
@click.option(
    "--sql",
    required=True,
    metavar="FILE",
    help="The statements of one typical request. Each run of the file is one transaction.",
)
@click.option(
    "--max-connections",
    type=click.IntRange(1, 1024),
    default=64,
    help="The most connections to try, if the server has that many to spare.",
)
@click.option("--seconds", default=3.0, callback=_seconds, help="Time measured at each count.")
@click.option("--timeout", default=10.0, callback=_seconds, help="Seconds that one statement may take.")
@click.option("--allow-writes", is_flag=True, help="Let the file write, and commit each run.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.pass_context
def tune(
    context: click.Context,
    url: str,
    sql: str,
    max_connections: int,
    seconds: float,
    timeout: float,
    allow_writes: bool,
    as_json: bool,
) -> None:
    """Measure how many connections a server can put to use.

    Runs the SQL file as fast as the server allows, on more and more connections, and names the count
    beyond which throughput stops rising. This slows the server's other clients. URL is that of a
    PostgreSQL, MySQL or MariaDB database.

    Exits with 0 if it names a knee, 1 if it cannot, and 2 on an error.
    """
    if context.args:
        # click's own message would repeat the argument, which may hold a password.
        raise click.UsageError("tune takes one URL. Give the file with --sql.")

    import json

    from forebay._tune.sweep import Options

    curve = _measure(url, sql, Options(max_connections, seconds, timeout, allow_writes))
    if as_json:
        click.echo(json.dumps(curve.as_json(), indent=2))
    else:
        _show(curve)
    context.exit(0 if curve.knee else 1)


def _measure(url: str, sql: str, options: Options) -> Curve:
    from pathlib import Path

    from rich.console import Console

    from forebay._cli.signals import deferred_signals
    from forebay._errors import Error
    from forebay._observe.finding import printable
    from forebay._tune import sweep

    with deferred_signals() as exit_if_signalled, Console(stderr=True).status("Connecting") as status:

        def progress(text: str) -> None:
            exit_if_signalled()
            status.update(text)

        try:
            return sweep.tune(url, Path(sql), options, progress)
        except Error as error:
            raise NoAnswer(printable(error)) from None


def _show(curve: Curve) -> None:
    import shutil
    import sys
    import textwrap

    from forebay._observe.finding import printable
    from forebay._tune.plot import plot

    width = shutil.get_terminal_size().columns
    click.echo("\n".join(plot(curve, width, "█" if "utf" in sys.stdout.encoding.lower() else "#")))
    paragraphs = [curve.summary, *curve.notes]
    if curve.knee:
        paragraphs.append(
            f"Use max_connections={curve.knee} for all processes together: divide it among them, or give it"
            " to forebay.Fleet. Add to it if requests hold a connection while they do other work."
        )
    elif curve.verdict == "generator-bound":
        paragraphs.append("Run tune from another machine with more cores, or give it a heavier request.")
    for paragraph in paragraphs:
        click.echo("\n" + textwrap.fill(printable(paragraph), min(width, 100), break_on_hyphens=False))

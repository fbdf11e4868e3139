"""`forebay plan`. Each flag is a key of the plan file, and is checked as one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forebay._cli.options import NoAnswer

if TYPE_CHECKING:
    from collections.abc import Callable

    from forebay._plan.report import Report

# The option and its metavar, the table and key that it sets, and its help.
_FLAGS = [
    ("--engine NAME", "database.engine", "postgresql (the default), mysql or mongodb."),
    ("--max-connections N", "database.max_connections", "The server's limit."),
    ("--reserved N", "database.reserved", "Slots that the application cannot use."),
    ("--cores N", "database.cores", "The server's cores."),
    ("--spindles N", "database.spindles", "Effective spindles; 1 for an SSD."),
    ("--members N", "database.members", "Members of the MongoDB replica set."),
    ("--monitoring MODE", "database.monitoring", "MongoDB's serverMonitoringMode: stream or poll."),
    ("--connect-time TIME", "database.connect_time", "One connect to an unloaded server. [15ms]"),
    ("--pool KIND", "service.pool", "forebay (the default), tenant-window, or a library such as sqlalchemy."),
    ("--size N", "service.size", "One pool's size: connections, threads or children."),
    ("--overflow N", "service.overflow", "SQLAlchemy's max_overflow."),
    ("--per-tenant", "service.per_tenant", "The library keeps a pool for each tenant."),
    ("--central N", "service.central", "Sockets for the central database."),
    ("--window N", "service.window", "Tenant pools in the tenant window."),
    ("--base N", "service.base", "The size of the first tenant pools."),
    ("--floor N", "service.floor", "The least size of a tenant pool."),
    ("--processes N", "service.processes", "Processes in each replica."),
    ("--replicas N", "service.replicas", "Replicas in the steady state."),
    ("--max-replicas N", "service.max_replicas", "The autoscaler's maximum."),
    ("--surge N|P%", "deploy.surge", "Replicas that a deploy adds. [25%, rounded up]"),
    ("--fleet N", "fleet.max_connections", "A budget that all processes share."),
    ("--proxy N", "proxy.max_connections", "The budget of a forebay proxy in front of the server."),
    ("--other N", "other.connections", "Connections for cron, migrations and people."),
    ("--tenants N", "tenants.count", "Number of tenants."),
    ("--layout KIND", "tenants.layout", "What a tenant has: database (the default), login, schema or rows."),
    ("--skew S", "tenants.skew", "Zipf exponent of the tenants' traffic; 0 is even. [1]"),
    ("--rate N", "traffic.rate", "Requests a second, over all replicas."),
    ("--hold TIME", "traffic.hold", "How long a request holds its connection, as in 5ms."),
    ("--outside TIME", "traffic.outside", "More time held, during calls to other services."),
    ("--sticky", "routing.sticky", "Each tenant goes to one replica."),
    ("--attempts N", "retry.attempts", "Connect attempts, for the worst wait on a dead database."),
    ("--timeout TIME", "retry.timeout", "The timeout of each attempt."),
    ("--gap TIME", "retry.gap", "The pause between attempts."),
    (
        "--trace FILE",
        "traffic.trace",
        "A request log in CSV or JSON Lines, gzipped or not; - is standard input.",
    ),
]
_ROLES = ("time", "tenant", "duration")


def _with_flags(command: Callable[..., None]) -> Callable[..., None]:
    for role in reversed(_ROLES):
        command = click.option(f"--{role}-column", metavar="NAME", help=f"The trace's {role} column.")(
            command
        )
    for usage, target, text in reversed(_FLAGS):
        option, _, metavar = usage.partition(" ")
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
        command = click.option(option, target.replace(".", "_"), help=text, **kind)(command)
    return command


@click.command(no_args_is_help=True)
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_with_flags
@click.option(
    "--duration-unit", type=click.Choice(["s", "ms", "us", "ns"]), help="For the trace's durations."
)
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="For trace dates such as 01/02/2027.")
@click.option("--no-simulation", is_flag=True, help="Do only the arithmetic.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a report with charts."
)
def plan(file: Path | None, **options: Any) -> None:
    """Work out whether a fleet's connections fit the server.

    It also says where they stop fitting. Give a plan FILE in TOML, or flags, or both: flags replace the
    file's values. The exit status is 0 if the peak fits, 1 if it does not, and 2 on bad input.

    \b
      forebay plan --pool sqlalchemy --processes 4 --replicas 3
      forebay plan --size 30 --replicas 2 --tenants 163 --rate 500 --hold 5ms
      forebay plan plan.toml --trace requests.csv --html plan.html
    """
    import json

    from forebay._errors import ConfigError
    from forebay._observe.finding import printable
    from forebay._plan.report import as_json

    try:
        report = _work_out(file, options)
        if options["html"]:
            _write_page(report, options["html"], file)
    except ConfigError as error:
        raise NoAnswer(printable(error)) from None
    except OSError as error:
        raise NoAnswer(printable(f"{error.filename}: {error.strerror}; check the path")) from None
    if options["as_json"]:
        click.echo(json.dumps(as_json(report), indent=2))
    else:
        _show(report)
    raise SystemExit(0 if report.fits else 1)


def _work_out(file: Path | None, options: dict[str, Any]) -> Report:
    from rich.console import Console

    from forebay._plan.plan_file import Flag, load
    from forebay._plan.report import build
    from forebay._plan.trace import TraceOptions
    from forebay._plan.values import SECONDS_IN

    flags = []
    for usage, target, _ in _FLAGS:
        table, key = target.split(".")
        if (value := options[f"{table}_{key}"]) not in (None, False):
            flags.append(Flag(usage.split()[0], table, key, value))
    reading = TraceOptions(
        columns={role: name for role in _ROLES if (name := options[f"{role}_column"])},
        duration_unit=SECONDS_IN.get(options["duration_unit"]),
        day_first=options["date_order"] and options["date_order"] == "dmy",
    )
    stated, errors = load(file, flags), Console(stderr=True)
    errors.quiet = not errors.is_terminal
    with errors.status("Simulating; --no-simulation gives the sums at once"):
        return build(stated, reading, simulate=not options["no_simulation"])


def _write_page(report: Report, path: Path, file: Path | None) -> None:
    from forebay._observe.finding import printable
    from forebay._plan.page import render

    inputs = [Path(each) for each in (file, report.plan.traffic.trace) if each and each != "-"]
    if path.exists() and any(path.samefile(each) for each in inputs):
        raise NoAnswer("--html names one of the input files; choose another name")
    path.write_text(render(report, printable), encoding="utf-8")


def _show(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from forebay._cli.text import literal
    from forebay._plan.demand import TIMES
    from forebay._plan.sections import sections, verdict

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    with console.capture() as capture:
        console.print(literal(verdict(report), "bold green" if report.fits else "bold red"))
        for section in sections(report):
            console.print()
            console.print(literal(section.title, "bold underline"))
            for block in section.blocks:
                if isinstance(block, str):
                    console.print(literal(block))
                    continue
                table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
                for at, title in enumerate(block.header):
                    table.add_column(
                        literal(title), justify="right" if at in block.numeric else "left", overflow="fold"
                    )
                for row in block.rows:
                    table.add_row(*map(literal, row))
                console.print(table)
            for note in section.notes:
                console.print(literal(note, "dim"))
    text = "\n".join(line.rstrip() for line in capture.get().splitlines()).replace("\n\n\n", "\n\n")
    if not console.encoding.startswith("utf"):
        text = text.replace(TIMES, "x")
    click.echo(text.encode(console.encoding, "replace").decode(console.encoding))

"""The `forebay` command. Each command imports what it needs, so that `--help` stays fast."""

from importlib import import_module
from importlib.util import find_spec

import click


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="forebay", prog_name="forebay")
def main() -> None:
    """A connection pool for any number of tenants on one hard budget."""


@main.command(context_settings={"allow_extra_args": True})
@click.option(
    "--url",
    metavar="URL",
    help="A PostgreSQL server to run on, as postgresql:// or postgresql+asyncpg://. The role"
    " needs CREATEDB. The demo creates a database for each tenant, about 8 MB each, and removes"
    " them when it ends. Without this option it uses SQLite files in a temporary directory.",
)
@click.option(
    "--seconds",
    type=float,
    default=8,
    show_default=True,
    help="Length of the load, split evenly between the two pools.",
)
@click.option(
    "--tenants",
    type=click.IntRange(1, 1000),
    default=163,
    show_default=True,
    help="Number of tenant databases.",
)
@click.pass_context
def demo(context: click.Context, url: str | None, seconds: float, tenants: int) -> None:
    """Serve many tenants through 30 connections, beside an LRU of pools."""
    if context.args:
        # click's own message would repeat the argument, which may hold a password.
        raise click.UsageError("demo takes no arguments. Give a server with --url.")
    if not 0 < seconds <= 3600:
        raise click.BadParameter("must be above 0 and at most 3600.", param_hint="--seconds")

    from forebay._cli.demo import run

    run(url, seconds, tenants)


for _name in ("plan", "tune", "doctor", "top", "proxy"):
    if find_spec(f"forebay._cli.{_name}"):
        main.add_command(getattr(import_module(f"forebay._cli.{_name}"), _name))

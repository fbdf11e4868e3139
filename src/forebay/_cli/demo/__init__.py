"""`forebay demo`."""

import click


@click.command(context_settings={"allow_extra_args": True})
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

    from forebay._cli.demo.race import run

    run(url, seconds, tenants)

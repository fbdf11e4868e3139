"""`forebay top`."""

import click

from forebay._cli.options import seconds_option, source_options


@click.command(context_settings={"allow_extra_args": True})
@seconds_option("--interval", 1.0, "Seconds between readings.")
@click.option("--once", is_flag=True, help="Print one reading of every pool and exit, as when piped.")
@source_options
@click.pass_context
def top(
    context: click.Context,
    interval: float,
    once: bool,
    fleet: str | None,
    fleet_name: str | None,
    timeout: float,
) -> None:
    """Watch pools live: use, waits, tenants, call sites and holders.

    The arrow keys, j and k choose a pool, the space bar pauses, and q quits.
    """
    if context.args:  # click's own message would repeat them, and they may hold a password
        raise click.UsageError("top takes no arguments. Give a fleet's URL with --fleet.")

    from forebay._cli.views.scene import Source
    from forebay._cli.views.terminal import watch

    context.exit(watch(Source(fleet, fleet_name, timeout), interval, once=once))

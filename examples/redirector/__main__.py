"""Runs the outage and its cure, and prints them side by side."""

from contextlib import ExitStack

import click

from examples.redirector.traffic import VIEWS, compare

ROWS = {
    "lookups a click": "{0.lookups_a_click:.1f}",
    "seconds a click": "{0.seconds_a_click:.3f}",
    "clients evicted": "{0.evictions}",
    "clicks failed": "{0.failed_clicks} of {0.clicks}",
    "unrelated requests failed": "{0.failed_dashboards} of {0.dashboards}",
    "most sockets on the server": "{0.peak_sockets}",
}


@click.command(context_settings={"show_default": True})
@click.option("--url", help="A quiet server, and a login that may create databases and read serverStatus.")
@click.option("--organisations", type=click.IntRange(1, 1000), default=163)
@click.option(
    "--size", type=click.IntRange(2, 200), default=30, help="Cached clients, and the pool's budget."
)
@click.option("--clicks", type=click.IntRange(1), default=16, help="The fewest clicks to make.")
@click.option("--views", type=click.IntRange(1), default=VIEWS, help="The fewest dashboards to read.")
def main(url, organisations, size, clicks, views):
    """Show a link redirector taking its service down, and then not."""
    with ExitStack() as stack:
        if url is None:
            import testbed

            url = stack.enter_context(testbed.Mongo()).url(user="root")
        click.echo(f"{organisations} organisations, and clicks until {views} dashboards have been read.\n")
        outage, cure = compare(url, organisations, size, clicks, views)
    click.echo(f"{'':28}{'cached clients':>16}{'forebay':>12}")
    for label, figure in ROWS.items():
        click.echo(f"{label:28}{figure.format(outage):>16}{figure.format(cure):>12}")


if __name__ == "__main__":
    main(prog_name="python -m examples.redirector")

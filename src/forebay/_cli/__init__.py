"""The `forebay` command. Each command imports what it needs, so that `--help` stays fast."""

import click

from forebay._cli import demo, doctor, plan, proxy, top, tune


@click.group(
    commands=[demo.demo, plan.plan, tune.tune, doctor.doctor, top.top, proxy.proxy],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="forebay", prog_name="forebay")
def main() -> None:
    """A connection pool for any number of tenants on one hard budget."""

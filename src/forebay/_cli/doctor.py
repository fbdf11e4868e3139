"""`forebay doctor`."""

import click

from forebay._cli.options import seconds_option, source_options


@click.command(context_settings={"allow_extra_args": True})
@click.argument("url", required=False)
@click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object, also when nothing was examined."
)
@seconds_option("--seconds", 2.0, "With a URL: the time between two readings of the server's counters.", 0.01)
@source_options
@click.pass_context
def doctor(
    context: click.Context,
    url: str | None,
    as_json: bool,
    seconds: float,
    fleet: str | None,
    fleet_name: str | None,
    timeout: float,
) -> None:
    """Say why requests wait for connections, and what to do.

    Without a URL it diagnoses this user's forebay processes on this machine, merged across workers. With the
    URL of PostgreSQL, MySQL, MongoDB or a PgBouncer console it examines that server, and changes nothing.

    Exits with 0 if all is healthy, 1 with findings, and 2 on bad input or if nothing could be examined.
    """
    import json

    from forebay._cli.views.scene import Scene, Source, look
    from forebay._cli.views.verdict import Verdict, show
    from forebay._errors import ConfigError, Error

    try:
        if context.args:  # click's own message would repeat them, and they may hold a password
            raise ConfigError("doctor takes one URL at most. Quote one that has spaces.")
        if url is None:
            verdict = Verdict(look(Source(fleet, fleet_name, timeout)))
        elif fleet is not None or fleet_name is not None:
            raise ConfigError("Give a server's URL or a fleet, not both.")
        else:
            from forebay._examine import examine

            verdict = Verdict(examination=examine(url, seconds))
    except Error as error:
        verdict = Verdict(Scene(nothing=str(error)))
    if as_json:
        click.echo(json.dumps(verdict.to_json(), indent=2))
    else:
        show(verdict)
    context.exit(verdict.exit_code)

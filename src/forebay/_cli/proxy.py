"""`forebay proxy`."""

import re
import sys

import click

_EXTRA = ("uvloop", "scramp", "setproctitle")


@click.command(context_settings={"allow_extra_args": True})
@click.argument("ini", required=False, metavar="[PGBOUNCER.INI]")
@click.option(
    "--url",
    metavar="URL",
    help="The server, in place of an ini file. Clients log in with the URL's user and password, which may"
    " also come from PGPASSWORD. Leave the database out, or write {tenant} in it, to serve many.",
)
@click.option(
    "--max-connections",
    metavar="N",
    envvar="FOREBAY_MAX_CONNECTIONS",
    help="The budget: all of this proxy's server connections.",
)
@click.option("--listen-addr", metavar="HOSTS", help="Where to listen.  [with --url: 127.0.0.1]")
@click.option("--listen-port", "--port", metavar="PORT", help="[default: 6432]")
@click.option(
    "--pool-mode", metavar="MODE", help="session, transaction or statement.  [with --url: transaction]"
)
@click.option("--auth-file", metavar="FILE", help="A userlist.txt with the clients' names and passwords.")
@click.option("--auth-type", metavar="TYPE", help="How clients log in.  [with --url: scram-sha-256]")
@click.option("--metrics-port", metavar="PORT", help="Serve Prometheus metrics on this port of 127.0.0.1.")
@click.option("--fleet-url", metavar="URL", help="The Redis or Valkey through which proxies share a budget.")
@click.option("--fleet-max-connections", metavar="N", help="The budget that they share.")
@click.option(
    "--set", "others", metavar="NAME=VALUE", multiple=True, help="Any other setting of [pgbouncer]."
)
@click.option("--check", is_flag=True, help="Read the configuration, print what it means, and exit.")
@click.pass_context
def proxy(
    context: click.Context,
    /,
    ini: str | None,
    url: str | None,
    others: tuple[str, ...],
    check: bool,
    **options: str | None,
) -> None:
    """Pool PostgreSQL connections for clients in any language.

    Options win over the file's settings of the same name.
    """
    # No message repeats an argument, which may hold a password.
    if context.args or (ini is None) == (url is None) or "://" in (ini or ""):
        raise click.UsageError("give either one pgbouncer.ini, or a server with --url.")
    if not all("=" in setting for setting in others):
        raise click.UsageError("--set takes NAME=VALUE.")
    given = {name.strip().lower(): text.strip() for name, _, text in (pair.partition("=") for pair in others)}
    given |= {name: text for name, text in options.items() if text is not None}

    from importlib.util import find_spec

    from forebay._extras import how_to_install

    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise click.ClickException(f"the proxy needs {', '.join(missing)}: {how_to_install('proxy')}")

    import uvloop
    from setproctitle import setproctitle

    if not check:  # every user of the machine can read a command line, and a URL may hold a password
        setproctitle(" ".join(["forebay", *(re.sub("(?s)://.*", "://...", word) for word in sys.argv[1:])]))

    from forebay._errors import ConfigError
    from forebay._observe.finding import printable
    from forebay._proxy import service
    from forebay._proxy.assembly import read_overrides
    from forebay._proxy.config import ProxyConfig
    from forebay._proxy.ini import read_ini
    from forebay._proxy.summary import summary
    from forebay._proxy.url import from_url

    def load() -> ProxyConfig:
        overrides = read_overrides(given)
        return read_ini(ini, overrides) if ini is not None else from_url(url or "", overrides)

    try:
        if check:
            service.check(config := load())
            for note in config.notes:
                click.echo(printable(note), err=True)
            for line in summary(config):
                click.echo(printable(line))
        else:
            uvloop.run(service.serve(load))
    except ConfigError as error:
        raise click.ClickException(printable(str(error))) from None

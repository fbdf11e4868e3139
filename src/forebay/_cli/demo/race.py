"""The same load on an LRU of pools and on forebay."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import click

from forebay._cli.demo.load import CLIENTS, apply_load
from forebay._cli.demo.lru import POOL_SIZE, LruOfPools
from forebay._cli.demo.postgres import PostgresSite
from forebay._cli.demo.report import compare, progress_bar, say
from forebay._cli.demo.site import TABLE_COUNT, Site
from forebay._cli.demo.sqlite import SqliteSite
from forebay._cli.signals import deferred_signals
from forebay._cli.traffic import tenant_names

BUDGET = 30


def run(url: str | None, seconds: float, tenant_count: int) -> None:
    with deferred_signals() as exit_if_signalled:
        site: Site = SqliteSite() if url is None else PostgresSite(url, BUDGET)
        try:
            _race(site, tenant_names(tenant_count), seconds, exit_if_signalled)
        except (click.ClickException, BrokenPipeError):
            raise
        except Exception as error:
            raise click.ClickException(site.redact(f"{type(error).__name__}: {error}")) from None
        finally:
            with suppress(OSError):  # a closed pipe or terminal must not stop the removal
                say("Removing the demo's databases.")
            site.remove()


def _race(site: Site, tenants: list[str], seconds: float, exit_if_signalled: Callable[[], None]) -> None:
    @contextmanager
    def stage(label: str) -> Iterator[Callable[[float], None]]:
        with progress_bar(label) as show:

            def progress(share: float) -> None:
                exit_if_signalled()
                show(share)

            yield progress

    window = min(BUDGET, site.room // POOL_SIZE)
    say(f"{len(tenants)} tenants of {TABLE_COUNT} tables on {site.description}.")
    say(
        f"{CLIENTS} clients read one order after another, for {seconds / 2:g} s on each pool."
        " A few tenants are busy and most are quiet (Zipf 1.0)."
    )
    click.echo()
    say(f"LRU: a pool of up to {POOL_SIZE} connections for each of the last {window} tenants.")
    say(f"forebay: {BUDGET} connections for all.")
    click.echo()

    with stage("Creating tenants") as progress, closing(site.create(tenants)) as created:
        for count, _ in enumerate(created, 1):
            progress(count / len(tenants))

    outcomes = {}
    for name, contestant in {
        "LRU": LruOfPools(site, window).contestant(),
        "forebay": site.forebay(BUDGET),
    }.items():
        with stage(f"Load on {name}") as progress:
            # A server counts a closed connection until its process has gone.
            patience = time.monotonic() + 5
            while site.open_connections() and time.monotonic() < patience:
                time.sleep(0.02)
            outcomes[name] = apply_load(site, contestant, tenants, seconds / 2, progress)
    compare(outcomes)
    say(
        f"Peak connections are sampled {site.counted_by}. Latency is that of served requests."
        " Each answer was checked against its tenant."
    )
    if not all(outcome.latencies for outcome in outcomes.values()):
        raise click.ClickException("a pool served no request, so the comparison means nothing.")

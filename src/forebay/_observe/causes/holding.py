"""Causes in what the application does with the connections that it holds."""

from collections.abc import Iterator
from statistics import fmean

from forebay._observe.evidence import (
    IDLE_TRANSACTION,
    MATERIAL,
    Evidence,
    Load,
    Verdict,
    at,
    counted,
    rate,
)
from forebay._observe.finding import Finding
from forebay._observe.report import commonest
from forebay._observe.stats import duration

SLOW = 0.075  # seconds in the database, for each lease
_FAR_ABOVE = 2  # times the time in the database
_LEAST_OUTSIDE = 0.01  # less may be the interpreter's own delays
_LATENT = 0.05  # the weight of a fault that holds nobody up yet
_SIGHTINGS = 3


def leak(evidence: Evidence) -> Iterator[Verdict]:
    report = evidence.report
    lost = {site.name: site.abandoned for site in report.recent.sites if site.abandoned}
    for site in {*lost, *(holder.site for holder in evidence.leaked)}:
        holders, abandoned = [h for h in evidence.leaked if h.site == site], lost.get(site, 0)
        route = commonest(holder.route for holder in holders) or evidence.usage(site).route
        oldest = max((holder.held for holder in holders), default=0.0)
        facts = []
        if holders:
            facts.append(
                f"{len(holders)} of {report.budget} connections were taken at {at(site, route)} and have not "
                f"come back, the oldest for {duration(oldest)}. Nothing is using them."
            )
        if transactions := sum(holder.in_transaction for holder in holders):
            facts.append(
                f"{transactions} of them {'has' if transactions == 1 else 'have'} a transaction open."
            )
        if abandoned:
            facts.append(
                f"{counted(abandoned, 'connection')} taken at {at(site, route)} had to be reclaimed "
                "from the garbage collector, and closed."
            )
        # Each one reclaimed has cost a connect, and has held its slot for a time that nobody measured.
        cost = evidence.time_of(holders) + abandoned * evidence.strained.connect.mean
        share = max(evidence.share(cost), abandoned / (report.recent.hold.count + abandoned or 1))
        yield Verdict(
            MATERIAL
            + share
            + _LATENT * (len(holders) + abandoned) / (len(evidence.leaked) + sum(lost.values())),
            Finding(
                "leak",
                " ".join(facts),
                f"Take the connection at {site} in a `with` block, or close its session on every path.",
                "None. Until then a larger pool only runs dry later.",
                {"leaked": len(holders), "abandoned": abandoned, "oldest": oldest, **evidence.suffering()},
                site=site,
                route=route,
            ),
        )


def idle_in_transaction(evidence: Evidence) -> Iterator[Verdict]:
    report = evidence.report
    slow = [
        h for h in evidence.working if h.in_transaction and h.quiet >= IDLE_TRANSACTION and not h.waits_at
    ]
    holders = evidence.stalled or slow
    enough = 1 if evidence.hurts else _SIGHTINGS
    seen = [site for site in report.recent.sites if site.idle_transactions >= enough and site.leases]
    if site := commonest(holder.site for holder in holders):
        holders = [holder for holder in holders if holder.site == site]
        longest, line = max(h.quiet for h in holders), commonest(h.line for h in holders)
        fact = f"{counted(len(holders), 'open transaction')} from %s ran no statement for up to"
    elif seen:
        usage = max(seen, key=lambda usage: usage.idle_transactions)
        site, longest, line = usage.name, usage.longest_hold, usage.line
        times = counted(usage.idle_transactions, "time")
        fact = f"Transactions from %s were seen idle {times}, and lasted up to"
    else:
        return
    route = commonest(holder.route for holder in holders) or evidence.usage(site).route
    timeout = report.limits.idle_in_transaction_timeout
    yield Verdict(
        _LATENT + evidence.share(evidence.time_of(evidence.stalled)),
        Finding(
            "idle-in-transaction",
            f"{fact.replace('%s', at(site, route))} {duration(longest)}{_spent_at(line)}. "
            "An open transaction keeps its locks, and holds back vacuum.",
            f"Commit or roll back before {line or 'the pause'}. As a backstop, "
            + (
                f"lower idle_in_transaction_timeout from {timeout:g} s"
                if timeout
                else "set idle_in_transaction_timeout"
            )
            + ", and on PostgreSQL set idle_in_transaction_session_timeout on the role.",
            "A transaction that passes the timeout is rolled back, and its caller gets an error.",
            {"transactions": len(holders), "longest_idle": longest, **evidence.suffering()},
            site=site,
            line=line,
            route=route,
        ),
    )


def nested_acquire(evidence: Evidence) -> Iterator[Verdict]:
    if (worst := evidence.worst(lambda load: load.nested)) is None:
        return
    load, share = worst
    site, route = load.usage.name, load.usage.route
    stuck = [holder for holder in evidence.working if holder.site == site and holder.waits_at]
    inner = commonest(holder.waits_at for holder in stuck) or load.usage.inner_site
    yield Verdict(
        share + 0.5,  # the queue is of its own making, whatever else the holders do
        Finding(
            "nested-acquire",
            f"Callers that hold a connection from {at(site, route)} ask for a second at "
            f"{inner}. That wait is "
            f"{share:.0%} of the connections' time, and a deadlock once all {evidence.limit[1]} are held so.",
            f"Pass the connection from {site} down to {inner}.",
            "The inner work joins the outer transaction.",
            {"share": share, "nested_wait": load.nested, "stuck": len(stuck), **evidence.suffering()},
            site=site,
            line=inner,
            route=route,
        ),
    )


def held_outside_database(evidence: Evidence) -> Iterator[Verdict]:
    if (worst := evidence.worst(lambda load: load.outside * is_held_outside(load))) is None:
        return
    load, share = worst
    site, size = load.usage.name, evidence.limit[1]
    holders = [holder for holder in evidence.working if holder.site == site]
    line = load.usage.line or commonest(holder.line for holder in holders if holder.quiet)
    route = load.usage.route or commonest(holder.route for holder in holders)
    hold, in_database = _means(evidence, load)
    cured = size / max(in_database, 0.001)
    yield Verdict(
        share,
        Finding(
            "held-outside-database",
            f"{at(site, route)} holds a connection for {duration(hold)} on average, "
            f"{duration(in_database)} of it "
            f"in the database{_spent_at(line)}. {_ceiling(size, hold)}",
            f"Move {f'the call at {line}' if line else 'the other work'} out of the block. "
            f"The same connections could then serve up to {rate(cured)}.",
            "One transaction may become two, with a state between them to reconcile after a crash.",
            _figures(evidence, share, hold, in_database),
            site=site,
            line=line,
            route=route,
        ),
    )


def slow_queries(evidence: Evidence) -> Iterator[Verdict]:
    def time(load: Load) -> float:
        slow = _means(evidence, load)[1] >= SLOW and not is_held_outside(load)
        return (load.in_database + load.outside) * slow

    if (worst := evidence.worst(time)) is None:
        return
    load, share = worst
    site, size = load.usage.name, evidence.limit[1]
    route = load.usage.route or commonest(h.route for h in evidence.working if h.site == site)
    hold, in_database = _means(evidence, load)
    yield Verdict(
        share,
        Finding(
            "slow-queries",
            f"{at(site, route)} spends {duration(in_database)} in the database on average, of a hold of "
            f"{duration(hold)}. {_ceiling(size, hold)}",
            "Read the plans and lock waits of the statements there. "
            f"At 10 ms a lease, the same connections would serve {rate(size / 0.01)}. "
            f"Do not enlarge the pool: more slow statements at once slow each other.{evidence.lane_advice()}",
            "An index costs space and slows writes.",
            _figures(evidence, share, hold, in_database),
            site=site,
            route=route,
        ),
    )


def is_held_outside(load: Load) -> bool:
    return load.outside >= max(_FAR_ABOVE * load.in_database, _LEAST_OUTSIDE * load.leases)


def _means(evidence: Evidence, load: Load) -> tuple[float, float]:
    """A site's hold and time in the database. Unfinished leases count once they are past the usual."""
    usage = next((site for site in evidence.strained.sites if site.name == load.usage.name), load.usage)
    usual = usage.held / (usage.leases or 1)
    late = [h for h in evidence.working if h.site == usage.name and h.held > usual]
    times = [(h.held, h.in_database, 1) for h in late]
    if usage.leases:
        times.append((usual, usage.in_database / usage.leases, usage.leases))
    if not times:
        return 0.0, 0.0
    holds, in_database, weights = zip(*times, strict=True)
    return max(fmean(holds, weights), 1e-6), fmean(in_database, weights)


def _figures(evidence: Evidence, share: float, hold: float, in_database: float) -> dict[str, float]:
    ceiling = evidence.limit[1] / hold
    return {
        "share": share,
        "hold": hold,
        "in_database": in_database,
        "ceiling": ceiling,
        **evidence.suffering(),
    }


def _ceiling(size: int, hold: float) -> str:
    serve = "1 connection serves" if size == 1 else f"{size} connections serve"
    return f"At that, {serve} {rate(size / hold)}."


def _spent_at(line: str | None) -> str:
    return f"; holders were seen at {line}" if line else ""

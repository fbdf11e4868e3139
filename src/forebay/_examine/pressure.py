"""Connections near a limit, refused, or opened without end."""

from collections import Counter
from collections.abc import Sequence

from forebay._examine.limits import Limit
from forebay._examine.report import Advice, Cell, Examination, Table
from forebay._examine.sessions import IDLE, Session
from forebay._observe.evidence import counted
from forebay._observe.finding import Finding

NEAR_LIMIT = 0.9
CHURN_RATE = 5.0  # connections replaced each second
_FEWEST_REPLACED = 10
_SHORTEST_HEALTHY_LIFE = 60.0  # so that a large fleet's ordinary renewals are no finding
_MANY_DATABASES = 10

_FEWER_CONNECTIONS = (
    "Make the pools smaller (forebay plan does the sum), share one budget with forebay.Fleet, or put"
    " forebay proxy in front of PostgreSQL."
)
_PRICE = "Requests wait in the pool at peaks. Raising the limit instead costs the server memory."


def refused_login(message: str) -> Finding:
    summary = f"A connection limit has been reached: {message}"
    return Finding("server-limit", summary, _FEWER_CONNECTIONS, _PRICE, {"refused": 1})


def add_limits(
    found: Examination, limits: Sequence[Limit], sessions: Sequence[Session], remedy: str = _FEWER_CONNECTIONS
) -> None:
    """`limits` count the visit's own connection, which is left out here."""
    others = [limit._replace(used=limit.used - limit.applies) for limit in limits]
    others.sort(key=lambda limit: -limit.used / max(1, limit.usable))
    rows: list[tuple[Cell, ...]] = [(each.holder, each.setting, each.used, each.usable) for each in others]
    found.tables.append(Table.top("Limits", ("of", "setting", "used", "usable"), rows))
    near = [each for each in others if each.used >= NEAR_LIMIT * each.usable and each.used]
    if not near:
        return
    worst = near[0]
    summary = (
        f"{worst.used:,} of the {worst.usable:,} connections of {worst.holder} ({worst.setting}) are taken."
    )
    if len(near) > 1:
        summary += f" {counted(len(near) - 1, 'other limit')} near full too."
    if worst.holder == "the server" and sessions:
        [(name, held)] = Counter(s.application or s.user or "(none)" for s in sessions).most_common(1)
        summary += f" {name} holds {held:,}."
        if idle := sum(session.state == IDLE for session in sessions):
            summary += f" Of all, {idle:,} are idle."
    figures = {"used": worst.used, "usable": worst.usable}
    found.findings.append(Finding("server-limit", summary, remedy, _PRICE, figures))


def add_refusals(found: Examination, before: int, after: int) -> None:
    if after > before:
        summary = f"The server refused {counted(after - before, 'connection')} in {found.seconds:.1f} s."
        figures = {"refused": after - before}
        found.findings.append(Finding("server-limit", summary, _FEWER_CONNECTIONS, _PRICE, figures))
    elif after:
        summary = f"Since it started, the server has been full and refused {counted(after, 'connection')}."
        found.advice.append(Advice(summary))


def add_churn(found: Examination, created: int, was_open: int, is_open: int, databases: int = 1) -> None:
    """`databases` is how many of them the new connections went to."""
    rate = created / found.seconds
    columns = ("seconds", "opened", "a second", "open before", "open after")
    row = (round(found.seconds, 1), created, round(rate, 1), was_open, is_open)
    found.tables.append(Table("New connections", columns, [row]))
    least = max(_FEWEST_REPLACED, found.seconds * max(CHURN_RATE, is_open / _SHORTEST_HEALTHY_LIFE))
    growth = max(0, is_open - was_open)
    summary = (
        f"{created:,} connections were opened in {found.seconds:.1f} s ({rate:,.1f} a second), while the"
        f" number open went from {was_open:,} to {is_open:,}."
    )
    figures = {"created": created, "rate": rate, "open": is_open}
    if created - growth < least:
        if growth >= least:
            mend = "Pools do that as they start. If it goes on, pools are being built and never closed."
            found.advice.append(Advice(f"{summary} {mend}"))
    elif databases >= _MANY_DATABASES:
        remedy = "Give the pools a larger budget, route each tenant to one process, or share databases."
        price = "More connections on the server, or less even load."
        summary += f" They went to {databases:,} databases."
        found.findings.append(Finding("tenant-churn", summary, remedy, price, figures))
    else:
        remedy = "Build one pool or client for each process, when it starts, and use it for every request."
        price = "Connections stay open between requests."
        found.findings.append(Finding("pool-per-request", summary, remedy, price, figures))

"""The console of PgBouncer or of forebay proxy. Columns vary with the version, so they are read by name."""

import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple, Self

from forebay._examine.limits import Limit
from forebay._examine.pressure import add_limits
from forebay._examine.redaction import without_secrets
from forebay._examine.report import Cell, Examination, Table
from forebay._examine.visit import DOCTOR, PostgresVisit, Row, ServerError, ServerFull
from forebay._observe.evidence import counted
from forebay._observe.finding import Finding
from forebay._tenancy.urls import Address

CONSOLE = "pgbouncer"

LONG_WAIT = 0.1  # in a queue that is there at both readings
_LONG_WAIT_IN_A_BURST = 1.0
_SLOW_TRANSACTION = 0.5
_MOSTLY_OUTSIDE = 0.6  # of a transaction's time
_SHORT_PAUSE = 0.02  # round trips alone can leave this much between statements
_MOST_JUDGED = 100  # of the pools, those with the longest waits
_POOL_COLUMNS = ("database", "user", "pool_mode", "cl_active", "cl_waiting", "sv_active", "sv_idle")
_CONNECTED = ("sv_active", "sv_idle", "sv_used", "sv_tested")
_TOTALS = ("total_xact_count", "total_xact_time", "total_query_time")


class _Work(NamedTuple):
    """A database's transactions between the two readings. Times are means, in seconds."""

    transactions: int
    held: float
    outside: float  # between statements

    @classmethod
    def of(cls, before: Row, after: Row, server_seconds: float) -> Self:
        # PgBouncer counts a transaction when it arrives and its time when it ends, with the wait in the
        # queue. So only the difference of two times is used; while clients wait, every server is held.
        count, total, in_statements = (int(after.get(name, 0) - before.get(name, 0)) for name in _TOTALS)
        if total <= 0:
            return cls(0, 0.0, 0.0)
        count = max(1, count)
        return cls(count, server_seconds / count, max(0, total - in_statements) / 1e6 / count)


def examine(address: Address, seconds: float) -> Examination:
    with closing(_log_in(address)) as visit:
        [version] = visit.rows("show version")
        before, started = visit.rows("show stats"), time.monotonic()
        queued = {_key(pool) for pool in visit.rows("show pools") if pool.get("cl_waiting")}
        time.sleep(seconds)
        after, elapsed = visit.rows("show stats"), time.monotonic() - started
        pools = [pool for pool in visit.rows("show pools") if pool["database"] != CONSOLE]
        databases = {row["name"]: row for row in visit.rows("show databases")}
        config = {row["key"]: row["value"] for row in visit.rows("show config")}
        everyone = visit.rows("show clients")
    found = Examination(str(version["version"]), address.login.server, elapsed)
    if most := int(config.get("max_client_conn", 0)):
        limit = Limit("the pooler", "max_client_conn", most, len(everyone))
        add_limits(found, [limit], (), "Raise max_client_conn, or make the applications' own pools smaller.")
    pools.sort(key=lambda pool: (-_wait(pool), -pool.get("cl_active", 0)))
    rows = [(*map(pool.get, _POOL_COLUMNS), round(_wait(pool), 3)) for pool in pools]
    found.tables.append(Table.top("Pools", (*_POOL_COLUMNS, "maxwait"), rows))
    clients = [client for client in everyone if client["database"] != CONSOLE]
    for title, column in (("application", "application_name"), ("client", "addr")):
        counts = Counter(without_secrets(c.get(column) or "(none)", address.login) for c in clients)
        census: list[tuple[Cell, ...]] = [*counts.most_common()]
        found.tables += [Table.top(f"Clients by {title}", (title, "clients"), census)] * bool(census)
    earlier, later = ({row["database"]: row for row in stats} for stats in (before, after))
    in_use = Counter[str]()
    for pool in pools:
        in_use[pool["database"]] += pool.get("sv_active", 0)
    findings: dict[str, Finding] = {}
    for pool in pools[:_MOST_JUDGED]:
        # A burst is what a pooler is for: the queue must be there at both readings, or be old.
        if _wait(pool) >= (LONG_WAIT if _key(pool) in queued else _LONG_WAIT_IN_A_BURST):
            name = pool["database"]
            work = _Work.of(earlier.get(name, {}), later.get(name, {}), in_use[name] * elapsed)
            finding = _why_waiting(pool, databases.get(name, {}), work, _shared_cap(pool, pools, config))
            findings.setdefault(finding.code, finding)
    found.findings += findings.values()
    return found


def _log_in(address: Address) -> PostgresVisit:
    try:
        return PostgresVisit(address, DOCTOR)
    except ServerFull:
        raise
    except ServerError as error:
        if "not allowed" not in str(error):
            raise
        raise ServerError(f"{error}. Add the user to stats_users, which lets it read the console") from None


def _key(pool: Row) -> tuple[str, str]:
    return pool["database"], pool["user"]


def _wait(pool: Row) -> float:
    return float(pool.get("maxwait", 0) + pool.get("maxwait_us", 0) / 1e6) if pool.get("cl_waiting") else 0.0


def _servers(pool: Row) -> int:
    return sum(int(pool.get(name, 0)) for name in _CONNECTED)


def _shared_cap(pool: Row, pools: list[Row], config: Row) -> str | None:
    """The setting that the pool shares with others, if they have used it up between them."""
    sharing = {
        "max_connections": pools,  # the budget of forebay proxy
        "max_user_connections": [other for other in pools if other["user"] == pool["user"]],
    }
    for setting, sharers in sharing.items():
        held = sum(_servers(other) + (other is not pool) * other.get("sv_login", 0) for other in sharers)
        if 0 < int(config.get(setting, 0)) <= held:
            return setting
    return None


def _why_waiting(pool: Row, database: Row, work: _Work, cap: str | None) -> Finding:
    finished, held, outside = work
    waiting, servers = pool["cl_waiting"], _servers(pool)
    figures = {"waiting": waiting, "longest_wait": _wait(pool), "servers": servers, "transactions": finished}
    queue = (
        f"The pool of {pool['user']} on {pool['database']} has {counted(servers, 'server connection')} and"
        f" {counted(waiting, 'client')} waiting, for up to {_wait(pool):.1f} s."
    )

    def finding(code: str, cause: str, remedy: str, price: str) -> Finding:
        return Finding(code, f"{queue} {cause}", remedy, price, figures)

    more = "More connections on the server; check that it has room."
    if database.get("paused"):
        return finding("unreachable", "The database is paused.", "RESUME it on the console.", "None.")
    if 0 < (most := database.get("max_connections", 0)) <= database.get("current_connections", 0):
        cause = f"The database has all {most} that max_db_connections allows."
        return finding("server-limit", cause, "Raise max_db_connections, or shorten transactions.", more)
    if cap and not servers:
        cause = f"Other pools hold all that {cap} allows."
        return finding("server-limit", cause, f"Raise {cap}, or shorten their transactions.", more)
    if not servers:
        remedy = "Mend the server or its login; the pooler's log has the error."
        return finding("unreachable", "The pooler gets no connection to the server.", remedy, "None.")
    if pool.get("pool_mode") == "session":
        cause = "In session mode a client keeps its server connection until it disconnects."
        remedy = f"Raise {cap or 'pool_size'} by {waiting}, or use pool_mode = transaction."
        return finding("undersized", cause, remedy, f"{more} Transaction mode keeps no session state.")
    if outside > max(_MOSTLY_OUTSIDE * held, _SHORT_PAUSE):
        cause = f"A transaction spends {outside * 1000:,.0f} ms between its statements, doing nothing there."
        remedy = "Move other work, such as calls to services, out of transactions."
        return finding("held-outside-database", cause, remedy, "An intermediate state to reconcile.")
    if not finished or held >= _SLOW_TRANSACTION:
        cause = f"A transaction takes about {held:.1f} s." if finished else "No transaction ended meanwhile."
        remedy = "Examine the server itself, which shows whether they are running, blocked or left open."
        return finding("slow-queries", cause, remedy, "None. A larger pool would only hold more of them.")
    cause = f"Transactions are short ({held * 1000:,.1f} ms), and arrive faster than it can serve them."
    remedy = f"Raise {cap or 'pool_size'}; forebay tune shows how many the server can put to use."
    return finding("undersized", cause, remedy, more)

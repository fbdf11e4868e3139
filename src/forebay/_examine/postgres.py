"""PostgreSQL, from `pg_stat_activity` and `pg_stat_database`."""

import time
from contextlib import closing

from forebay._examine import postgres_roles
from forebay._examine.limits import POSTGRES_CLIENTS, limits_of
from forebay._examine.pressure import add_churn, add_limits
from forebay._examine.redaction import shape_of, without_secrets
from forebay._examine.report import Examination, Unseen
from forebay._examine.sessions import (
    ACTIVE,
    HIDDEN,
    IDLE,
    IDLE_IN_TRANSACTION,
    Session,
    add_census,
    add_stalls,
)
from forebay._examine.visit import (
    DOCTOR,
    PATIENCE,
    PostgresVisit,
    Row,
    ServerError,
    ServerFull,
    Visit,
    has,
    require_driver,
)
from forebay._observe.evidence import counted
from forebay._tenancy.urls import PLACEHOLDER, Address, Login

_COUNTS_SESSIONS = 140000
_STATES = {
    "idle": IDLE,
    "idle in transaction": IDLE_IN_TRANSACTION,
    "idle in transaction (aborted)": IDLE_IN_TRANSACTION,
    "disabled": HIDDEN,
    None: HIDDEN,
}
# pg_blocking_pids stops the lock manager for a moment, so it is asked about a bounded number of waiters.
_SESSIONS = f"""
    with waiter as (select distinct pid from pg_locks where not granted limit 500)
    select pid, state, usename, datname, application_name, query, client_port, host(client_addr) as client,
           extract(epoch from clock_timestamp() - state_change)::float8 as seconds,
           case when pid in (select pid from waiter) then pg_blocking_pids(pid) end as blocked_by
    from ({POSTGRES_CLIENTS}) client where pid <> pg_backend_pid()
"""
_OWN = (
    "select session_user::text as role, pg_backend_pid() as pid, current_setting('server_version') as version"
)
_OPENED = "select datid, sessions, numbackends from pg_stat_database where datid <> 0"


def examine(address: Address, seconds: float) -> Examination:
    with closing(_log_in(address)) as visit:
        _begin(visit)
        [release] = visit.rows("select current_setting('server_version_num')::int as number")
        counts = release["number"] >= _COUNTS_SESSIONS
        server_timeouts = postgres_roles.server_timeouts(visit)
        _bound(visit)
        before = visit.rows(_OPENED) if counts else []
        started = time.monotonic()
        # No transaction stays open meanwhile, and the next one sees fresh statistics.
        visit.rows("rollback")
        time.sleep(seconds)
        _begin(visit)
        _bound(visit)
        after = visit.rows(_OPENED) if counts else []
        elapsed = time.monotonic() - started
        [own] = visit.rows(_OWN)
        found = Examination(f"PostgreSQL {own['version']}", address.login.server, elapsed)
        rows = visit.rows(_SESSIONS)
        sessions = [_session(row, visit) for row in rows]
        add_limits(found, limits_of(visit), sessions)
        add_census(found, sessions, "application", "client", "user", "database")
        add_stalls(
            found,
            sessions,
            lambda session: f"SELECT pg_terminate_backend({session.id});",
            "idle_in_transaction_session_timeout on the role",
        )
        if counts:
            _add_churn(found, before, after)
        else:
            found.unseen.append(
                Unseen("The rate of new connections.", "It is counted from PostgreSQL 14 on.")
            )
        postgres_roles.add_advice(found, visit, sessions, server_timeouts)
        _add_unseen(found, rows, own["role"])
        if own["pid"] != visit.session:
            mend = "If it is PgBouncer or forebay proxy, examine its console: the database pgbouncer."
            found.unseen.append(Unseen("The clients and queues of the pooler that this URL leads to.", mend))
        visit.rows("rollback")
    return found


def _visit_type(login: Login) -> type[Visit]:
    if has("asyncpg") and not has("psycopg"):
        from forebay._examine.asyncpg_visit import AsyncpgVisit

        return AsyncpgVisit
    require_driver(login)
    return PostgresVisit


def _log_in(address: Address) -> Visit:
    """Every database shows the whole server, so a template needs no tenant."""
    visit = _visit_type(address.login)
    if PLACEHOLDER not in (address.database or ""):
        return visit(address, DOCTOR)
    try:
        return visit(address._replace(database="postgres"), DOCTOR)
    except ServerFull:
        raise
    except ServerError as error:
        raise ServerError(
            f"{error} (the database postgres stood in for {{tenant}}; to use another, write its name)"
        ) from None


def _begin(visit: Visit) -> None:
    visit.rows("begin read only")
    # Only SET LOCAL, which cannot reach another client of a pooler. No user's object may shadow a built-in.
    visit.rows("set local search_path = pg_catalog")


def _bound(visit: Visit) -> None:
    visit.rows(f"set local statement_timeout = {PATIENCE * 900}")


def _session(row: Row, visit: Visit) -> Session:
    state = _STATES.get(row["state"], ACTIVE)
    return Session(
        row["pid"],
        state,
        row["usename"] or "",
        row["datname"] or "",
        without_secrets(row["application_name"] or "", visit.login),
        row["client"] or ("local socket" if row["client_port"] else HIDDEN),
        row["seconds"] or 0.0,
        "" if state in (HIDDEN, IDLE) else shape_of(row["query"], "postgresql"),
        tuple(dict.fromkeys(row["blocked_by"] or ())),
    )


def _add_churn(found: Examination, before: list[Row], after: list[Row]) -> None:
    earlier = {row["datid"]: row["sessions"] for row in before}
    opened = [max(0, row["sessions"] - earlier.get(row["datid"], 0)) for row in after]
    was_open, is_open = (sum(row["numbackends"] for row in rows) - 1 for rows in (before, after))
    add_churn(found, sum(opened), was_open, is_open, sum(map(bool, opened)))


def _add_unseen(found: Examination, rows: list[Row], role: str) -> None:
    if hidden := sum(row["query"] == "<insufficient privilege>" for row in rows):
        found.unseen.append(
            Unseen(
                f"The state, client and statement of {counted(hidden, 'session')} of other roles.",
                "A superuser can grant the right to see them, and the text of their statements.",
                (f"GRANT pg_read_all_stats TO {postgres_roles.quoted(role)};",),
            )
        )
    if untracked := sum(row["state"] == "disabled" for row in rows):
        what = f"The state of {counted(untracked, 'session')}."
        found.unseen.append(Unseen(what, "Turn track_activities on."))

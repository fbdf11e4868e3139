"""MySQL and MariaDB, from the process list, InnoDB's transactions and the status counters."""

import time
from collections import Counter, defaultdict
from contextlib import closing

from forebay._examine.limits import Limit, limits_of
from forebay._examine.pressure import add_churn, add_limits, add_refusals
from forebay._examine.redaction import shape_of, without_secrets
from forebay._examine.report import Advice, Examination, Unseen
from forebay._examine.sessions import (
    ACTIVE,
    ADVISED_TIMEOUTS,
    IDLE,
    IDLE_IN_TRANSACTION,
    Session,
    add_census,
    add_stalls,
)
from forebay._examine.visit import DOCTOR, PATIENCE, MysqlVisit, Row, ServerError
from forebay._observe.evidence import counted
from forebay._sql import MYSQL
from forebay._tenancy.urls import Address

_DENIED = (1044, 1142, 1143, 1227)
_DAY = 86400
_STATUS = """show global status
    where variable_name in ('Connections', 'Threads_connected', 'Connection_errors_max_connections')"""
_VARIABLES = """show global variables where variable_name in ('version', 'performance_schema',
    'max_execution_time', 'max_statement_time', 'idle_transaction_timeout', 'lock_wait_timeout')"""
_SESSIONS = """
    select id as id, user as user, host as host, db as db, command as command, time as time, state as state,
           left(info, 2048) as info
    from information_schema.processlist
    where id <> connection_id() and user <> 'system user'
      and command not in ('Daemon', 'Binlog Dump', 'Binlog Dump GTID')
"""
_TRANSACTIONS = "select trx_mysql_thread_id as id from information_schema.innodb_trx"
_ROW_WAITS = """
    select waiter.trx_mysql_thread_id as waiter, holder.trx_mysql_thread_id as holder from {0} waits
    join information_schema.innodb_trx waiter on waiter.trx_id = waits.requesting_{1}
    join information_schema.innodb_trx holder on holder.trx_id = waits.blocking_{1} limit 10000
"""
_MARIADB_WAITS = _ROW_WAITS.format("information_schema.innodb_lock_waits", "trx_id")
_MYSQL_WAITS = _ROW_WAITS.format("performance_schema.data_lock_waits", "engine_transaction_id")
_TABLE_WAITS = """
    select distinct waiter.processlist_id as waiter, holder.processlist_id as holder
    from performance_schema.metadata_locks wanted
    join performance_schema.metadata_locks held using (object_type, object_schema, object_name)
    join performance_schema.threads waiter on waiter.thread_id = wanted.owner_thread_id
    join performance_schema.threads holder on holder.thread_id = held.owner_thread_id
    where wanted.lock_status = 'PENDING' and held.lock_status = 'GRANTED'
      and waiter.thread_id <> holder.thread_id limit 10000
"""
_RECORD_TABLE_LOCKS = (
    "UPDATE performance_schema.setup_instruments SET enabled = 'YES'"
    " WHERE name = 'wait/lock/metadata/sql/mdl';"
)
_PROGRAMS = """select processlist_id as id, attr_value as name from performance_schema.session_connect_attrs
    where attr_name = 'program_name'"""
_ACCOUNTS = """select user as user, max(max_user_connections) as most from mysql.user
    group by user having count(*) = 1 and most > 0"""


class _Reader:
    """Notes each grant that was missing."""

    def __init__(self, visit: MysqlVisit) -> None:
        self.visit = visit
        self.denied: defaultdict[str, list[str]] = defaultdict(list)

    def rows(self, sql: str, grant: str, what: str) -> list[Row]:
        try:
            return self.visit.rows(sql)
        except ServerError as error:
            if error.code not in _DENIED:
                raise
            self.denied[grant].append(what)
            return []

    def values(self, sql: str) -> dict[str, str]:
        return {row["Variable_name"]: row["Value"] for row in self.visit.rows(sql)}


def examine(address: Address, seconds: float) -> Examination:
    with closing(MysqlVisit(address._replace(database=None), DOCTOR)) as visit:
        visit.rows("set session transaction read only")
        visit.limit_statements(PATIENCE * 0.9)
        reader = _Reader(visit)
        before, started = reader.values(_STATUS), time.monotonic()
        time.sleep(seconds)
        after, elapsed = reader.values(_STATUS), time.monotonic() - started
        variables = reader.values(_VARIABLES)
        product = f"{'MariaDB' if visit.is_mariadb else 'MySQL'} {variables['version'].split('-')[0]}"
        found = Examination(product, address.login.server, elapsed)
        sessions = _sessions(found, reader, variables.get("performance_schema") == "ON")
        [own] = visit.rows("select current_user() as account")
        user, _, host = own["account"].rpartition("@")
        add_limits(found, limits_of(visit) + _others_limits(reader, sessions, user), sessions)
    named = ("application",) * any(session.application for session in sessions)
    add_census(found, sessions, *named, "client", "user", "database")
    timeout = "idle_transaction_timeout" if visit.is_mariadb else "the pool's idle_in_transaction_timeout"
    add_stalls(found, sessions, lambda session: f"KILL {session.id};", timeout)
    created, connected, refused = (
        [int(status.get(name, 0)) for status in (before, after)]
        for name in ("Connections", "Threads_connected", "Connection_errors_max_connections")
    )
    add_refusals(found, *refused)
    add_churn(found, created[1] - created[0] - (refused[1] - refused[0]), connected[0] - 1, connected[1] - 1)
    _add_timeouts(found, variables, "GLOBAL" if visit.is_mariadb else "PERSIST")
    account = "@".join(MYSQL.identifier(part) if part else "''" for part in (user, host))
    for grant, things in reader.denied.items():
        what = f"{'; '.join(things).capitalize()}."
        found.unseen.append(Unseen(what, "An administrator can grant it.", (f"GRANT {grant} TO {account};",)))
    return found


def _sessions(found: Examination, reader: _Reader, instrumented: bool) -> list[Session]:
    process, performance = "PROCESS ON *.*", "SELECT ON performance_schema.*"
    what = "other users' sessions, all open transactions, and who blocks whom"
    in_transaction = {row["id"] for row in reader.rows(_TRANSACTIONS, process, what)}
    waits: list[Row] = []
    if not reader.visit.is_mariadb:
        waits += reader.rows(_MYSQL_WAITS, process if reader.denied else performance, "waits for rows")
    elif not reader.denied:
        waits += reader.rows(_MARIADB_WAITS, process, "waits for rows")
    programs = {}
    if instrumented:
        waits += reader.rows(_TABLE_WAITS, performance, "waits for tables")
        programs = {row["id"]: row["name"] for row in reader.rows(_PROGRAMS, performance, "programs' names")}
    else:
        what = "Programs' names, and whom a statement that waits for a table is blocked by."
        found.unseen.append(Unseen(what, "Start the server with performance_schema=ON."))
    blockers = defaultdict(set)
    for wait in waits:
        blockers[wait["waiter"]].add(wait["holder"] or 0)
    rows, sessions = reader.visit.rows(_SESSIONS), []
    unexplained = sum("metadata lock" in (row["state"] or "") and not blockers[row["id"]] for row in rows)
    if unexplained and instrumented and performance not in reader.denied:
        what = f"Who holds the tables for which {counted(unexplained, 'session')} must wait."
        mend = "It may be any open transaction. This records the locks that are taken from now on."
        found.unseen.append(Unseen(what, mend, (_RECORD_TABLE_LOCKS,)))
    for row in rows:
        asleep = IDLE_IN_TRANSACTION if row["id"] in in_transaction else IDLE
        host, _, port = row["host"].rpartition(":")
        sessions.append(
            Session(
                row["id"],
                asleep if row["command"] == "Sleep" else ACTIVE,
                row["user"],
                row["db"] or "",
                without_secrets(programs.get(row["id"]) or "", reader.visit.login),
                host if port.isdigit() else row["host"],
                float(row["time"] or 0),
                shape_of(row["info"], "mysql"),
                tuple(sorted(blockers[row["id"]])),
            )
        )
    return sessions


def _others_limits(reader: _Reader, sessions: list[Session], own: str) -> list[Limit]:
    """The process list names no account, so a user who has several is left out."""
    grant = "SELECT (user, max_user_connections) ON mysql.user"
    most = {row["user"]: int(row["most"]) for row in reader.rows(_ACCOUNTS, grant, "other users' limits")}
    return [
        Limit(f"user {user}", "max_user_connections", most[user], used, applies=False)
        for user, used in Counter(session.user for session in sessions).items()
        if user in most and user != own
    ]


def _add_timeouts(found: Examination, variables: dict[str, str], scope: str) -> None:
    wanted = {
        "max_execution_time": ADVISED_TIMEOUTS.statement * 1000,
        "max_statement_time": ADVISED_TIMEOUTS.statement,
        "idle_transaction_timeout": ADVISED_TIMEOUTS.idle_in_transaction,
    }
    missing = {name: value for name, value in wanted.items() if float(variables.get(name, 1)) == 0}
    if float(variables["lock_wait_timeout"]) >= _DAY:
        missing["lock_wait_timeout"] = ADVISED_TIMEOUTS.lock
    if missing:
        summary = (
            "The server sets no bound on some waits, so a stuck statement keeps its connection and its locks."
            " These lines apply to every new session: migrations and backups must then raise their own."
        )
        lines = tuple(f"SET {scope} {name} = {value:g};" for name, value in missing.items())
        found.advice.append(Advice(summary, lines))

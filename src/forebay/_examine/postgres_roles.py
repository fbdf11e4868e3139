"""The timeouts that a PostgreSQL role lacks, and the statements that would set them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from forebay._examine.report import MOST_ROWS, Advice, Examination, Unseen
from forebay._examine.sessions import ADVISED_TIMEOUTS, Session
from forebay._examine.visit import Visit
from forebay._observe.evidence import counted
from forebay._sql import POSTGRESQL

_TIMEOUTS = {
    "statement_timeout": ADVISED_TIMEOUTS.statement,
    "idle_in_transaction_session_timeout": ADVISED_TIMEOUTS.idle_in_transaction,
    "lock_timeout": ADVISED_TIMEOUTS.lock,
}
_SERVER_WIDE = ("default", "environment variable", "configuration file", "command line", "global")

_ROLES = """
    select rolname, rolsuper, rolname = session_user as own, current_database()::text as database
    from pg_roles where rolcanlogin
"""
_SETTINGS = """
    select rolname, datname, split_part(setting, '=', 1) as name
    from pg_db_role_setting cross join unnest(setconfig) setting
    left join pg_roles r on r.oid = setrole left join pg_database d on d.oid = setdatabase
    where split_part(setting, '=', 1) = any(%s)
"""

Scope = tuple[str | None, str | None]  # a role and a database; None stands for all


def quoted(name: str) -> str:
    """In printable characters alone, so that it can be copied from a terminal."""
    if name.isprintable():
        return POSTGRESQL.identifier(name)
    spelt = (char if char.isprintable() and char not in '\\"' else f"\\+{ord(char):06X}" for char in name)
    return f'U&"{"".join(spelt)}"'


def server_timeouts(visit: Visit) -> dict[str, bool | None]:
    """Whether the server sets each. None where this session's own setting hides the server's."""
    rows = visit.rows("select name, setting, source from pg_settings where name = any(%s)", list(_TIMEOUTS))
    return {row["name"]: row["setting"] != "0" if row["source"] in _SERVER_WIDE else None for row in rows}


def add_advice(
    found: Examination, visit: Visit, sessions: Sequence[Session], server: Mapping[str, bool | None]
) -> None:
    scopes: defaultdict[str, set[Scope]] = defaultdict(set)
    for row in visit.rows(_SETTINGS, list(_TIMEOUTS)):
        scopes[row["name"]].add((row["rolname"], row["datname"]))
    held = Counter(session.user for session in sessions)
    databases = defaultdict(set)
    for session in sessions:
        databases[session.user].add(session.database)
    roles = sorted(visit.rows(_ROLES), key=lambda r: (-held[r["rolname"]], not r["own"], r["rolname"]))
    unset = {name: scopes[name] for name in _TIMEOUTS if server[name] is False}
    by_database = {name for name in unset if any(role is None for role, _ in scopes[name])}
    lacking = []
    for row in roles:
        role = row["rolname"]
        used = databases[role] or ({row["database"]} if row["own"] else set())
        lines = [
            line for name in unset for line in _lines(role, used, name, unset[name], name in by_database)
        ]
        if lines and not row["rolsuper"]:
            lacking.append(lines)
        elif lines and held[role]:
            summary = (
                f"The superuser {role} has {counted(held[role], 'session')} and lacks timeouts. On it they"
                " would also stop maintenance, so give the application a role of its own."
            )
            found.advice.append(Advice(summary))
    if lacking:
        summary = (
            f"Timeouts are missing for {counted(len(lacking), 'role')}, so a stuck statement or transaction"
            " keeps its connection and its locks. These lines apply to new sessions. Leave out roles that"
            " run migrations, reports or backups."
        )
        if len(lacking) > MOST_ROWS:
            summary += f" They are for the {MOST_ROWS} busiest."
        found.advice.append(Advice(summary, tuple(line for lines in lacking[:MOST_ROWS] for line in lines)))
    if hidden := [name for name in _TIMEOUTS if server[name] is None]:
        found.unseen.append(
            Unseen(
                f"Whether other roles lack {', '.join(hidden)}: this session's own value hides the server's.",
                "Use a role and a database that set none, such as the superuser in the database postgres.",
            )
        )


def _lines(role: str, used: set[str], name: str, scopes: set[Scope], by_database: bool) -> Iterator[str]:
    """Any value that someone chose counts as set, 0 included."""
    if {(role, None), (None, None)} & scopes:
        return
    bare = sorted(database for database in used if not {(role, database), (None, database)} & scopes)
    setting = f"SET {name} = '{_TIMEOUTS[name]:g}s';"
    if by_database:  # a setting on the role alone would override that of a database
        for database in bare[:MOST_ROWS]:
            yield f"ALTER ROLE {quoted(role)} IN DATABASE {quoted(database)} {setting}"
    elif bare or not used:
        yield f"ALTER ROLE {quoted(role)} {setting}"

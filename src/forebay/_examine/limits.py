"""The limits on a server's connections, and how much of each is taken. Any login can read these."""

from typing import NamedTuple

from forebay._examine.visit import MysqlVisit, Visit


class Limit(NamedTuple):
    holder: str  # "the server", "role app"
    setting: str
    usable: int
    used: int  # with the visit's own connection, if `applies`
    applies: bool = True  # to the visit's own login


# Another role's `backend_type` is hidden from an ordinary login.
POSTGRES_CLIENTS = """
    select * from pg_catalog.pg_stat_activity
    where coalesce(backend_type = 'client backend', datname is not null and usename is not null)
"""
_POSTGRES_LIMITS = f"""
    with client as ({POSTGRES_CLIENTS})
    select 'the server' as holder, 'max_connections less reserved slots' as setting,
           current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
             - coalesce(current_setting('reserved_connections', true)::int, 0) as usable,
           (select count(*) from client) as used, true as applies
    union all
    select 'role ' || rolname, 'CONNECTION LIMIT', rolconnlimit, count(*), rolname = session_user
    from pg_catalog.pg_roles r join client on usesysid = r.oid
    where rolconnlimit > 0 and not rolsuper group by rolname, rolconnlimit
    union all
    select 'database ' || d.datname, 'CONNECTION LIMIT', datconnlimit, count(*),
           d.datname = current_database()
    from pg_catalog.pg_database d join client on datid = d.oid
    where datconnlimit > 0 group by d.datname, datconnlimit
"""
_MYSQL_LIMITS = """
    select @@max_connections as server, @@max_user_connections as own, current_user() as account,
           count(*) as used
    from information_schema.processlist
    where user = (select user from information_schema.processlist where id = connection_id())
"""


def limits_of(visit: Visit) -> list[Limit]:
    """The server's comes first."""
    if not isinstance(visit, MysqlVisit):
        limits = [Limit(**row) for row in visit.rows(_POSTGRES_LIMITS)]
        return sorted(limits, key=lambda limit: limit.holder != "the server")
    [row] = visit.rows(_MYSQL_LIMITS)
    [connected] = visit.rows("show global status like 'Threads_connected'")
    limits = [Limit("the server", "max_connections", row["server"], int(connected["Value"]))]
    if row["own"] > 0:
        limits.append(Limit(f"user {row['account']}", "max_user_connections", row["own"], row["used"]))
    return limits

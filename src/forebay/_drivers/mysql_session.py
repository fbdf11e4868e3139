"""What the pool says to MySQL and MariaDB: it learns how a session began, and takes it back there."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from forebay._settings import Timeouts
from forebay._sql import MYSQL

_COM_QUIT, _COM_INIT_DB, _COM_QUERY, _COM_RESET_CONNECTION = b"\x01", b"\x02", b"\x03", b"\x1f"
_YEAR = 31_536_000  # the longest lock timeout; MySQL has no value that means none


class _Limit(NamedTuple):
    field: str  # of `Timeouts`
    variable: str
    factory: float  # the server's value when nobody has set one
    per_second: int = 1


_ROW_LOCK = _Limit("lock", "innodb_lock_wait_timeout", 50)
# Each by whether the server is MariaDB.
_LIMITS = {
    False: (
        _Limit("statement", "max_execution_time", 0, 1000),
        _ROW_LOCK,
        _Limit("lock", "lock_wait_timeout", _YEAR),
    ),
    True: (
        _Limit("statement", "max_statement_time", 0),
        _ROW_LOCK,
        _Limit("lock", "lock_wait_timeout", 86_400),
        _Limit("idle_in_transaction", "idle_transaction_timeout", 0),
    ),
}
# What the handshake, the driver's options and the server's init_connect set, and a reset undoes.
_ALWAYS_RESTORED = ("character_set_client", "character_set_results", "collation_connection", "autocommit")
_RESTORED_IF_SET = {
    False: ("sql_mode", "time_zone", "wait_timeout", "transaction_isolation"),
    True: ("sql_mode", "time_zone", "wait_timeout", "tx_isolation"),
}
_IDENTITY = ("@@hostname", "@@port", "@@server_id")


class Start(NamedTuple):
    """A session as it was just after connecting."""

    mariadb: bool
    identity: tuple[str | None, ...]
    read_only: bool
    folds_case: int  # lower_case_table_names
    set_role: str
    assignments: str
    limits: tuple[float, ...]  # the values of `_LIMITS`


def _packet(payload: bytes) -> bytes:
    return len(payload).to_bytes(3, "little") + b"\0" + payload


def query(sql: str, encoding: str = "utf-8") -> bytes:
    return _packet(_COM_QUERY + sql.encode(encoding))


def select_database(name: str, encoding: str) -> bytes:
    return _packet(_COM_INIT_DB + name.encode(encoding))


RESET = _packet(_COM_RESET_CONNECTION)
# Left to itself, the server closes the socket first and rolls back afterwards.
GOODBYE = RESET + _packet(_COM_QUIT)
# Spelt out, because completion_type changes what the bare words do.
COMMIT = query("COMMIT AND NO CHAIN NO RELEASE")
ROLLBACK = "ROLLBACK AND NO CHAIN NO RELEASE"


def _select(expressions: Sequence[str]) -> str:
    # As bytes, so that the borrower's converters and character set have no say.
    return f"SELECT {', '.join(f'CAST({expression} AS BINARY)' for expression in expressions)} LIMIT 1"


IDENTITY = _select(_IDENTITY)


def texts(row: Sequence[Any]) -> tuple[str | None, ...]:
    return tuple(value.decode() if isinstance(value, bytes | bytearray) else value for value in row)


@lru_cache(maxsize=2)
def _probed(mariadb: bool) -> tuple[str, ...]:
    return (
        *_IDENTITY,
        "CURRENT_ROLE()",
        "@@read_only",
        "@@innodb_read_only",
        "@@lower_case_table_names",
        *(f"@@{name}" for name in _ALWAYS_RESTORED),
        *(f"@@{scope}{name}" for name in _RESTORED_IF_SET[mariadb] for scope in ("", "global.")),
        *(f"@@{limit.variable}" for limit in _LIMITS[mariadb]),
    )


def probe(mariadb: bool) -> str:
    return _select(_probed(mariadb))


def read_probe(mariadb: bool, row: Sequence[Any]) -> Start:
    found: dict[str, Any] = dict(zip(_probed(mariadb), texts(row), strict=True))
    own = [name for name in _RESTORED_IF_SET[mariadb] if found[f"@@{name}"] != found[f"@@global.{name}"]]
    role = found["CURRENT_ROLE()"]  # MySQL quotes it, and MariaDB does not
    return Start(
        mariadb,
        identity=tuple(found[name] for name in _IDENTITY),
        read_only=not {found["@@read_only"], found["@@innodb_read_only"]} <= {"0", "OFF"},
        folds_case=int(found["@@lower_case_table_names"]),
        set_role=f"SET ROLE {(MYSQL.identifier(role) if mariadb and role else role) or 'NONE'}",
        assignments=",".join(f"{name}={_value(found[f'@@{name}'])}" for name in (*_ALWAYS_RESTORED, *own)),
        limits=tuple(float(found[f"@@{limit.variable}"]) for limit in _LIMITS[mariadb]),
    )


def _value(text: str | None) -> str:
    return "NULL" if text is None else text if text.isdecimal() else MYSQL.literal(text)


def _is_preset(limit: _Limit, value: float, timeouts: Timeouts) -> bool:
    return value != limit.factory and limit.field not in timeouts.chosen


@lru_cache(maxsize=64)
def configure(start: Start, timeouts: Timeouts) -> bytes:
    """The one SET that follows a reset. It repeats preset limits, which may have been the session's own."""
    assignments = [start.assignments]
    for limit, value in zip(_LIMITS[start.mariadb], start.limits, strict=True):
        seconds = getattr(timeouts, limit.field)
        if _is_preset(limit, value, timeouts):
            wanted = value
        elif limit.field == "lock":
            wanted = math.ceil(seconds) or _YEAR
        elif limit.field == "statement":
            wanted = seconds and max(1, round(seconds * 1000)) * limit.per_second / 1000
        else:
            wanted = math.ceil(seconds)
        assignments.append(f"{limit.variable}={int(wanted) if wanted == int(wanted) else wanted}")
    return query(f"SET {','.join(assignments)}")


@lru_cache(maxsize=64)
def limits(start: Start, timeouts: Timeouts) -> tuple[float, float]:
    """The seconds in force for a statement, and for an idle transaction."""
    seconds = timeouts._asdict()
    for limit, value in zip(_LIMITS[start.mariadb], start.limits, strict=True):
        if _is_preset(limit, value, timeouts):
            seconds[limit.field] = value / limit.per_second
    return seconds["statement"], seconds["idle_in_transaction"]


def find_exactly(database: str) -> str:
    name = f"X'{database.encode().hex()}'"
    return f"SELECT 1 FROM information_schema.schemata WHERE CAST(schema_name AS BINARY) = {name}"

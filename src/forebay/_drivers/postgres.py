"""PostgreSQL, whichever driver talks to it: the pool's own SQL, and what the server's errors mean."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlencode

from forebay._core import Failure
from forebay._drivers.link import BindingRefused, Fault, Io, MissingBinding
from forebay._drivers.sockets import SocketLink
from forebay._settings import Timeouts
from forebay._sql import POSTGRESQL
from forebay._tenancy.targets import Binding
from forebay._tenancy.urls import Address, Login

identifier, literal = POSTGRESQL.identifier, POSTGRESQL.literal

_TIMEOUT_SETTINGS = {
    "statement_timeout": "statement",
    "idle_in_transaction_session_timeout": "idle_in_transaction",
    "lock_timeout": "lock",
}
_PROBE = (
    "SELECT name, setting, source, pg_catalog.pg_backend_pid()::text FROM pg_catalog.pg_show_all_settings() "
    f"WHERE name IN ({', '.join(map(literal, _TIMEOUT_SETTINGS))})"
)
_SET_ON_PURPOSE = {"global", "database", "user", "database user", "client"}
# DISCARD ALL, spelt out: that command cannot share a round trip with others.
_RESET = (
    "SET SESSION AUTHORIZATION DEFAULT;RESET ROLE;RESET ALL;CLOSE ALL;UNLISTEN *;DEALLOCATE ALL;"
    "DISCARD TEMP;DISCARD SEQUENCES;SELECT pg_catalog.pg_advisory_unlock_all();"
)
# A backend caches the catalog of every schema that it has served, and never lets go.
_MOST_SCHEMAS = 500

# libpq gives no SQLSTATE for a failed connect, so both drivers' failures are read from the text.
_CONNECT_FAILURES = [
    (re.compile(r'(database|role) ".*" does not exist|no such database'), Failure.UNKNOWN),
    (re.compile(r"too many connections for database"), Failure.BUSY),
    (
        re.compile(r"too many (connections|clients)|connection slots are|no more connections"),
        Failure.SERVER_FULL,
    ),
    (re.compile(r"database system is|terminating connection|closed the connection"), Failure.SERVER_DOWN),
    (re.compile(r"FATAL|password|certificate|SSL was required|invalid \S+ value"), Failure.REFUSED),
]
_STALE_CACHE = re.compile(r"cached plan must not change|cache lookup failed")


def failure_in(message: str) -> Failure | None:
    return next((failure for pattern, failure in _CONNECT_FAILURES if pattern.search(message)), None)


def dsn_of(login: Login) -> str:
    """A URL without the user, password and database, which go to the driver as plain text."""
    return f"postgresql://{login.hosts}?{urlencode(login.query, quote_via=quote)}".rstrip("?")


class PostgresLink(SocketLink):
    def __init__(self, io: Io, fd: int, *, keepalive: bool = True) -> None:
        super().__init__(io, fd, keepalive=keepalive)
        self._preset: frozenset[str] = frozenset()  # timeouts that the role, database or server has set
        self._pooled = False
        self._schemas_served: set[str] = set()

    @abstractmethod
    async def script(self, sql: str, deadline: float) -> int:
        """Run statements in one round trip, unprepared. Returns the last one's row count."""

    @abstractmethod
    async def rows(self, sql: str, deadline: float) -> Sequence[Sequence[Any]]:
        """Run a query whose columns are text, leaving nothing prepared."""

    @abstractmethod
    def sqlstate_of(self, error: BaseException) -> str | None:
        """The code of an error that the server sent and that left the session usable."""

    @abstractmethod
    def forget_session(self) -> None:
        """Drop the driver's record of what a reset is about to drop on the server."""

    async def probe(self, handshake_pid: int, deadline: float) -> None:
        rows = await self.rows(_PROBE, deadline)
        self._pooled = any(int(pid) != handshake_pid for *_, pid in rows)
        self._preset = frozenset(
            _TIMEOUT_SETTINGS[name]
            for name, value, source, _ in rows
            if value != "0" or source in _SET_ON_PURPOSE
        )

    async def ping(self, deadline: float) -> None:
        await self.script("SELECT", deadline)

    async def finds(self, address: Address, deadline: float) -> bool:
        if self._pooled or address.database is None:  # a pooler has its own names for databases
            return True
        sql = f"SELECT FROM pg_catalog.pg_database WHERE datname = {literal(address.database)}"
        if address.login.user:
            sql += f" AND pg_catalog.to_regrole({literal(identifier(address.login.user))}) IS NOT NULL"
        try:
            return await self.script(sql, deadline) > 0
        except Exception as error:
            if self.sqlstate_of(error) is None and not isinstance(error, UnicodeError):
                raise
            return True

    async def bind(self, binding: Binding, timeouts: Timeouts, deadline: float, *, reset: bool) -> None:
        sql = _set_timeouts(timeouts, self._preset)
        if reset:
            self.forget_session()
            sql = _RESET + sql
        await self._bind(sql, binding, deadline)

    async def bind_only(self, binding: Binding, deadline: float) -> None:
        await self._bind("", binding, deadline)

    def note_error(self, error: BaseException) -> None:
        """See every error of a borrower's statement."""
        if not isinstance(error, Exception):
            self.fault = Fault.INTERRUPTED
        elif self.sqlstate_of(error) and _STALE_CACHE.search(str(error)):
            self.fault = self.fault or Fault.WORN

    async def _bind(self, prelude: str, binding: Binding, deadline: float) -> None:
        sql = prelude + _set_binding(binding)
        if not sql:
            return
        try:
            found = await self.script(sql, deadline)
        except UnicodeError as error:
            raise MissingBinding from error
        except Exception as error:
            sqlstate = self.sqlstate_of(error)
            if sqlstate is None or not sqlstate.startswith(("22", "42", "55P02")):
                raise
            if sqlstate == "22023" and f'"{binding.role}"' in str(error) and "parameter" not in str(error):
                raise MissingBinding from error
            raise BindingRefused from error
        if binding.schemas:
            if not found:
                raise MissingBinding
            self._schemas_served.add(binding.schemas[0])
            self.tied |= len(self._schemas_served) >= _MOST_SCHEMAS


@lru_cache(maxsize=64)
def _set_timeouts(timeouts: Timeouts, preset: frozenset[str]) -> str:
    statements = []
    for setting, field in _TIMEOUT_SETTINGS.items():
        seconds = getattr(timeouts, field)
        if field in timeouts.chosen or field not in preset:
            statements.append(f"SET {setting}={max(1, round(seconds * 1000)) if seconds else 0};")
    return "".join(statements)


@lru_cache(maxsize=2048)
def _set_binding(binding: Binding) -> str:
    statements = [f"SET {identifier(name)}={literal(value)};" for name, value in binding.settings]
    if binding.role is not None:
        statements.append(f"SET ROLE {identifier(binding.role)};")
    if binding.schemas:
        statements.append(f"SET search_path={','.join(map(identifier, binding.schemas))};")
        # The server skips a schema that is missing or forbidden, without a word.
        statements.append(f"SELECT WHERE pg_catalog.current_schema()={literal(binding.schemas[0])}")
    return "".join(statements)

"""PostgreSQL, whichever driver talks to it: the pool's own SQL, and what the server's errors mean."""

import os
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Self
from urllib.parse import quote, urlencode

from forebay._core import Failure
from forebay._drivers.link import BindingRefused, Fault, Io, MissingBinding
from forebay._drivers.pooler import SESSION_SETTINGS, Pooler, tracked
from forebay._drivers.sockets import SocketLink
from forebay._settings import Timeouts
from forebay._sql import POSTGRESQL, Effect
from forebay._tenancy.targets import UNBOUND, Binding
from forebay._tenancy.urls import Address, Login

identifier, literal = POSTGRESQL.identifier, POSTGRESQL.literal

_TIMEOUT_SETTINGS = {
    "statement_timeout": "statement",
    "idle_in_transaction_session_timeout": "idle_in_transaction",
    "lock_timeout": "lock",
}
_READ_ONLY = "default_transaction_read_only"
# Every connect asks this. Where a setting came from, which costs far more to learn, is seldom needed.
_GLANCE = (
    "SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(), "
    "EXISTS (SELECT FROM pg_catalog.pg_db_role_setting WHERE setconfig::text LIKE '%timeout=0%'), "
    + ", ".join(f"pg_catalog.current_setting('{name}')" for name in (_READ_ONLY, *_TIMEOUT_SETTINGS))
)
_MILLISECONDS = {"": 1, "ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
_SOURCES = (
    "SELECT name, setting, source, pg_catalog.pg_is_in_recovery() FROM pg_catalog.pg_show_all_settings() "
    f"WHERE name IN ({', '.join(map(literal, [*_TIMEOUT_SETTINGS, _READ_ONLY]))})"
)
_SET_FOR_THE_LOGIN = {"database", "user", "database user", "client"}
_SET_ON_PURPOSE = {"global", *_SET_FOR_THE_LOGIN}
USABLE_CONNECTIONS = (
    "pg_catalog.current_setting('max_connections')::int"
    " - pg_catalog.current_setting('superuser_reserved_connections')::int"
    " - coalesce(pg_catalog.current_setting('reserved_connections', true)::int, 0)"
)
# Any role sees the database and the user of every session, which is all that this needs.
_SERVER_USE = (
    f"SELECT {USABLE_CONNECTIONS}, count(*) FROM pg_catalog.pg_stat_get_activity(NULL)"
    " WHERE datid IS NOT NULL AND usesysid IS NOT NULL AND leader_pid IS NULL"
)
# DISCARD ALL, spelt out: that command cannot share a round trip with others.
RESET = (
    "SET SESSION AUTHORIZATION DEFAULT;RESET ROLE;RESET ALL;CLOSE ALL;UNLISTEN *;DEALLOCATE ALL;"
    "DISCARD TEMP;DISCARD SEQUENCES;SELECT WHERE pg_catalog.pg_advisory_unlock_all() IS NULL;"
)
_READ_ONLY_ERROR = "25006"
_ATTRIBUTES = "target_session_attrs"
# Servers that have taken writes from this process. One that stops was demoted; any other is a replica.
_primaries: set[str] = set()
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
    (re.compile(r"authentication failed|SSL was required|rejected SSL|certificate"), Failure.REFUSED),
    (
        re.compile(
            r"database system is|terminating connection|closed the connection|server login has been failing"
            r"|session is (not )?read-only|server is (not )?in hot standby"
        ),
        Failure.SERVER_DOWN,
    ),
    (re.compile(r"FATAL|password|invalid \S+ value"), Failure.REFUSED),
]
_STATEMENTS_KEPT = 100
_WRITES = re.compile(r"(?<!for )(?<!key )\b(insert|update|delete|merge|copy|notify)\b", re.IGNORECASE)
_STALE_CACHE = re.compile(r"cached plan must not change|cache lookup failed")


def failure_in(message: str) -> Failure | None:
    return next((failure for pattern, failure in _CONNECT_FAILURES if pattern.search(message)), None)


def dsn_of(login: Login) -> str:
    """A URL without the user, password and database, which go to the driver as plain text."""
    return f"postgresql://{login.hosts}?{urlencode(login.query, quote_via=quote)}".rstrip("?")


class PostgresLink(SocketLink):
    def __init__(self, io: Io, fd: int, *, keepalive: bool = True) -> None:
        super().__init__(io, fd, keepalive=keepalive)
        self.pooler: Pooler | None = None
        self.preset: tuple[tuple[str, int], ...] = ()  # timeouts of the role, database or server, in ms
        self._schemas_served: set[str] = set()
        self._server = ""
        self._wants_writes: bool | None = None  # None if the URL does not say
        self._refused_write = False
        self.statements: list[str | bytes] = []  # of the open transaction; read only if it fails

    @classmethod
    async def open(
        cls,
        io: Io,
        address: Address,
        password: str | None,
        options: Mapping[str, Any],
        deadline: float,
        *,
        create: bool,
    ) -> Self:
        login = address.login
        asked = options.get(_ATTRIBUTES) or dict(login.query).get(_ATTRIBUTES)
        asked = asked or os.environ.get("PGTARGETSESSIONATTRS")
        several = "," in login.server
        link = await cls.connect(io, address, password, options, deadline)
        if not asked and (several or login.server in _primaries) and await link._finds_read_only(deadline):
            # Another host, or another address of this one, may be the primary. If none is, reads still work.
            await link.close()
            try:
                link = await cls.connect(
                    io, address, password, {**options, _ATTRIBUTES: "read-write"}, deadline
                )
            except Exception:
                link = await cls.connect(io, address, password, options, deadline)
        link._server = login.server
        link._wants_writes = asked in ("primary", "read-write") if asked else None
        return link

    @classmethod
    @abstractmethod
    async def connect(
        cls, io: Io, address: Address, password: str | None, options: Mapping[str, Any], deadline: float
    ) -> Self: ...

    @abstractmethod
    def reported(self, name: str) -> str | None:
        """A setting that the server announces by itself."""

    @abstractmethod
    def follow(self, pooler: Pooler) -> None:
        """From now on, send every borrower's statement as the pooler plans it."""

    @abstractmethod
    async def script(self, sql: str, deadline: float) -> int:
        """Run statements in one round trip, unprepared. Returns the last one's row count."""

    @abstractmethod
    async def rows(self, sql: str, deadline: float) -> Sequence[Sequence[Any]]:
        """Run a query, leaving nothing prepared. Returns its values as text."""

    @abstractmethod
    def sqlstate_of(self, error: BaseException) -> str | None:
        """The code of an error that the server sent and that left the session usable."""

    @abstractmethod
    def forget_session(self) -> None:
        """Drop the driver's record of what a reset is about to drop on the server."""

    async def probe(self, handshake_pid: int, startup_options: str, deadline: float) -> None:
        [(pid, recovering, some_zero, read_only, *timeouts)] = await self.rows(_GLANCE, deadline)
        values = dict(zip(_TIMEOUT_SETTINGS, map(_milliseconds, timeouts), strict=True))
        on_purpose, writable = set(), recovering == "f"
        if some_zero == "t" or read_only == "on" or "timeout" in startup_options.lower():
            sources = await self.rows(_SOURCES, deadline)
            on_purpose = {name for name, _, source, _ in sources if source in _SET_ON_PURPOSE}
            writable = not _is_read_only(sources)
        self.preset = tuple((name, value) for name, value in values.items() if value or name in on_purpose)
        if writable:
            _primaries.add(self._server)
        if int(pid) != handshake_pid:  # a pooler makes up the handshake's
            settings = await self.rows(SESSION_SETTINGS, deadline)
            self.pooler = Pooler(RESET.split(";")[:-1], tracked(settings, startup_options, self.reported))
            self.follow(self.pooler)

    async def ping(self, deadline: float) -> None:
        await self.script("SELECT", deadline)

    async def server_use(self, deadline: float) -> tuple[int, int] | None:
        if self.pooler is not None:  # its server is not ours to fill
            return None
        [(limit, used)] = await self.rows(_SERVER_USE, deadline)
        return int(limit), int(used)

    async def finds(self, address: Address, deadline: float) -> bool:
        if self.pooler or address.database is None:  # a pooler has its own names for databases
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
        if self.pooler is not None:
            self.pooler.timeouts = timeouts_to_set(timeouts, self.preset)
            self.forget_session()
            await self.bind_only(binding, deadline)
        elif reset:
            try:
                await self._bind(RESET + _set_timeouts(timeouts, self.preset), binding, deadline)
            finally:
                self.forget_session()  # last, because notifications arrive until the reset has run
            if self._refused_write:
                await self._check_demotion(deadline)
        else:
            await self._bind(_set_timeouts(timeouts, self.preset), binding, deadline)

    async def bind_only(self, binding: Binding, deadline: float) -> None:
        if self.pooler is None:
            await self._bind("", binding, deadline)
            return
        self.pooler.bind(binding)
        if binding != UNBOUND:  # nothing stays, but a tenant that does not exist is found out now
            await self._try_binding(";".join((*self.pooler.statements, _check(binding))), binding, deadline)

    async def roll_back_transaction(self, deadline: float) -> None:
        await self.script(";".join(self.pooler.end("ROLLBACK")) if self.pooler else "ROLLBACK", deadline)

    def note_statement(self, sql: str | bytes) -> None:
        if len(self.statements) < _STATEMENTS_KEPT:
            self.statements.append(sql)

    def has_written(self) -> bool:
        """Whether a statement that succeeded in this transaction may have changed data."""
        return len(self.statements) >= _STATEMENTS_KEPT or any(
            POSTGRESQL.effect(sql) is Effect.UNKNOWN
            or _WRITES.search(sql if isinstance(sql, str) else sql.decode(errors="replace"))
            for sql in self.statements
        )

    def note_error(self, error: BaseException) -> None:
        """See every error of a borrower's statement."""
        self.blame_revocation(error)
        if 0 < len(self.statements) < _STATEMENTS_KEPT:
            self.statements.pop()
        if not isinstance(error, Exception):
            self.fault = Fault.INTERRUPTED
        elif (sqlstate := self.sqlstate_of(error)) == _READ_ONLY_ERROR:
            # It may be the borrower's own doing. The server is asked once the reset has undone that.
            self._refused_write = self.dirty = True
        elif sqlstate and _STALE_CACHE.search(str(error)):
            self.fault = self.fault or Fault.WORN

    async def _finds_read_only(self, deadline: float) -> bool:
        """About a link that the pool does not know of yet, and so cannot close."""
        if "on" not in (self.reported("in_hot_standby"), self.reported(_READ_ONLY)):
            return False
        try:
            return _is_read_only(await self.rows(_SOURCES, deadline))
        except BaseException:
            await self.close()
            raise

    async def _check_demotion(self, deadline: float) -> None:
        self._refused_write = False
        expected = self._wants_writes
        if expected is None:
            expected = self._server in _primaries
        if expected and _is_read_only(await self.rows(_SOURCES, deadline)):
            self.fault = Fault.STALE_SERVER

    async def _bind(self, prelude: str, binding: Binding, deadline: float) -> None:
        if sql := prelude + _set_binding(binding):
            await self._try_binding(sql, binding, deadline)
        if binding.schemas:
            self._schemas_served.add(binding.schemas[0])
            self.tied |= len(self._schemas_served) >= _MOST_SCHEMAS

    async def _try_binding(self, sql: str, binding: Binding, deadline: float) -> None:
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
        if binding.schemas and not found:
            raise MissingBinding


def _milliseconds(shown: str) -> int:
    unit = shown.lstrip("0123456789")
    return int(shown.removesuffix(unit)) * _MILLISECONDS[unit]


def _is_read_only(probed: Sequence[Sequence[str]]) -> bool:
    """Whether the whole server is, rather than one role, database or session."""
    return any(
        recovering == "t"
        or (name == _READ_ONLY and value == "on" and source not in (*_SET_FOR_THE_LOGIN, "session"))
        for name, value, source, recovering in probed
    )


@lru_cache(maxsize=64)
def timeouts_to_set(timeouts: Timeouts, preset: tuple[tuple[str, int], ...]) -> tuple[tuple[str, int], ...]:
    """In milliseconds. A default gives way to what is preset."""
    return tuple(
        (setting, max(1, round(seconds * 1000)) if (seconds := getattr(timeouts, field)) else 0)
        for setting, field in _TIMEOUT_SETTINGS.items()
        if field in timeouts.chosen or setting not in dict(preset)
    )


@lru_cache(maxsize=64)
def _set_timeouts(timeouts: Timeouts, preset: tuple[tuple[str, int], ...]) -> str:
    return "".join(f"SET {setting}={value};" for setting, value in timeouts_to_set(timeouts, preset))


@lru_cache(maxsize=2048)
def _set_binding(binding: Binding) -> str:
    statements = [f"SET {identifier(name)}={literal(value)};" for name, value in binding.settings]
    if binding.role is not None:
        statements.append(f"SET ROLE {identifier(binding.role)};")
    if binding.schemas:
        statements.append(f"SET search_path={','.join(map(identifier, binding.schemas))};")
    return "".join(statements) + _check(binding)


def _check(binding: Binding) -> str:
    """A query with a row if the schema is in force. The server skips a missing or forbidden one silently."""
    return (
        f"SELECT WHERE pg_catalog.current_schema()={literal(binding.schemas[0])}" if binding.schemas else ""
    )

"""One connection that runs the script, and the means to end it from another connection."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from typing import Any, ClassVar

from forebay._drivers import mysql_codes
from forebay._errors import ConfigError
from forebay._examine.visit import MysqlVisit, PostgresVisit, ServerError, Visit, described
from forebay._tenancy.urls import Address
from forebay._tune.script import Script

NAME = "forebay tune"


class Client(ABC):
    visit_type: ClassVar[type[Visit]]
    _conflicts: ClassVar[Collection[object]]  # errors that an application would retry
    _read_only_errors: ClassVar[Collection[object]]
    _begin_reading: ClassVar[bytes]

    def __init__(self, address: Address, script: Script, timeout: float) -> None:
        self.visit = self.visit_type(address, NAME)
        self._script = script
        self._begin = b"begin" if script.writes else self._begin_reading
        self._end = b"commit" if script.commits else b"rollback"
        self._statements = [(each.line, each.text.encode()) for each in script.statements]
        self.session = self.visit.session
        self._prepare(timeout)

    def run(self, *, checked: bool = False) -> bool:
        """One transaction. False if it lost a conflict with another."""
        self._control(self._begin)
        try:
            for line, text in self._statements:  # noqa: B007 - the handler names the line
                self._execute(text)
                if checked and not self._script.writes and not self._is_read_only():
                    raise ServerError("it makes the transaction writable; remove it")
            self._control(self._end)
        except ServerError as error:
            if error.code in self._conflicts:
                self._control(b"rollback")
                return False
            mend = "; to measure writes, pass --allow-writes" * (
                error.code in self._read_only_errors and not self._script.writes
            )
            raise ServerError(f"line {line} of the SQL file: {error}{mend}") from None
        return True

    @abstractmethod
    def _prepare(self, timeout: float) -> None: ...

    @abstractmethod
    def _control(self, sql: bytes) -> None: ...

    @abstractmethod
    def _execute(self, sql: bytes) -> None:
        """By a means that makes the server refuse a text of several statements."""

    @abstractmethod
    def _is_read_only(self) -> bool: ...

    @staticmethod  # noqa: B027 - not every server needs a check
    def check_control(control: Visit) -> None:
        """Refuse a server whose sessions could not be counted and ended."""

    @staticmethod
    @abstractmethod
    def alive(control: Visit, sessions: Collection[int]) -> list[int]: ...

    @staticmethod
    @abstractmethod
    def kill(control: Visit, session: int) -> None: ...


class PostgresClient(Client):
    """Calls libpq directly, which converts no rows and waits without the GIL."""

    visit_type = PostgresVisit
    _conflicts = ("40001", "40P01")
    _read_only_errors = ("25006",)
    # After its first query, a transaction can no longer be made writable.
    _begin_reading = b"begin read only; select"

    def _prepare(self, timeout: float) -> None:
        self._pgconn = self.visit.raw.pgconn
        self.visit.rows(f"set statement_timeout = {max(1, round(timeout * 1000))}")
        self.visit.rows("set client_min_messages = error")
        if not self._script.writes:
            self.visit.rows("set default_transaction_read_only = on")

    def _control(self, sql: bytes) -> None:
        self._call(self._pgconn.exec_, sql)

    def _execute(self, sql: bytes) -> None:
        self._call(self._pgconn.exec_params, sql, None)

    def _call(self, method: Any, *args: object) -> None:
        try:
            result = method(*args)
        except self.visit.driver_error as error:
            raise self.visit.translated(error) from None
        if result.error_message:
            code, message = result.error_field(ord("C")), result.error_field(ord("M"))
            text = (message or result.error_message).decode(errors="replace")
            raise ServerError(described(text, self.visit.login), code and code.decode())

    def _is_read_only(self) -> bool:
        return self.visit.rows("show transaction_read_only") == [{"transaction_read_only": "on"}]

    @staticmethod
    def check_control(control: Visit) -> None:
        if control.rows("select pg_backend_pid() as pid") != [{"pid": control.session}]:
            raise ConfigError(
                "the URL leads to a pooler, whose own size would be the knee; give the server's address"
            )

    @staticmethod
    def alive(control: Visit, sessions: Collection[int]) -> list[int]:
        query = "select pid from pg_catalog.pg_stat_activity where pid = any(%s) and usename = session_user"
        return [row["pid"] for row in control.rows(query, list(sessions))]

    @staticmethod
    def kill(control: Visit, session: int) -> None:
        control.rows("select pg_terminate_backend(%s::int)", session)


class MysqlClient(Client):
    visit_type = MysqlVisit
    _conflicts = (mysql_codes.DEADLOCK,)
    _read_only_errors = (1792,)
    _begin_reading = b"start transaction read only"

    def _prepare(self, timeout: float) -> None:
        visit = self.visit
        assert isinstance(visit, MysqlVisit)
        visit.raw.decoders = {}  # the rows are only counted out
        visit.raw.use_unicode = False
        visit.limit_statements(timeout)
        if not self._script.writes:
            visit.rows("set session transaction read only")

    def _execute(self, sql: bytes) -> None:
        raw = self.visit.raw
        try:
            raw.query(sql)
            while raw._result.has_next:  # a procedure's further results
                raw.next_result()
        except self.visit.driver_error as error:
            raise self.visit.translated(error) from None

    _control = _execute

    def _is_read_only(self) -> bool:
        return True  # MySQL cannot change a transaction that has begun

    @staticmethod
    def alive(control: Visit, sessions: Collection[int]) -> list[int]:
        rows = control.rows("select id as id from information_schema.processlist")
        return [row["id"] for row in rows if row["id"] in sessions]

    @staticmethod
    def kill(control: Visit, session: int) -> None:
        with suppress(ServerError):  # it may have just gone; the caller looks again
            control.rows("kill %s", session)


CLIENTS: dict[str, type[Client]] = {"postgresql": PostgresClient, "mysql": MysqlClient}

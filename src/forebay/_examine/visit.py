"""One plain connection, outside any pool, on which no call can hang."""

from __future__ import annotations

import os
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, ClassVar

from forebay._core import Failure
from forebay._drivers import adapter, mysql_codes
from forebay._drivers.mysql_connect import connect_arguments
from forebay._drivers.postgres import dsn_of, failure_in
from forebay._errors import ConfigError, Error
from forebay._examine.redaction import without_secrets
from forebay._extras import how_to_install
from forebay._tenancy.urls import Address, Login

Row = dict[str, Any]

DOCTOR = "forebay doctor"
PATIENCE = 10  # seconds for a login, or for one statement


class ServerError(Error):
    """The message holds no password."""

    def __init__(self, message: str, code: int | str | None = None) -> None:
        super().__init__(message)
        self.code = code  # the server's error number or SQLSTATE


class ServerFull(ServerError):
    """The login was refused for want of a slot."""


class NoSuchDatabase(ServerError):
    pass


def require_driver(login: Login) -> None:
    """Raises an error that names the extra to install."""
    if login.driver == "asyncpg" and not has("psycopg"):
        raise ConfigError(
            f"this command needs psycopg, even with an asyncpg URL: {how_to_install('psycopg')}"
        )
    adapter({"postgresql": "psycopg"}.get(login.family, login.family), False)


def has(driver: str) -> bool:
    return find_spec(driver) is not None


def password_of(login: Login) -> str | None:
    return str(login.password) if isinstance(login.password, str) else None


def described(error: object, login: Login) -> str:
    return without_secrets(" ".join(str(error).split()) or type(error).__name__, login)


class Visit(ABC):
    """`raw` is the driver's connection, in autocommit mode."""

    raw: Any
    session: int  # its number, as given at the login: a pooler's is not the server's
    driver_error: type[Exception]
    _LOGIN_ERRORS: ClassVar[dict[Failure | None, type[ServerError]]] = {
        Failure.SERVER_FULL: ServerFull,
        Failure.BUSY: ServerFull,
        Failure.UNKNOWN: NoSuchDatabase,
    }

    def __init__(self, address: Address, name: str) -> None:
        self.login = address.login

    def rows(self, sql: str, *params: object) -> list[Row]:
        with self._deadline():
            try:
                with self.raw.cursor() as cursor:
                    cursor.execute(sql, params or None)
                    names = [column[0] for column in cursor.description or ()]
                    return [dict(zip(names, row, strict=True)) for row in cursor] if names else []
            except self.driver_error as error:
                raise self.translated(error) from None

    def close(self) -> None:
        with suppress(self.driver_error):
            self.raw.close()

    @abstractmethod
    def translated(self, error: Exception) -> ServerError: ...

    def fileno(self) -> int:
        if (number := self._fileno()) is None:
            raise ServerError(f"the connection to {self.login.server} was lost")
        return number

    @abstractmethod
    def _fileno(self) -> int | None: ...

    def _refusal(self, error: object, failure: Failure | None) -> ServerError:
        kind = self._LOGIN_ERRORS.get(failure, ServerError)
        return kind(f"cannot log in to {self.login.server}: {described(error, self.login)}")

    @contextmanager
    def _deadline(self) -> Iterator[None]:
        """The server's own timeouts are of no use once the network or the server has gone silent."""
        expired = threading.Event()
        with socket.socket(fileno=os.dup(self.fileno())) as same:

            def cut() -> None:
                expired.set()
                with suppress(OSError):
                    same.shutdown(socket.SHUT_RDWR)

            timer = threading.Timer(PATIENCE, cut)
            timer.start()
            try:
                yield
            except ServerError:
                if expired.is_set():
                    raise ServerError(f"{self.login.server} gave no answer in {PATIENCE} s") from None
                raise
            finally:
                timer.cancel()
                timer.join()


class PostgresVisit(Visit):
    def __init__(self, address: Address, name: str) -> None:
        import psycopg

        super().__init__(address, name)
        self.driver_error = psycopg.Error
        login, query = address.login, dict(address.login.query)
        if login.driver == "asyncpg":  # which sends the parameters that it does not know as settings
            known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
            for key in [key for key in query if key not in known]:
                setting = f"{key}={query.pop(key)}".replace("\\", "\\\\").replace(" ", "\\ ")
                query["options"] = f"{query.get('options', '')} -c {setting}"
        try:
            self.raw = psycopg.connect(
                dsn_of(login._replace(query=tuple(query.items()))),
                user=login.user,
                password=password_of(login),
                dbname=address.database,
                application_name=name,
                client_encoding="utf8",
                connect_timeout=PATIENCE,
                autocommit=True,
                prepare_threshold=None,
            )
        except psycopg.Error as error:
            raise self._refusal(error, failure_in(str(error))) from None
        self.session = self.raw.info.backend_pid
        for kind in ("text", "name"):
            self.raw.adapters.register_loader(kind, _lenient_text_loader())

    def translated(self, error: Any) -> ServerError:
        return ServerError(described(error.diag.message_primary or error, self.login), error.sqlstate)

    def _fileno(self) -> int | None:
        return None if self.raw.closed else int(self.raw.fileno())


def lenient_text(data: bytes | memoryview) -> str:
    """Another database's sessions come in that database's encoding."""
    return str(data, errors="replace")


def _lenient_text_loader() -> type:
    from psycopg.adapt import Loader

    class LenientText(Loader):
        def load(self, data: Any) -> str:
            return lenient_text(data)

    return LenientText


class MysqlVisit(Visit):
    def __init__(self, address: Address, name: str) -> None:
        import pymysql
        from pymysql.constants import CLIENT

        super().__init__(address, name)
        self.driver_error = pymysql.Error
        try:
            arguments, tls_optional = connect_arguments(address, password_of(self.login), {})
            self.raw = pymysql.Connection(
                **{**arguments, "charset": "utf8mb4"},
                ssl_disabled=arguments["ssl"] is False,
                program_name=name,
                autocommit=True,
                connect_timeout=PATIENCE,
                read_timeout=PATIENCE,
                defer_connect=True,
            )
            if tls_optional:
                self.raw._ssl_required = False
                self.raw.client_flag &= ~CLIENT.SSL
            self.raw.connect()
        except pymysql.Error as error:
            answer = self.translated(error)
            code = answer.code if isinstance(answer.code, int) else 0
            raise self._refusal(answer, mysql_codes.connect_failure(code, error.__context__)) from None
        except OSError as error:  # a certificate file
            raise self._refusal(error, None) from None
        self.raw._read_timeout = None
        self.session = self.raw.thread_id()
        self.is_mariadb = "MariaDB" in self.raw.server_version

    def limit_statements(self, seconds: float) -> None:
        milliseconds = max(1, round(seconds * 1000))
        if self.is_mariadb:
            self.rows(f"set max_statement_time = {milliseconds / 1000}")
        else:
            self.rows(f"set max_execution_time = {milliseconds}")

    def translated(self, error: Exception) -> ServerError:
        code, message = error.args if len(error.args) == 2 else (None, error)
        return ServerError(described(message, self.login), code)

    def _fileno(self) -> int | None:
        return int(self.raw._sock.fileno()) if self.raw.open else None

"""A visit to PostgreSQL from the environment of an application that has asyncpg and no psycopg."""

import asyncio
from typing import Any

import asyncpg

from forebay._drivers.asyncpg import AsyncpgLink
from forebay._drivers.postgres import dsn_of
from forebay._examine.visit import PATIENCE, Row, ServerError, Visit, described, lenient_text, password_of
from forebay._tenancy.urls import Address

_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError, ValueError)


class AsyncpgVisit(Visit):
    def __init__(self, address: Address, name: str) -> None:
        super().__init__(address, name)
        self._runner = asyncio.Runner()
        try:
            self.raw = self._runner.run(_connect(address, name))
        except _ERRORS as error:
            self._runner.close()
            raise self._refusal(error, AsyncpgLink.failure_of(error)) from None
        self.session = self.raw.get_server_pid()

    def rows(self, sql: str, *params: object) -> list[Row]:
        for number in range(1, len(params) + 1):
            sql = sql.replace("%s", f"${number}", 1)
        with self._deadline():
            try:
                return [dict(row) for row in self._runner.run(self.raw.fetch(sql, *params))]
            except _ERRORS as error:
                raise self.translated(error) from None

    def close(self) -> None:
        with self._runner:
            self.raw.terminate()

    def translated(self, error: Any) -> ServerError:
        return ServerError(described(error, self.login), getattr(error, "sqlstate", None))

    def _fileno(self) -> int | None:
        return None if self.raw.is_closed() else int(self.raw._transport.get_extra_info("socket").fileno())


async def _connect(address: Address, name: str) -> Any:
    raw = await asyncpg.connect(
        dsn_of(address.login),
        user=address.login.user,
        password=password_of(address.login),
        database=address.database,
        server_settings={"application_name": name},
        timeout=PATIENCE,
        statement_cache_size=0,  # a named statement would stay on a pooler's server connection
    )
    await raw.set_type_codec(
        "text", schema="pg_catalog", encoder=str.encode, decoder=lenient_text, format="binary"
    )
    return raw

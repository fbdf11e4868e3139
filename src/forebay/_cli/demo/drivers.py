"""The drivers behind blocking calls, so that the demo's clients are plain threads."""

import asyncio
import importlib
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import forebay
from forebay._cli.demo.site import Connection, Contestant, Rows

T = TypeVar("T")
_CONNECT_TIMEOUT = 10


def threaded_forebay(url: str, budget: int, **settings: Any) -> Contestant:
    pool: Any = forebay.Pool(url, max_connections=budget, **settings)
    return Contestant(
        fetch=lambda tenant, sql, param: pool.fetchall(sql, (param,), tenant=tenant),
        connects=lambda: pool.stats().connects,
        close=pool.close,
    )


class Psycopg:
    placeholder = "%s"

    def __init__(self) -> None:
        self._psycopg = importlib.import_module("psycopg")

    def connect(self, url: str) -> Connection:
        conn = self._psycopg.connect(url, autocommit=True, connect_timeout=_CONNECT_TIMEOUT)

        def fetch(sql: str, *params: object) -> Rows:
            cursor = conn.execute(sql, params or None)
            return list(cursor) if cursor.description else []

        return Connection(fetch, conn.close)

    def forebay(self, url: str, budget: int) -> Contestant:
        return threaded_forebay(url, budget, options={"autocommit": True})


class Asyncpg:
    placeholder = "$1"

    def __init__(self) -> None:
        self._asyncpg = importlib.import_module("asyncpg")
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def connect(self, url: str) -> Connection:
        conn = self._wait(self._asyncpg.connect(url, timeout=_CONNECT_TIMEOUT))
        return Connection(
            lambda *statement: self._wait(conn.fetch(*statement)), lambda: self._wait(conn.close())
        )

    def forebay(self, url: str, budget: int) -> Contestant:
        url = url.replace("postgresql", "postgresql+asyncpg", 1)
        pool: Any = forebay.AsyncPool(url, max_connections=budget)
        return Contestant(
            fetch=lambda tenant, sql, param: self._wait(pool.fetchall(sql, (param,), tenant=tenant)),
            connects=lambda: pool.stats().connects,
            close=lambda: self._wait(pool.close()),
        )

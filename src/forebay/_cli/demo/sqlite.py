"""The demo's tenants as SQLite files in a temporary directory."""

import shutil
import sqlite3
import sys
import tempfile
import weakref
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from forebay._cli.demo.drivers import threaded_forebay
from forebay._cli.demo.site import Connection, Contestant, schema


class SqliteSite:
    description = f"SQLite {sqlite3.sqlite_version}, a file each"
    counted_by = "from SQLite's open handles"
    room = sys.maxsize
    read_order = "select name, status, amount from shop, orders where id = ?"

    def __init__(self) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix="forebay-demo-"))
        self._markers: weakref.WeakSet[object] = weakref.WeakSet()

    def create(self, tenants: Sequence[str]) -> Generator[object, None, None]:
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as template:
            for statement in [*schema(), "create table shop as select '' as name"]:
                template.execute(statement)
            for tenant in tenants:
                template.execute("update shop set name = ?", (tenant,))
                yield (self._directory / f"{tenant}.db").write_bytes(template.serialize())

    def remove(self) -> None:
        shutil.rmtree(self._directory)

    def _count(self, conn: sqlite3.Connection) -> None:
        # SQLite lets go of a connection's functions when it closes the connection.
        def marker() -> None: ...

        conn.create_function("demo_marker", 0, marker)
        self._markers.add(marker)

    def connect(self, tenant: str) -> Connection:
        conn = sqlite3.connect(self._directory / f"{tenant}.db", check_same_thread=False)
        self._count(conn)
        return Connection(lambda sql, *params: conn.execute(sql, params).fetchall(), conn.close)

    def forebay(self, budget: int) -> Contestant:
        url = f"sqlite:///{self._directory.as_posix()}/{{tenant}}.db"
        return threaded_forebay(url, budget, on_connect=self._count)

    def open_connections(self) -> int:
        return len(self._markers)

    def redact(self, text: str) -> str:
        return text

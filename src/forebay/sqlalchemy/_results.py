"""Results that outlive their checkout, as they do under SQLAlchemy's own pool.

A cursor dies with its lease, so the rows of a result that is still in use are taken along first.
The asyncio dialects do that for every result anyway.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from sqlalchemy.engine.cursor import CursorFetchStrategy

from forebay._drivers.link import released

SQLITE_ROWS_KEPT = 10_000  # SQLite computes rows on demand, and may have no last one


class Unread(CursorFetchStrategy):
    """Only its result refers to it, and drops it at the last row. A result allows no weak reference."""

    __slots__ = ("_source", "__weakref__")

    def __init__(self, cursor: Any) -> None:
        self._source = cursor

    def keep(self, limit: int | None) -> None:
        self._source = _Kept(self._source, limit)

    def fetchone(self, result: Any, dbapi_cursor: Any, hard_close: bool = False) -> Any:
        return super().fetchone(result, self._source, hard_close)

    def fetchmany(self, result: Any, dbapi_cursor: Any, size: int | None = None) -> Any:
        return super().fetchmany(result, self._source, size)

    def fetchall(self, result: Any, dbapi_cursor: Any) -> Any:
        return super().fetchall(result, self._source)

    def yield_per(self, result: Any, dbapi_cursor: Any, num: int) -> None:
        """Another strategy would only add a buffer, and read from the dead cursor."""


class _Kept:
    def __init__(self, cursor: Any, limit: int | None) -> None:
        self._size = 1
        try:
            self._size = cursor.arraysize
            rows = cursor.fetchall() if limit is None else cursor.fetchmany(limit + 1)
        except Exception as error:  # it is the reader's, and must not keep the lease from ending
            self._rows = _then_fail([], error)
        else:
            is_whole = limit is None or len(rows) <= limit
            self._rows = iter(rows) if is_whole else _then_fail(rows[:limit], released())

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return list(islice(self._rows, self._size if size is None else size))

    def fetchall(self) -> list[Any]:
        return list(self._rows)


def _then_fail(rows: list[Any], error: Exception) -> Iterator[Any]:
    """Not a generator, which after failing once would pass for a result that has ended."""

    def fail() -> Any:
        raise error

    return chain(rows, iter(fail, None))

"""SQLite for asyncio: aiosqlite's connection and thread, around the handle of the synchronous adapter."""

from __future__ import annotations

import asyncio
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

import aiosqlite

from forebay._drivers.last_value import refuse_last_value
from forebay._drivers.link import Fault, Fetch, Io, released
from forebay._drivers.sqlite import SqliteLink, connect
from forebay._tenancy.urls import Address


class _Handle(aiosqlite.Connection):
    _connection: Any

    def __del__(self) -> None:
        pass  # the inner handle reports an abandoned lease

    def __await__(self) -> Any:
        return self._connect().__await__()

    async def _execute(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        if self._connection._link is None and fn.__name__ == "close":
            return None
        return await self._connection._live().offload(lambda: fn(*args, **kwargs))

    async def close(self) -> None:
        await self._execute(self._connection.close)

    def stop(self) -> None:
        if self._connection._link is None:
            raise released()
        self._connection._link.fault = Fault.WORN


async def _on_thread(worker: aiosqlite.Connection, function: Callable[[], Any]) -> Any:
    """aiosqlite's own way keeps the last result, and so an abandoned handle, and fails if the loop ends."""
    if not worker._running:
        raise sqlite3.ProgrammingError("Cannot operate on a closed database.")
    outcome = asyncio.get_running_loop().create_future()
    worker._tx.put_nowait((None, partial(_run_once, [(function, outcome)])))
    return await outcome


def _run_once(box: list[tuple[Callable[[], Any], asyncio.Future[Any]]]) -> None:
    function, outcome = box.pop()
    try:
        settle = partial(outcome.set_result, function())
    except BaseException as error:
        settle = partial(outcome.set_exception, error)
    with suppress(RuntimeError):  # its loop has closed
        outcome.get_loop().call_soon_threadsafe(lambda: outcome.done() or settle())


class AiosqliteLink(SqliteLink):
    def __init__(self, io: Io, worker: aiosqlite.Connection, options: Mapping[str, Any]) -> None:
        super().__init__(io, worker._conn, options)
        self._worker = worker
        self._queued = 0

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
        options = dict(options)
        chunk_size = options.pop("iter_chunk_size", 64)
        worker = aiosqlite.Connection(lambda: connect(address, options, create=create), chunk_size)
        worker._thread.daemon = True  # or a program that never closes its pool would never exit
        worker._thread.start()
        try:
            worker._connection = await _on_thread(worker, worker._connector)
        except BaseException:
            worker._tx.put_nowait((None, worker.stop))  # from its own thread, it reports to no loop
            raise
        return cls(io, worker, options)

    async def offload(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.revoked is not None:
            self.enter()  # raises
        self._queued += 1
        try:
            return await _on_thread(self._worker, partial(function, *args))
        except asyncio.CancelledError:
            self.fault = Fault.INTERRUPTED  # the thread goes on with it
            raise
        finally:
            self._queued -= 1

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            try:
                self.raw.interrupt()
            except sqlite3.ProgrammingError:  # the borrower closed it at this very moment
                pass
        if self._worker._running:
            await _on_thread(self._worker, self._stop_thread)

    def _stop_thread(self) -> None:
        try:
            self.shut()
        finally:
            self._worker.stop()

    def disown(self) -> None:
        super().disown()
        self._worker._connection = None

    def lend(self, token: object) -> Any:
        handle = _Handle.__new__(_Handle)
        handle.__dict__ = {**self._worker.__dict__, "_connection": super().lend(token)}
        return handle

    def take_back(self, handle: Any) -> None:
        if self._queued and handle._connection._link is not None:
            self.fault = Fault.INTERRUPTED
        super().take_back(handle._connection)

    async def run(self, handle: Any, sql: Any, params: Any, fetch: Fetch) -> Any:
        refuse_last_value(sql)
        return await self.offload(self._run, handle._connection, sql, params, fetch)

"""Carries out a `Pooler`'s plans on asyncpg, by standing in for the connection's protocol object."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any

import asyncpg
from asyncpg import introspection

from forebay._drivers.pooler import Plan, Pooler, explain_refusal, joined

# asyncpg turns JIT off for its costly type look-ups, but does so for the session.
_WITHOUT_JIT = "SELECT WHERE pg_catalog.set_config('jit','off',true) IS NULL"
# Ends an implicit transaction. From PostgreSQL 18 on, one statement alone would leave a pipeline's open.
SYNC = ("SELECT", "SELECT")


class PooledProtocol:
    def __init__(self, raw: Any, pooler: Pooler) -> None:
        self._protocol, self._transport, self._pooler = raw._protocol, raw._transport, pooler
        self._type_lookup = raw._intro_query
        self._own_queries = {raw._intro_query, introspection.TYPE_BY_NAME}
        self._busy = False
        #: A statement was described and nothing has run since, so the server's implicit transaction is open.
        self.unsynced = False
        raw._stmt_cache_enabled = False
        raw._server_caps = raw._server_caps._replace(jit=False)
        raw._protocol = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._protocol, name)

    async def prepare(self, name: str, query: str, timeout: Any, **options: Any) -> Any:
        async with self._turn():
            if query not in self._own_queries:
                self._pooler.admit(query)
            self._send_binding()
            self.unsynced = False
            state = await self._protocol.prepare("", query, timeout, **options)
            self.unsynced = not self._protocol.is_in_transaction()
            return state

    async def bind(self, state: Any, args: Any, portal_name: str, timeout: Any) -> Any:
        # The server keeps one unnamed statement, and this is the one call that does not parse its own again.
        await self.prepare("", state.query, timeout, state=state, record_class=state.record_class)
        return await self._protocol.bind(state, args, portal_name, timeout)

    async def bind_execute(
        self, state: Any, args: Any, portal_name: str, limit: int, return_extra: bool, timeout: Any
    ) -> Any:
        if state.query not in self._own_queries and self._pooler.admit(state.query).controls:
            status = await self.query(state.query, timeout)
            return ([], status.encode(), True) if return_extra else []
        return await self._extended(
            state.query,
            lambda: self._protocol.bind_execute(state, args, portal_name, limit, return_extra, timeout),
        )

    async def bind_execute_many(self, state: Any, *args: Any, **kwargs: Any) -> Any:
        return await self._extended(
            state.query, lambda: self._protocol.bind_execute_many(state, *args, **kwargs)
        )

    async def query(self, sql: str, timeout: Any) -> Any:
        return await self._simple(self._protocol.query, sql, timeout)

    async def copy_in(self, sql: str, *args: Any) -> Any:
        return await self._simple(self._protocol.copy_in, sql, *args)

    async def copy_out(self, sql: str, *args: Any) -> Any:
        return await self._simple(self._protocol.copy_out, sql, *args)

    async def _simple(self, send: Callable[..., Awaitable[Any]], sql: str, *args: Any) -> Any:
        async with self._turn():
            if self.unsynced:
                await self._script(SYNC)
            plan = self._plan(sql)
            if plan.wraps:
                return await self._in_block(plan, lambda: send(sql, *args))
            status = await send(joined(plan.before, sql, plan.after), *args)
            # asyncpg keeps only the last statement's status, which would be the cleanup's.
            return self._pooler.admit(sql).ends if plan.after else status

    async def _extended(self, sql: str, send: Callable[[], Awaitable[Any]]) -> Any:
        async with self._turn():
            if sql not in self._own_queries:
                plan = self._plan(sql)
                if plan.wraps:
                    return await self._in_block(plan, send)
                if self.unsynced and self._pooler.admit(sql).alone:
                    await self._script(SYNC)
                elif plan.before:
                    self._send_binding()
            elif sql == self._type_lookup:
                self._transport.write(_run_without_sync(_WITHOUT_JIT))
            # Arguments that cannot be encoded fail before asyncpg has sent its Sync.
            self.unsynced = not self._protocol.is_in_transaction()
            try:
                result = await send()
            except Exception:
                if self.unsynced and not self._protocol._is_cancelling():
                    with suppress(Exception):
                        await self._script(SYNC)
                raise
            self.unsynced = False
            return result

    async def _in_block(self, plan: Plan, send: Callable[[], Awaitable[Any]]) -> Any:
        await self._script(plan.before)
        try:
            result = await send()
        except BaseException:
            # Also when cancelled: the borrower may go on, and must not find itself in our transaction.
            with suppress(Exception):
                await self._script(self._pooler.end("ROLLBACK"), timeout=5.0)
            raise
        await self._script(plan.after)
        return result

    def _plan(self, sql: str) -> Plan:
        return self._pooler.plan(sql, in_transaction=self._protocol.is_in_transaction())

    async def _script(self, statements: tuple[str, ...], timeout: float | None = None) -> None:
        self.unsynced = False
        await self._protocol.query(";".join(statements), timeout)

    def _send_binding(self) -> None:
        """Start the implicit transaction that asyncpg's next messages join. It skips the replies."""
        if not (self.unsynced or self._protocol.is_in_transaction()):
            self._transport.write(_run_without_sync(*self._pooler.queries))

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        if self._busy:
            raise asyncpg.InterfaceError("cannot perform operation: another operation is in progress")
        self._busy = True
        try:
            if self._protocol._is_cancelling():  # until then the transaction status is not known
                await self._protocol._wait_for_cancellation()
                self.unsynced = False
            yield
        except Exception as error:
            explain_refusal(error)
            raise
        finally:
            self._busy = False


@lru_cache(maxsize=2048)
def _run_without_sync(*statements: str) -> bytes:
    """Parse, Bind and Execute for each, with the unnamed statement and portal."""
    return b"".join(
        kind + (len(body) + 4).to_bytes(4) + body
        for sql in statements
        for kind, body in ((b"P", b"\0" + sql.encode() + bytes(3)), (b"B", bytes(8)), (b"E", bytes(5)))
    )

"""Carries out a `Pooler`'s plans on psycopg, in the statement's own round trip.

Everything here is one of psycopg's I/O generators, which serve threads and asyncio alike.
"""

from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import cache, partial
from types import GeneratorType
from typing import Any, cast

import psycopg
from psycopg import errors, generators, pq
from psycopg._cursor_base import BaseCursor
from psycopg._queries import PostgresClientQuery
from psycopg.sql import Composable

from forebay._drivers.pooler import Plan, Pooler, allows_no_blocks, explain_refusal, joined, refusal

Steps = Generator[Any, Any, Any]

_IDLE = pq.TransactionStatus.IDLE
_IN_TRANSACTION = (pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR)
# Their results come in pieces, so a transaction around them takes round trips of its own.
_PIECEMEAL = ("_stream_send_gen", "_start_copy_gen")


class PooledHandle:
    """Comes before a handle's class. Every call to the server passes through `wait`."""

    pgconn: Any
    _link: Any
    _pipeline: Any
    _autocommit: bool
    _ends_with = ""  # what ends the transaction block that we, and not the borrower, have opened
    _pipelined_block: bool | None = None  # libpq knows the transaction status only after a sync

    def wait(self, steps: Any, *args: Any, **kwargs: Any) -> Any:
        if type(steps) is GeneratorType and steps.gi_frame is not None:
            # This is the one place that a cursor built by hand, as in ClientCursor(conn), cannot avoid.
            cursor: Any = steps.gi_frame.f_locals.get("self")
            if isinstance(cursor, BaseCursor) and not hasattr(cursor, "_follows_pooler"):
                cursor.__class__ = _following(cast(Any, cursor.__class__))
        return super().wait(self._guarded(steps), *args, **kwargs)  # type: ignore[misc]

    def _guarded(self, steps: Any) -> Steps:
        if self._pipeline is None:
            self._pipelined_block = None
        try:
            if self._autocommit and getattr(steps, "__name__", "") in _PIECEMEAL and self._is_idle():
                yield from self._exec_command(b"BEGIN")
                self._ends_with = "COMMIT"
            result = yield from steps
        except Exception as error:
            self._pipelined_block = None
            explain_refusal(error)
            self._ends_with = self._ends_with and "ROLLBACK"
            with suppress(psycopg.Error):
                yield from self._end_own_block()
            raise
        yield from self._end_own_block()
        return result

    def _end_own_block(self) -> Steps:
        if self._ends_with and self.pgconn.transaction_status != pq.TransactionStatus.ACTIVE:
            command, self._ends_with = self._ends_with, ""
            if self.pgconn.transaction_status in _IN_TRANSACTION:
                yield from self._exec_command(command)

    def _is_idle(self) -> bool:
        return bool(self.pgconn.transaction_status == _IDLE)

    def _exec_command(self, command: Any, result_format: pq.Format = pq.Format.TEXT) -> Steps:
        if isinstance(command, Composable):
            command = command.as_bytes(self)  # type: ignore[arg-type]
        sql = command if isinstance(command, str) else command.decode(self.pgconn._encoding)
        usual = super()._exec_command(command, result_format)  # type: ignore[misc]
        if self._pipeline:
            return (yield from self._in_pipeline(sql, usual))
        plan = self._plan(sql)
        if not (plan.before or plan.after):
            return (yield from usual)
        return (yield from self._as_text(plan, sql))[0]

    def _plan(self, sql: str) -> Plan:
        plan: Plan = self._link.pooler.plan(sql, in_transaction=self.pgconn.transaction_status != _IDLE)
        if plan.wraps:
            self._ends_with = "ROLLBACK"  # needed only if the plan's own COMMIT is not reached
        return plan

    def _as_text(self, plan: Plan, sql: str) -> Steps:
        self.pgconn.send_query(joined(plan.before, sql, plan.after).encode(self.pgconn._encoding))
        return self._borrowers((yield from generators.execute(self.pgconn)), plan)

    def _with_parameters(self, plan: Plan, send: Any) -> Steps:
        pgconn = self.pgconn
        results: list[Any] = []
        if plan.before and not plan.wraps:
            plan = plan._replace(before=self._link.pooler.queries)
        steps = (*self._senders(plan.before), send, *self._senders(plan.after))

        def exchange(last: Any, count: int) -> Steps:
            last()
            yield from generators.send(pgconn)
            while len(results) < count:
                results.extend((yield from generators.fetch_many(pgconn)))
                self._check_connection_ok()  # type: ignore[attr-defined]

        pgconn.enter_pipeline_mode()
        for step in steps:
            step()
        try:
            if plan.wraps:  # in statement mode, syncing a failed block ends the session and loses the error
                yield from exchange(pgconn.send_flush_request, len(steps))
            yield from exchange(pgconn.pipeline_sync, len(steps) + 1)
            pgconn.exit_pipeline_mode()
        except psycopg.OperationalError:
            self._borrowers(results, plan)  # the server's own error says more than the lost connection
            raise
        return self._borrowers(results[:-1], plan)

    def _borrowers(self, results: list[Any], plan: Plan) -> list[Any]:
        """The results of the borrower's statements, without ours."""
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                error = errors.error_from_result(result, encoding=self.pgconn._encoding)
                if plan.wraps and allows_no_blocks(error):
                    raise psycopg.OperationalError(
                        "the statement failed and was rolled back; the pooler, being in statement mode, "
                        "closed the connection without passing the error on, so see the server's log"
                    ) from error
                raise error
        return results[len(plan.before) : len(results) - len(plan.after)] or [
            self.pgconn.make_empty_result(pq.ExecStatus.EMPTY_QUERY)
        ]

    def _senders(self, statements: Iterable[str]) -> list[Any]:
        pgconn = self.pgconn
        return [partial(pgconn.send_query_params, sql.encode(pgconn._encoding), None) for sql in statements]

    def _in_pipeline(self, sql: str, usual: Steps) -> Steps:
        pooler: Pooler = self._link.pooler
        in_block = self._pipelined_block
        if in_block is None:
            in_block = self.pgconn.transaction_status in _IN_TRANSACTION
        plan, shape = pooler.plan(sql, in_transaction=in_block), pooler.admit(sql)
        if plan.wraps:
            raise refusal(
                "and this statement may leave state that only a transaction lets the pool clear; "
                "put this pipeline or executemany() in a transaction"
            )
        if self._is_first_since_sync() and plan.before:
            self._queue(pooler.clearing)
        if plan.before and not shape.controls:
            self._queue([pooler.query])
        yield from usual
        self._queue(pooler.statements if plan.before and shape.opens else plan.after)
        if self.pgconn.pipeline_status != pq.PipelineStatus.ABORTED:
            self._pipelined_block = (in_block or shape.opens) and not shape.ends

    def _is_first_since_sync(self) -> bool:
        """Later statements get the same session, and clearing it would commit those before them."""
        pipeline = self._pipeline
        if "_enqueue_sync" in vars(pipeline):
            return False

        def note_sync() -> None:
            del pipeline._enqueue_sync
            pipeline._enqueue_sync()

        pipeline._enqueue_sync = note_sync
        return True

    def _queue(self, statements: Iterable[str]) -> None:
        for send in self._senders(statements):
            self._pipeline.command_queue.append(send)
            self._pipeline.result_queue.append(None)


@cache
def _following(cursor_type: Any) -> Any:
    class Following(cursor_type):  # type: ignore[misc]
        __slots__ = ()
        _follows_pooler = True

        def _convert_query(self, query: Any, params: Any = None) -> Any:
            converted = cursor_type._convert_query(self, query, params)
            self._conn._link.pooler.admit(converted.query.decode(self._encoding))
            self._conn._link.unread_statement = False
            return converted

        def _maybe_prepare_gen(self, query: Any, *, prepare: Any = None, binary: Any = None) -> Steps:
            handle, sql = self._conn, query.query.decode(self._encoding)
            usual = cursor_type._maybe_prepare_gen(self, query, prepare=False, binary=binary)
            if handle._pipeline:
                return (yield from handle._in_pipeline(sql, usual))
            plan = handle._plan(sql)
            if not (plan.before or plan.after):
                return (yield from usual)
            separate = query.params and not isinstance(query, PostgresClientQuery)
            if separate or (self.format == pq.Format.BINARY if binary is None else binary):
                send = partial(self._execute_send, query, binary=binary)
                results = yield from handle._with_parameters(plan, send)
            else:
                self._query = query  # type: ignore[misc]
                results = yield from handle._as_text(plan, sql)
            self._check_results(results)
            return self._set_results(results)

    return named_like(cursor_type, Following)


def named_like(base: type, subclass: type) -> type:
    subclass.__name__, subclass.__qualname__ = base.__name__, base.__qualname__
    subclass.__module__ = base.__module__
    return subclass

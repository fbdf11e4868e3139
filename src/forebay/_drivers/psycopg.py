"""psycopg 3, for threads and asyncio.

A handle is an instance of a `Connection` subclass with a copy of the real one's attributes, so whatever
a borrower assigns dies with it. At release its class is swapped for one that refuses everything.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from time import monotonic
from typing import Any, ClassVar, Self

import psycopg
from psycopg import errors, generators, pq, waiting
from psycopg.adapt import AdaptersMap

from forebay._core import Failure
from forebay._drivers.last_value import refuse_last_value
from forebay._drivers.link import Fault, Fetch, Io, closed_in_transaction, released
from forebay._drivers.pooler import Pooler
from forebay._drivers.postgres import PostgresLink, dsn_of, failure_in
from forebay._drivers.psycopg_pooler import PooledHandle, named_like
from forebay._drivers.psycopg_scram import Info, hide_secrets, keys_of
from forebay._errors import Error
from forebay._sql import POSTGRESQL
from forebay._tenancy.urls import Address

_IDLE, _ACTIVE = pq.TransactionStatus.IDLE.value, pq.TransactionStatus.ACTIVE.value
_IN_TRANSACTION = (pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR)
_OK = pq.ConnStatus.OK.value
_INTERVAL = 0.1
# On the path of every query, where `super()` would cost a microsecond in all.
_wait, _wait_async = psycopg.Connection.wait, psycopg.AsyncConnection.wait
_new = object.__new__
_leaves_state = POSTGRESQL.leaves_state


class _Released:
    closed = True

    def close(self) -> None:
        pass

    def __getattribute__(self, name: str) -> Any:
        if name in ("close", "closed") or (name.startswith("__") and name != "__dict__"):
            return object.__getattribute__(self, name)
        raise released() if name != "__dict__" else AttributeError(name)

    def __enter__(self, *_: object) -> None:
        raise released()

    __setattr__ = __exit__ = __aenter__ = __aexit__ = __enter__

    def __repr__(self) -> str:
        return "<psycopg connection, released to its pool>"


class _AsyncReleased(_Released):
    async def close(self) -> None:  # type: ignore[override]
        pass


@cache
def _watched(cursor_type: Any) -> Any:
    """A subclass of the borrower's cursor type that shows its statements and dies with the lease."""

    class Watched(cursor_type):  # type: ignore[misc]
        __slots__ = ()

        def _convert_query(self, query: Any, params: Any = None) -> Any:
            converted = cursor_type._convert_query(self, query, params)
            link = self._conn._link
            link.unread_statement = False
            # Where the cursor has merged the parameters in, the text without them is the one worth caching.
            sql = query if type(query) is str else bytes(converted.query)
            if _leaves_state(sql):
                link.dirty = True
            if link._pgconn.transaction_status != _IDLE:
                link.note_statement(sql)
            return converted

        def _check_result_for_fetch(self) -> Any:
            self._conn._link  # noqa: B018 - raises once released
            return cursor_type._check_result_for_fetch(self)

    if hasattr(cursor_type, "_iter_rows"):  # a server cursor reads ahead
        name = "__anext__" if hasattr(cursor_type, "__anext__") else "__next__"

        def next_row(self: Any) -> Any:
            self._conn._link  # noqa: B018 - raises once released
            return getattr(cursor_type, name)(self)

        setattr(Watched, name, next_row)
    return named_like(cursor_type, Watched)


class _Handle:
    _link: _PsycopgLink
    _token: object
    _transaction: Any
    _tpc = _pipeline = _isolation_level = _read_only = _deferrable = None
    _autocommit = _closed = False
    _num_transactions, _begin_statement, _pool = 0, b"", True

    def __del__(self) -> None:
        if "_link" in self.__dict__:  # not if `lend` was interrupted
            self._link.on_abandoned(self._token)

    def _check_connection_ok(self) -> None:
        if self._link.revoked is not None:
            self._link.enter()  # raises the reason
        if self._link._pgconn.status != _OK:
            super()._check_connection_ok()  # type: ignore[misc]

    @property
    def info(self) -> psycopg.ConnectionInfo:
        return Info(self._link._pgconn)

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        cursor = super().cursor(*args, **kwargs)  # type: ignore[misc]
        cursor.__class__ = _watched(cursor.__class__)
        return cursor

    def _start_query(self) -> Any:
        # Every kind of cursor comes through here. One that was built by hand hides its statement.
        link = self._link
        if link.unread_statement:
            link.dirty = True
        link.unread_statement = True
        if link.statements and link._pgconn.transaction_status == _IDLE:
            link.statements.clear()
        return super()._start_query()  # type: ignore[misc]

    # libpq's callbacks reach the real connection, so these belong to it.

    @property
    def _notifies_backlog(self) -> Any:
        return self._link.raw._notifies_backlog

    @_notifies_backlog.setter
    def _notifies_backlog(self, backlog: Any) -> None:
        self._link.raw._notifies_backlog = backlog

    @property
    def _notice_handlers(self) -> Any:
        return self._link.borrow_callbacks()._notice_handlers

    @property
    def _notify_handlers(self) -> Any:
        return self._link.borrow_callbacks()._notify_handlers


class _SyncHandle(_Handle, psycopg.Connection[Any]):  # type: ignore[misc, override]
    def wait(self, gen: Any, interval: float = _INTERVAL, timeout: float | None = None) -> Any:
        link = self._link
        link.enter()
        try:
            return _wait(self, gen, interval, timeout)
        except BaseException as error:
            link.note_error(error)
            raise
        finally:
            link.leave()


class _AsyncHandle(_Handle, psycopg.AsyncConnection[Any]):  # type: ignore[misc, override]
    async def wait(self, gen: Any, interval: float = _INTERVAL, timeout: float | None = None) -> Any:
        link = self._link
        link.enter()
        try:
            return await _wait_async(self, gen, interval, timeout)
        except BaseException as error:
            link.note_error(error)
            raise
        finally:
            link.leave()


class _SyncPooledHandle(PooledHandle, _SyncHandle):  # type: ignore[misc, override]
    pass


class _AsyncPooledHandle(PooledHandle, _AsyncHandle):  # type: ignore[misc, override]
    pass


class _PsycopgLink(PostgresLink):
    _connection_type: ClassVar[Any]
    _transaction_type: ClassVar[Any]
    _handle_type: Any
    _pooled_handle_type: ClassVar[Any]
    _released_type: ClassVar[Any]
    _wait_for_query: ClassVar[Any]
    _wait_for_cancel: ClassVar[Any]

    def __init__(self, io: Io, raw: Any, *, keepalive: bool) -> None:
        super().__init__(io, raw.pgconn.socket, keepalive=keepalive)
        self.raw = raw
        self.unread_statement = False
        self.spare_cursor: Any = None  # Django's, which lasts until the adapters may have changed
        self._pgconn = raw.pgconn
        self._asking = False  # one of the pool's own statements is in progress
        self._canceller = (
            raw.pgconn.cancel_conn() if psycopg.capabilities.has_cancel_safe() else raw.pgconn.get_cancel()
        )
        self._began = False  # the transaction itself is on the handle, which the link must not keep alive
        self._saved_callbacks: tuple[list[Any], list[Any]] | None = None
        raw._pool = True  # so that `with conn:` commits without closing, as under psycopg's own pool
        self.keep_configuration(raw)

    @staticmethod
    async def _result(call: Any) -> Any:
        """The outcome of a call to a method that is asynchronous on one of the two connection types."""
        return call

    @classmethod
    async def connect(
        cls, io: Io, address: Address, password: str | None, options: Mapping[str, Any], deadline: float
    ) -> Self:
        login = address.login
        given = {**dict(login.query), **options}
        arguments = {"user": login.user, "password": password, "dbname": address.database}
        if "connect_timeout" not in given:
            arguments["connect_timeout"] = str(math.ceil(deadline - monotonic()))
        arguments = {**options, **{name: value for name, value in arguments.items() if value is not None}}
        keys = keys_of(login.server, login.user, None if "scram_client_key" in given else password)
        while True:
            uses_keys = bool(keys.arguments)
            try:
                raw = await cls._result(keys.connect(cls._connection_type, dsn_of(login), arguments))
                break
            except psycopg.Error as error:
                hide_secrets(error)
                if not (uses_keys and cls.failure_of(error) is Failure.REFUSED):
                    raise
                keys.give_up()  # the password may have been set again, with another salt
        keepalive = not any(name.startswith(("keepalives", "tcp_user_timeout")) for name in given)
        return cls(io, raw, keepalive=keepalive)

    async def greet(self, deadline: float) -> None:
        await self.probe(self._pgconn.backend_pid, self._pgconn.options.decode("latin-1"), deadline)

    def reported(self, name: str) -> str | None:
        return self.raw.info.parameter_status(name)  # type: ignore[no-any-return]

    def follow(self, pooler: Pooler) -> None:
        self._handle_type = self._pooled_handle_type

    @classmethod
    def failure_of(cls, error: Exception) -> Failure:
        if isinstance(error, errors.ConnectionTimeout):
            return Failure.SILENT
        if not isinstance(error, psycopg.OperationalError):
            return Failure.REFUSED
        # The server may have answered in a language that we cannot read.
        answered = error.pgconn is not None and error.pgconn.used_password
        return failure_in(str(error)) or (Failure.REFUSED if answered else Failure.SERVER_DOWN)

    def hang_up(self) -> None:
        if not (self.running or self._asking):  # gevent aborts the process if a descriptor it watches closes
            self._pgconn.finish()

    async def cancel(self, deadline: float) -> None:
        canceller = self._canceller
        if not hasattr(canceller, "start"):  # libpq before 17 can only block
            await self.io.call(canceller.cancel)
            return
        canceller.reset()
        canceller.start()
        steps = generators.cancel(canceller)
        await self._result(type(self)._wait_for_cancel(steps, _INTERVAL, max(1e-3, deadline - monotonic())))

    async def script(self, sql: str, deadline: float) -> int:
        return (await self._execute(sql, deadline)).command_tuples or 0

    async def rows(self, sql: str, deadline: float) -> Sequence[Sequence[Any]]:
        result = await self._execute(sql, deadline)
        return [
            [result.get_value(r, c).decode() for c in range(result.nfields)] for r in range(result.ntuples)
        ]

    async def _execute(self, sql: str, deadline: float) -> Any:
        pgconn = self._pgconn
        try:
            self._asking = True
            pgconn.send_query(sql.encode(pgconn._encoding))
            steps, timeout = generators.execute(pgconn), max(1e-3, deadline - monotonic())
            results = await self._result(type(self)._wait_for_query(steps, pgconn.socket, _INTERVAL, timeout))
        except errors._WaitTimeout:
            raise TimeoutError from None
        finally:
            self._asking = False
        if results[-1].status == pq.ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(results[-1], encoding=pgconn._encoding)
        return results[-1]

    def sqlstate_of(self, error: BaseException) -> str | None:
        return error.sqlstate if isinstance(error, psycopg.Error) and not self.raw.closed else None

    def forget_session(self) -> None:
        self.spare_cursor = None
        prepared = self.raw._prepared
        prepared.clear()
        prepared._to_flush.clear()
        prepared.prepare_threshold, prepared.prepared_max = self._preparing
        self.raw._notifies_backlog.clear()
        self._attributes["_adapters"] = AdaptersMap(self._adapters)

    def keep_configuration(self, handle: Any) -> None:
        self._adapters = handle.adapters
        self._preparing = handle._prepared.prepare_threshold, handle._prepared.prepared_max
        # Each lease copies these, so leave out what the class provides.
        self._attributes = {
            name: value
            for name, value in handle.__dict__.items()
            if (default := getattr(_Handle, name, self)) is not value and not isinstance(default, property)
        }
        self._attributes.update(_link=self, _token=None, _adapters=AdaptersMap(self._adapters))
        self._saved_callbacks = None

    def borrow_callbacks(self) -> Any:
        if self._saved_callbacks is None:
            self._saved_callbacks = self.raw._notice_handlers[:], self.raw._notify_handlers[:]
        return self.raw

    def lend(self, token: object) -> Any:
        attributes = self._attributes.copy()
        attributes["_token"] = token
        handle = _new(self._handle_type)
        handle.__dict__ = attributes
        return handle

    def take_back(self, handle: Any) -> None:
        if type(handle) is self._released_type:
            return
        handle.__class__ = self._released_type
        self._began = False
        if self.statements:
            self.statements.clear()
        if self.unread_statement:
            self.dirty, self.unread_statement = True, False
        if self._saved_callbacks is not None:
            self.raw._notice_handlers[:], self.raw._notify_handlers[:] = self._saved_callbacks
            self._saved_callbacks = None

    def at_rest(self) -> bool:
        return (
            self._pgconn.transaction_status == _IDLE
            and not self._pgconn.pipeline_status
            and not self.raw.lock.locked()
        )

    def in_transaction(self) -> bool:
        return self._pgconn.transaction_status in _IN_TRANSACTION

    def _is_mid_statement(self) -> bool:
        pgconn = self._pgconn
        return bool(pgconn.transaction_status == _ACTIVE or pgconn.pipeline_status or self.raw.lock.locked())

    async def begin(self, handle: Any) -> None:
        handle._transaction, self._began = self._transaction_type(handle), True
        await self._enter(handle._transaction)

    async def commit(self, handle: Any) -> None:
        if handle._closed and self._began:
            raise closed_in_transaction()
        if self.raw.closed and not handle._closed and (self._began or self.has_written()):
            raise psycopg.OperationalError("the connection was lost, and its transaction was not committed")
        if self.raw.closed:
            return
        if self._is_mid_statement():
            if self._began or not handle._autocommit:
                raise Error(
                    "cannot commit: a stream, COPY or pipeline is still open; finish it inside the block"
                )
        elif self._pgconn.transaction_status == pq.TransactionStatus.INERROR and self.has_written():
            # The server would answer COMMIT by rolling back, without a word.
            raise errors.InFailedSqlTransaction(
                "a statement failed or was cut short, which rolled back this block's earlier writes; "
                "put a statement that may fail in `with conn.transaction():`"
            )
        elif self._began:
            await self._exit(handle._transaction)
        else:
            await self._result(handle.commit())

    async def rollback(self, deadline: float) -> None:
        if not self.raw.closed and self._is_mid_statement():
            self.fault = Fault.INTERRUPTED
        elif self._pgconn.transaction_status != _IDLE:
            await self.roll_back_transaction(deadline)

    def is_rollback_request(self, error: BaseException) -> bool:
        return isinstance(error, psycopg.Rollback) and self._began

    async def run(self, handle: Any, sql: Any, params: Any, fetch: Fetch) -> Any:
        refuse_last_value(sql)
        # One statement is atomic by itself, so BEGIN and COMMIT can go unless BEGIN has options.
        if handle._get_tx_start_command() == b"BEGIN":
            handle._autocommit = True
        cursor = await self._result(handle.execute(sql, params))
        if fetch == "count":
            return cursor.rowcount
        if cursor.pgresult.status == pq.ExecStatus.COMMAND_OK:  # it has run, so an error would mislead
            return None if fetch == "one" else []
        return await self._result(cursor.fetchone() if fetch == "one" else cursor.fetchall())

    async def _enter(self, transaction: Any) -> None:
        transaction.__enter__()

    async def _exit(self, transaction: Any) -> None:
        transaction.__exit__(None, None, None)


class PsycopgLink(_PsycopgLink):
    _connection_type, _transaction_type = psycopg.Connection, psycopg.Transaction
    _handle_type, _pooled_handle_type, _released_type = _SyncHandle, _SyncPooledHandle, _Released
    _wait_for_query, _wait_for_cancel = waiting.wait, waiting.wait_conn


class AsyncPsycopgLink(_PsycopgLink):
    _connection_type, _transaction_type = psycopg.AsyncConnection, psycopg.AsyncTransaction
    _handle_type, _pooled_handle_type, _released_type = _AsyncHandle, _AsyncPooledHandle, _AsyncReleased
    _wait_for_query, _wait_for_cancel = waiting.wait_async, waiting.wait_conn_async

    @staticmethod
    async def _result(call: Any) -> Any:
        return await call

    async def _enter(self, transaction: Any) -> None:
        await transaction.__aenter__()

    async def _exit(self, transaction: Any) -> None:
        await transaction.__aexit__(None, None, None)

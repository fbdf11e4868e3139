"""MySQL and MariaDB, whichever driver talks to them: a link from its opening to its close."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from socket import SHUT_RDWR, SHUT_WR
from time import monotonic
from typing import Any, ClassVar, Self

from forebay._core import Failure
from forebay._drivers import mysql_codes as codes
from forebay._drivers import mysql_session as session
from forebay._drivers.last_value import refuse_last_value
from forebay._drivers.link import BindingRefused, Fault, Fetch, Io, MissingBinding, closed_in_transaction
from forebay._drivers.mysql_connect import connect_arguments
from forebay._drivers.sockets import SocketLink
from forebay._errors import Error
from forebay._settings import Timeouts
from forebay._sql import MYSQL
from forebay._tenancy.targets import Binding
from forebay._tenancy.urls import Address

Errand = Callable[["MysqlLink", float], Awaitable[None]]

_IN_TRANSACTION, _AUTOCOMMIT = 1, 2  # the server's status flags

_SELECT = re.compile(r"[\s(]*select\b", re.IGNORECASE)
_ENDS_TRANSACTION = re.compile(r"\s*(commit|rollback(?!.*\bto\b)|begin|start\s+transaction)\b", re.IGNORECASE)
_SERVER_GOES_FIRST = 0.1  # how long past a limit the pool waits for the server to enforce it
_KILL_AFTER, _KILL_AGAIN_AFTER = 0.005, 0.1
_USUAL_PATIENCE, _SILENT_PATIENCE = 2.0, 0.25
_LONGEST_PATIENCE = 3600.0
# MySQL cannot go back to having no current database. This one is everybody's, and holds no tenant's rows.
_NO_DATABASE = "information_schema"

_leaves_state = MYSQL.leaves_state
_assign = object.__setattr__


class MysqlLink(SocketLink):
    driver_error: ClassVar[type[Exception]]
    statement_timeout: ClassVar[Callable[..., Exception]]
    lock_timeout: ClassVar[Callable[..., Exception]]
    idle_timeout: ClassVar[Callable[..., Exception]]
    handle_type: ClassVar[Any]
    #: The driver's own record of session state, which must follow the session through a reset.
    mirrored: ClassVar[tuple[str, ...]]

    #: Opens a connection that is not in the pool's books; the caller answers for the budget.
    open_another: Callable[[float], Awaitable[MysqlLink]]
    _address: Address
    _init_command: str | None
    _start: session.Start

    def __init__(self, io: Io, raw: Any, fd: int) -> None:
        super().__init__(io, fd)
        self.raw = raw
        #: Set by the pool before `close`. Its result is false once the pool has closed.
        self.with_sibling: Callable[[Errand, float], Awaitable[bool]] | None = None
        self.changed: dict[str, object] = {}  # attributes that the borrower set, with their earlier values
        self.template: Any = None  # the statement that a cursor is running, before its parameters go in
        self.closed_by_borrower = False
        self._worth_waiting_for = True  # while closing: the session may be there, and its slot be wanted
        self._mirror = {name: getattr(raw, name) for name in self.mirrored}
        self._opened_at = self._started_at = monotonic()
        self._statement: Any = None
        # An error or a result set can begin a transaction without the driver's status showing it.
        self._status_is_stale = False
        self._writes = 0  # statements of this transaction that may have changed data
        self._lost_writes: Callable[[], Exception] | None = None  # set from a deadlock to the rollback
        self._statement_limit = self._idle_limit = 0.0

    # What each driver supplies

    @classmethod
    @abstractmethod
    async def connect(
        cls, io: Io, arguments: dict[str, Any], deadline: float, *, tls_optional: bool
    ) -> Self: ...

    @abstractmethod
    async def result(self, call: Any) -> Any:
        """The outcome of a call to a method that is asynchronous in one of the two drivers."""

    @abstractmethod
    async def bounded(self, work: Awaitable[Any], deadline: float) -> Any:
        """Run the pool's own steps, or raise `TimeoutError`."""

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @property
    @abstractmethod
    def encoding(self) -> str: ...

    def forget_statements(self) -> None:
        """Drop the driver's prepared statements, which stay bound to the database that they were made in."""

    # Opening and closing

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
        arguments, tls_optional = connect_arguments(address, password, options)
        link = await cls.connect(io, arguments, deadline, tls_optional=tls_optional)
        link._address, link._init_command = address, options.get("init_command")
        link.open_another = partial(cls.open, io, address, password, options, create=False)
        return link

    async def greet(self, deadline: float) -> None:
        mariadb = "MariaDB" in self.raw.server_version
        (row,) = await self.bounded(self._rows(session.probe(mariadb)), deadline)
        self._start = session.read_probe(mariadb, row)

    @classmethod
    def failure_of(cls, error: Exception) -> Failure:
        return codes.connect_failure(cls._code_of(error), error.__context__)

    async def close(self) -> None:
        # A statement outlives its socket, and the server counts the session until the statement ends.
        cut_short = self.fault is Fault.INTERRUPTED and self._statement is not None
        busy = bool(self.running or cut_short or self._has_unread_result())
        began = monotonic()
        if busy:
            deadline = began + (self._statement_limit or _LONGEST_PATIENCE) + _USUAL_PATIENCE
        else:
            deadline = began + (_SILENT_PATIENCE if self.fault is Fault.SILENT else _USUAL_PATIENCE)
        try:
            with suppress(Exception):
                if not busy and self.is_open:
                    self.raw._write_bytes(session.GOODBYE)
            with suppress(Exception):
                self.hang_up()
            with suppress(OSError):
                self._socket.shutdown(SHUT_WR)
                pause = _KILL_AFTER
                while not await self._ends_by(min(deadline, monotonic() + pause)) and monotonic() < deadline:
                    pause = _KILL_AGAIN_AFTER
                    if busy:
                        await self.cancel(monotonic() + _KILL_AGAIN_AFTER)
                    if not self._worth_waiting_for:
                        deadline = min(deadline, began + _USUAL_PATIENCE)
        finally:
            with suppress(OSError):
                self._socket.shutdown(SHUT_RDWR)
            self._socket.close()

    async def cancel(self, deadline: float) -> None:
        with suppress(Exception):
            if self.with_sibling is None or not await self.with_sibling(self._kill_from, deadline):
                self._worth_waiting_for = False

    async def _kill_from(self, sibling: MysqlLink, deadline: float) -> None:
        async def kill() -> bool:
            # After a restart or a failover, this session's number may be somebody else's.
            age = monotonic() - self._opened_at
            ((_, uptime),) = await sibling._rows("SHOW GLOBAL STATUS LIKE 'Uptime'")
            (identity,) = await sibling._rows(session.IDENTITY)
            await sibling._rows(session.ROLLBACK)
            if int(uptime) + 1 < age * 0.999 or session.texts(identity) != self._start.identity:
                return False
            try:
                # Not KILL CONNECTION, which closes the socket before the session has gone.
                await sibling._rows(f"KILL QUERY {self.raw.thread_id():d}")
            except self.driver_error as error:
                if self._code_of(error) != codes.NO_SUCH_THREAD:
                    raise
                return False
            return True

        self._worth_waiting_for = await sibling.bounded(kill(), deadline)

    # Between leases

    def looks_alive(self) -> bool:
        return self.is_open and super().looks_alive()

    async def ping(self, deadline: float) -> None:
        await self.bounded(self._ping(), deadline)

    async def server_use(self, deadline: float) -> tuple[int, int]:
        [(limit,)] = await self.bounded(self._rows("SELECT @@max_connections"), deadline)
        [(_, used)] = await self.bounded(self._rows("SHOW GLOBAL STATUS LIKE 'Threads_connected'"), deadline)
        return int(limit), int(used)

    async def finds(self, address: Address, deadline: float) -> bool:
        return True  # endpoints differ by login, and an ordinary user cannot list those

    async def bind(self, binding: Binding, timeouts: Timeouts, deadline: float, *, reset: bool) -> None:
        await self.bounded(self._bind(binding, timeouts, reset), deadline)

    async def bind_only(self, binding: Binding, deadline: float) -> None:
        if binding.database is not None:
            await self.bounded(self._send([], binding.database), deadline)

    async def _bind(self, binding: Binding, timeouts: Timeouts, reset: bool) -> None:
        start, packets, database = self._start, [], binding.database
        self._statement_limit, self._idle_limit = session.limits(start, timeouts)
        if reset:
            for name, value in self._mirror.items():
                setattr(self.raw, name, value)
            packets.append(session.RESET)
            if self.dirty:  # a reset keeps the role
                packets.append(session.query(start.set_role, self.encoding))
            database = database or self._address.database or _NO_DATABASE
        # Before the database is named: a reset also changes the character set that its name is read in.
        packets.append(session.configure(start, timeouts))
        if reset and self._init_command is not None:
            # As at connect, it must not run in any tenant's database.
            await self._send(packets, self._address.database or _NO_DATABASE)
            await self._rows(self._init_command)
            packets = [session.COMMIT, packets[-1]]
        await self._send(packets, database)

    async def _send(self, packets: list[bytes], database: str | None) -> None:
        """Send commands that each have an answer of one packet, and then select the database."""
        raw, failure = self.raw, None
        self._statement = raw._result = None
        if database is not None:
            self.forget_statements()
            try:
                packets = [*packets, session.select_database(database, self.encoding)]
            except UnicodeError as error:
                raise MissingBinding from error
        pipelined = ("pipeline", "off") not in self._address.login.query
        if pipelined:
            raw._write_bytes(b"".join(packets))
        for number, packet in enumerate(packets, 1):
            if not pipelined:
                raw._write_bytes(packet)
            raw._next_seq_id = 1
            try:
                await self.result(raw._read_ok_packet())
            except self.driver_error as error:
                if number < len(packets) or database is None or not codes.is_answer(self._code_of(error)):
                    raise
                failure = error
        self._status_is_stale = False
        if failure is not None:  # the session is still in the last database
            raise (
                MissingBinding if self._code_of(failure) in codes.NO_SUCH_DATABASE else BindingRefused
            ) from failure
        # The URL's own database is spelt as its author chose; any other may come from a tenant's name.
        named = database not in (None, self._address.database, _NO_DATABASE)
        if named and database and self._start.folds_case and not await self._is_stored_as(database):
            raise MissingBinding

    async def _is_stored_as(self, database: str) -> bool:
        if self._start.folds_case == 1:
            return database == database.lower()
        found = await self._rows(session.find_exactly(database))
        await self._rows(session.ROLLBACK)
        return bool(found)

    async def _rows(self, sql: str) -> Sequence[Sequence[Any]]:
        await self.result(self.raw.query(sql))
        rows = self.raw._result.rows
        while self.raw._result.has_next:
            await self.result(self.raw.next_result())
        return rows or ()

    async def _ping(self) -> None:
        await self.result(self.raw.ping(False))

    def keep_configuration(self, handle: Any) -> None:
        self.changed.clear()

    def police(self, timeouts: Timeouts, now: float) -> None:
        if self.running:
            statement, limit = self._statement, self._statement_limit
            overdue = limit and now - self._started_at > limit + _SERVER_GOES_FIRST
            # MySQL's own limit covers only SELECT.
            if (
                overdue
                and statement is not None
                and not self._start.mariadb
                and not _starts(_SELECT, statement)
            ):
                self.revoked = partial(
                    self.statement_timeout, 3024, "the statement ran past statement_timeout"
                )
        else:
            self.revoke_if_idle(self._idle_limit, now, self._idle_error)

    # A borrower's calls

    def before_call(self, sql: Any) -> None:
        if sql is not None and not _starts(_SELECT, sql):
            if ending := _starts(_ENDS_TRANSACTION, sql):
                self.before_end(commits=ending[1].lower() == "commit")
            else:
                self._writes += 1
        self.before_read()
        self._statement = sql
        if sql is not None:
            self._status_is_stale = True
            if _leaves_state(self.template or sql):
                self.dirty = True

    def before_read(self) -> None:
        """Before a call that may only read more of the last statement's results."""
        self._started_at = monotonic()
        self.enter()

    def before_end(self, *, commits: bool) -> None:
        """Before the borrower commits, rolls back or begins. What follows a deadlock is half of the work."""
        if commits and self._lost_writes is not None:
            raise self._lost_writes()
        self._writes, self._lost_writes = 0, None

    def note_ended(self) -> None:
        """The borrower has committed or rolled back."""
        self._status_is_stale = False

    def note_error(self, error: BaseException) -> None:
        """See every error of a borrower's call, and raise a more telling one if there is one."""
        code = self._code_of(error)
        if not codes.is_answer(code) and not isinstance(error, UnicodeEncodeError):
            self.fault = Fault.INTERRUPTED  # there is no telling how much of the answer was read
        if not isinstance(error, Exception):
            return
        self.blame_revocation(error)
        if code in codes.STATEMENT_TIMEOUTS or code == codes.LOCK_TIMEOUT:
            kind = self.lock_timeout if code == codes.LOCK_TIMEOUT else self.statement_timeout
            recast = kind(*error.args)
            recast.__dict__.update(error.__dict__)
            raise recast from None
        if code == codes.DEADLOCK and self.atomic:
            self.doom(partial(type(error), code, "an earlier deadlock rolled back this block's transaction"))
        elif code == codes.DEADLOCK:
            own = self._statement is not None and not _starts(_SELECT, self._statement)
            if self._writes > own and self.in_transaction():
                message = "a deadlock rolled back this block's earlier writes; call rollback() before a retry"
                self._lost_writes = partial(type(error), code, message)
            self._writes = 0
        elif code in codes.MAYBE_DROPPED:
            self.dirty = True  # so that the release selects the database again, and finds out
        elif code in codes.READ_ONLY and re.search(r"read.only", str(error)):
            # A server that was read-only from the start may be a replica, used on purpose.
            self.fault = self.fault or (Fault.WORN if self._start.read_only else Fault.STALE_SERVER)
        elif code in codes.CONNECTION_LOST and self._start.mariadb:  # which hangs up without saying why
            idle = self._started_at - self.quiet_since
            if self.in_transaction() and 0 < self._idle_limit <= idle:
                raise self._idle_error() from error

    def _idle_error(self) -> Exception:
        return self.idle_timeout(2006, "the transaction was idle for too long, and was rolled back")

    @classmethod
    def _code_of(cls, error: BaseException) -> int:
        code = error.args[0] if isinstance(error, cls.driver_error) and error.args else 0
        return code if isinstance(code, int) else 0

    # A lease

    def lend(self, token: object) -> Any:
        handle = self.handle_type.__new__(self.handle_type)
        _assign(handle, "_token", token)
        _assign(handle, "_link", self)
        return handle

    def take_back(self, handle: Any) -> None:
        if handle._link is None:
            return
        _assign(handle, "_link", None)
        self.template = self._lost_writes = None
        self._writes = 0
        if self.changed:
            self.dirty = True
            while self.changed:
                setattr(self.raw, *self.changed.popitem())

    def at_rest(self) -> bool:
        return self.is_open and not self.in_transaction() and not self._has_unread_result()

    def in_transaction(self) -> bool:
        status = self.raw.server_status
        stale = self._status_is_stale and not status & _AUTOCOMMIT
        return bool(status & _IN_TRANSACTION or stale or self._lost_writes)

    def _has_unread_result(self) -> bool:
        result = self.raw._result
        return result is not None and bool(result.unbuffered_active or result.has_next)

    async def begin(self, handle: Any) -> None:
        await self.result(handle.begin())

    async def commit(self, handle: Any) -> None:
        if self.closed_by_borrower and self.atomic:
            raise closed_in_transaction()
        if self.closed_by_borrower or not (self.in_transaction() or self._has_unread_result()):
            return
        if self.fault is Fault.INTERRUPTED:
            if not self.in_transaction():
                return
            raise self.raw.OperationalError(
                2013, "the connection broke, and its transaction was not committed"
            )
        await self.result(handle.commit())  # which first reads whatever is unread

    async def rollback(self, deadline: float) -> None:
        if not self.is_open:
            raise Error("the connection is closed")
        if self._has_unread_result():
            self.fault = Fault.INTERRUPTED
        else:
            await self.bounded(self._send([session.query(session.ROLLBACK)], None), deadline)

    async def run(self, handle: Any, sql: Any, params: Any, fetch: Fetch) -> Any:
        refuse_last_value(sql)
        cursor = handle.cursor()
        await self.result(cursor.execute(sql, params))
        if fetch == "count":
            found = cursor.rowcount
        elif fetch == "one":
            found = await self.result(cursor.fetchone())
        else:
            found = list(await self.result(cursor.fetchall()))
        await self.result(cursor.close())
        return found


def _starts(pattern: re.Pattern[str], statement: Any) -> re.Match[str] | None:
    start = statement[:200]
    return pattern.match(start if isinstance(start, str) else start.decode("latin-1"))

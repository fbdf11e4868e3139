"""PyMongo. A link is a seat at each member of its endpoint's cluster, and the database is its binding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, ClassVar, Self
from weakref import WeakSet

import pymongo
from pymongo import ReadPreference, WriteConcern, _csot
from pymongo.cursor_shared import _AgnosticCursorBase
from pymongo.errors import ConnectionFailure, InvalidOperation, OperationFailure, PyMongoError
from pymongo.pool_shared import PoolState
from pymongo.read_concern import ReadConcern

from forebay import _errors
from forebay._core import Failure
from forebay._drivers import mongo_handle as handles
from forebay._drivers.link import Fault, Fetch, Io, Link, MissingBinding, released
from forebay._drivers.mongo_cluster import Cluster
from forebay._drivers.mongo_seats import AsyncSeat, Seat, SyncSeat, result
from forebay._errors import ConfigError
from forebay._settings import Timeouts
from forebay._tenancy.mongodb import DatabaseName, provisioning
from forebay._tenancy.targets import Binding
from forebay._tenancy.urls import Address

_EXISTS_FOR = 300.0  # how long a database that was seen is taken to exist
_PATIENCE, _PATIENCE_WITH_SILENCE = 2.0, 0.25
_RETRY_GRACE = 0.9  # less than the time that a seat waits beyond statement_timeout
_LAST_WORDS = 1.0  # the time that a closing link has to abort transactions and end sessions
_MARKER = "forebay_tenant"  # a database exists only while it has a collection
_NAMESPACE_EXISTS, _EXCEEDED_TIME_LIMIT = 48, 262


class IdleInTransactionTimeout(OperationFailure, _errors.IdleInTransactionTimeout):
    pass


class MongoLink(Link):
    commits = False

    client_type: ClassVar[Any]
    seat_type: ClassVar[type[Seat]]
    own_client_type: ClassVar[Any]
    lent_client_type: ClassVar[Any]
    handle_type: ClassVar[Any]
    ended_session_type: ClassVar[Any]

    def __init__(self, io: Io, cluster: Cluster, *, may_create: bool) -> None:
        super().__init__(io)
        self.collections: dict[str, tuple[Any, dict[str, Any]]] = {}  # models for the handles to copy
        # What the current lease has made:
        self.cursors: WeakSet[Any] = WeakSet()
        self.sessions: list[Any] = []
        self.cut_short_by: BaseException | None = None  # in a transaction, an operation may be half done
        self._cluster, self._may_create = cluster, may_create
        self._seats: dict[object, Seat] = {}
        self._seat_options: Any = None
        self._client: Any = None  # for the link's own commands
        self._handle_state: dict[str, Any] = {}
        self._database = "admin"
        self._statement_timeout = self._began_at = 0.0
        self._sessions_to_end: list[Any] = []
        self._cursors_to_kill: list[Any] = []
        self._closed = False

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
        cluster = Cluster.join(io, address, password, options, cls.client_type, cls.seat_type)
        link = cls(io, cluster, may_create=create)
        try:
            await cluster.reach(deadline)
            link._take_seats(password)
            await link._command("ping", cluster.client.read_preference, deadline)
        except BaseException:
            link.fault = Fault.SILENT
            await link.close()
            raise
        return link

    def _take_seats(self, password: str | None) -> None:
        shared = self._cluster.client
        self._seat_options = self._cluster.seat_options(password)
        self._client = client = object.__new__(self.own_client_type)
        client.__dict__ = {**shared.__dict__, "_kill_cursors_queue": self._cursors_to_kill}
        client._link = self
        self._handle_state = {**shared.admin.__dict__, "_client": None}

    @classmethod
    def failure_of(cls, error: Exception) -> Failure:
        if "certificate verify failed" in str(error):  # a monitor keeps only the text of its error
            return Failure.REFUSED
        return Failure.SERVER_DOWN if isinstance(error, ConnectionFailure) else Failure.REFUSED

    async def close(self) -> None:
        if self._closed:
            return
        self._closed, cluster = True, self._cluster
        self.revoked = self.revoked or released
        is_last = cluster.begin_leaving()
        patience = _PATIENCE_WITH_SILENCE if self.fault is Fault.SILENT else _PATIENCE
        try:
            if self.running or self.fault:
                await self._give_up_seats(patience)
            self._collect_leftovers()
            if self._client is not None and self.fault is not Fault.SILENT and not cluster.is_stranded:
                with suppress(Exception):
                    await self._say_last_words(is_last and bool(self._seats))
        finally:
            try:
                await self._give_up_seats(patience)
            finally:
                await cluster.leave(patience)

    async def _say_last_words(self, end_sessions: bool) -> None:
        deadline = monotonic() + _LAST_WORDS
        await self.rollback(deadline)
        if end_sessions and (ids := self._client._topology.pop_all_sessions()):
            with _until(deadline):
                await result(self._client._end_sessions(ids))

    async def _give_up_seats(self, patience: float) -> None:
        while self._seats:
            await self._seats.popitem()[1].retire(patience)

    def disown(self) -> None:
        self._cluster.disown()
        for seat in self._seats.values():
            seat.disown()

    def seat_at(self, server: Any) -> Seat:
        address = server.description.address
        seat: Any = self._seats.get(address)
        if seat is None:
            seat = self.seat_type(self.io, address, self._seat_options, client_id=self._client._topology_id)
            seat.state = PoolState.READY  # server selection keeps operations from a member that is down
            seat = self._seats.setdefault(address, seat)
        elif seat.ncursors:
            raise InvalidOperation("an exhaust cursor holds this lease's socket; finish or close it first")
        seat.statement_timeout = self._statement_timeout
        seat.follow(server)
        return seat  # type: ignore[no-any-return]

    # Between leases

    def looks_alive(self) -> bool:
        return all(map(Seat.looks_alive, self._seats.values()))

    async def ping(self, deadline: float) -> None:
        if not self._client.topology_description.has_known_servers:  # PyMongo would wait for one
            raise ConnectionFailure("no member of the cluster answers")
        await self._command("ping", ReadPreference.PRIMARY_PREFERRED, deadline)

    async def server_use(self, deadline: float) -> tuple[int, int]:
        status = await self._command({"serverStatus": 1, "metrics": 0, "wiredTiger": 0}, None, deadline)
        used = int(status["connections"]["current"])
        return used + int(status["connections"]["available"]), used

    async def finds(self, address: Address, deadline: float) -> bool:
        return True  # a login cannot see the others

    async def bind(self, binding: Binding, timeouts: Timeouts, deadline: float, *, reset: bool) -> None:
        name = binding.database
        if isinstance(name, DatabaseName) and name.exists_until < monotonic() and not provisioning.get():
            if not (self._may_create or await self._exists(name, deadline)):
                raise MissingBinding from LookupError(
                    "the tenant's MongoDB database does not exist, or its login has no rights there; "
                    "pool.provision(tenant) creates it"
                )
            name.exists_until = inf if self._may_create else monotonic() + _EXISTS_FOR
        self._database = "admin" if name is None else str(name)
        self._statement_timeout = timeouts.statement

    async def _exists(self, name: str, deadline: float) -> bool:
        command = {
            "listDatabases": 1,
            "nameOnly": True,
            "authorizedDatabases": True,
            "filter": {"name": name},
        }
        # A secondary can say yes during an election, but may not have heard of a new database yet.
        for preference in (ReadPreference.PRIMARY_PREFERRED, ReadPreference.PRIMARY):
            if (await self._command(dict(command), preference, deadline))["databases"]:
                return True
            if not self._client.topology_description.replica_set_name:
                break
        return False

    async def _command(self, command: Any, preference: Any, deadline: float) -> Any:
        with _until(deadline):
            return await result(self._client.admin.command(command, read_preference=preference))

    def police(self, timeouts: Timeouts, now: float) -> None:
        message = "the transaction sat idle past idle_in_transaction_timeout, and was aborted"
        error = partial(IdleInTransactionTimeout, message, _EXCEEDED_TIME_LIMIT)
        self.revoke_if_idle(timeouts.idle_in_transaction, now, error)

    # A borrower's operation runs inside `with link`

    def __enter__(self) -> Self:
        self.enter()
        self._began_at = monotonic()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.leave()
        if error is None:
            return
        if not isinstance(error, Exception) or isinstance(error, ConnectionFailure):
            self.fault = Fault.INTERRUPTED  # the next borrower must not wait for what may still be running
        if self.revoked is not None and isinstance(error, PyMongoError | OSError):
            raise self.revocation(self.revoked) from error

    def is_overdue(self) -> bool:
        limit = self._statement_timeout + _RETRY_GRACE if self._statement_timeout else inf
        return monotonic() - self._began_at > limit and self.running > 0 and _csot.get_timeout() is None

    def note_result(self, value: Any) -> Any:
        if _AgnosticCursorBase in type(value).__mro__:  # `isinstance` is slow with an abstract class
            self.cursors.add(value)
        return value

    # A lease

    def lend(self, token: object) -> Any:
        client = object.__new__(self.lent_client_type)
        client.__dict__ = self._client.__dict__
        client._link, client._name, client._session = self, self._database, None
        handle = object.__new__(self.handle_type)
        handle.__dict__ = {**self._handle_state, "_name": self._database, "_client": client, "_token": token}
        return handle

    def take_back(self, handle: Any) -> None:
        client = handle._client
        if client._link is not None:
            client._link = client._session = self.cut_short_by = None
            if self.sessions or self.cursors.data:  # type: ignore[attr-defined]
                self._collect_leftovers()

    def _collect_leftovers(self) -> None:
        for cursor in list(self.cursors):
            cursor._die_no_lock()
            cursor._data = handles.Unreadable()
        self.cursors.clear()
        sessions, self.sessions = self.sessions, []
        for session in sessions:
            if session.in_transaction:
                ours = object.__new__(type(session))
                ours.__dict__ = {**session.__dict__, "_client": self._client}
                self._sessions_to_end.append(ours)
            elif not session.has_ended:
                self._client._return_server_session(session._server_session)
            session.__class__, session._server_session = self.ended_session_type, None

    def at_rest(self) -> bool:
        if self._cursors_to_kill or self._sessions_to_end or (self.sessions and self.in_transaction()):
            return False
        return not (self.cursors.data and any(c._id and not c._killed for c in self.cursors))  # type: ignore[attr-defined]

    def in_transaction(self) -> bool:
        return any(session.in_transaction for session in self.sessions)

    async def begin(self, handle: Any) -> None:
        client = handle._client
        members = client.topology_description.server_descriptions().values()
        if any(member.server_type_name == "Standalone" for member in members):
            raise ConfigError(
                "this MongoDB server is a standalone, which has no transactions; use pool.connection(), "
                "or start it with --replSet: a replica set of one member will do"
            )
        client._session = client.start_session()
        await result(client._session.start_transaction(read_preference=ReadPreference.PRIMARY))
        # The transaction has taken over the client's concerns, and its operations may have none.
        handle._write_concern, handle._read_concern = WriteConcern(), ReadConcern()
        handle._read_preference = ReadPreference.PRIMARY

    async def commit(self, handle: Any) -> None:
        if (cause := self.cut_short_by) is not None:
            labels = ["TransientTransactionError"] if isinstance(cause, ConnectionFailure) else []
            message = f"an operation was cut short by {type(cause).__name__}, so the transaction was aborted"
            raise PyMongoError(message, labels) from cause
        if (session := handle._client._session) is not None:
            await result(session.commit_transaction())

    async def rollback(self, deadline: float) -> None:
        with _until(deadline):
            while self._sessions_to_end:
                await result(self._sessions_to_end.pop().end_session())
            await result(self._client._process_kill_cursors())

    async def run(self, handle: Any, sql: Any, params: Any, fetch: Fetch) -> Any:
        raise ConfigError(
            "execute(), fetchone() and fetchall() take SQL, which MongoDB does not; "
            "use `with pool.connection() as db`"
        )

    async def provision(self, handle: Any) -> None:
        try:
            await result(handle.command("create", _MARKER, writeConcern={"w": "majority"}))
        except BaseException as error:
            if not (isinstance(error, OperationFailure) and error.code == _NAMESPACE_EXISTS):
                self.fault = self.fault or Fault.WORN  # it is bound to a database that nobody has checked
                raise


class PymongoLink(MongoLink):
    client_type, seat_type = pymongo.MongoClient, SyncSeat
    own_client_type, lent_client_type = handles.SeatedClient, handles.LentClient
    handle_type, ended_session_type = handles.LentDatabase, handles.EndedSession


class AsyncPymongoLink(MongoLink):
    client_type, seat_type = pymongo.AsyncMongoClient, AsyncSeat
    own_client_type, lent_client_type = handles.AsyncSeatedClient, handles.AsyncLentClient
    handle_type, ended_session_type = handles.AsyncLentDatabase, handles.AsyncEndedSession


@contextmanager
def _until(deadline: float) -> Iterator[None]:
    try:
        with pymongo.timeout(max(1e-3, deadline - monotonic())):
            yield
    except PyMongoError as error:
        if error.timeout:
            raise TimeoutError from error
        raise

"""What a lease sees. Databases, collections, cursors and sessions all work through their client, so each
lease gets a client of its own: a subclass instance that shares its link's `__dict__`, and dies at release.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from pymongo import AsyncMongoClient, MongoClient
from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.errors import ConnectionFailure, InvalidOperation, OperationFailure, ServerSelectionTimeoutError
from pymongo.synchronous.client_session import ClientSession
from pymongo.synchronous.database import Database

from forebay._drivers.link import released
from forebay._drivers.mongo_guard import check_command, database_of, elsewhere
from forebay._drivers.mongo_seats import Mixin, refined
from forebay._errors import Error

if TYPE_CHECKING:
    from forebay._drivers.mongodb import MongoLink

_COLLECTIONS_KEPT = 64


class Seated(Mixin):  # type: ignore[misc]
    """A client whose operations run on one link's seats. The link uses it for its own commands."""

    _link: MongoLink | None

    def __repr__(self) -> str:
        return f"<MongoDB client, {'lent by' if self._link else 'released to'} its pool>"

    def __del__(self) -> None:
        """PyMongo's would warn that nobody closed it."""

    def _live(self) -> MongoLink:
        assert self._link is not None
        return self._link

    def _checkout(self, server: Any, session: Any) -> Any:
        return super()._checkout(self._live().seat_at(server), session)

    def _conn_from_server(self, read_preference: Any, server: Any, session: Any) -> Any:
        return super()._conn_from_server(read_preference, self._live().seat_at(server), session)

    def _get_bound_session(self) -> Any:
        return None

    def _check_command(self, database: str, command: Mapping[str, Any]) -> None:
        pass


class Lent(Seated):
    admin_type: ClassVar[Any]
    _name: str
    _session: Any  # that of `pool.transaction()`

    def __getitem__(self, name: str) -> Any:
        return self.get_database(name)

    def get_database(self, name: str | None = None, *args: Any, **kwargs: Any) -> Any:
        self._live()
        if name is None or name == self._name:
            return super().get_database(self._name, *args, **kwargs)
        if name == "admin":  # commits go there
            return self.admin_type(self, name, *args, **kwargs)
        raise elsewhere()

    def get_default_database(self, default: str | None = None, *args: Any, **kwargs: Any) -> Any:
        return self.get_database(None, *args, **kwargs)

    def bulk_write(self, models: Any, *args: Any, **kwargs: Any) -> Any:
        for model in models if isinstance(models, list) else ():  # PyMongo refuses anything else
            namespace = getattr(model, "_namespace", None)
            if namespace and database_of(namespace) != self._name:
                raise elsewhere()
        return super().bulk_write(models, *args, **kwargs)

    def start_session(self, *args: Any, **kwargs: Any) -> Any:
        link = self._live()
        session = super().start_session(*args, **kwargs)
        link.quiet_since = monotonic()  # a transaction's idle time cannot begin before its session
        link.sessions = [*(other for other in link.sessions if not other.has_ended), session]
        return session

    def close(self) -> NoReturn:
        raise Error(
            "this client belongs to the pool and serves other requests; leave the `with` block instead"
        )

    aclose = close

    def _live(self) -> MongoLink:
        link = self._link
        if link is None:
            raise released()
        if link.revoked is not None:
            raise link.revocation(link.revoked)
        return link

    def _get_bound_session(self) -> Any:
        return super(Seated, self)._get_bound_session() or self._session

    def _check_command(self, database: str, command: Mapping[str, Any]) -> None:
        check_command(self._name, database, command)

    def _run_operation(self, operation: Any, run_with_conn: Any, address: Any = None) -> Any:
        if operation.db != self._name:  # a `Database` that was built by hand around this client
            raise elsewhere()
        if operation.name == "getMore":
            run_with_conn = partial(_get_more, run_with_conn)
        elif operation.limit != -1:  # not `find_one`, which leaves nothing to read
            self._live().cursors.add(run_with_conn.__self__)
        return super()._run_operation(operation, run_with_conn, address)

    def _retry_with_session(
        self, retryable: bool, func: Any, session: Any, bulk: Any, *args: Any, **kw: Any
    ) -> Any:
        if hasattr(bulk, "collection") and bulk.collection.database.name != self._name:
            raise elsewhere()
        return super()._retry_with_session(retryable, func, session, bulk, *args, **kw)

    def _select_server(self, *args: Any, **kwargs: Any) -> Any:
        """Each attempt begins here. A retry against a silent server would wait for most of a minute."""
        if self._live().is_overdue():
            raise ServerSelectionTimeoutError("statement_timeout has passed")  # PyMongo raises the last error
        return super()._select_server(*args, **kwargs)

    def _conn_for_writes(self, session: Any, operation: str) -> Any:
        """PyMongo comes here only for a bulk write with `w=0`, which it sends outside any session."""
        if self._session is not None:
            raise InvalidOperation("a write with w=0 cannot be part of a transaction")
        return super()._conn_for_writes(session, operation)

    def _note_failure(
        self, error: BaseException, func: Any, session: Any, bulk: Any, *_: Any, **__: Any
    ) -> None:
        """The server aborts a transaction on its own errors, but cannot tell that we gave up half-way."""
        link = self._link
        if link is None or self._session is None or isinstance(error, OperationFailure):
            return
        if bulk is not None or isinstance(error, ConnectionFailure) or not isinstance(error, Exception):
            link.cut_short_by = error

    def _retryable_read(self, func: Any, read_pref: Any, session: Any, *args: Any, **kwargs: Any) -> Any:
        # PyMongo decides on retrying before it looks for a bound session.
        return super()._retryable_read(func, read_pref, session or self._get_bound_session(), *args, **kwargs)


def _get_more(run_with_conn: Any, conn: Any, operation: Any, read_preference: Any) -> Any:
    conn.awaits = (operation.max_await_time_ms or 1000) / 1000
    return run_with_conn(conn, operation, read_preference)


class _Admin(Mixin):  # type: ignore[misc]
    """Only for commands, each of which is checked."""

    def __getitem__(self, name: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise elsewhere()

    get_collection = __getitem__

    def with_options(self, *args: Any, **kwargs: Any) -> Any:
        return type(self)(self.client, self.name, *args, **kwargs)


class _Handle(Mixin):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        """Copies the link's last collection of this name, at a fraction of the cost of building one."""
        link = self._client._link
        if link is None or self._client._session is not None:  # a transaction's have other concerns
            return super().__getitem__(name)
        model = link.collections.get(name) if type(name) is str else None
        if model is None:
            built = super().__getitem__(name)
            if len(link.collections) < _COLLECTIONS_KEPT:
                link.collections[name] = type(built), {**built.__dict__, "_database": None}
            return built
        collection = object.__new__(model[0])
        collection.__dict__ = {**model[1], "_database": self, "_full_name": f"{self._name}.{name}"}
        return collection

    def __del__(self) -> None:
        # An interrupt can cut `lend` short.
        if (client := self.__dict__.get("_client")) is not None and client._link is not None:
            client._link.on_abandoned(self._token)


class _EndedSession(Mixin):  # type: ignore[misc]
    def _check_ended(self) -> NoReturn:
        raise released()


class Unreadable:
    """Takes the place of the documents that a cursor had fetched when its lease ended."""

    def __len__(self) -> NoReturn:
        raise released()


class SeatedClient(Seated, MongoClient[Any]):
    __slots__ = ("_link",)


class AsyncSeatedClient(Seated, AsyncMongoClient[Any]):
    __slots__ = ("_link",)


class LentClient(Lent, MongoClient[Any]):
    __slots__ = ("_link", "_name", "_session")
    admin_type = type("Database", (_Admin, Database), {})

    def _retry_internal(self, *args: Any, **kwargs: Any) -> Any:
        with self._live() as link:
            try:
                return link.note_result(super()._retry_internal(*args, **kwargs))
            except BaseException as error:
                self._note_failure(error, *args, **kwargs)
                raise


class AsyncLentClient(Lent, AsyncMongoClient[Any]):
    __slots__ = ("_link", "_name", "_session")
    admin_type = type("AsyncDatabase", (_Admin, AsyncDatabase), {})

    async def _retry_internal(self, *args: Any, **kwargs: Any) -> Any:
        with self._live() as link:
            try:
                return link.note_result(await super()._retry_internal(*args, **kwargs))
            except BaseException as error:
                self._note_failure(error, *args, **kwargs)
                raise


class LentDatabase(_Handle, Database[Any]):
    pass


class AsyncLentDatabase(_Handle, AsyncDatabase[Any]):
    pass


EndedSession = refined(ClientSession, _EndedSession)
AsyncEndedSession = refined(AsyncClientSession, _EndedSession)

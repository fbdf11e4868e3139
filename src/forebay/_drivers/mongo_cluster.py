"""The one client of an endpoint. It watches the members and picks among them; its links own the sockets."""

from __future__ import annotations

import asyncio
import copy
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from time import monotonic
from typing import Any, ClassVar
from urllib.parse import quote, urlencode
from weakref import WeakKeyDictionary

from pymongo.auth_shared import _Cache
from pymongo.errors import ConfigurationError, ServerSelectionTimeoutError

from forebay._drivers.link import Io
from forebay._drivers.mongo_seats import Seat, result
from forebay._tenancy.mongodb import without_pool_sizes
from forebay._tenancy.urls import Address

_ONE_CHANGE = 1e-4  # a selection with this timeout returns at the next news from any monitor
_CLOSING_TIME = 1.0


class Clusters:
    """Those of one pool in one process."""

    _of_runtime: ClassVar[WeakKeyDictionary[Io, Clusters]] = WeakKeyDictionary()

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.open: dict[object, Cluster] = {}

    @classmethod
    def of(cls, io: Io) -> Clusters:
        return cls._of_runtime.setdefault(io, cls())


class Cluster:
    def __init__(self, io: Io, address: Address, seat_type: type[Seat]) -> None:
        self.client: Any = None
        self._io, self._address, self._seat_type = io, address, seat_type
        self._clusters = Clusters.of(io)
        self._loop = asyncio._get_running_loop()
        self._monitors: list[Seat] = []
        self._topology: Any = None  # a forked child drops the client's, whose finalizers must not run
        # Guarded by the lock of `_clusters`:
        self._links = 0
        self._staying = 0  # links that have not begun to close

    @classmethod
    def join(
        cls,
        io: Io,
        address: Address,
        password: str | None,
        options: Mapping[str, Any],
        client_type: Any,
        seat_type: type[Seat],
    ) -> Cluster:
        fresh = cls(io, address, seat_type)
        clusters, key = fresh._clusters, (address, fresh._loop)
        with clusters.lock:
            cluster = clusters.open.get(key)
            if cluster is None:
                fresh.client = client_type(**fresh._arguments(password, options))
                cluster = clusters.open[key] = fresh
            cluster._links += 1
            cluster._staying += 1
        return cluster

    @property
    def is_stranded(self) -> bool:
        """Whether the pool has moved to another event loop."""
        return self._loop is not asyncio._get_running_loop()

    async def reach(self, deadline: float) -> None:
        """Wait for a member to use, but not once every member has failed, as PyMongo would."""
        self._topology = topology = await result(self.client._get_topology())
        while True:
            try:
                await result(topology.select_servers(self.client.read_preference, "ping", _ONE_CHANGE))
                return
            except ServerSelectionTimeoutError as error:
                causes = [member.error for member in topology.description.server_descriptions().values()]
                if not causes:  # PyMongo forgets a host that answers as something else
                    raise ConfigurationError(
                        "the URL's hosts are not the replica set that it names"
                    ) from error
                if all(causes):
                    raise error from causes[0]
                if monotonic() >= deadline:
                    raise TimeoutError("no suitable member answered in time") from error

    def seat_options(self, password: str | None) -> Any:
        """A link's own, because a provider's password can change while the client lives."""
        options = copy.copy(self.client.options.pool_options)
        login = options._credentials
        if login is not None and login.cache is not None and password is not None:
            keys = _scram_keys(self._address, password)
            options._PoolOptions__credentials = login._replace(password=password, cache=keys)
        return options

    def begin_leaving(self) -> bool:
        """True if no link stays."""
        with self._clusters.lock:
            self._staying -= 1
            return not self._staying

    async def leave(self, patience: float) -> None:
        """After the link's sockets have gone. Its slot then covers the monitor, beside a new client's."""
        with self._clusters.lock:
            self._links -= 1
            if self._links:
                return
            del self._clusters.open[self._address, self._loop]
        client = self.client
        try:
            if client._topology is not None and not self.is_stranded:
                client._topology.pop_all_sessions()  # or `close` would open a socket to end them
                with suppress(Exception):
                    await self._io.within(result(client.close()), monotonic() + _CLOSING_TIME)
        finally:
            client._closed = True
            for monitor in self._monitors:
                await monitor.retire(patience)

    def disown(self) -> None:
        self.client._closed = True
        for monitor in self._monitors:
            monitor.disown()

    def _arguments(self, password: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
        login, auth_database = self._address
        query = urlencode(without_pool_sizes(login.query), safe=":,", quote_via=quote)
        arguments = {"host": f"{login.driver}://{login.hosts}/{quote(auth_database or '')}?{query}"}
        arguments |= {
            name: value for name, value in (("username", login.user), ("password", password)) if value
        }
        own = {"connect": False, "serverMonitoringMode": "poll", "_pool_class": self._make_pool}
        return {**arguments, **dict(without_pool_sizes(options.items())), **own}

    def _make_pool(self, *args: Any, **kwargs: Any) -> Seat:
        seat = self._seat_type(self._io, *args, **kwargs)
        if seat.is_sdam:  # the client's other pools stay empty
            self._monitors.append(seat)
        return seat


@lru_cache(maxsize=4096)
def _scram_keys(address: Address, password: str) -> _Cache:
    """Deriving them is most of the cost of a login, so they outlive the client."""
    return _Cache()

"""One process's end of a directory's channel: what it has yet to announce, and what it hears.

Redis keeps no message for a subscriber that is away. So whenever one may have been missed, every cached
route is marked as due for a lookup, which replaces a tenant's connections only if it has moved.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any
from uuid import uuid4
from weakref import WeakSet

from forebay._errors import Unavailable
from forebay._pool.config import Config
from forebay._pool.engine import Engine
from forebay._pool.threads import start_thread
from forebay._tenancy import entries
from forebay._tenancy.stores import RedisStore

_PING_EVERY = 1.0  # and an answer is due before the next
_RETRY_EVERY = 0.25
_TRUST_WHILE_DEAF = 5.0


class Channel:
    def __init__(self, store: RedisStore, name: bytes, key_of: Callable[[str], bytes]) -> None:
        self._store, self._name, self._key_of = store, name, key_of
        self._origin = uuid4().hex
        self.tried = threading.Event()  # the first attempt to subscribe has ended
        self.has_answered = False  # until then, no route can be stale
        self._lock = threading.RLock()
        # Changed under the lock:
        self.unsent: dict[str, object] = {}  # the shared entries of these tenants cannot be trusted
        self._engines: WeakSet[DirectoryEngine] = WeakSet()
        self._listening = False

    def join(self, engine: DirectoryEngine) -> None:
        with self._lock:
            self._engines.add(engine)
            if not self._listening:
                self.tried.clear()
                self.has_answered = False
                start_thread("forebay directory", self._listen)
                self._listening = True

    def note(self, tenant: str, source: Engine | None = None) -> None:
        """Invalidate in this process, and remember to tell the others."""
        with self._lock:
            self.unsent[tenant] = object()
        for engine in self._live():
            if engine is not source:
                engine.drop(tenant)

    def send(self, tenant: str) -> None:
        token = self.unsent.get(tenant)
        message = entries.dump("invalidate", tenant=tenant, origin=self._origin)
        self._store.delete_and_publish(self._key_of(tenant), self._name, message)
        with self._lock:
            if self.unsent.get(tenant) is token:
                self.unsent.pop(tenant, None)

    def send_soon(self, tenant: str) -> None:
        with suppress(RuntimeError):  # the interpreter is exiting; otherwise it waits for these threads
            self._store.threads.get().submit(self._try_to_send, tenant)

    def _try_to_send(self, tenant: str) -> None:
        if tenant in self.unsent and not self._store.is_resting():
            with suppress(Unavailable):
                self.send(tenant)

    def _live(self) -> list[DirectoryEngine]:
        with self._lock:
            return [engine for engine in self._engines if not engine.closed]

    def _is_needed(self) -> bool:
        with self._lock:
            self._listening = bool(self._live())
            return self._listening

    def _listen(self) -> None:
        distrusted_at = -inf
        while self._is_needed():
            connection = self._store.own_connection()
            try:
                connection.send_command("SUBSCRIBE", self._name)
                connection.read_response()
                self._distrust()
                distrusted_at = -inf
                self._hear(connection)
                return
            except Exception as error:
                if monotonic() - distrusted_at >= _TRUST_WHILE_DEAF:
                    distrusted_at = monotonic()
                    self._distrust(error)
            finally:
                connection.disconnect()
            time.sleep(_RETRY_EVERY)  # looked up now, as gevent may have patched it since the import

    def _hear(self, connection: Any) -> None:
        ping_at, answered = monotonic() + _PING_EVERY, True
        while self._is_needed():
            if connection.can_read(timeout=max(0.001, ping_at - monotonic())):
                kind, *rest = connection.read_response()
                answered = True
                if kind == b"message":
                    self._obey(entries.load(rest[1]))
            elif not answered:
                raise TimeoutError
            if monotonic() >= ping_at:
                for tenant in list(self.unsent):
                    self._try_to_send(tenant)
                connection.send_command("PING", check_health=False)
                ping_at, answered = monotonic() + _PING_EVERY, False

    def _obey(self, message: dict[str, Any]) -> None:
        if not isinstance(tenant := message.get("tenant"), str):
            self._distrust()
        elif message.get("origin") != self._origin:
            for engine in self._live():
                engine.drop(tenant)

    def _distrust(self, error: Exception | None = None) -> None:
        for engine in self._live():
            if self.has_answered:
                engine.expire_routes()
            if error is not None:
                message = "the directory cannot hear invalidations (%s), so lookups are cached only briefly"
                engine.log.write("directory failures", logging.WARNING, message, type(error).__name__)
        self.tried.set()


class DirectoryEngine(Engine):
    """An engine whose invalidations, those of a drain included, reach every process."""

    def __init__(self, config: Config, channel: Channel) -> None:
        super().__init__(config)
        self.channel = channel

    def invalidate(self, tenant: str) -> Any:
        self.channel.note(tenant, self)
        self.channel.send_soon(tenant)
        return super().invalidate(tenant)

    # The rest is safe from any thread. Routes go at once, since an event loop may not be running.

    def drop(self, tenant: str) -> None:
        with self.lock:
            self.routes.forget(tenant)
        self.administer(partial(Engine.invalidate, self, tenant))

    def expire_routes(self) -> None:
        def expire() -> None:
            with self.lock:
                self.routes.misses.clear()
                for route in self.routes.known.values():
                    route.expires_at = -inf

        def ask_again() -> None:
            with self.lock:
                self.lookups.abandon_all()
                expire()

        expire()
        self.administer(ask_again)

"""A tier on Redis between the pools' own caches and the lookup function.

Before it asks the function, a process leaves a token under the tenant's key, and its answer may replace
only that token. An invalidation deletes the key, so an answer read before it is never stored after it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

from forebay._errors import Unavailable
from forebay._pool.engine import Engine
from forebay._pool.invalidations import Channel, DirectoryEngine
from forebay._pool.runtime import drive
from forebay._settings import check_seconds
from forebay._tenancy import entries
from forebay._tenancy.context import TenantId, check_name, name_of
from forebay._tenancy.routes import Lookup
from forebay._tenancy.stores import PerProcess, RedisStore, namespace

_TOKEN_TTL = 60.0


class Directory:
    """Shares lookups among the processes that use the same `name`. Pass it to a pool as `directory=`."""

    def __init__(
        self, url: str, *, name: str, ttl: float = 300.0, miss_ttl: float = 10.0, timeout: float = 0.25
    ) -> None:
        for label, value in {"ttl": ttl, "miss_ttl": miss_ttl, "timeout": timeout}.items():
            check_seconds(value, label)
        prefix = namespace("directory", entries.FORMAT, name)
        self._name, self._ttl, self._miss_ttl, self._timeout = name, ttl, miss_ttl, timeout
        self._store = store = RedisStore(url, timeout)

        def key_of(tenant: str) -> bytes:
            return prefix + tenant.encode()

        self._key_of = key_of
        self._channel = PerProcess(lambda: Channel(store, prefix + b"invalidations", key_of))
        self._keyring = PerProcess(entries.Keyring)

    def __repr__(self) -> str:
        return f"<forebay.Directory {self._name!r}>"

    def invalidate(self, tenant: TenantId) -> None:
        """Have every process forget the tenant and replace its connections. Blocks until Redis has it."""
        check_name(name := name_of(tenant))
        channel = self._channel.get()
        channel.note(name)
        channel.send(name)

    def _before(self, lookup: Lookup, engines: Mapping[int, Engine], asynchronous: bool) -> Lookup:
        """The function that a pool calls in place of `lookup`."""

        async def shared(tenant: str) -> object:
            return await self._look_up(cast(DirectoryEngine, engines[os.getpid()]), lookup, tenant)

        return cast(Lookup, shared if asynchronous else lambda tenant: drive(shared(tenant)))

    async def _look_up(self, engine: DirectoryEngine, lookup: Lookup, tenant: str) -> object:
        store, loop, keyring = self._store, engine.runtime.loop, self._keyring.get()
        engine.channel.join(engine)
        if not engine.channel.tried.is_set():
            await store.run(loop, engine.channel.tried.wait, self._timeout)
        engine.channel.has_answered = True
        key, held = self._key_of(tenant), None
        if tenant not in engine.channel.unsent:
            token = entries.dump("asking")
            with suppress(Unavailable):
                held = await store.run(loop, store.swap, key, None, token, _TOKEN_TTL) or token
        entry = entries.load(held)
        if entry.get("kind") == "miss":
            return None
        if (target := keyring.target_of(tenant, entry)) is not None:
            return target
        answer = await engine.runtime.call(lookup, tenant)
        if held is not None:
            value = entries.dump("miss") if answer is None else keyring.entry_for(tenant, answer, entry)
            if value is not None:
                with suppress(Unavailable):
                    ttl = self._miss_ttl if answer is None else self._ttl
                    await store.run(loop, store.swap, key, held, value, ttl)
        return answer

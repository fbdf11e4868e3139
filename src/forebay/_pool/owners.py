"""The owner index: which tenant has the object with a given key.

An entry is a hint. The tenant's database has the last word, so a stale entry costs a search and never
gives a wrong answer. Each write names the value that it replaces, so none undoes a newer one.

7 and "7" share an entry. A database may tell them apart, so a search for one says nothing of the other.
"""

from __future__ import annotations

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypedDict, TypeVar
from uuid import UUID, uuid4

from forebay._errors import ConfigError, OwnerConflict, PoolClosed, SearchLimited, Unavailable, UnknownTenant
from forebay._pool.engine import Engine
from forebay._pool.runtime import Signal, drive
from forebay._pool.sweep_results import Progress, check_function
from forebay._pool.sweeps import Sweeper, Tenants, check_tenants
from forebay._tenancy import context
from forebay._tenancy.context import TenantId
from forebay._tenancy.stores import FileStore, PerProcess, RedisStore, Store, namespace

if TYPE_CHECKING:
    from forebay._pool.base import BasePool

T = TypeVar("T")
Key = str | int | UUID
TenantSource = Tenants | Callable[[], Tenants | Awaitable[Tenants]]

_FORMAT = 1
_LONGEST_KEY = 1024
_MOST_SEARCHES = 1000
_MINUTE = 60.0
_REDIS_TIMEOUT = 1.0
_CLAIM_GRACE = 60.0  # a claim is made before its object is committed
_SEARCH_LOCK = 10.0  # how long a process that died in a search holds up the others
_RENEW_EVERY = 1.0
_POLL = 0.05


class IndexArguments(TypedDict, total=False):
    store: str | os.PathLike[str]
    searches_per_minute: int
    miss_ttl: float
    timeout: float


class Owned(NamedTuple, Generic[T]):
    """The tenant that has a key, and what the probe returned there."""

    tenant: str
    value: T


class _Entry(NamedTuple):
    written_at: float
    kind: str | None  # of the key that it was written for
    owner: str | None


@dataclass(eq=False, slots=True)
class _Search:
    ended: Signal
    done: bool = False
    owner: str | None = None
    error: BaseException | None = None


class BaseOwnerIndex(Generic[T]):
    def __init__(
        self,
        pool: BasePool,
        name: str,
        probe: Callable[[str, Any], Any],
        tenants: TenantSource,
        *,
        store: str | os.PathLike[str] = "forebay-owners.db",
        searches_per_minute: int = 6,
        miss_ttl: float = 300.0,
        timeout: float = 30.0,
    ) -> None:
        check_function(probe, "key")
        if not callable(tenants):
            check_tenants(tenants, pool._asynchronous)
            if hasattr(tenants, "__next__") or hasattr(tenants, "__anext__"):
                raise ConfigError("an iterator would serve only one search; pass a function that makes it")
        if type(searches_per_minute) is not int or not 0 <= searches_per_minute <= _MOST_SEARCHES:
            raise ConfigError(f"searches_per_minute must be a whole number from 0 to {_MOST_SEARCHES:,}")
        self._pool, self._probe, self._tenants = pool, probe, tenants
        self._miss_ttl, self._timeout = miss_ttl, timeout
        self._prefix = namespace("owners", _FORMAT, name)
        # A search takes one of these, and it comes back after a minute, but not while the search runs.
        self._permits = [b"%spermit:%d" % (self._prefix, n) for n in range(searches_per_minute)]
        is_url = isinstance(store, str) and "://" in store
        if store in ("", ":memory:"):
            raise ConfigError("store= is a Redis URL, or a file that the processes share")
        self._store: Store = RedisStore(str(store), _REDIS_TIMEOUT) if is_url else FileStore(store)
        self._searches: PerProcess[dict[object, _Search]] = PerProcess(dict)

    async def _find(self, key: Key) -> Owned[T] | None:
        engine = self._engine()
        entry, missed = await self._read(self._slot("key", key), self._typed_slot("unknown", key))
        owned = await self._ask(_owner(entry), key)
        if owned or missed == _miss(entry) or not self._permits:
            return owned
        searches, slot = self._searches.get(), (engine.runtime.loop, self._typed_slot("search", key))
        own = _Search(Signal(engine.runtime))
        if (search := searches.setdefault(slot, own)) is own:
            try:
                engine.runtime.spawn(self._run_search, own, slot, key, entry)
            except BaseException:
                searches.pop(slot, None)
                raise
        if not await search.ended.until(lambda: search.done, monotonic() + self._timeout):
            raise Unavailable(f"the search for the key's owner has taken {self._timeout:g} s, and goes on")
        if isinstance(search.error, SearchLimited | OwnerConflict | ConfigError | PoolClosed):
            raise type(search.error)(*search.error.args)
        if search.error is not None:
            raise Unavailable("the search for the key's owner could not be completed") from search.error
        return await self._ask(search.owner, key)

    async def _claim(self, key: Key, name: str) -> None:
        slot, expected = self._slot("key", key), None
        while (entry := await self._swap(slot, expected, _entry(name, key))) != expected:
            if _owner(entry) not in (name, None) and (
                _is_recent(entry) or await self._ask(_owner(entry), key)
            ):
                raise OwnerConflict("another tenant owns this key")
            expected = entry

    async def _release(self, key: Key, name: str) -> None:
        slot = self._slot("key", key)
        [entry] = await self._read(slot)
        if _owner(entry) == name:
            await self._swap(slot, entry, None)

    async def _ask(self, name: str | None, key: Key) -> Owned[T] | None:
        if name is None:
            return None
        try:
            with context.tenant(name):
                value = await self._engine().runtime.call(self._probe, name, key, blocks=False)
        except UnknownTenant:
            return None
        return Owned(name, value) if _is_found(value) else None

    async def _run_search(self, search: _Search, slot: object, key: Key, stale: bytes | None) -> None:
        try:
            search.owner = await self._search_or_join(search, key, stale)
        except BaseException as error:
            search.error = error
        finally:
            self._searches.get().pop(slot, None)
            search.done = True
            search.ended.fire()

    async def _search_or_join(self, search: _Search, key: Key, stale: bytes | None) -> str | None:
        """Wait for any other process's search for this key, and use its answer."""
        runtime, lock, token = self._engine().runtime, self._typed_slot("search", key), uuid4().bytes
        unknown = self._typed_slot("unknown", key)
        while await self._swap(lock, None, token, _SEARCH_LOCK) is not None:
            await runtime.wait(runtime.waker(), _POLL)
        try:
            entry, missed = await self._read(self._slot("key", key), unknown)
            if entry != stale and _owner(entry) is not None:
                return _owner(entry)
            if missed == _miss(entry):
                return None
            runtime.spawn(self._keep_held, search, lock, await self._take_permit(token), token)
            owner = await self._visit_all(key)
            may_be_right = _is_recent(entry) or _parse(entry).kind not in (_kind(key), None)
            mended = _entry(owner, key) if owner else entry if may_be_right else None
            await self._swap(self._slot("key", key), entry, mended)
            if owner is None and self._miss_ttl:
                await self._swap(unknown, missed, _miss(mended), self._miss_ttl)
            return owner
        finally:
            with suppress(Unavailable):
                await self._swap(lock, token, None)

    async def _take_permit(self, token: bytes) -> bytes:
        for permit, taken in zip(self._permits, await self._read(*self._permits), strict=True):
            if taken is None and await self._swap(permit, None, token, _MINUTE) is None:
                return permit
        raise SearchLimited(
            f"the key is not in the index, and the {len(self._permits)} searches that "
            "searches_per_minute allows have been made"
        )

    async def _keep_held(self, search: _Search, lock: bytes, permit: bytes, token: bytes) -> None:
        """Or searches that outlast their minute would pile up, and slow each other further."""
        due_at = monotonic() + _MINUTE
        while not await search.ended.until(lambda: search.done, monotonic() + _RENEW_EVERY):
            with suppress(Unavailable, PoolClosed):
                await self._swap(lock, token, token, _SEARCH_LOCK)
                await self._swap(permit, token, token, max(_SEARCH_LOCK, due_at - monotonic()))

    async def _visit_all(self, key: Key) -> str | None:
        engine, owners = self._engine(), []

        def probe(tenant: str) -> Any:
            return self._probe(tenant, key)

        def note(step: Progress) -> None:
            if _is_found(step.result):
                owners.append(step.tenant)
            if step.error is not None and not isinstance(step.error, UnknownTenant):
                failures[:] = [step.error]

        failures: list[Exception] = []
        tenants: Any = self._tenants
        if callable(tenants):
            tenants = await engine.runtime.call(tenants, blocks=False)
        await Sweeper(
            engine, probe, tenants, progress=note, stop_when=lambda _: bool(owners), keep_results=False
        ).run()
        if len(set(owners)) > 1:
            raise OwnerConflict("several tenants have this key")
        if failures and not owners:  # the owner may be among them, so the key is not known to be unknown
            raise failures[0]
        return owners[0] if owners else None

    def _engine(self) -> Engine:
        engine = self._pool._running()
        if engine.closed:
            raise PoolClosed("the pool is closed")
        engine.start()
        return engine

    def _slot(self, kind: str, key: Key) -> bytes:
        if not isinstance(key, Key) or isinstance(key, bool):
            raise TypeError(f"a key is a str, an int or a UUID, not {type(key).__name__}")
        text = context.name_of(key)
        if len(text) > _LONGEST_KEY:
            raise ConfigError(f"a key has at most {_LONGEST_KEY:,} characters")
        return self._prefix + f"{kind}:{text}".encode(errors="surrogatepass")

    def _typed_slot(self, kind: str, key: Key) -> bytes:
        return self._slot(f"{kind}:{_kind(key)}", key)

    async def _read(self, *slots: bytes) -> list[bytes | None]:
        return await self._store.run(self._engine().runtime.loop, self._store.read, slots)

    async def _swap(self, slot: bytes, old: bytes | None, new: bytes | None, ttl: float = 0) -> bytes | None:
        return await self._store.run(self._engine().runtime.loop, self._store.swap, slot, old, new, ttl)


class OwnerIndex(BaseOwnerIndex[T]):
    """Made by `Pool.owner_index`."""

    def find(self, key: Key) -> Owned[T] | None:
        """The key's owner and what the probe found there, or None if no tenant has it."""
        return drive(self._find(key))

    def claim(self, key: Key, tenant: TenantId | None = None) -> None:
        """Record the owner of a new object. Raises `OwnerConflict` if another tenant has the key."""
        drive(self._claim(key, self._pool._name(tenant)))

    def release(self, key: Key, tenant: TenantId | None = None) -> None:
        """Remove the tenant's claim. Another tenant's stays."""
        drive(self._release(key, self._pool._name(tenant)))


class AsyncOwnerIndex(BaseOwnerIndex[T]):
    """Made by `AsyncPool.owner_index`."""

    async def find(self, key: Key) -> Owned[T] | None:
        """The key's owner and what the probe found there, or None if no tenant has it."""
        return await self._find(key)

    async def claim(self, key: Key, tenant: TenantId | None = None) -> None:
        """Record the owner of a new object. Raises `OwnerConflict` if another tenant has the key."""
        await self._claim(key, self._pool._name(tenant))

    async def release(self, key: Key, tenant: TenantId | None = None) -> None:
        """Remove the tenant's claim. Another tenant's stays."""
        await self._release(key, self._pool._name(tenant))


def _is_found(value: object) -> bool:
    if isinstance(value, Iterator | AsyncIterator):
        raise ConfigError(
            "the probe returned a cursor or another iterator, which is true even when it is empty; "
            "fetch the object inside the probe"
        )
    return bool(value)


def _kind(key: Key) -> str:
    return "str" if isinstance(key, str) else "int" if isinstance(key, int) else "uuid"


def _entry(owner: str, key: Key) -> bytes:
    return f"{_FORMAT} {time.time():.6f} {_kind(key)} {owner}".encode()


def _miss(entry: bytes | None) -> bytes:
    """A miss names the entry that it was found with, so that a later claim voids it."""
    return b"%d %s" % (_FORMAT, entry or b"")


def _parse(entry: bytes | None) -> _Entry:
    """One that cannot be read counts as none."""
    with suppress(ValueError):
        version, written_at, kind, owner = (entry or b"").decode().split(" ", 3)
        if int(version) == _FORMAT:
            return _Entry(float(written_at), kind, owner)
    return _Entry(0.0, None, None)


def _owner(entry: bytes | None) -> str | None:
    return _parse(entry).owner


def _is_recent(entry: bytes | None) -> bool:
    return time.time() - _parse(entry).written_at < _CLAIM_GRACE

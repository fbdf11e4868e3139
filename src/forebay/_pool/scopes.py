"""A scope is one request or job: its tenant, and the account of the leases that it takes.

The account is kept by a subclass of the lease, so a process that opens no scope pays nothing for it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from forebay._errors import Error, refusals
from forebay._pool.lease import AsyncLease, BaseLease, Lease
from forebay._pool.patience import AsyncPatientLease, PatientLease, visits
from forebay._pool.pooled import Pooled
from forebay._tenancy.context import ScopedName, current


@dataclass(eq=False, slots=True)
class Hold:
    """One lease. It must not refer to the handle, whose collection is how the pool notices a leak."""

    tenant: str | None  # None on the central database, and in a pool without tenants
    site: str
    holder: int  # a thread's ident or a task's id
    taken_at: float
    held: float = 0.0  # this and the next are set at the release
    in_database: float = 0.0


class Watcher(Protocol):
    def waited_for(self, seconds: float) -> None: ...
    def took(self, hold: Hold) -> None: ...
    def released(self, hold: Hold) -> None: ...


current_scope: ContextVar[Scope | None] = ContextVar("forebay.scope", default=None)
_everywhere: list[Watcher] = []
_hidden = ContextVar("forebay.hidden", default=False)


def watch_process(watcher: Watcher) -> None:
    _everywhere.append(watcher)
    visits.add(watcher)


def unwatch_process(watcher: Watcher) -> None:
    _everywhere.remove(watcher)
    visits.discard(watcher)


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide the block's leases from those who watch the process."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


class Scope:
    """Enter it around each step of the work, on any thread, and `end` it after the last."""

    def __init__(self) -> None:
        visits.add(Scope)  # for good: an expired name can turn up at any later time
        self.tenant: str | None = None
        self.route: str | None = None  # for a framework's integration to fill in
        self.refusals: list[Error] = []  # the latest, if there was one
        self.leases = 0
        self.waited = self.held = self.in_database = 0.0
        self.tenants: set[str] = set()
        self.ended = False
        self._name: ScopedName | None = None
        self._current: str | None = None  # kept between steps, as a stream may be inside a `tenant` block
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._outer = current.get(), current_scope.get(), refusals.get()
        self._switch(self._current, self, self.refusals)

    def __exit__(self, kind: object, *_: object) -> None:
        if current_scope.get() is self:  # else a coroutine is being collected, in some other context
            self._current = current.get()
            self._switch(*self._outer)

    def name(self, tenant: str | None) -> None:
        """Set the tenant, from inside the scope."""
        self.tenant = tenant
        if tenant is not None:
            self._name = ScopedName(tenant)
            self._name.live = tenant
        current.set(self._name)

    def end(self) -> None:
        with self._lock:
            self.ended = True
        self.refusals.clear()
        if self._name is not None:
            self._name.live = None

    def waited_for(self, seconds: float) -> None:
        with self._lock:
            self.waited += seconds

    def took(self, hold: Hold) -> None:
        with self._lock:
            self.leases += 1
            if hold.tenant is not None and not self.ended:
                self.tenants.add(hold.tenant)

    def released(self, hold: Hold) -> None:
        with self._lock:
            self.held += hold.held
            self.in_database += hold.in_database

    @staticmethod
    def _switch(tenant: str | None, scope: Scope | None, latest: list[Error] | None) -> None:
        current.set(tenant)
        current_scope.set(scope)
        refusals.set(latest)


class _Watched(BaseLease):
    watchers: list[Watcher]
    _hold: Hold | None = None

    def lend(self, pooled: Pooled, holder: int, waited: float, now: float) -> Any:
        handle = super().lend(pooled, holder, waited, now)
        self._hold = hold = Hold(None if self.route else self.tenant, self.site.name, holder, now)
        for watcher in self.watchers:
            watcher.took(hold)
        return handle

    async def _acquire(self, holder: int) -> Any:
        started = monotonic()
        try:
            return await super()._acquire(holder)
        finally:
            waited = (self._hold.taken_at if self._hold else monotonic()) - started
            for watcher in self.watchers:
                watcher.waited_for(max(0.0, waited))

    def _give_back(self, slot: Any, token: object, reason: Any) -> None:
        if token is self.token:  # else `_end_handle` has come first
            self._close_account()
        super()._give_back(slot, token, reason)

    def _end_handle(self) -> Any:
        self._close_account()
        return super()._end_handle()

    def _close_account(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            now = monotonic()
            hold.held, hold.in_database = now - hold.taken_at, self.link.in_database(now)
            for watcher in self.watchers:
                watcher.released(hold)


# By whether it is asynchronous, then by whether it is patient.
_PLAIN: list[list[type[BaseLease]]] = [[Lease, PatientLease], [AsyncLease, AsyncPatientLease]]
_WATCHED = [[type(plain.__name__, (_Watched, plain), {}) for plain in pair] for pair in _PLAIN]


def new_lease(asynchronous: bool, *, patient: bool) -> BaseLease:
    scope = current_scope.get()
    if scope is None and not _everywhere:
        return _PLAIN[asynchronous][patient]()
    lease: _Watched = _WATCHED[asynchronous][patient]()
    lease.watchers = [] if scope is None else [scope]
    if _everywhere and not _hidden.get():
        lease.watchers += _everywhere
    return lease

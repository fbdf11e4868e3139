"""A scope is one request or job: its tenant, and the account of the leases that it takes.

The account is kept by a subclass of the lease, so a process that opens no scope pays nothing for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol
from weakref import ref

from forebay._core import Reason
from forebay._errors import Error, Overloaded, refusals
from forebay._observe.ledger import Ledger, Queue
from forebay._observe.sites import Site
from forebay._observe.ticks import Wait
from forebay._pool.lease import AsyncLease, BaseLease, Lease, observers
from forebay._pool.patience import AsyncPatientLease, PatientLease
from forebay._pool.pooled import Pooled
from forebay._pool.waits import end_wait
from forebay._tenancy.context import ScopedName, current

if TYPE_CHECKING:
    from forebay._pool.engine import Engine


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
    def took(self, hold: Hold) -> None: ...
    def released(self, hold: Hold) -> None: ...


current_scope: ContextVar[Scope | None] = ContextVar("forebay.scope", default=None)
_everywhere: list[Watcher] = []
_hidden = ContextVar("forebay.hidden", default=False)


def watch_process(watcher: Watcher) -> None:
    _everywhere.append(watcher)
    observers.add(watcher)


def unwatch_process(watcher: Watcher) -> None:
    _everywhere.remove(watcher)
    observers.discard(watcher)


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide the block's leases from those who watch the process."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


class Scope:
    """Enter it around each step of the work, on any thread, and `end` it after the last.

    Its leases write to it without a lock. Only `open` steers anything, and a set's steps are atomic.
    """

    is_request = False  # somebody waits for its answer, as nobody does for a job's

    def __init__(self) -> None:
        observers.add(Scope)  # for good: an expired name can turn up at any later time
        self.tenant: str | None = None
        self.route: str | None = None  # for a framework's integration to fill in
        self.refusals: list[Error] = []  # the latest, if there was one
        self.leases = 0
        self.waited = self.held = self.in_database = 0.0
        self.tenants: set[str] = set()
        self.open: set[object] = set()  # the tokens of the leases that it holds or waits for
        self.active_at = 0.0  # when the last of them ended
        self.ended = False
        self.longest = -1.0  # of its holds
        self.longest_at: tuple[Ledger, Site] | None = None
        self._name: ScopedName | None = None
        self._current: str | None = None  # kept between steps, as a stream may be inside a `tenant` block

    def __enter__(self) -> None:
        self._outer = current.get(), current_scope.get(), refusals.get()
        current.set(self._current)
        current_scope.set(self)
        refusals.set(self.refusals)

    def __exit__(self, kind: object, *_: object) -> None:
        if current_scope.get() is self:  # else a coroutine is being collected, in some other context
            self._current = current.get()
            tenant, scope, latest = self._outer
            current.set(tenant)
            current_scope.set(scope)
            refusals.set(latest)

    def name(self, tenant: str | None) -> None:
        """Set the tenant, from inside the scope."""
        self.tenant = tenant
        if tenant is not None:
            self._name = ScopedName(tenant)
            self._name.live = tenant
        current.set(self._name)

    def end(self) -> None:
        self.ended = True
        if (lease := self.longest_at) is not None:
            self.longest_at = None
            ledger, site = lease
            served = site.routes.get(self.route) or ledger.served(site, self.route)
            served.requests += self.is_request
            served.leases += self.leases
            served.held += self.held
            served.in_database += self.in_database
            served.waited += self.waited
            if self.longest > served.longest:
                served.longest = self.longest
            if len(self.tenants) > served.tenants:
                served.tenants = len(self.tenants)
        self.refusals.clear()
        if self._name is not None:
            self._name.live = None

    @contextmanager
    def at_gate(self, engine: Engine, gate: Queue) -> Iterator[None]:
        """Around the wait of a request that the gate did not admit at once, and its refusal."""
        ledger, wait = engine.ledger, Wait(None, 0, monotonic(), self.tenant, "gate")
        if not engine.runtime.is_elsewhere():
            engine.start()
        ledger.gates.add(gate)
        ledger.note_depth(gate.waiting + engine.scheduler.queue.size)
        try:
            yield
        except Overloaded:
            wait.refusal = "shed"
            engine.counters.gate_shed += 1
            raise
        finally:
            end_wait(engine, wait, monotonic())


class _Counted(BaseLease):
    """Every checkout of a request comes through here, so it is written for speed."""

    __slots__ = ()

    if TYPE_CHECKING:  # slots of the final classes, since two bases cannot both have some
        scope: Scope
        pooled: Pooled | None  # set while the account is open

    def lend(self, pooled: Pooled, holder: int, waited: float, now: float) -> Any:
        handle = _lend(self, pooled, holder, waited, now)
        self.pooled = pooled  # type: ignore[misc]
        scope = self.scope
        scope.open.add(self.token)
        scope.leases += 1
        pooled.scope = ref(scope)
        if self.route is None and not scope.ended:
            scope.tenants.add(self.tenant)
        return handle

    async def _acquire(self, holder: int) -> Any:
        scope, token, started = self.scope, self.token, monotonic()
        scope.open.add(token)
        try:
            return await super()._acquire(holder)
        finally:
            if self.pooled is None:
                scope.open.discard(token)
            scope.active_at = until = self.pooled.taken_at if self.pooled else monotonic()
            scope.waited += max(0.0, until - started)

    def _give_back(self, slot: Any, token: object, reason: Reason | None) -> None:
        if token is self.token:  # else `_end_handle` has come first
            self._close_account()
        _give_back(self, slot, token, reason)

    def _end_handle(self) -> Any:
        self._close_account()
        return super()._end_handle()

    def _close_account(self) -> None:
        pooled = self.pooled
        if pooled is not None:
            self.pooled = pooled.scope = None  # type: ignore[misc]
            scope = self.scope
            scope.active_at = now = monotonic()
            scope.open.discard(self.token)
            held = now - pooled.taken_at
            scope.held += held
            if held > scope.longest:
                scope.longest, scope.longest_at = held, (self.engine.ledger, self.site)
            if self.link.clocked:
                scope.in_database += self.link.in_database(now)


_lend, _give_back = BaseLease.lend, BaseLease._give_back  # quicker than super()


class _Watched(_Counted):
    watchers: list[Watcher]
    _hold: Hold | None = None

    def lend(self, pooled: Pooled, holder: int, waited: float, now: float) -> Any:
        handle = super().lend(pooled, holder, waited, now)
        self._hold = hold = Hold(None if self.route else self.tenant, self.site.name, holder, now)
        for watcher in self.watchers:
            watcher.took(hold)
        return handle

    def _close_account(self) -> None:
        super()._close_account()
        hold, self._hold = self._hold, None
        if hold is not None:
            now = monotonic()
            hold.held, hold.in_database = now - hold.taken_at, self.link.in_database(now)
            for watcher in self.watchers:
                watcher.released(hold)


# By whether it is asynchronous, then by whether it is patient.
_PLAIN: list[list[type[BaseLease]]] = [[Lease, PatientLease], [AsyncLease, AsyncPatientLease]]
_COUNTED, _WATCHED = (
    [
        [type(plain.__name__, (mixin, plain), {"__slots__": ("scope", "pooled")}) for plain in pair]
        for pair in _PLAIN
    ]
    for mixin in (_Counted, _Watched)
)


def new_lease(asynchronous: bool, *, patient: bool) -> BaseLease:
    scope = current_scope.get()
    if _everywhere and not _hidden.get():
        lease = _WATCHED[asynchronous][patient]()
        lease.watchers, scope = list(_everywhere), scope or Scope()
    elif scope is None:
        return _PLAIN[asynchronous][patient]()
    else:
        lease = _COUNTED[asynchronous][patient]()
    lease.scope, lease.pooled = scope, None
    return lease  # type: ignore[no-any-return]

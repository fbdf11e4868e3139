"""Calls of the user's lookup function: one in flight for each tenant, and few at once."""

from __future__ import annotations

from asyncio import CancelledError
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from forebay._core import Scheduler
from forebay._errors import ConfigError, ConnectTimeout, Overloaded, Unavailable, UnknownTenant
from forebay._observe.stats import duration
from forebay._pool.jobs import own_deadline
from forebay._pool.runtime import Signal
from forebay._pool.threads import bounded
from forebay._tenancy.context import unknown
from forebay._tenancy.targets import TenantRoute

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

_MOST_AT_ONCE = 32


@dataclass(eq=False, slots=True)
class _Flight:
    name: str
    ended: Signal
    waiters: int = 0
    deadline: float = 0.0
    done: bool = False  # with neither a route nor an error, it was abandoned and the waiters ask again
    route: TenantRoute | None = None
    error: BaseException | None = None


class Lookups:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Guarded by the engine's lock:
        self._flights: dict[str, _Flight] = {}
        self._queued: OrderedDict[str, _Flight] = OrderedDict()
        self._running: dict[_Flight, None] = {}

    async def ask(self, name: str, started: float, deadline: float) -> TenantRoute | None:
        """None if the answer went stale on its way."""
        engine = self._engine
        with engine.lock:
            if (route := engine.routes.find(name, monotonic())) is not None:
                return route
            flight = self._flights.get(name) or self._add(name)
            flight.waiters += 1
        try:
            self._launch()
            if not await flight.ended.until(lambda: flight.done, deadline):
                waited = monotonic() - started
                engine.counters.timeouts += 1
                raise ConnectTimeout(f"waited {duration(waited)} for the tenant's lookup", waited=waited)
        finally:
            with engine.lock:
                flight.waiters -= 1
                if not flight.waiters and self._queued.get(name) is flight:
                    self.abandon(name)
        if isinstance(flight.error, UnknownTenant):
            raise unknown(name)
        if isinstance(flight.error, ConfigError):
            raise ConfigError(*flight.error.args)
        if flight.error is not None:
            raise Unavailable(
                f"the tenant's lookup failed with {type(flight.error).__name__}"
            ) from flight.error
        return flight.route

    def abandon(self, name: str) -> None:
        """Under the lock: ignore the answer that is on its way."""
        if (flight := self._flights.pop(name, None)) is not None:
            self._queued.pop(name, None)
            flight.done = True
            flight.ended.fire()

    def abandon_all(self) -> None:
        with self._engine.lock:
            self._running.clear()
            for name in list(self._flights):
                self.abandon(name)

    def expire(self, now: float) -> None:
        """A thread that hangs in a lookup cannot be stopped, but must not block its tenant for ever."""
        with self._engine.lock:
            for flight in [flight for flight in self._running if now > flight.deadline]:
                del self._running[flight]
                if not flight.done:
                    self.abandon(flight.name)
        self._launch()

    def _add(self, name: str) -> _Flight:
        engine = self._engine
        known = name in engine.routes.known
        if not known and len(self._queued) >= max(_MOST_AT_ONCE, engine.config.settings.max_waiting):
            engine.counters.shed += 1
            raise Overloaded(f"{len(self._queued)} tenants are waiting to be looked up")
        self._flights[name] = self._queued[name] = flight = _Flight(name, Signal(engine.runtime))
        if known:  # a tenant's refresh does not wait behind a flood of strangers
            self._queued.move_to_end(name, last=False)
        return flight

    def _launch(self) -> None:
        while True:
            with self._engine.lock:
                if not self._queued or len(self._running) >= _MOST_AT_ONCE:
                    return
                flight = next(iter(self._queued.values()))
                flight.deadline = own_deadline(self._engine)
                self._running[flight] = None
                del self._queued[flight.name]
            self._engine.runtime.spawn(self._fly, flight)

    async def _fly(self, flight: _Flight) -> None:
        engine, source = self._engine, self._engine.config.source
        assert source.lookup is not None
        route, error = None, None
        try:
            lookup = bounded(source.lookup, flight.deadline)
            answer = await engine.runtime.within(engine.runtime.call(lookup, flight.name), flight.deadline)
            if answer is None:
                raise unknown(flight.name)
            route = source.accept(flight.name, answer)
            engine.config.admit(route.endpoint)
        except (Exception, CancelledError) as failure:  # the function may await something that is cancelled
            route, error = None, failure
        finally:
            engine.apply(self._land, flight, route, error)
        self._launch()

    def _land(
        self,
        scheduler: Scheduler,
        flight: _Flight,
        route: TenantRoute | None,
        error: BaseException | None,
        now: float,
    ) -> None:
        self._running.pop(flight, None)
        if scheduler.limits is not self._engine.config.limits:
            scheduler.resize(self._engine.config.limits, now)
        if flight.done:
            return
        routes = self._engine.routes
        if route is not None:
            if routes.note_found(route, now):
                scheduler.expel(flight.name, now)
            flight.route = routes.known[flight.name]
        elif isinstance(error, UnknownTenant):
            if flight.name in routes.known:
                scheduler.expel(flight.name, now)
            routes.note_missing(flight.name, now)
        flight.error = error
        self.abandon(flight.name)

"""A request from its admission to its record, whatever the protocol."""

import json
import logging
import math
import sys
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from time import monotonic
from typing import Any, Generic, TypeVar

from forebay._core import Outcome, Reason, Ticket
from forebay._errors import ConfigError, NoTenant, Overloaded, PoolClosed, Refusal, UnknownTenant
from forebay._observe.log import logger
from forebay._pool.base import BasePool
from forebay._pool.scopes import Scope
from forebay._settings import check_timeout
from forebay._tenancy.context import TenantId, check_name, name_of
from forebay._web.gate import Gate
from forebay._web.sources import Request

App = TypeVar("App")

# Starlette has 40 worker threads. Fewer requests than that may wait for a connection, so that those
# which hold one always find a thread to finish on.
_SPARE_PERMITS = 32
_TENANT_SHARE = 0.8
# Tasks wait without a thread, and the pool needs a queue of its own to serve each endpoint in batches.
_TASKS_PER_CONNECTION = 16
_ONLY_READ = ("GET", "HEAD", "OPTIONS")
_LOOK_EVERY = 0.02  # how often the gate's queue looks for permits that are not in use


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One finished request. Times are in seconds, and the last three are sums over its leases."""

    method: str
    path: str
    route: str | None  # the pattern that matched, if the framework tells
    status: int | None  # None if no response began
    tenant: str | None
    tenants: frozenset[str]  # those whose connections it held
    leases: int
    queued: float  # at the gate
    waited: float
    held: float
    in_database: float


class Answer:
    """A response of the middleware's own. It says no more than its status."""

    def __init__(self, status: int) -> None:
        self.status, self.phrase = status, HTTPStatus(status).phrase
        self.body = json.dumps({"detail": self.phrase}).encode()
        self.headers = [
            ("content-type", "application/json"),
            ("content-length", str(len(self.body))),
            ("cache-control", "no-store"),
            *([("retry-after", "1")] if status == 503 else []),
        ]


def refusal_for(error: BaseException, *, nameless: bool = False) -> Answer | None:
    """The response to an error of the pool's, also one that a group holds or a library has wrapped."""
    if isinstance(error, BaseExceptionGroup):
        answers = [refusal_for(member, nameless=nameless) for member in error.exceptions]
        return answers[0] if all(answers) else None
    refusal = error if isinstance(error, Refusal) else error.__cause__
    if isinstance(refusal, NoTenant):  # if the request named one, the application has lost it
        return Answer(400) if nameless else None
    if isinstance(refusal, Refusal):
        return Answer(404 if isinstance(refusal, UnknownTenant) else 503)
    return None


class Middleware(Generic[App]):
    def __init__(
        self,
        app: App,
        *,
        pool: BasePool,
        tenant: Callable[[Request], TenantId | Awaitable[TenantId | None] | None] | None,
        concurrency: int | None = None,
        max_per_tenant: int | None = None,
        max_waiting: int | None = None,
        max_wait: float | None = None,
        ready_path: str | None = None,
        on_request: Callable[[RequestRecord], object] | None = None,
    ) -> None:
        if not isinstance(pool, BasePool):
            raise ConfigError(f"pool= takes a forebay.Pool or AsyncPool, not a {type(pool).__name__}")
        if tenant is not None and not callable(tenant):
            raise ConfigError('tenant= takes a source such as from_header("x-tenant"), a function, or None')
        self.app = app
        self._pool, self._source = pool, tenant or (lambda _: None)
        self._ready_path, self._on_request = ready_path, on_request
        self._stopping = False
        self._has_tenants = tenant is not None
        self._concurrency = _count("concurrency", concurrency, least=1)
        self._max_per_tenant = _count("max_per_tenant", max_per_tenant, least=1)
        self._max_waiting = _count("max_waiting", max_waiting, least=0)
        self._max_wait = None if max_wait is None else check_timeout(max_wait, "max_wait")
        self._reclaims = concurrency is None and max_per_tenant is None
        self._admitted: set[Exchange] = set()
        self._looked_at = 0.0
        self._gate = Gate(*self._fit_to_pool())

    def _fit_to_pool(self) -> tuple[int, int, int, float]:
        """The gate's limits: those that were given, and the rest from the pool's settings as they are now."""
        self._settings = settings = self._pool.settings
        surely_lent = min(settings.max_connections - settings.central_connections, *settings.tenant_caps())
        permits = self._concurrency or int(surely_lent) + _SPARE_PERMITS
        share = math.ceil(permits * _TENANT_SHARE)
        if self._pool._asynchronous and self._concurrency is None:
            permits = max(permits, settings.max_connections * _TASKS_PER_CONNECTION)
            share = max(share, int(min(surely_lent * _TASKS_PER_CONNECTION, permits * _TENANT_SHARE)))
        self._permits = permits
        return (
            permits,
            min(permits, self._max_per_tenant or (share if self._has_tenants else permits)),
            settings.max_waiting if self._max_waiting is None else self._max_waiting,
            settings.acquire_timeout if self._max_wait is None else self._max_wait,
        )

    def _follow_resize(self) -> None:
        if self._pool.settings is not self._settings:
            self._gate.resize(*self._fit_to_pool())

    @property
    def ready(self) -> bool:
        """Load and tenants' outages do not count: they would take every replica out at once."""
        return not (self._stopping or self._pool.closed)

    def _reclaim_after(self) -> float:
        """How long a request may keep its permit while it neither holds nor waits for a connection."""
        return _LOOK_EVERY

    def _reclaim(self, now: float) -> None:
        """Requests that wait on other services cost the pool nothing, so they must not keep others out."""
        if now - self._looked_at < _LOOK_EVERY / 2:
            return
        self._looked_at = now
        if self._pool._running().scheduler.queue.size < self._permits:
            since = now - self._reclaim_after()
            for exchange in self._admitted.copy():
                if not exchange.open and exchange.active_at <= since:
                    exchange.leave_gate()

    def _readiness(self, request: Request) -> Answer | None:
        return Answer(200 if self.ready else 503) if request.path == self._ready_path else None

    async def _hang_up(self) -> None:
        """Close each connection as it comes free. The pool stays usable, as tests start an app many times."""
        self._stopping = True
        engine = self._pool._running()
        if engine.scheduler.slots:
            engine.start()
            engine.retire(lambda _: True, Reason.SHUTDOWN)
            deadline = monotonic() + self._pool.settings.acquire_timeout
            await engine.changed.until(lambda: not engine.scheduler.slots, deadline)


class Exchange(Scope):
    """One request."""

    is_request = True

    def __init__(self, middleware: Middleware[Any], request: Request) -> None:
        super().__init__()
        self.request = request
        self.status: int | None = None
        # A write is carried out even if its sender has not stayed for the answer.
        self.may_be_dropped = request.method in _ONLY_READ
        self._middleware, self._gate = middleware, middleware._gate
        self._ticket: Ticket | None = None
        self._queued = 0.0

    def identify(self, tenant: object) -> None:
        if not self._middleware.ready:
            raise PoolClosed("the server is shutting down")
        if tenant is not None:
            check_name(name := name_of(tenant))
            self.name(name)

    async def admit(self, wake: Callable[[], object], wait: Callable[[float], Awaitable[object]]) -> None:
        self._middleware._follow_resize()
        self._ticket = ticket = self._gate.ask(self.tenant, wake)
        try:
            if ticket.outcome is not Outcome.GRANTED:
                with self.at_gate(self._middleware._pool._running(), self._gate):
                    if ticket.outcome is None:
                        await self._wait(ticket, wait)
                        self._queued += monotonic() - ticket.arrived_at
                        if self.is_unwanted():
                            raise Overloaded("the client left while its request waited")
                    self._gate.check(ticket)
            if self._ticket is ticket:
                self.active_at = monotonic()
                self._middleware._admitted.add(self)
        except BaseException:
            self.leave_gate()
            raise

    async def _wait(self, ticket: Ticket, wait: Callable[[float], Awaitable[object]]) -> None:
        middleware, deadline = self._middleware, ticket.arrived_at + self._gate.max_wait
        while ticket.outcome is None and (now := monotonic()) < deadline and not self.is_unwanted():
            # The longer the queue, the less often each of its members looks.
            pause = _LOOK_EVERY * (1 + self._gate.waiting // _SPARE_PERMITS)
            await wait(min(deadline - now, pause if middleware._reclaims else math.inf))
            middleware._follow_resize()
            # Waking late means that the process is busy, and more requests would only slow it.
            if middleware._reclaims and ticket.outcome is None and monotonic() - now < pause + _LOOK_EVERY:
                middleware._reclaim(monotonic())

    def is_unwanted(self) -> bool:
        return self.may_be_dropped and self.client_has_left()

    @abstractmethod
    def client_has_left(self) -> bool: ...

    def leave_gate(self) -> None:
        ticket, self._ticket = self._ticket, None
        self._middleware._admitted.discard(self)
        if ticket is not None:
            self._gate.leave(ticket)

    def answer_to(self, error: BaseException) -> Answer | None:
        return refusal_for(error, nameless=self.tenant is None)

    def answer_instead_of(self, status: int) -> Answer | None:
        """A 500 that follows an error of the pool's reports it, unless another error is being handled."""
        if status != 500 or not self.refusals:
            return None
        return self.answer_to(sys.exception() or self.refusals[0])

    def finish(self) -> None:
        if self.ended:
            return
        self.leave_gate()
        if self.status == 503 and self.refusals:
            log = self._middleware._pool._running().log
            log.write("refused requests", logging.WARNING, "answered 503: %s", str(self.refusals[0]))
        self.end()
        on_request = self._middleware._on_request
        if on_request is None and not logger.isEnabledFor(logging.DEBUG):
            return
        record = RequestRecord(
            self.request.method, self.request.path, self.route, self.status, self.tenant,
            frozenset(self.tenants), self.leases, self._queued, self.waited, self.held, self.in_database,
        )  # fmt: skip
        logger.debug("%r", record)
        if on_request is not None:
            try:
                on_request(record)
            except Exception:
                logger.exception("on_request failed")


def _count(name: str, value: int | None, *, least: int) -> int | None:
    if value is not None and (type(value) is not int or value < least):
        raise ConfigError(f"{name} is {value!r}; set it to a whole number of at least {least}")
    return value

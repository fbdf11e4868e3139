"""Connects, vets and closes. They belong to the pool, so no caller's cancellation can cut one short."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, cast

from forebay._core import Failure, Reason, Scheduler, Slot, State
from forebay._drivers import adapter
from forebay._drivers.link import Fault, Link
from forebay._errors import ConfigError, ConnectionReleased, Unavailable
from forebay._observe.ledger import Failing, taps
from forebay._observe.report import TOP, Outage, Usage
from forebay._observe.ticks import tenant_of
from forebay._pool import errands, explain, sqlite_files, survey
from forebay._pool.pooled import Pooled
from forebay._pool.reporting import place_of
from forebay._pool.threads import bounded
from forebay._tenancy.targets import UNBOUND, TenantRoute

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

_SHORTEST_CONNECT_TIMEOUT = 2.0  # a connect outlives an impatient caller, and serves the next
_VET_TIMEOUT = 1.0


class PasswordProviderFailed(Unavailable):
    """The cause is the provider's error, which says nothing about the server."""


def own_deadline(engine: Engine) -> float:
    return monotonic() + max(_SHORTEST_CONNECT_TIMEOUT, engine.config.settings.acquire_timeout)


def describe(route: TenantRoute) -> str:
    return (
        "the central database"
        if route.central
        else f"tenant {route.tenant!r}"
        if route.tenant
        else "the database"
    )


async def run(engine: Engine, slot: Slot) -> None:
    if engine.pid != os.getpid():  # the socket is the parent's
        return
    with engine.lock:
        due, slot.job_due, state = slot.job_due, False, slot.state
    if not due:
        return
    try:
        await {State.OPENING: _open, State.VETTING: _vet, State.CLOSING: _close}[state](engine, slot)
    finally:
        try:
            if taps and engine.ended:  # whoever closed the pool may stop the exporters next
                engine.ledger.flush()
        finally:
            engine.changed.fire()


def reclaim(engine: Engine, slot: Slot, token: object) -> None:
    """Take back a slot whose handle was collected before its lease had ended."""
    pooled: Pooled | None = slot.payload
    if pooled is None or slot.holder is not token:
        return
    site, pooled.site = pooled.site, None
    engine.counters.abandoned += 1
    if site is not None:
        engine.ledger.tick.sightings.append(Usage(site.name, abandoned=1))
    engine.log.write(
        "abandoned leases",
        logging.WARNING,
        "a connection taken at %s was abandoned without being released; it is closed and its slot reclaimed",
        site.name if site else "an unknown line",
    )
    engine.apply(lambda scheduler, now: scheduler.release(slot, token, now, Reason.ABANDONED))


def revoke(engine: Engine, slot: Slot, reason: Reason) -> None:
    """End a lease from outside. The link's `revoked` must be set."""
    pooled: Pooled = slot.payload
    if pooled.link.work_lost is None:
        pooled.link.work_lost = bool(pooled.link.running) or pooled.link.in_transaction()
    holder, pooled.site = slot.holder, None
    if holder is not None:
        engine.apply(lambda scheduler, now: scheduler.release(slot, holder, now, reason))


def take_over(engine: Engine, slots: list[Slot]) -> None:
    """Close, on this event loop, whatever the last one left behind."""

    def restart(scheduler: Scheduler, now: float) -> None:
        for holder in list(scheduler.queue.tickets):
            scheduler.finish(holder, now)
        for slot in slots:
            if slot.state is State.OPENING and not slot.job_due:
                scheduler.open_failed(slot, Failure.BUSY, ConnectionAbortedError("its event loop ended"), now)
            elif slot.state is State.VETTING:
                slot.job_due = False
                scheduler.vetted(slot, None, now)
            elif slot.state in (State.OPENING, State.CLOSING):
                slot.job_due = True
                scheduler.jobs.append(slot)
        scheduler.retire(lambda slot: slot in slots, Reason.RETIRED, now)

    engine.apply(restart)
    for slot in slots:
        if slot.state is State.LENT:
            slot.payload.link.revoked = partial(ConnectionReleased, "this connection's event loop has ended")
            revoke(engine, slot, Reason.RETIRED)


async def _open(engine: Engine, slot: Slot) -> None:
    route = cast(TenantRoute, slot.endpoint.route)
    links: list[Link] = []
    deadline = own_deadline(engine)
    try:
        if route.endpoint.login.family == "sqlite":
            await sqlite_files.claim(engine, slot, route.endpoint.database or "")
        pooled = await engine.runtime.within(_connect(engine, route, deadline, links), deadline)
        if slot.state is not State.OPENING:
            raise ConnectionAbortedError("the pool has moved to another event loop")
    except BaseException as error:
        try:
            for link in links:
                link.fault = Fault.INTERRUPTED if isinstance(error, TimeoutError) else link.fault
                await link.close()
        finally:
            sqlite_files.note_closed(slot)
            _note_failure(engine, slot, route, error, connected=bool(links))
        if not isinstance(error, Exception):
            raise
        return
    pooled.link.on_abandoned = lambda token: engine.defer(partial(reclaim, engine, slot, token))

    def opened(scheduler: Scheduler, now: float) -> tuple[float, int, float]:
        took = now - slot.since
        engine.counters.connects += 1
        engine.ledger.tick.connects.append(took)
        if engine.ledger.is_growing(now):
            engine.ledger.grew_at = now
        failing = engine.ledger.failing
        for endpoint, entry in list(failing.items()):
            if endpoint == route.endpoint or entry.server == route.server:
                del failing[endpoint]
        scheduler.opened(slot, pooled, now)
        sqlite_files.note_open(slot)
        cap = min(scheduler.queue.tenant_cap, scheduler.limits.budget)
        return took * 1000, scheduler.registry.live_tenants, cap

    message = "cold connect for %s took %.1f ms (live tenants: %d, cap per tenant: %d)"
    engine.log.write("cold connects", logging.INFO, message, describe(route), *engine.apply(opened))


async def _connect(engine: Engine, route: TenantRoute, deadline: float, links: list[Link]) -> Pooled:
    """Leaves the link in `links` as soon as there is one, for the caller to close if a later step fails."""
    config, io, address = engine.config, engine.runtime, route.endpoint
    link_type = adapter(address.login.driver, config.asynchronous)
    source = address.login.password
    create = route.central or not config.source.has_tenants

    password = await _ask(engine, source, deadline) if callable(source) else source and str(source)
    while True:
        try:
            link = await link_type.open(io, address, password, config.options, deadline, create=create)
            break
        except Exception as error:
            if not callable(source) or link_type.failure_of(error) is not Failure.REFUSED:
                raise
            # The password may have been rotated since the provider answered. It gets one more chance.
            stale, password, source = password, await _ask(engine, source, deadline), None
            if password == stale:
                raise
    links.append(link)
    await link.greet(deadline)
    if survey.claim(engine, address, survey.OFTEN, monotonic()):
        await survey.ask(engine, link, address, deadline)
    pooled = Pooled(link)
    if config.on_connect is not None:
        pooled.timeouts = config.timeouts[False]
        await link.bind(UNBOUND, pooled.timeouts, deadline, reset=False)
        if await link.run_hook(config.on_connect, first=True):
            pooled.hook = config.on_connect
    pooled.note_answer()
    return pooled


async def _ask(engine: Engine, provider: Callable[[], object], deadline: float) -> str:
    """In a job of its own: a thread that hangs in the provider cannot be stopped, yet must free its slot."""
    io, answers = engine.runtime, list[object]()
    answered = io.waker()

    async def ask() -> None:
        try:
            answers.append(await io.within(io.call(bounded(provider, deadline)), deadline))
        except Exception as error:
            answers.append(error)
        io.wake(answered)

    io.spawn(ask)
    # Ends before the connect's own deadline does, or the server would get the blame.
    await io.wait(answered, max(0.0, deadline - monotonic()) * 0.9)
    answer = answers[0] if answers else TimeoutError("it did not answer in time")
    if isinstance(answer, str):
        return answer
    if not isinstance(answer, Exception):
        answer = ConfigError(f"password= must return a str, not {type(answer).__name__}")
    raise PasswordProviderFailed(f"the password provider failed with {type(answer).__name__}") from answer


def _note_failure(
    engine: Engine, slot: Slot, route: TenantRoute, error: BaseException, *, connected: bool
) -> None:
    if not isinstance(error, Exception):
        failure = Failure.BUSY
    elif isinstance(error, Unavailable):
        failure = Failure.REFUSED
    elif isinstance(error, TimeoutError):
        failure = Failure.SILENT
    else:
        try:
            failure = adapter(route.endpoint.login.driver, engine.config.asynchronous).failure_of(error)
        except Exception:
            failure = Failure.REFUSED
        if connected and failure is not Failure.SERVER_DOWN:
            failure = Failure.REFUSED
        elif failure is Failure.UNKNOWN and route.vouched:
            failure = Failure.REFUSED  # the missing database is not one tenant's

    def failed(scheduler: Scheduler, now: float) -> None:
        engine.counters.connect_failures += 1
        if isinstance(error, Exception):
            _note_outage(engine, route, failure, error, slot.since, now)
        if slot.state is State.OPENING:
            scheduler.open_failed(slot, failure, error, now)

    engine.apply(failed)
    if failure is not Failure.UNKNOWN and isinstance(error, Exception):
        engine.log.write(
            "failed connects", logging.WARNING, "cannot connect for %s: %r", describe(route), error
        )


def _note_outage(
    engine: Engine, route: TenantRoute, failure: Failure, error: Exception, began: float, now: float
) -> None:
    """Under the lock."""
    failing = engine.ledger.failing
    if failure in (Failure.BUSY, Failure.SERVER_FULL):
        engine.counters.server_refusals += 1
    elif failure is not Failure.UNKNOWN:
        earlier = failing.pop(route.endpoint, None)
        failures = earlier.outage.failures + 1 if earlier else 1
        outage = Outage(place_of(route.endpoint), tenant_of(route), explain.why(failure, error), failures)
        server = route.server if failure is Failure.SERVER_DOWN else None
        failing[route.endpoint] = Failing(outage, server, earlier.since if earlier else began, now)
        if len(failing) > TOP:
            del failing[next(iter(failing))]


async def _vet(engine: Engine, slot: Slot) -> None:
    assert slot.vets is not None
    link: Link = slot.payload.link
    exists = None
    try:
        address = cast(TenantRoute, slot.vets.route).endpoint
        exists = await link.finds(address, monotonic() + _VET_TIMEOUT)
    except Exception as error:
        link.fault = Fault.SILENT if isinstance(error, TimeoutError) else link.fault
    finally:
        if slot.state is State.VETTING:
            engine.apply(Scheduler.vetted, slot, exists)


async def _close(engine: Engine, slot: Slot) -> None:
    reason, route = slot.reason, cast(TenantRoute, slot.payload.route or slot.endpoint.route)
    assert reason is not None
    evicted = reason in (Reason.EVICTED, Reason.YIELDED)
    link: Link = slot.payload.link
    link.on_abandoned = lambda token: None

    def closed(scheduler: Scheduler, now: float) -> None:
        if slot.state is State.CLOSING:
            engine.counters.evictions += evicted
            if reason is not Reason.IDLE:
                engine.ledger.replaced_at = now
            engine.counters.discarded += reason in (Reason.BROKEN, Reason.LIFETIME)
            scheduler.closed(slot, now)

    errands.offer(engine, slot)
    try:
        await link.close()
    finally:
        sqlite_files.note_closed(slot)
        engine.apply(closed)
    if reason not in (Reason.IDLE, Reason.SHUTDOWN):  # a sweep logs one line for all that it closes
        kind = "evictions" if evicted else "closed connections"
        engine.log.write(kind, logging.INFO, "closed a connection of %s: %s", describe(route), reason.value)

"""The way to a connection when none is ready: find the route, wait for a slot, check it and bind it."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, cast

from forebay._core import Outcome, Reason, Scheduler, Slot, State, Ticket
from forebay._drivers.link import BindingRefused, Fault, MissingBinding
from forebay._errors import AcquireTimeout, ConfigError, ConnectTimeout, Overloaded, PoolClosed, Unavailable
from forebay._observe.stats import duration
from forebay._pool import explain
from forebay._pool.pooled import Pooled
from forebay._settings import refuse_unknown
from forebay._tenancy.context import name_of, unknown
from forebay._tenancy.targets import TenantRoute

if TYPE_CHECKING:
    from forebay._pool.lease import BaseLease

_LONGEST_PING = 1.0
_USUAL_WAKING = 0.05
# A slot granted at the last moment gets this long for its round trip, or overload would close sound sockets.
_SHORTEST_ROUND_TRIP = 0.2


async def acquire(lease: BaseLease, holder: int) -> None:
    engine = lease.engine
    started = monotonic()
    deadline = started + (engine.config.settings.acquire_timeout if lease.timeout is None else lease.timeout)
    if lease.route is None and type(lease.tenant) is not str:
        lease.tenant = name_of(lease.tenant)
    engine.start()
    again = False
    while True:
        slot = lease.slot or await _wait_for_slot(lease, holder, started, deadline, again)
        pooled: Pooled = slot.payload
        now = monotonic()
        # A short delay in waking up is no cause for a check, which under load would only add to it.
        needs_ping = pooled.needs_ping(slot.since if now - slot.since < _USUAL_WAKING else now)
        if pooled.ready_for is slot.flow and not needs_ping:
            break
        failure = await _prepare(lease, slot, pooled, deadline, needs_ping)
        now = monotonic()
        if failure is None:
            break
        lease.slot, again = None, True
        engine.apply(withdraw, lease.token)
        if now >= deadline:
            engine.counters.timeouts += 1
            waited = now - started
            message = f"waited {duration(waited)} for a connection: each one offered failed its check"
            raise ConnectTimeout(message, waited=waited) from failure
    lease.lend(pooled, holder, now - started, now)


def withdraw(scheduler: Scheduler, token: object, now: float) -> None:
    """Give up the token's ticket, and any slot that it holds. Safe to repeat."""
    scheduler.finish(token, now)
    for slot in [slot for slot in scheduler.slots if slot.holder is token]:
        slot.payload.site = None
        scheduler.release(slot, token, now, Reason.BROKEN if slot.payload.link.fault else None)


async def _wait_for_slot(lease: BaseLease, holder: int, started: float, deadline: float, again: bool) -> Slot:
    engine, runtime = lease.engine, lease.engine.runtime
    route = lease.route
    while True:
        ticket = engine.apply(_enqueue, lease, route, deadline - started, again)
        route = lease.route
        if ticket is None:
            if _is_drained(lease):
                await _wait_for_drain(lease, started, deadline)
            else:
                route = await engine.lookups.ask(lease.tenant, started, deadline)
            continue
        if ticket.outcome is None:
            await runtime.wait(ticket.waker, max(0.0, deadline - monotonic()))
            if ticket.outcome is None and (
                timeout := engine.apply(_expire, lease, holder, ticket, started, deadline)
            ):
                raise timeout
        outcome = ticket.outcome
        if outcome is Outcome.GRANTED:
            assert ticket.slot is not None
            lease.slot = ticket.slot
            return ticket.slot
        if outcome is Outcome.SHED:
            engine.counters.shed += 1
            raise Overloaded(
                f"the queue for a connection is full (max_waiting={engine.config.settings.max_waiting}), "
                "and this request's backlog is the longest"
            )
        if outcome is Outcome.UNREACHABLE:
            if isinstance(ticket.cause, ConfigError):
                raise ConfigError(*ticket.cause.args)
            raise explain.unavailable(ticket.failure, ticket.cause)
        if outcome is Outcome.UNKNOWN:
            raise _note_unknown(lease) from ticket.cause
        again = True


def _enqueue(
    scheduler: Scheduler, lease: BaseLease, route: TenantRoute | None, timeout: float, again: bool, now: float
) -> Ticket | None:
    """None if the tenant is drained, or must be looked up."""
    engine = lease.engine
    if engine.closed:
        raise PoolClosed("the pool is closed")
    lane = scheduler.lanes.get(lease.lane)
    if lane is None:
        refuse_unknown([str(lease.lane)], [name for name in scheduler.lanes if name], "lane")
        raise ConfigError("a lane is named by a str")
    if engine.drains and _is_drained(lease):
        return None
    if lease.route is None and (route is None or engine.routes.known.get(lease.tenant) is not route):
        route = engine.routes.find(lease.tenant, now)
    if route is None:
        return None
    ticket = Ticket(route, lane, lease.token, now, timeout)
    scheduler.enqueue(ticket, now, first=again)
    if ticket.outcome is None:
        ticket.waker = engine.runtime.waker()
    return ticket


def _expire(
    scheduler: Scheduler,
    lease: BaseLease,
    holder: int,
    ticket: Ticket,
    started: float,
    deadline: float,
    now: float,
) -> AcquireTimeout | None:
    """End a wait that has had no outcome. None if it got one at the last moment, or should go on."""
    if ticket.outcome is not None:
        return None
    error = None
    if now >= deadline and ticket.flow is not None:
        lease.engine.counters.timeouts += 1
        error = explain.timeout(scheduler, ticket, holder, now - started, now)
    scheduler.finish(ticket.holder, now)
    return error


def _is_drained(lease: BaseLease) -> bool:
    return (
        lease.route.tenant if lease.route else lease.tenant
    ) in lease.engine.drains and not lease.bypasses_drain


async def _wait_for_drain(lease: BaseLease, started: float, deadline: float) -> None:
    engine = lease.engine
    if not await engine.resumed.until(lambda: engine.closed or not _is_drained(lease), deadline):
        waited = monotonic() - started
        raise ConnectTimeout(
            f"waited {duration(waited)} for a connection: the tenant is drained", waited=waited
        )


def _note_unknown(lease: BaseLease) -> Exception:
    with lease.engine.lock:
        lease.engine.routes.note_missing(lease.tenant, monotonic())
    return unknown(lease.tenant)


async def _prepare(
    lease: BaseLease, slot: Slot, pooled: Pooled, deadline: float, needs_ping: bool
) -> Exception | None:
    """Check and bind. Returns the failure if another connection may do better, and raises if none will."""
    engine, link, flow = lease.engine, pooled.link, slot.flow
    assert flow is not None
    route, timeouts = cast(TenantRoute, flow.route), engine.config.timeouts[flow.lane.background]
    now, was_new = monotonic(), pooled.pristine
    # A later schema would stand in for the tenant's if that were dropped, so such a binding is never trusted.
    trusted = len(route.binding.schemas) < 2
    if link.tied and (pooled.route is None or pooled.route.tenant != route.tenant):
        link.fault = Fault.WORN
        return ConnectionAbortedError("the connection cannot serve another tenant")
    try:
        if needs_ping:
            await link.ping(now + max(_SHORTEST_ROUND_TRIP, min(_LONGEST_PING, (deadline - now) / 2)))
            pooled.note_answer()
        deadline = max(deadline, monotonic() + _SHORTEST_ROUND_TRIP)
        if not pooled.is_bound_to(route, timeouts):
            await pooled.bind(route, timeouts, deadline)
        elif not trusted:
            await link.bind_only(route.binding, deadline)
    except MissingBinding as missing:
        pooled.route = None
        if lease.route is not None:
            raise Unavailable("the pool's schema or role does not exist") from missing.__cause__
        raise _note_unknown(lease) from missing.__cause__
    except BindingRefused as refused:
        message = "the server refused the pool's schema=, role= or settings="
        raise Unavailable(f"{message} ({type(refused.__cause__).__name__})") from refused.__cause__
    except TimeoutError as error:
        link.fault = Fault.SILENT
        server = slot.endpoint.server

        def is_suspect(other: Slot) -> bool:
            suspect = other.state is State.IDLE and other.endpoint.server is server
            if suspect and (suspect := other.payload.link.quiet_since <= now):
                other.payload.link.fault = Fault.SILENT
            return suspect

        engine.retire(is_suspect, Reason.BROKEN)
        return error
    except Exception as error:
        link.fault = Fault.WORN
        if was_new and link.looks_alive():
            raise explain.unavailable(None, error) from error
        return error
    except BaseException:
        link.fault = Fault.INTERRUPTED
        raise
    pooled.route, pooled.ready_for = route, flow if trusted else None
    return None

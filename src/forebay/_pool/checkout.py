"""The way to a connection when none is ready: find the route, wait for a slot, check it and bind it."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, cast

from forebay._core import Outcome, Reason, Scheduler, Slot, State, Ticket
from forebay._core.supply import lacking
from forebay._drivers.link import BindingRefused, Fault, MissingBinding
from forebay._errors import AcquireTimeout, ConfigError, ConnectTimeout, Overloaded, PoolClosed, Unavailable
from forebay._observe.sites import Site
from forebay._observe.stats import duration
from forebay._observe.ticks import NOT_QUEUEING, NOTICEABLE, Wait
from forebay._pool import explain, survey, watch
from forebay._pool.pooled import Pooled
from forebay._settings import refuse_unknown
from forebay._tenancy.context import name_of, unknown
from forebay._tenancy.targets import TenantRoute
from forebay._tenancy.urls import Address

if TYPE_CHECKING:
    from forebay._pool.engine import Engine
    from forebay._pool.lease import BaseLease

_LONGEST_PING = 1.0
_USUAL_WAKING = 0.05
# A slot granted at the last moment gets this long for its round trip, or overload would close sound sockets.
_SHORTEST_ROUND_TRIP = 0.2
_NESTING_SAMPLE = 16  # of a site's long waits, one in so many looks for a lease that its caller holds


async def acquire(lease: BaseLease, holder: int) -> None:
    engine = lease.engine
    if lease.route is None and type(lease.tenant) is not str:
        lease.tenant = name_of(lease.tenant)
    wait = Wait(lease.site, holder, monotonic())
    try:
        pooled, now = await _obtain(lease, wait)
    except (AcquireTimeout, Overloaded, Unavailable) as error:
        wait.refusal = "timeout" if isinstance(error, AcquireTimeout) else "unavailable"
        if isinstance(error, Overloaded):
            wait.refusal = "shed"
        end_wait(engine, wait, monotonic())
        raise
    except BaseException:
        if wait.cause not in NOT_QUEUEING:  # the caller's own timeout may be shorter than ours
            end_wait(engine, wait, monotonic())
        raise
    finally:
        engine.ledger.waiting.pop(wait, None)
    end_wait(engine, wait, now)
    lease.lend(pooled, holder, wait.seconds, now)


def end_wait(engine: Engine, wait: Wait, now: float) -> None:
    wait.seconds, ledger = now - wait.started, engine.ledger
    if now >= ledger.cut_at and not engine.lock._is_owned():
        with engine.lock:
            ledger.cut(now)
    if (site := wait.site) and wait.cause not in NOT_QUEUEING and wait.delayed:
        if site.nests or wait.refusal == "timeout" or not site.waits % _NESTING_SAMPLE:
            wait.outer = _held_by(engine, wait)
            site.nests = site.nests or wait.outer is not None
        site.waits += 1
    ledger.end_wait(wait)
    if now >= ledger.look_at and (wait.refusal or ledger.tick.strained):
        watch.look_soon(engine, now)


def _held_by(engine: Engine, wait: Wait) -> Site | None:
    """The site of a lease that the waiter holds, out of the same part of the budget."""
    central = wait.cause == "central_connections"
    for slot in list(engine.scheduler.slots):
        pooled: Pooled | None = slot.payload
        if pooled and pooled.holder == wait.owner and pooled.site and slot.endpoint.server.central == central:
            return pooled.site
    return None


async def _obtain(lease: BaseLease, wait: Wait) -> tuple[Pooled, float]:
    engine, started = lease.engine, wait.started
    deadline = started + (engine.config.settings.acquire_timeout if lease.timeout is None else lease.timeout)
    engine.start()
    again = False
    while True:
        slot = lease.slot or await _wait_for_slot(lease, wait, deadline, again)
        pooled: Pooled = slot.payload
        now = monotonic()
        # A short delay in waking up is no cause for a check, which under load would only add to it.
        needs_ping = pooled.needs_ping(slot.since if now - slot.since < _USUAL_WAKING else now)
        queued = now - started >= NOTICEABLE and wait.cause not in NOT_QUEUEING
        if queued and not lacking(slot.endpoint) and wait.cause != "lanes":
            queued = (
                wait.cause == "max_per_tenant" and slot.endpoint.open >= engine.scheduler.queue.tenant_cap
            )
            wait.cause = wait.cause if queued else "connect"  # the pool was still growing
        surveys = (
            (queued or needs_ping)
            and deadline - now >= 2 * _LONGEST_PING
            and survey.claim(engine, _address(slot), survey.OFTEN if queued else survey.SELDOM, now)
        )
        if pooled.ready_for is slot.flow and not (needs_ping or surveys):
            return pooled, now
        failure = await _prepare(lease, slot, pooled, deadline, needs_ping, surveys)
        now = monotonic()
        if failure is None:
            return pooled, now
        lease.slot, again = None, True
        engine.apply(withdraw, lease.token)
        if now >= deadline:
            engine.counters.timeouts += 1
            waited, wait.cause = now - started, "connect"
            message = f"waited {duration(waited)} for a connection: each one offered failed its check"
            raise ConnectTimeout(message, waited=waited) from failure


def _address(slot: Slot) -> Address:
    return cast(TenantRoute, slot.endpoint.route).endpoint


def withdraw(scheduler: Scheduler, token: object, now: float) -> None:
    """Give up the token's ticket, and any slot that it holds. Safe to repeat."""
    scheduler.finish(token, now)
    for slot in [slot for slot in scheduler.slots if slot.holder is token]:
        slot.payload.site = None
        scheduler.release(slot, token, now, Reason.BROKEN if slot.payload.link.fault else None)


async def _wait_for_slot(lease: BaseLease, wait: Wait, deadline: float, again: bool) -> Slot:
    engine, runtime = lease.engine, lease.engine.runtime
    route, holder, started = lease.route, wait.owner, wait.started
    while True:
        ticket = engine.apply(_enqueue, lease, wait, route, deadline - started, again)
        route = lease.route
        if ticket is None:
            if _is_drained(lease):
                wait.cause = "drain"
                await _wait_for_drain(lease, started, deadline)
            else:
                wait.cause = "lookup"
                route = await engine.lookups.ask(lease.tenant, started, deadline)
            continue
        if ticket.outcome is None:
            await runtime.wait(ticket.waker, max(0.0, deadline - monotonic()))
            if ticket.outcome is None and (
                timeout := engine.apply(_expire, lease, holder, ticket, started, deadline)
            ):
                if isinstance(timeout, ConnectTimeout):
                    wait.cause = "outage" if timeout.__cause__ else "connect"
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
            wait.cause = "outage"
            raise explain.unavailable(ticket.failure, ticket.cause)
        if outcome is Outcome.UNKNOWN:
            raise _note_unknown(lease) from ticket.cause
        again = True


def _enqueue(
    scheduler: Scheduler,
    lease: BaseLease,
    wait: Wait,
    route: TenantRoute | None,
    timeout: float,
    again: bool,
    now: float,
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
        engine.ledger.waiting[wait] = None
        engine.ledger.note_depth(scheduler.queue.size)
    if ticket.outcome is not Outcome.GRANTED:
        wait.cause = explain.obstacle(scheduler, ticket, now)
        wait.tenant = None if lease.route else lease.tenant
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
        shortage = lease.engine.seat.shortage(scheduler) if lease.engine.seat else None
        error = explain.timeout(scheduler, ticket, holder, now - started, shortage, now)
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
    lease: BaseLease, slot: Slot, pooled: Pooled, deadline: float, needs_ping: bool, surveys: bool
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
        if surveys:
            await survey.ask(engine, link, route.endpoint, monotonic() + _LONGEST_PING)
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

"""The way to a connection when none is ready: find the route, wait for a slot, check it and bind it."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, cast

from forebay._core import Outcome, Reason, Scheduler, Slot, State, Ticket
from forebay._drivers.link import BindingRefused, Fault, MissingBinding
from forebay._errors import AcquireTimeout, ConfigError, ConnectTimeout, Overloaded, PoolClosed, Unavailable
from forebay._observe.stats import duration
from forebay._observe.ticks import NOT_QUEUEING, NOTICEABLE, Wait
from forebay._pool import explain, survey, waits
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
_GRANTED = Outcome.GRANTED


async def acquire(lease: BaseLease, holder: int) -> None:
    engine, site = lease.engine, lease.site
    ledger, started = engine.ledger, monotonic()
    deadline = started + (engine.config.settings.acquire_timeout if lease.timeout is None else lease.timeout)
    if lease.route is None and type(lease.tenant) is not str:
        lease.tenant = name_of(lease.tenant)
    if not engine._started:  # a task's lease has already followed its event loop
        engine.start()
    wait, key, again = Wait(site, holder, started), lease.route or lease.tenant, False
    try:
        while True:
            slot = lease.slot
            if slot is None:
                ticket = engine.apply(_enqueue, lease, wait, lease.route, deadline - started, again)
                if ticket is not None and ticket.outcome is None:
                    left = deadline - monotonic()
                    await engine.runtime.wait(ticket.waker, left if left > 0 else 0.0)
                if ticket is not None and ticket.outcome is _GRANTED and ticket.slot is not None:
                    slot = lease.slot = ticket.slot
                else:
                    slot = await _follow_up(lease, wait, ticket, deadline, again)
            pooled: Pooled = slot.payload
            now = monotonic()
            # A short delay in waking up is no cause for a check, which under load would only add to it.
            needs_ping = now >= pooled.trusted_until and pooled.needs_ping(
                slot.since if now - slot.since < _USUAL_WAKING else now
            )
            ready = pooled.ready_for is slot.flow and not needs_ping
            first = site.waits.get(key)
            if first is not None and (first.cause is not wait.cause or ledger.grew_at > started):
                first = None
            if ready and first is not None:
                break
            surveys = first is None and waits.review(engine, slot, wait, needs_ping, deadline - now, now)
            if ready and not surveys:
                break
            failure = await _prepare(lease, slot, pooled, deadline, needs_ping, surveys)
            now = monotonic()
            if failure is None:
                break
            lease.slot, again = None, True
            engine.apply(withdraw, lease.token)
            if now >= deadline:
                engine.counters.timeouts += 1
                waited, wait.cause = now - started, "connect"
                message = f"waited {duration(waited)} for a connection: each one offered failed its check"
                raise ConnectTimeout(message, waited=waited) from failure
    except BaseException as error:
        waits.fail_wait(engine, wait, error)
        raise
    finally:
        ledger.waiting.pop(wait, None)
    waited = now - started
    # In a busy tick most waits are like its first, and only their length is recorded.
    if first is not None and first is site.waits.get(key) and (waited < NOTICEABLE or ledger.tick.strained):
        first.alike.append(waited)  # type: ignore[union-attr]
    else:
        waits.end_wait(engine, wait, now)
        if lease.lane is None and not site.nests:
            wait.alike, site.waits[key] = [], wait
    lease.lend(pooled, holder, waited, now)


def withdraw(scheduler: Scheduler, token: object, now: float) -> None:
    """Give up the token's ticket, and any slot that it holds. Safe to repeat."""
    scheduler.finish(token, now)
    for slot in [slot for slot in scheduler.slots if slot.holder is token]:
        slot.payload.site = None
        scheduler.release(slot, token, now, Reason.BROKEN if slot.payload.link.fault else None)


async def _follow_up(
    lease: BaseLease, wait: Wait, ticket: Ticket | None, deadline: float, again: bool
) -> Slot:
    """Go on from a first try that brought no slot, until there is one or an error."""
    engine, started = lease.engine, wait.started
    while True:
        route = lease.route
        if ticket is not None:
            if (slot := _outcome_of(lease, wait, ticket, deadline)) is not None:
                lease.slot = slot
                return slot
            again = True
        elif _is_drained(lease):
            wait.cause = "drain"
            await _wait_for_drain(lease, started, deadline)
        else:
            wait.cause = "lookup"
            route = await engine.lookups.ask(lease.tenant, started, deadline)
        ticket = engine.apply(_enqueue, lease, wait, route, deadline - started, again)
        if ticket is not None and ticket.outcome is None:
            await engine.runtime.wait(ticket.waker, max(0.0, deadline - monotonic()))


def _outcome_of(lease: BaseLease, wait: Wait, ticket: Ticket, deadline: float) -> Slot | None:
    """After a ticket's wait. None if the request should ask again."""
    engine = lease.engine
    if ticket.outcome is None and (
        timeout := engine.apply(_expire, lease, wait.owner, ticket, wait.started, deadline)
    ):
        if isinstance(timeout, ConnectTimeout):
            wait.cause = "outage" if timeout.__cause__ else "connect"
        raise timeout
    outcome = ticket.outcome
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
    return ticket.slot if outcome is _GRANTED else None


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
        ledger = engine.ledger
        ledger.waiting[wait] = None
        if scheduler.queue.size > ledger.tick.peak_waiting:
            ledger.tick.peak_waiting = scheduler.queue.size
    if ticket.outcome is not _GRANTED:
        first = lease.site.waits.get(lease.route or lease.tenant) if lease.lane is None else None
        is_known = first is not None and first.cause not in NOT_QUEUEING and ticket.outcome is None
        wait.cause = first.cause if is_known and first else explain.obstacle(scheduler, ticket, now)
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
        error = explain.timeout(scheduler, ticket, holder, now - started, now, shortage)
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
            await survey.ask(engine, link, route.endpoint, monotonic() + survey.LONGEST)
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

"""Entering a wait in the ledger, with what it was really for."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, cast

from forebay._core import Slot
from forebay._core.supply import lacking
from forebay._errors import AcquireTimeout, Overloaded, Unavailable
from forebay._observe.sites import Site
from forebay._observe.ticks import NOT_QUEUEING, NOTICEABLE, Wait
from forebay._pool import survey, watch
from forebay._pool.pooled import Pooled
from forebay._tenancy.targets import TenantRoute

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

_REFUSALS = {AcquireTimeout: "timeout", Overloaded: "shed", Unavailable: "unavailable"}


def review(engine: Engine, slot: Slot, wait: Wait, pings: bool, time_left: float, now: float) -> bool:
    """Correct the cause of a wait that has got its slot. True if it should also survey the server."""
    queued = now - wait.started >= NOTICEABLE and wait.cause not in NOT_QUEUEING
    if wait.cause not in NOT_QUEUEING and _was_growing(engine, slot, wait, now):
        queued, wait.cause = False, "connect"
    if not (queued or pings) or time_left < 2 * survey.LONGEST:
        return False
    address = cast(TenantRoute, slot.endpoint.route).endpoint
    return survey.claim(engine, address, survey.OFTEN if queued else survey.SELDOM, now)


def fail_wait(engine: Engine, wait: Wait, error: BaseException) -> None:
    wait.refusal = next((name for kind, name in _REFUSALS.items() if isinstance(error, kind)), None)
    if wait.refusal or wait.cause not in NOT_QUEUEING:  # the caller's own timeout may be shorter than ours
        end_wait(engine, wait, monotonic())


def end_wait(engine: Engine, wait: Wait, now: float) -> None:
    wait.seconds, ledger = now - wait.started, engine.ledger
    if now >= ledger.cut_at and not engine.lock._is_owned():
        with engine.lock:
            ledger.cut(now)
    site = wait.site
    if site and site.code and wait.cause not in NOT_QUEUEING and wait.delayed and wait.refusal != "shed":
        wait.outer = _held_by(engine, wait)
        site.nests = site.nests or wait.outer is not None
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


def _was_growing(engine: Engine, slot: Slot, wait: Wait, now: float) -> bool:
    """Whether the wait was for a pool that had yet to reach its limit, and so is not the limit's fault."""
    ledger, endpoint = engine.ledger, slot.endpoint
    if ledger.grew_at > (wait.started + now) / 2 or (endpoint.coming and ledger.is_growing(now)):
        return True
    if wait.cause == "max_per_tenant" and endpoint.open >= engine.scheduler.queue.tenant_cap:
        return False
    return wait.cause != "lanes" and not lacking(endpoint)

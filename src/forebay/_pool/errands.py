"""Lends a closing link a second connection to its server, from within the budget.

MySQL stops a statement only at the request of another session, and counts that session like any other.
"""

from __future__ import annotations

from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, cast
from weakref import WeakSet

from forebay._core import Reason, Scheduler, Slot, Ticket
from forebay._drivers.link import Fault, Link
from forebay._drivers.mysql import Errand, MysqlLink
from forebay._tenancy.targets import TenantRoute

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

_TENANT = "/errand"  # no tenant can have this name
_LONGEST_ERRAND = 1.0
using_last_room: WeakSet[Engine] = WeakSet()


def offer(engine: Engine, slot: Slot) -> None:
    """Call before closing the slot's link."""
    link: Link = slot.payload.link
    if isinstance(link, MysqlLink):
        link.with_sibling = partial(_with_sibling, engine, cast(TenantRoute, slot.endpoint.route), link)


async def _with_sibling(
    engine: Engine, route: TenantRoute, link: MysqlLink, errand: Errand, deadline: float
) -> bool:
    """Run the errand if a connection comes by the deadline. False once the pool has closed."""
    if engine.closed:
        await _in_room_left(engine, link, errand)
        return False
    token = object()

    def enqueue(scheduler: Scheduler, now: float) -> Ticket:
        own_route = TenantRoute(_TENANT, route.endpoint, route.server, route.central)
        ticket = Ticket(own_route, scheduler.lanes[None], token, now, deadline - now)
        ticket.waker = engine.runtime.waker()
        scheduler.enqueue(ticket, now, first=True)
        return ticket

    ticket = engine.apply(enqueue)
    try:
        if ticket.outcome is None:
            await engine.runtime.wait(ticket.waker, max(0.0, deadline - monotonic()))
        if ticket.slot is not None:
            await _run(errand, ticket.slot.payload.link)
    finally:
        engine.apply(_finish, ticket, token)
    return True


def _finish(scheduler: Scheduler, ticket: Ticket, token: object, now: float) -> None:
    scheduler.finish(token, now)
    if (slot := ticket.slot) is not None and slot.holder is token:
        # One that was opened only for this would outstay a drain, or the end of an event loop.
        unwanted = slot.payload.pristine and not scheduler.queue.size
        reason = Reason.BROKEN if slot.payload.link.fault else Reason.RETIRED if unwanted else None
        scheduler.release(slot, token, now, reason)


async def _in_room_left(engine: Engine, link: MysqlLink, errand: Errand) -> None:
    """A closed pool opens nothing more, so the room of any slot that has gone is free."""
    with engine.lock:
        scheduler = engine.scheduler
        room = min(scheduler.limits.budget, scheduler.limits.per_server, scheduler.registry.allowance.limit)
        if engine in using_last_room or len(scheduler.slots) >= room:
            return
        using_last_room.add(engine)
    try:
        deadline = monotonic() + _LONGEST_ERRAND
        sibling = await engine.runtime.within(link.open_another(deadline), deadline)
        try:
            await _run(errand, sibling)
        finally:
            await sibling.close()
    finally:
        using_last_room.discard(engine)


async def _run(errand: Errand, sibling: MysqlLink) -> None:
    try:
        await errand(sibling, monotonic() + _LONGEST_ERRAND)
    except BaseException:
        sibling.fault = Fault.SILENT
        raise

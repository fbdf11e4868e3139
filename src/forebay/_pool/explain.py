"""Why a request waits, and why it gave up. All under the engine's lock."""

from __future__ import annotations

from forebay._core import Failure, Scheduler, Slot, State, Ticket, current_outage
from forebay._errors import AcquireTimeout, ConnectTimeout, Unavailable
from forebay._observe.stats import by_site, describe, duration
from forebay._pool.reporting import capacity, leases, named_groups

_REASONS = {
    Failure.REFUSED: "the login or the database was refused, or the set-up failed; the log has the reason",
    Failure.BUSY: "it has no connection to spare",
    Failure.SILENT: "it does not answer",
    Failure.SERVER_FULL: "its server has too many connections",
    Failure.SERVER_DOWN: "its server is down or out of reach",
}


def obstacle(scheduler: Scheduler, ticket: Ticket, now: float) -> str:
    """What stands between a new ticket and a connection, in constant time."""
    flow, lane = ticket.flow, ticket.lane
    if lane.background:
        return "background"
    if flow is None:  # dismissed at once
        return "outage" if ticket.failure else "max_connections"
    endpoint = flow.endpoint
    if not endpoint.open and current_outage(endpoint, now):
        return "outage"
    if endpoint.groups and endpoint.demand:
        for setting, group in named_groups(endpoint):
            if group.planned >= group.limit:
                return setting
    if len(flow.tickets) > flow.admitted:
        return "lanes" if lane.permits >= lane.cap else "max_per_tenant"
    room = endpoint.server.room
    if endpoint.server.central:
        return "central_connections" if endpoint.demand + endpoint.open > room.limit else "connect"
    wanted = 0
    for each in scheduler.lanes.values():
        wanted += each.permits
    if wanted > room.limit and room.planned >= room.limit:
        return "max_per_server"
    most = capacity(scheduler)
    withheld = scheduler.limits.budget - scheduler.limits.central - scheduler.registry.budget.limit
    if withheld > 0 and wanted > most - withheld:
        return "fleet"
    return "max_connections" if wanted > most else "connect"


def unavailable(failure: Failure | None, cause: BaseException | None) -> Unavailable:
    error = Unavailable(f"cannot connect to the database: {why(failure, cause)}")
    error.__cause__ = cause
    return error


def timeout(
    scheduler: Scheduler, ticket: Ticket, holder: int, waited: float, now: float, shortage: str | None = None
) -> AcquireTimeout:
    """The error for a ticket that is still waiting. `shortage` is what the fleet has to say, if anything."""
    flow = ticket.flow
    assert flow is not None
    endpoint, lane, tenant = flow.endpoint, flow.lane, flow.tenant
    server = endpoint.server
    lent = [slot for slot in scheduler.slots if slot.state is State.LENT and slot.flow is not None]
    in_use, waiting = len(lent), scheduler.queue.size
    nested = any(slot.payload.site and slot.payload.holder == holder for slot in lent)
    outage = current_outage(endpoint, now)
    kind, limit, cause = AcquireTimeout, None, None

    def keep(chosen: list[Slot], cap: float) -> bool:
        """Narrow the blame to the leases that fill a cap, if they do."""
        if len(chosen) >= cap:
            lent[:] = chosen
        return len(chosen) >= cap

    def fills_a_group() -> str | None:
        groups = named_groups(endpoint)
        return next(
            (name for name, g in groups if keep([s for s in lent if g in s.endpoint.groups], g.limit)), None
        )

    if shortage and flow.admitted and outage is None:
        limit, reason = "fleet", shortage
    elif limit := fills_a_group():
        reason = f"all {len(lent)} that {limit} allows are in use"
    elif server.central and keep([s for s in lent if s.endpoint.server.central], server.room.limit):
        limit, reason = "central_connections", f"all {len(lent)} for the central database are in use"
    elif not server.central and keep(
        [s for s in lent if not s.endpoint.server.central], scheduler.limits.budget - scheduler.limits.central
    ):
        limit, reason = "max_connections", f"all {len(lent)} are in use"
    elif keep([s for s in lent if s.flow and s.flow.lane is lane], lane.cap):
        limit, reason = "lanes", f"all {len(lent)} of the {lane.name} lane are in use"
    elif not tenant.uncapped and keep(
        [s for s in lent if s.flow and s.flow.tenant is tenant], scheduler.queue.tenant_cap
    ):
        limit, reason = "max_per_tenant", f"this tenant is using all {len(lent)} that max_per_tenant allows"
    elif outage is not None:
        kind, cause = ConnectTimeout, outage.cause
        reason = f"cannot connect to the database, as {why(outage.failure, cause)}; {in_use} are in use"
    elif keep([s for s in lent if s.endpoint.server is server], server.room.limit):
        limit, reason = "max_per_server", f"all {len(lent)} that max_per_server allows are in use"
    elif any(slot.state is State.OPENING and now - slot.since > waited / 2 for slot in server.connecting):
        kind, reason = ConnectTimeout, f"the database has not finished connecting; {in_use} are in use"
    else:
        changing = sum(slot.state in (State.OPENING, State.CLOSING) for slot in scheduler.slots)
        reason = f"{in_use} of {scheduler.limits.budget} are in use, {changing} are opening or closing"

    holders = by_site(leases(lent, now))
    requests = "1 request waits" if waiting == 1 else f"{waiting} requests wait"
    message = f"waited {duration(waited)} for a connection: {reason} and {requests}.{describe(holders)}"
    if nested:
        message += (
            "\nThis caller already holds a connection, so the wait may be a deadlock: pass that one down."
        )
    error = kind(
        message, waited=waited, in_use=in_use, waiting=waiting, holders=holders, limit=limit, nested=nested
    )
    error.__cause__ = cause
    return error


def why(failure: Failure | None, cause: BaseException | None) -> str:
    # The driver's message names hosts and databases, so it stays in `__cause__` and the log.
    return f"{_REASONS[failure or Failure.REFUSED]} ({type(cause).__name__})"

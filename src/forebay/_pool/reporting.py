"""A running pool's report. It takes no lock: it copies what it reads, and may be a step out of date."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from inspect import CO_GENERATOR
from pathlib import PurePath
from time import monotonic, time
from typing import TYPE_CHECKING, cast

from forebay._core import BACKGROUND, Scheduler, Slot, State
from forebay._core.model import Endpoint, Room
from forebay._observe import live
from forebay._observe.ledger import WINDOW
from forebay._observe.report import (
    Cap,
    Gauges,
    Holder,
    Limits,
    Outage,
    Period,
    Report,
    largest_caps,
    longest_held,
)
from forebay._observe.sites import Stacks
from forebay._observe.stats import LeaseStats, Percentiles, Stats
from forebay._observe.ticks import Tick, Wait, summarize, tenant_of
from forebay._pool.pooled import Pooled
from forebay._tenancy.targets import TenantRoute
from forebay._tenancy.urls import Address

if TYPE_CHECKING:
    from forebay._pool.config import Config
    from forebay._pool.engine import Engine

_HANGING = 1.0  # a connect that has taken this long, and ten times the usual, counts as failing


def server_of(address: Address) -> str:
    family = address.login.family
    return family if family == "sqlite" else f"{family}://{address.login.server}"


def place_of(address: Address) -> str:
    """Where an endpoint is, without its login."""
    return f"{server_of(address)}{'://' * (address.login.family == 'sqlite')}/{address.database or ''}"


def identity(config: Config) -> Report:
    template = config.source.template
    program = PurePath(sys.argv[0] if sys.argv else "")
    return Report(
        name=config.name,
        pids=(os.getpid(),),
        program=program.parent.name if program.name == "__main__.py" else program.name,
        server=server_of(template.address) if template else "",
        at=time(),
        built_at=config.built_at,
    )


def capacity(scheduler: Scheduler) -> int:
    """How many leases tenants can hold at once."""
    monitors = max(0, scheduler.registry.allowance.planned - len(scheduler.slots))
    return max(1, scheduler.limits.budget - scheduler.limits.central - monitors)


def named_groups(endpoint: Endpoint) -> list[tuple[str, Room]]:
    """The proxy's caps on an endpoint, narrowest first. Each key begins with the name of its setting."""
    keys = [cast(tuple[str], key) for key, _ in sorted(endpoint.route.caps, key=lambda pair: pair[1])]
    return [(key[0], group) for key, group in zip(keys, endpoint.groups, strict=False)]


def _full_groups(slots: list[Slot]) -> tuple[Cap, ...]:
    groups = [named for endpoint in {slot.endpoint for slot in slots} for named in named_groups(endpoint)]
    return largest_caps(
        [[Cap(name, int(group.limit)) for name, group in groups if group.planned >= group.limit]]
    )


def report(engine: Engine, window: float, *, lines: bool = True) -> Report:
    scheduler, ledger, settings, now = engine.scheduler, engine.ledger, engine.config.settings, monotonic()
    slots, waits, reading = list(scheduler.slots), list(ledger.waiting), ledger.read(window, now)
    states = [slot.state for slot in slots]
    return replace(
        identity(engine.config),
        window=window,
        budget=scheduler.limits.budget,
        limits=Limits(
            max_connections=scheduler.limits.budget,
            capacity=capacity(scheduler),
            central_connections=settings.central_connections,
            tenant_cap=int(min(scheduler.queue.tenant_cap, scheduler.limits.budget)),
            max_per_server=settings.max_per_server or 0,
            fleet=engine.config.fleet.max_connections if engine.config.fleet else 0,
            groups=_full_groups(slots),
            background_lane=settings.lanes[BACKGROUND],
            min_idle=settings.min_idle,
            max_waiting=settings.max_waiting,
            acquire_timeout=settings.acquire_timeout,
            idle_in_transaction_timeout=settings.idle_in_transaction_timeout or 0,
        ),
        gauges=Gauges(
            in_use=states.count(State.LENT),
            idle=states.count(State.IDLE) + states.count(State.VETTING),
            opening=states.count(State.OPENING),
            closing=states.count(State.CLOSING),
            waiting=scheduler.queue.size,
            waiting_at_gate=ledger.waiting_at_gate(),
            live_tenants=scheduler.registry.live_tenants,
            active_tenants=reading.active_tenants,
            active_endpoints=reading.active_endpoints,
        ),
        total=reading.total,
        recent=reading.recent,
        strained=reading.strained,
        queued=_queued(waits, now) if lines else Period(),
        holders=longest_held([holders(engine, slots, now)]) if lines else (),
        outages=_outages(engine, slots, now - window, now),
        servers=tuple(use for at, use in list(ledger.servers.values()) if at > now - window),
        fleet_outage=engine.seat.outage if engine.seat else None,
        rebuilds=live.rebuilds(ledger, engine.config.built_at, window) if lines else 0,
    )


def stats(engine: Engine) -> Stats:
    own = report(engine, WINDOW, lines=False)
    recent, sites = own.recent, engine.ledger.site_totals()
    with engine.lock:  # so that the counts agree with each other
        scheduler, slots = engine.scheduler, list(engine.scheduler.slots)
        states = [slot.state for slot in slots]
        held = sorted(leases(slots, monotonic()), key=lambda lease: -lease.held)
        waiting, live_tenants, counters = (
            scheduler.queue.size,
            scheduler.registry.live_tenants,
            asdict(engine.counters),
        )
        remembered = len(engine.routes.known) + len(engine.routes.misses)
    in_use, idle = states.count(State.LENT), states.count(State.IDLE) + states.count(State.VETTING)
    return Stats(
        max_connections=own.budget,
        open=in_use + idle,
        in_use=in_use,
        idle=idle,
        opening=states.count(State.OPENING),
        closing=states.count(State.CLOSING),
        waiting=waiting,
        live_tenants=live_tenants,
        tenant_cap=own.limits.tenant_cap,
        tenants_remembered=remembered,
        leases=tuple(held),
        sites=tuple(sorted(sites, key=lambda site: -site.held)),
        wait=Percentiles.of(recent.wait),
        hold=Percentiles.of(recent.hold),
        longest_hold=max(recent.hold.max, held[0].held if held else 0.0),
        ceiling=own.limits.capacity / recent.hold.mean if recent.hold.sum else None,
        active_tenants=own.gauges.active_tenants,
        regime=own.regime,
        **counters,
    )


def leases(slots: list[Slot], now: float) -> list[LeaseStats]:
    return [lease for slot in slots if (lease := _lease(slot, slot.payload, now))]


def _lease(slot: Slot, pooled: Pooled | None, now: float) -> LeaseStats | None:
    if pooled is None or (site := pooled.site) is None or (flow := slot.flow) is None:
        return None
    held = max(0.0, now - pooled.taken_at)
    in_database = min(held, pooled.link.in_database(now))
    return LeaseStats(site.name, tenant_of(flow.route), flow.lane.name, pooled.waited, held, in_database)


def holders(engine: Engine, slots: list[Slot], now: float) -> list[Holder]:
    stacks, found = Stacks(engine.runtime.loop), []
    waits = {wait.owner: wait for wait in list(engine.ledger.waiting) if wait.cause != "connect"}
    for slot in slots:
        pooled: Pooled | None = slot.payload
        if pooled is None or (site := pooled.site) is None or (lease := _lease(slot, pooled, now)) is None:
            continue
        link, owner, in_scope = pooled.link, pooled.holder, pooled.scope
        scope, wait = in_scope and in_scope(), waits.get(owner)
        running = any(frame.f_code is site.code for frame in stacks.of(owner))
        if scope and not scope.ended:
            standing = "request"
        elif site.code is None or (running and site.is_block()):
            standing = "block"
        elif stacks.are_hidden and not in_scope and not site.code.co_flags & CO_GENERATOR:
            standing = "block" if site.is_block() else "function"  # as far as we know, it still runs
        elif (site.is_block() or stacks.are_hidden) and not in_scope:  # in a generator
            standing = "suspended"
        elif in_scope or not stacks.of(owner):
            standing = "ended"
        else:
            standing = "function" if running else "moved on"
        in_transaction = False
        with suppress(Exception):  # its holder may be closing it
            in_transaction = link.in_transaction()
        holder = Holder(
            **asdict(lease),
            quiet=0.0 if link.running else max(0.0, min(lease.held, now - link.quiet_since)),
            line=stacks.line_of(owner),
            route=scope.route if scope else None,
            pid=engine.pid,
            owner=owner,
            in_transaction=in_transaction,
            waits_at=wait.site.name if wait and wait.site else None,
            waits_for=max(0.0, now - wait.started) if wait else 0.0,
            standing=standing,
        )
        if pooled.site is site and now - pooled.taken_at >= lease.held:  # else it was released meanwhile
            found.append(holder)
    return found


def _queued(waits: list[Wait], now: float) -> Period:
    so_far = [Wait(w.site, w.owner, w.started, w.tenant, w.cause, max(0.0, now - w.started)) for w in waits]
    return summarize([Tick(0, now, (), len(waits), len(waits), waits=so_far)], now, ())


def _outages(engine: Engine, slots: list[Slot], since: float, now: float) -> tuple[Outage, ...]:
    failing = {key: entry for key, entry in engine.ledger.failing.copy().items() if entry.last > since}
    found = {key: replace(entry.outage, seconds=now - entry.since) for key, entry in failing.items()}
    for slot in slots:
        endpoint, taken = slot.endpoint, now - slot.since
        if slot.state is State.OPENING and taken > max(_HANGING, 10 * endpoint.server.connect_time):
            route = cast(TenantRoute, endpoint.route)
            hanging = Outage(place_of(route.endpoint), tenant_of(route), "it does not answer", 0, taken)
            found.setdefault(route.endpoint, hanging)
    return tuple(found.values())

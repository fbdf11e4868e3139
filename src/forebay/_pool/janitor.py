"""What happens because time has passed. It does no I/O, and a warm checkout does not depend on it."""

from __future__ import annotations

import logging
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from forebay._core import Reason, Scheduler, Slot, State
from forebay._errors import PoolClosed
from forebay._observe.log import logger
from forebay._observe.sites import Stacks
from forebay._observe.stats import duration
from forebay._pool import jobs
from forebay._pool.pooled import Pooled

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.01, 1.0


class Janitor:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._round_at = 0.0

    def tend(self) -> float | None:
        """Do what is due. Returns when to come again, or None once the pool has closed."""
        engine = self._engine
        try:
            self._do_what_is_due(monotonic())
        except Exception:
            logger.exception("the pool's upkeep failed, and will be tried again")
            return monotonic() + _SHORTEST_INTERVAL * 10
        with engine.lock:
            if not engine.closed or engine.scheduler.slots:
                abort_at = max(engine.abort_at, monotonic() + _SHORTEST_INTERVAL)
                engine.alarm_at = min(engine.scheduler.wake_at, self._round_at, abort_at)
                return engine.alarm_at
        try:
            engine.watch.round(engine, monotonic())
        except Exception:
            logger.exception("the pool's last figures could not be passed on")
        engine.log.renew(inf)  # the count of the lines left out is still owed
        return None

    def _do_what_is_due(self, now: float) -> None:
        engine = self._engine
        while engine.deferred:
            engine.deferred.popleft()()
        if now >= engine.scheduler.wake_at:
            engine.apply(Scheduler.advance)
        if now >= engine.abort_at:
            for slot, pooled in self._lent():
                pooled.link.revoked = partial(
                    PoolClosed, "the pool was closed while this connection was in use"
                )
                jobs.revoke(engine, slot, Reason.SHUTDOWN)
        if now >= self._round_at:
            self._round_at = now + self._interval()
            self._sweep()
            self._watch_leases(now)
            engine.lookups.expire(now)
            engine.log.renew(now)
            engine.watch.round(engine, now)

    def _interval(self) -> float:
        settings = self._engine.config.settings
        limits = (
            settings.hold_warning,
            settings.idle_timeout,
            settings.max_lifetime,
            settings.idle_in_transaction_timeout,
        )
        scheduler = self._engine.scheduler
        warming = [0.2] if len(scheduler.idle) < settings.min_idle else []
        return max(_SHORTEST_INTERVAL, min([_LONGEST_INTERVAL, *(x / 4 for x in (*limits, *warming) if x)]))

    def _sweep(self) -> None:
        def sweep(scheduler: Scheduler, now: float) -> tuple[int, int]:
            # A job is lost if its thread could not start, or if whoever took it was interrupted.
            scheduler.jobs.extend(slot for slot in scheduler.slots if slot.job_due)
            return scheduler.sweep(now), len(scheduler.idle)

        reaped, left = self._engine.apply(sweep)
        if reaped:
            message = "idle sweep closed %d connections, %s; %d stay idle"
            self._engine.log.write("idle sweeps", logging.INFO, message, reaped, Reason.IDLE.value, left)

    def _lent(self) -> list[tuple[Slot, Pooled]]:
        with self._engine.lock:
            slots = self._engine.scheduler.slots
            return [(slot, slot.payload) for slot in slots if slot.state is State.LENT and slot.payload.site]

    def _watch_leases(self, now: float) -> None:
        engine = self._engine
        for slot, pooled in self._lent():
            site, taken_at, flow, timeouts = pooled.site, pooled.taken_at, slot.flow, pooled.timeouts
            if site is None or flow is None or timeouts is None:
                continue
            pooled.link.police(timeouts, now)
            if pooled.link.revoked is not None:
                jobs.revoke(engine, slot, Reason.BROKEN)
            held = now - taken_at
            if (
                held >= engine.config.settings.hold_warning_in(flow.lane.name)
                and pooled.warned_about != taken_at
            ):
                pooled.warned_about = taken_at
                line = Stacks(engine.runtime.loop).line_of(pooled.holder)
                engine.log.write(
                    "long holds",
                    logging.WARNING,
                    "a connection taken at %s has been held for %s, %s of it in the database; its holder %s",
                    site.name,
                    duration(held),
                    duration(pooled.link.in_database(now)),
                    f"is now at {line}" if line else "has ended without releasing it",
                )

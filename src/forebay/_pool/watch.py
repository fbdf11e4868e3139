"""The janitor's part in diagnosis: it folds the ledger, looks at holders, and logs why requests time out."""

from __future__ import annotations

import logging
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from forebay._observe.diagnosis import diagnose
from forebay._observe.evidence import IDLE_TRANSACTION
from forebay._observe.ledger import WINDOW
from forebay._observe.log import logger
from forebay._observe.report import Usage
from forebay._observe.ticks import NOTICEABLE
from forebay._pool import reporting

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

_LOOK_EVERY = 0.25  # while requests wait


def look_soon(engine: Engine, now: float) -> None:
    """Takes no lock."""
    engine.ledger.look_at = now + _LOOK_EVERY
    engine.defer(partial(engine.watch.look, engine))


class Watch:
    """Only the janitor calls it."""

    def __init__(self) -> None:
        self._refusals = 0
        self._refused_at = 0.0
        self._explained = False
        self._counted_at = 0.0

    def round(self, engine: Engine, now: float) -> None:
        self.look(engine)
        engine.ledger.keep_tenants_for(engine.config.settings.idle_timeout)
        engine.ledger.flush(whole=engine.closed)

    def look(self, engine: Engine) -> None:
        now = monotonic()
        self._note_holders(engine, now)
        self._explain_refusals(engine, now)

    def _note_holders(self, engine: Engine, now: float) -> None:
        """Where a holder spends its time cannot be learnt once it has released."""
        least = NOTICEABLE if engine.scheduler.queue.size else IDLE_TRANSACTION
        quiet = [
            slot
            for slot in list(engine.scheduler.slots)
            if (pooled := slot.payload) and pooled.site and not pooled.link.running
            if now - max(pooled.taken_at, pooled.link.quiet_since) >= least
        ]
        counts = now - self._counted_at >= IDLE_TRANSACTION * 0.9
        self._counted_at = now if counts else self._counted_at
        for holder in reporting.holders(engine, quiet, now) if quiet else ():
            if holder.quiet and holder.waits_at is None and holder.standing != "ended":
                idle = counts and holder.in_transaction and holder.quiet >= IDLE_TRANSACTION
                engine.ledger.tick.sightings.append(
                    Usage(holder.site, line=holder.line, idle_transactions=int(idle))
                )

    def _explain_refusals(self, engine: Engine, now: float) -> None:
        """Once, and again only after a whole window without any."""
        counters = engine.counters
        refusals = counters.timeouts + counters.shed + counters.gate_shed
        if refusals > self._refusals:
            self._refusals, self._refused_at = refusals, now
            if not self._explained and logger.isEnabledFor(logging.WARNING):
                findings = diagnose(reporting.report(engine, WINDOW))
                if findings:
                    self._explained = True
                    text = "\n".join(map(str, findings))
                    logger.warning("pool %s is turning requests away:\n%s", engine.config.name, text)
        elif now - self._refused_at > WINDOW:
            self._explained = False

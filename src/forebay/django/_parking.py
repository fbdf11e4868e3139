"""Lets a view's quick statements share one turn while others wait for the pool.

Going to the back of the queue after each statement costs more than such a statement does. So a lease is
parked for a moment instead, and goes back to the pool unless its thread returns in that time.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

_MOMENT = 0.003
_TURN = 0.02  # no lease is parked once it is this old
_PAUSE_PER_WASTE = 4  # so that parking in vain costs at most a quarter of one connection's time

_lots: WeakKeyDictionary[Any, Lot] = WeakKeyDictionary()  # by engine, of which a forked child has its own


class Lot:
    """Whoever pops a lease owns it, so there is no lock."""

    def __init__(self) -> None:
        self._parked: dict[Any, tuple[float, Callable[[], object]]] = {}
        self._no_attendant = [True]
        self._closed_until = 0.0

    def take(self, lease: Any) -> bool:
        """False if it has gone back to the pool."""
        return self._parked.pop(lease, None) is not None

    def _admit(self, lease: Any, release: Callable[[], object], now: float) -> None:
        self._parked[lease] = now, release
        if self._become_attendant():
            lease.engine.runtime.spawn(self._attend)

    def _become_attendant(self) -> bool:
        try:
            return self._no_attendant.pop()
        except IndexError:
            return False

    async def _attend(self) -> None:
        while True:
            try:
                # Looked up now, as gevent may have patched it since the import.
                time.sleep(_MOMENT)  # noqa: ASYNC251 - a job of a `Pool` has a thread to itself
                self._release_overdue(monotonic())
            finally:
                self._no_attendant.append(True)
            if not (self._parked and self._become_attendant()):
                return

    def _release_overdue(self, now: float) -> None:
        for lease, (since, release) in self._parked.copy().items():
            if now - since >= _MOMENT and self.take(lease):
                self._closed_until = max(now, self._closed_until) + _MOMENT * _PAUSE_PER_WASTE
                release()


def may_serve_again(lease: Any) -> bool:
    """False once an invalidation, a drain, a close or a fork has come between two statements."""
    link = lease.link
    return not (link.dirty or link.fault or link.revoked) and monotonic() < lease.slot.expires_at


def park(lease: Any, release: Callable[[], object]) -> Lot | None:
    """Where the lease now is, or None if it should be released. Others must be waiting for the pool."""
    now = monotonic()
    if (
        now - lease.slot.since > _TURN
        or not (may_serve_again(lease) and lease.link.at_rest())
        or getattr(lease, "watchers", None)  # `forebay.testing` would blame the view
    ):
        return None
    lot = _lots.get(lease.engine) or _lots.setdefault(lease.engine, Lot())
    if now < lot._closed_until:
        return None
    lot._admit(lease, release, now)
    return lot

"""The pools of this process. Reading takes no lock, so it works from any thread, whatever else is stuck."""

from __future__ import annotations

import os
import threading
from collections import deque
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple, Protocol
from weakref import ref

from forebay._observe.ledger import LONGEST_WINDOW, WINDOW, Ledger
from forebay._observe.report import Gauges, Period, Report, combine

_NAMES_KEPT = 256
OTHER_POOLS = "(other pools)"
_BUILDS_KEPT = 10_000
_FEW_LEASES, _FEW_CONNECTS = 20, 2
MANY_REBUILDS = 10


class Running(Protocol):
    ledger: Ledger

    @property
    def ended(self) -> bool: ...
    def report(self, window: float) -> Report: ...


class _Pools(NamedTuple):
    """Replaced whole, so that a reader counts each pool exactly once."""

    running: tuple[tuple[ref[Running], Ledger], ...]
    ended: dict[str, Period]


@dataclass(slots=True)
class _Builder:
    """A line that builds pools of one name."""

    latest: Ledger
    report: Report  # of the latest, as it began
    times: deque[float] = field(default_factory=lambda: deque(maxlen=_BUILDS_KEPT))


@dataclass(slots=True)
class _Process:
    pools: _Pools = field(default_factory=lambda: _Pools((), {}))
    builders: dict[tuple[str | None, str], _Builder] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)


_processes: dict[int, _Process] = {}  # by id, since some servers fork without running Python's hooks


def _here() -> _Process:
    return _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _Process())


def enrol(pool: Running, identity: Report) -> None:
    """Call when a pool first runs in this process."""
    process, now = _here(), monotonic()
    with process.lock:
        running, ended = [(ref(pool), pool.ledger)], dict(process.pools.ended)
        for reference, ledger in process.pools.running:
            if (other := reference()) is not None and not other.ended:
                running.append((reference, ledger))
            else:
                name = ledger.name if ledger.name in ended or len(ended) < _NAMES_KEPT else OTHER_POOLS
                ended[name] = combine([ended.get(name, Period()), ledger.total(now)])
        process.pools = _Pools(tuple(running), ended)

        key = identity.built_at, identity.name
        builder = process.builders.pop(key, None)
        if builder is None or not _is_hardly_used(builder.latest, now):
            builder = _Builder(pool.ledger, identity)
        builder.latest, builder.report = pool.ledger, identity
        builder.times.append(now)
        process.builders[key] = builder
        for key, builder in list(process.builders.items()):
            if builder.times[-1] < now - LONGEST_WINDOW or len(process.builders) > _NAMES_KEPT:
                del process.builders[key]


def rebuilds(ledger: Ledger, built_at: str | None, window: float) -> int:
    """How many short-lived pools like this one its line has built in the window."""
    builder, now = _here().builders.get((built_at, ledger.name)), monotonic()
    if builder is None or not _is_hardly_used(ledger, now):
        return 0
    return sum(at > now - window for at in builder.times.copy())


def reports(window: float = WINDOW) -> list[Report]:
    """One for each pool that has been used and is not closed."""
    process = _here()
    pools = [pool for reference, _ in process.pools.running if (pool := reference()) and not pool.ended]
    found = [pool.report(window) for pool in reversed(pools)]
    # A pool that is built for each request is seldom alive at the moment when somebody looks.
    alive = {(report.built_at, report.name) for report in found}
    for (built_at, name), builder in process.builders.copy().items():
        if (built_at, name) not in alive:
            count = rebuilds(builder.latest, built_at, window)
            if count >= MANY_REBUILDS:
                found.append(
                    replace(builder.report, window=window, budget=0, gauges=Gauges(), rebuilds=count)
                )
    return found


def totals() -> dict[str, Period]:
    """Counts and histograms by pool name, of closed pools too, so that none ever falls."""
    pools, now = _here().pools, monotonic()
    found = dict(pools.ended)
    for _, ledger in pools.running:
        found[ledger.name] = combine([found.get(ledger.name, Period()), ledger.total(now)])
    return found


def feed_taps() -> None:
    """Pass on now what the janitors would within a second, also for pools that have just closed."""
    for _, ledger in _here().pools.running:
        ledger.flush()


def _is_hardly_used(ledger: Ledger, now: float) -> bool:
    total = ledger.total(now)
    return (
        total.hold.count <= _FEW_LEASES
        and total.counts.connects <= _FEW_CONNECTS
        and not total.counts.timeouts
    )

"""Metrics for Prometheus. Whichever worker is scraped, it answers for all workers of its service."""

import atexit
import multiprocessing.util
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from forebay._extras import how_to_install
from forebay._observe import channel, live
from forebay._observe.channel.applications import Process, findings_of
from forebay._observe.channel.books import Book, SharedBook
from forebay._observe.channel.places import chosen_place
from forebay._observe.channel.processes import master_of
from forebay._observe.channel.reader import call
from forebay._observe.channel.totals import BOUNDS, MICROSECONDS, Counts, counts
from forebay._observe.live import OTHER_POOLS
from forebay._observe.log import logger
from forebay._observe.report import Report, combine, merge
from forebay._settings import check_seconds

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
except ImportError as error:
    raise ImportError(
        f"forebay.prometheus needs prometheus-client: {how_to_install('prometheus')}"
    ) from error

__all__ = ["Collector"]

_COUNTERS = {
    "connects": "Connections opened.",
    "connect_failures": "Connects that failed.",
    "server_refusals": "Connects that the server refused for too many connections.",
    "evictions": "Idle connections closed to make room for another endpoint.",
    "timeouts": "Requests that got no connection in time.",
    "shed": "Requests refused because the pool's queue was full.",
    "gate_shed": "Requests refused by the middleware, before they reached the pool.",
    "abandoned": "Leases that were dropped without being released.",
}
_HISTOGRAMS = {
    "wait": "Time spent waiting for a connection.",
    "hold": "Time from getting a connection to releasing it.",
    "connect": "Time taken to open a connection.",
}
_GAUGES: dict[str, tuple[str, Callable[[Report], float]]] = {
    "max_connections": ("The budgets of the workers, summed.", lambda pool: pool.budget),
    "waiting_requests": ("Requests that wait for a connection.", lambda pool: pool.gauges.waiting),
    "gate_waiting_requests": (
        "Requests that wait in the middleware.",
        lambda pool: pool.gauges.waiting_at_gate,
    ),
    "active_tenants": (
        "The most tenants that one worker has served within idle_timeout.",
        lambda pool: pool.gauges.active_tenants,
    ),
    "longest_hold_seconds": (
        "The age of the oldest lease that is held now.",
        lambda pool: max((holder.held for holder in pool.holders), default=0.0),
    ),
}
_STATES = ("in_use", "idle", "opening", "closing")


class Collector(registry.Collector):
    """Every pool of this process and of its fellow workers. Register it once in a registry.

    Set `workers=False` where each worker is a target of its own. `timeout` is how long a scrape waits for a
    worker that does not answer, in seconds.
    """

    def __init__(self, *, workers: bool = True, timeout: float = 1.0) -> None:
        check_seconds(timeout, "timeout", most=60)
        self._workers, self._timeout = workers, timeout

    def describe(self) -> Iterator[Metric]:
        """So that registering asks nobody."""
        return _families([], {}, 0)

    def collect(self) -> Iterator[Metric]:
        others, silent = self._ask_the_others() if self._workers else ([], 0)
        ours = Process(channel.identity(), tuple(live.reports()), counts())
        totals = self._totals(ours, others, alone=not (others or silent))
        return _families([ours, *others], totals, silent)

    def _ask_the_others(self) -> tuple[list[Process], int]:
        ours = channel.identity()
        if (place := chosen_place()) is None:
            return [], 0
        try:
            fellows = [
                each
                for each in place.addresses()
                if (each.user, each.service) == (os.geteuid(), ours.service) and each.pid != ours.pid
            ]
            replies = call(place, fellows, self._timeout)
        except OSError as error:
            logger.warning("the gauges leave out the other workers: %s", error)
            return [], 0
        others = []
        for answer in replies.answers.values():
            with suppress(ValueError):  # another release of forebay, during a reload
                others.append(Process.from_snapshot(answer))
        return others, len(replies.silent) + len(replies.answers) - len(others)

    def _totals(self, ours: Process, others: Sequence[Process], *, alone: bool) -> Counts:
        seen = {process.identity: process.counts for process in (ours, *others)}
        shared = SharedBook(ours.identity.service)
        if not self._workers or (alone and _is_master() and not shared.exists()):
            book = _own_books.setdefault(ours.identity.token, Book())
            book.enter(seen)
            return book.totals()
        try:
            return shared.settle(seen)
        except OSError as error:  # no counters are better than counters that fall
            logger.warning("counters and histograms are left out until TMPDIR can be written to: %s", error)
            return {}


_own_books: dict[str, Book] = {}  # by process, so that a child starts with none


def _families(processes: Sequence[Process], totals: Counts, silent: int) -> Iterator[Metric]:
    workers = GaugeMetricFamily("forebay_workers", "The processes that a scrape covers.", labels=["state"])
    workers.add_metric(["answering"], len(processes))
    workers.add_metric(["silent"], silent)
    yield workers
    yield from _gauges(processes, totals)
    yield from _counters(totals)


def _gauges(processes: Sequence[Process], totals: Counts) -> Iterator[Metric]:
    pools = defaultdict(list)
    for pool in merge(report for process in processes for report in process.reports):
        pools[OTHER_POOLS if OTHER_POOLS in totals and pool.name not in totals else pool.name].append(pool)
    whole = {name: combine(reports) for name, reports in pools.items()}
    family = GaugeMetricFamily("forebay_connections", "Sockets of the budget.", labels=["pool", "state"])
    for name, pool in whole.items():
        for state in _STATES:
            family.add_metric([name, state], getattr(pool.gauges, state))
    yield family
    for gauge, (meaning, read) in _GAUGES.items():
        family = GaugeMetricFamily(f"forebay_{gauge}", meaning, labels=["pool"])
        for name, pool in whole.items():
            family.add_metric([name], read(pool))
        yield family
    family = GaugeMetricFamily(
        "forebay_diagnosis", "1 while the pool has this finding.", labels=["pool", "code"]
    )
    for name, reports in pools.items():
        for code in sorted({finding.code for pool in reports for finding in findings_of(pool, processes)}):
            family.add_metric([name, code], 1)
    yield family


def _counters(totals: Counts) -> Iterator[Metric]:
    for counter, meaning in _COUNTERS.items():
        family = CounterMetricFamily(f"forebay_{counter}", meaning, labels=["pool"])
        for name, numbers in totals.items():
            family.add_metric([name], numbers[counter])
        yield family
    for timing, meaning in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"forebay_{timing}_seconds", meaning, labels=["pool"])
        for name, numbers in totals.items():
            buckets = [(str(bound), numbers[f"{timing} {bound}"]) for bound in BOUNDS]
            buckets.append(("+Inf", numbers[f"{timing} count"]))
            histogram.add_metric([name], buckets, numbers[f"{timing} sum"] / MICROSECONDS)
        yield histogram


def _is_master() -> bool:
    return master_of(channel.identity().service) == os.getpid()


def _hand_over() -> None:
    """At exit: a worker leaves its last counts to the others, and a master takes the book along."""
    shared = SharedBook(channel.identity().service)
    with suppress(OSError):
        if _is_master():
            if shared.exists():
                shared.remove()
        elif last := counts():
            shared.settle({channel.identity(): last})


def _follow_celery() -> None:
    """Its children end with `os._exit`, just after this signal."""
    if (signals := sys.modules.get("celery.signals")) is not None:
        signals.worker_process_shutdown.connect(lambda **_: _hand_over(), weak=False, dispatch_uid=__name__)


atexit.register(_hand_over)
os.register_at_fork(before=_follow_celery)
# The children that `multiprocessing` forks run its finalizers, and not those of `atexit`.
multiprocessing.util.register_after_fork(
    _hand_over, lambda hand_over: multiprocessing.util.Finalize(None, hand_over, exitpriority=0)
)

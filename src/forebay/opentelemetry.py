"""Metrics for OpenTelemetry, under its names for database connection pools. Each process reports its own."""

import atexit
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from weakref import WeakKeyDictionary

from forebay._extras import how_to_install
from forebay._observe import live
from forebay._observe.channel.totals import BOUNDS, label
from forebay._observe.diagnosis import diagnose
from forebay._observe.ledger import taps
from forebay._observe.report import Report, merge

try:
    from opentelemetry import metrics
    from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation
except ImportError as error:
    raise ImportError(
        f"forebay.opentelemetry needs opentelemetry-api: {how_to_install('opentelemetry')}"
    ) from error

__all__ = ["instrument", "uninstrument", "flush"]

_PREFIX = "db.client.connection."
_POOL, _STATE = f"{_PREFIX}pool.name", f"{_PREFIX}state"
_LEVELS: dict[str, tuple[str, str, Callable[[Report], int]]] = {
    "max": ("{connection}", "The pool's budget.", lambda pool: pool.budget),
    "limit": ("{connection}", "The pool's budget, under its newer name.", lambda pool: pool.budget),
    "idle.max": ("{connection}", "The most connections that may be idle.", lambda pool: pool.budget),
    "idle.min": ("{connection}", "The connections kept open when idle.", lambda pool: pool.limits.min_idle),
    "pending_requests": (
        "{request}",
        "Requests that wait for a connection.",
        lambda pool: pool.gauges.waiting,
    ),
}
_HISTOGRAMS = {
    "connect": ("create_time", "Time taken to open a connection."),
    "wait": ("wait_time", "Time spent waiting for a connection."),
    "hold": ("use_time", "Time from getting a connection to releasing it."),
}


def instrument(meter_provider: MeterProvider | None = None) -> None:
    """Report every pool of this process, present and future. A second call changes nothing."""
    provider = meter_provider or metrics.get_meter_provider()
    if provider not in _instruments:
        _instruments[provider] = _Instruments(provider)
        atexit.register(flush)  # after the provider's own handler, so that it runs before it
    if (instruments := _instruments[provider]) not in taps:
        taps.append(instruments)


def uninstrument(meter_provider: MeterProvider | None = None) -> None:
    """Stop what `instrument` began."""
    instruments = _instruments.get(meter_provider or metrics.get_meter_provider())
    if instruments is not None and instruments in taps:
        taps.remove(instruments)


def flush() -> None:
    """Record the last second's durations now, as before a provider's `force_flush` or `shutdown`."""
    live.feed_taps()


class _Instruments:
    """OpenTelemetry cannot remove an instrument, so these fall silent while they are not among the taps."""

    def __init__(self, provider: MeterProvider) -> None:
        self._label = partial(label, known=[])
        meter = provider.get_meter("forebay", version("forebay"))
        level = meter.create_observable_up_down_counter
        level(f"{_PREFIX}count", [self._connections], "{connection}", "Open connections, by state.")
        for name, (unit, meaning, read) in _LEVELS.items():
            level(_PREFIX + name, [partial(self._level, read)], unit, meaning)
        meter.create_observable_counter(
            f"{_PREFIX}timeouts", [self._timeouts], "{timeout}", "Requests that got no connection in time."
        )
        meter.create_observable_gauge(
            "forebay.diagnosis", [self._findings], "{finding}", "1 while the pool has this finding."
        )
        self._histograms = {
            timing: meter.create_histogram(
                _PREFIX + name, "s", meaning, explicit_bucket_boundaries_advisory=BOUNDS
            )
            for timing, (name, meaning) in _HISTOGRAMS.items()
        }

    def __call__(self, pool: str, timing: str, durations: Sequence[float]) -> None:
        record, attributes = self._histograms[timing].record, {_POOL: self._label(pool)}
        for seconds in durations:
            record(seconds, attributes)

    def _reports(self) -> list[Report]:
        return live.reports() if self in taps else []

    def _summed(self, values: Iterable[tuple[str, int]], **more: str) -> Iterator[Observation]:
        sums = Counter[str]()
        for pool, value in values:
            sums[self._label(pool)] += value
        return (Observation(value, {_POOL: name, **more}) for name, value in sums.items())

    def _level(self, read: Callable[[Report], int], options: CallbackOptions) -> Iterator[Observation]:
        return self._summed((report.name, read(report)) for report in self._reports())

    def _connections(self, options: CallbackOptions) -> Iterator[Observation]:
        reports = self._reports()
        yield from self._summed(((each.name, each.gauges.in_use) for each in reports), **{_STATE: "used"})
        yield from self._summed(((each.name, each.gauges.idle) for each in reports), **{_STATE: "idle"})

    def _timeouts(self, options: CallbackOptions) -> Iterator[Observation]:
        totals = live.totals() if self in taps else {}
        return self._summed((name, total.counts.timeouts) for name, total in totals.items())

    def _findings(self, options: CallbackOptions) -> Iterator[Observation]:
        found = {
            (self._label(pool.name), each.code) for pool in merge(self._reports()) for each in diagnose(pool)
        }
        return (Observation(1, {_POOL: name, "forebay.diagnosis.code": code}) for name, code in found)


_instruments: WeakKeyDictionary[MeterProvider, _Instruments] = WeakKeyDictionary()

"""PgBouncer's statistics: totals since the start, and averages over the last `stats_period`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from forebay._proxy.records import Totals


class Figures(NamedTuple):
    """Times are in microseconds."""

    transactions: int = 0
    queries: int = 0
    received: int = 0
    sent: int = 0
    transaction_time: int = 0
    query_time: int = 0
    wait_time: int = 0

    @classmethod
    def of(cls, totals: Totals) -> "Figures":
        times = (totals.transaction_time, totals.query_time, totals.wait_time)
        counts = (totals.transactions, totals.queries, totals.received, totals.sent)
        return cls(*counts, *(round(seconds * 1e6) for seconds in times))


def added(figures: Iterable[Figures]) -> Figures:
    return Figures(*map(sum, zip(*figures, strict=True)))


class Averages:
    def __init__(self, now: float) -> None:
        self.renewed_at = now
        self._before: dict[str, Figures] = {}
        self._gains: dict[str, Figures] = {}
        self._seconds = 1.0

    def renew(self, totals: Mapping[str, Totals], now: float) -> None:
        current = {name: Figures.of(counts) for name, counts in totals.items()}
        self._gains = {
            name: Figures(
                *(max(0, new - old) for new, old in zip(figures, self._before.get(name, _NONE), strict=True))
            )
            for name, figures in current.items()
        }
        self._before, self._seconds, self.renewed_at = current, now - self.renewed_at, now

    def of(self, name: str | None) -> Figures:
        """Counts and waiting per second, and time per transaction and per query. None is every database."""
        gain = added(self._gains.values()) if name is None else self._gains.get(name, _NONE)
        return Figures(*(round(count / self._seconds) for count in gain))._replace(
            transaction_time=gain.transaction_time // max(1, gain.transactions),
            query_time=gain.query_time // max(1, gain.queries),
        )


_NONE = Figures()

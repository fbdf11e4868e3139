"""Which idle socket is least worth keeping: the one whose next use is expected last.

The expected gap comes from an endpoint's past visits. A first visit says nothing about the next, and
statements in quick succession are one visit, so the tenants of a sweep rank below every regular.
"""

from collections.abc import Iterable
from math import exp

from forebay._core.model import History, Slot

VISIT_GAP = 0.05  # a shorter pause counts as that fraction of a visit
_VISITS_REMEMBERED = 8
_DOUBT = 0.25  # seconds added to the span, so that a few quick visits do not pass for a habit
_SPARE_DISCOUNT = 8  # losing a second socket costs a short wait; losing the only one costs a connect


def note_arrival(history: History, now: float) -> None:
    gap = now - history.seen_at
    history.seen_at = now
    if gap < VISIT_GAP:
        history.brief += gap
    else:
        _settle(history)
        _add_visits(history, 1.0, gap)


def least_valuable(candidates: Iterable[Slot], now: float) -> Slot | None:
    return max(candidates, key=lambda slot: expected_gap(slot, now), default=None)


def expected_gap(slot: Slot, now: float) -> float:
    endpoint = slot.endpoint
    history = endpoint.history
    if history.brief:
        _settle(history)
    idle = now - slot.idle_since
    if endpoint.open > 1:
        idle *= _SPARE_DISCOUNT
    visits = history.visits + 1e-6
    # The last factor leans against an estimate that rests on few visits.
    return idle + (history.span + _DOUBT) / visits * (visits + 2) / (visits + 1)


def _settle(history: History) -> None:
    brief, history.brief = history.brief, 0.0
    if brief > 0:
        _add_visits(history, brief / VISIT_GAP, brief)


def _add_visits(history: History, visits: float, span: float) -> None:
    kept = exp(-visits / _VISITS_REMEMBERED)
    counted = _VISITS_REMEMBERED * (1 - kept)
    history.visits = history.visits * kept + counted
    history.span = history.span * kept + span * counted / visits

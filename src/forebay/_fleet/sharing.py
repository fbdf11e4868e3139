"""How many slots each member should have: weighted max-min fairness, and turns when slots are too few."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from forebay._fleet.records import Usage

PROFILE_WEIGHTS = {"api": 1.0, "worker": 0.5}  # of a member that was given none
LEAST_WEIGHT, MOST_WEIGHT = 0.001, 1000


class Bid(NamedTuple):
    usage: Usage
    weight: float = 1.0
    has: int = 0  # ties go to the holder, so that sockets do not move for nothing
    waits: bool = False  # it has requests and no slots


def divide(slots: int, bids: Sequence[Bid]) -> list[int]:
    """The shares of bidders that are given in the order of their turn. A share is 0, or at least `least`."""
    shares = [0] * len(bids)
    blocked = False
    for index, bid in enumerate(bids):
        if bid.usage.demand and not (blocked and bid.waits):
            if bid.usage.least <= slots:
                shares[index] = bid.usage.least
                slots -= bid.usage.least
            else:
                blocked = True  # or smaller bids would pass it for ever
    for wish in ("demand", "warm", "most"):
        slots = _fill(slots, shares, bids, [getattr(bid.usage, wish) for bid in bids])
    return shares


def _fill(slots: int, shares: list[int], bids: Sequence[Bid], wishes: list[int]) -> int:
    """Give slot after slot to whoever has the fewest for its weight. Returns what is left."""

    def place(index: int) -> tuple[float, bool, int]:
        return shares[index] / bids[index].weight, shares[index] >= bids[index].has, index

    # Those that missed their turn above get no way in here.
    eligible = (index for index, bid in enumerate(bids) if shares[index] or not bid.usage.demand)
    line = sorted(place(index) for index in eligible if shares[index] < wishes[index])
    while line and slots:
        index = heapq.heappop(line)[-1]
        step = 1 if shares[index] else bids[index].usage.least
        if step <= slots:
            shares[index] += step
            slots -= step
            if shares[index] < wishes[index]:
                heapq.heappush(line, place(index))
    return slots

"""A priority queue whose members can be moved or removed in constant time."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

T = TypeVar("T")


class Ranking(Generic[T]):
    """Lowest key first; equal keys in the order they were put."""

    __slots__ = ("_heap", "_puts", "members")

    def __init__(self) -> None:
        self.members: dict[T, tuple[float, int, T]] = {}
        # An entry that is no longer the one in `members` is stale, and is skipped when it surfaces.
        self._heap: list[tuple[float, int, T]] = []
        self._puts = 0

    def put(self, member: T, key: float) -> None:
        self._puts += 1
        self.members[member] = entry = (key, self._puts, member)
        if len(self._heap) > 2 * len(self.members) + 16:
            self._heap = list(self.members.values())
            heapify(self._heap)
        else:
            heappush(self._heap, entry)

    def discard(self, member: T) -> None:
        if self.members.pop(member, None) is not None and not self.members:
            self._heap.clear()

    def near_front(self, count: int) -> Iterator[T]:
        """Up to `count` members from the top levels of the heap: low keys, though not strictly the lowest."""
        members = self.members
        return (entry[2] for entry in self._heap[:count] if members.get(entry[2]) is entry)

    def first(self) -> tuple[float, T]:
        """The lowest key and its member. The ranking must not be empty."""
        heap = self._heap
        while True:
            key, _, member = entry = heap[0]
            if self.members.get(member) is entry:
                return key, member
            heappop(heap)

"""Counting the distinct names seen lately, in bounded memory."""

from collections.abc import Hashable, Iterable


class Distinct:
    """Exact up to `most` names. Beyond that it keeps those whose hash ends in zeros, and scales up.

    One thread adds, and any may count.
    """

    __slots__ = ("_most", "_sample")

    def __init__(self, most: int) -> None:
        self._most = most
        self._sample: tuple[int, dict[int, float]] = 0, {}  # a mask, and when each hash was last seen

    def __bool__(self) -> bool:
        return bool(self._sample[1])

    def add(self, name: Hashable, now: float) -> None:
        mask, seen = self._sample
        if not (code := hash(name)) & mask:
            seen[code] = now
            if len(seen) > self._most:
                mask = mask * 2 + 1
                self._sample = mask, {code: at for code, at in seen.items() if not code & mask}

    def forget(self, before: float) -> None:
        mask, seen = self._sample
        seen = {code: at for code, at in seen.items() if at >= before}
        while mask and len(seen) * (mask + 1) < self._most / 2:
            mask //= 2
        self._sample = mask, seen

    def count(self, since: float, also: Iterable[Hashable] = ()) -> int:
        mask, seen = self._sample
        codes = {code for code, at in seen.copy().items() if at >= since}
        codes.update(code for code in map(hash, also) if not code & mask)
        return len(codes) * (mask + 1)

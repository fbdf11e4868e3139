"""Where more connections stop buying throughput."""

from collections.abc import Sequence
from statistics import median

NEAR = 0.9  # of the plateau: what the knee must deliver
_PLATEAU = 0.85  # of the peak: the points that make up the plateau
_STEPS_BEYOND = 2


def ladder(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on, ending at `most`."""
    rungs = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    # A last step of a few per cent would look flat on any curve.
    return sorted({rung for rung in rungs if rung * 1.15 <= most} | {most})


def knee_of(counts: Sequence[int], throughputs: Sequence[float]) -> int | None:
    """The fewest connections that come near the plateau, or None if the curve may still be rising."""
    # A median of three drops a lone spike or dip, and leaves a steady rise or fall as it is.
    smooth = [
        median(throughputs[at - 1 : at + 2]) if 0 < at < len(throughputs) - 1 else own
        for at, own in enumerate(throughputs)
    ]
    peak = max(smooth, default=0)
    if peak <= 0:
        return None
    plateau = median(value for value in smooth if value >= _PLATEAU * peak)
    near = (at for at, own in enumerate(throughputs) if min(own, smooth[at]) >= NEAR * plateau)
    at = next(near, len(counts))
    return counts[at] if at + _STEPS_BEYOND < len(counts) else None

"""Whether the tenants that a process serves fit in its sockets."""

from typing import Literal

Regime = Literal["resident", "cold starts", "thrashing"]

_WELL_OVER = 2


def regime(active: float, window: float) -> Regime:
    """`active` is A, the tenants that need a socket of their own; `window` is how many can have one."""
    if active <= window:
        return "resident"
    return "cold starts" if active <= _WELL_OVER * window else "thrashing"

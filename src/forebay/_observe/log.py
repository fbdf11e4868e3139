"""The pool's log, which never floods: each kind of line has a small allowance, and counts the rest."""

import logging
from dataclasses import dataclass
from time import monotonic

logger = logging.getLogger("forebay")

_LINES, _WINDOW = 10, 10.0


@dataclass(slots=True)
class _Allowance:
    renewed_at: float
    level: int
    used: int = 0


class Log:
    """Takes no lock: a race can only miscount the lines left out."""

    def __init__(self) -> None:
        self._allowances: dict[str, _Allowance] = {}

    def write(self, kind: str, level: int, message: str, *args: object) -> None:
        if not logger.isEnabledFor(level):
            return
        allowance = self._allowances.get(kind) or self._allowances.setdefault(
            kind, _Allowance(monotonic(), level)
        )
        allowance.used += 1
        if allowance.used <= _LINES:
            logger.log(level, message, *args)

    def renew(self, now: float) -> None:
        for kind, allowance in list(self._allowances.items()):
            if now - allowance.renewed_at >= _WINDOW:
                del self._allowances[kind]
                if allowance.used > _LINES:
                    logger.log(
                        allowance.level, "%d more %s in %.0f s", allowance.used - _LINES, kind, _WINDOW
                    )

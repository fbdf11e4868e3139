"""The leases that a sweep's function takes: in the background lane, and willing to wait."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any

from forebay._errors import AcquireTimeout, Overloaded, Unavailable
from forebay._pool.lease import AsyncLease, BaseLease, Lease

_SHORTEST_TRY = 1.0  # each try joins the queue anew, and the background lane is served by age
_PAUSE_WHEN_SHED = 0.1


@dataclass(eq=False, slots=True)
class Patience:
    seconds: float


current_patience: ContextVar[Patience | None] = ContextVar("forebay.patience", default=None)


class _Patient(BaseLease):
    """Tries again while the pool is busy. One long deadline would wait as long for a dead database."""

    __slots__ = ()

    async def _acquire(self, holder: int) -> Any:
        patience, runtime = current_patience.get(), self.engine.runtime
        if patience is None:
            return await super()._acquire(holder)
        started, one_try = monotonic(), max(_SHORTEST_TRY, self.engine.config.settings.acquire_timeout)
        while True:
            self.timeout = min(one_try, max(0.0, started + patience.seconds - monotonic()))
            try:
                return await super()._acquire(holder)
            except (AcquireTimeout, Overloaded) as error:
                # A caller that holds another connection may be waiting for itself.
                hopeless = isinstance(error, Unavailable) or getattr(error, "nested", False)
                if hopeless or monotonic() + _PAUSE_WHEN_SHED >= started + patience.seconds:
                    raise
                if isinstance(error, Overloaded):
                    await runtime.wait(runtime.waker(), _PAUSE_WHEN_SHED)


class PatientLease(_Patient, Lease[Any]):
    __slots__ = ()


class AsyncPatientLease(_Patient, AsyncLease[Any]):
    __slots__ = ()

"""Taking one tenant out of service."""

from __future__ import annotations

import os
from collections.abc import Generator
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from forebay._core import State
from forebay._errors import DrainTimeout
from forebay._observe.stats import by_site, describe, duration
from forebay._pool.lease import AsyncLease, BaseLease, Lease
from forebay._pool.reporting import leases

if TYPE_CHECKING:
    from forebay._pool.base import BasePool

C = TypeVar("C")
L = TypeVar("L", bound=BaseLease)

_CLOSING_TIME = 5.0  # a close ends by itself, so it does not count against the timeout


class BaseDrain:
    def __init__(self, pool: BasePool, tenant: str, timeout: float) -> None:
        self._pool, self._tenant, self._timeout = pool, tenant, timeout
        self._engine = pool._running()
        self._blocks = False

    def resume(self) -> None:
        """Lift the block. The tenant is looked up afresh, so it may have moved. Safe to repeat."""
        if self._blocks:
            self._blocks = False
            if self._engine.pid == os.getpid():  # a forked child inherits no block
                self._engine.administer(self._lift)

    def _lift(self) -> None:
        engine = self._engine
        engine.invalidate(self._tenant)
        with engine.lock:
            engine.drains[self._tenant] -= 1
            if not engine.drains[self._tenant]:
                del engine.drains[self._tenant]
        engine.resumed.fire()

    async def _empty(self) -> None:
        if self._blocks:
            return
        engine = self._engine
        engine.start()
        with engine.lock:
            engine.drains[self._tenant] = engine.drains.get(self._tenant, 0) + 1
            self._blocks = True
        try:
            slots, deadline = engine.invalidate(self._tenant), monotonic() + self._timeout
            if not await engine.changed.until(lambda: all(slot.holder is None for slot in slots), deadline):
                with engine.lock:
                    holders = by_site(leases(slots, monotonic()))
                if holders:
                    raise DrainTimeout(
                        f"the tenant's leases outlasted {duration(self._timeout)}.{describe(holders)}"
                    )
            deadline = max(deadline, monotonic() + _CLOSING_TIME)
            if not await engine.changed.until(
                lambda: all(slot.state is State.GONE for slot in slots), deadline
            ):
                raise DrainTimeout("the tenant's connections did not close in time")
        except BaseException:
            self.resume()
            raise

    def _privileged(self, lease: L) -> L:
        lease.bypasses_drain = self._blocks
        return lease


class Drain(BaseDrain, Generic[C]):
    """The block on a drained tenant. It holds until `resume()`, or the end of a `with` block."""

    def connection(self, *, lane: str | None = None, timeout: float | None = None) -> Lease[C]:
        """A connection that passes the block, for a migration."""
        lease: Lease[C] = self._pool._lease(self._tenant or None, lane=lane, timeout=timeout)
        return self._privileged(lease)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()


class AsyncDrain(BaseDrain, Generic[C]):
    """Await it to drain and hold the block until `resume()`, or use it with `async with`."""

    def connection(self, *, lane: str | None = None, timeout: float | None = None) -> AsyncLease[C]:
        """A connection that passes the block, for a migration."""
        lease: AsyncLease[C] = self._pool._lease(self._tenant or None, lane=lane, timeout=timeout)
        return self._privileged(lease)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._empty()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.resume()

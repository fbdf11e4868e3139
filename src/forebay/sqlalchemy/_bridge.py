"""What SQLAlchemy takes for its pool. Each checkout is one lease, and the forebay pool does the rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from functools import cached_property
from time import monotonic
from types import coroutine
from typing import Any, Self

from greenlet import getcurrent  # type: ignore[import-untyped, unused-ignore]
from sqlalchemy import exc, pool
from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet

from forebay._core import Reason, State
from forebay._drivers.link import Fault, released
from forebay._pool.placed import lease_from
from forebay._pool.runtime import drive
from forebay.sqlalchemy._connect import Connector

_CLOSING_TIME = 7.0
_ROLL_BACK = Exception()  # a lease that ends with an error commits nothing; this one is never raised


class Bridge(pool.Pool):
    pool: Any
    connector: Connector
    has_tenants: bool

    def __init__(self) -> None:
        super().__init__(self.connect)

    def connect(self, tenant: str | None = None) -> Checkout:
        checkout = Checkout()
        checkout._bridge = self
        if self._dialect.is_async:
            if not in_greenlet():
                raise exc.MissingGreenlet("this engine is asynchronous: await it, or use run_sync()")
            spawner = getcurrent().parent.gr_frame  # the site is a coroutine that awaits this greenlet
            checkout._lease = lease = lease_from(spawner.f_back or spawner, self.pool, tenant)
            handle = _await_eagerly(lease.__aenter__())
            checkout.dbapi_connection = self.connector.setups[lease.link].wrap(handle)
        else:
            checkout._lease = lease = self.pool.connection(tenant)
            checkout.dbapi_connection = lease.__enter__()
        checkout.tenant = lease.tenant
        if self.dispatch.checkout:
            try:
                self.dispatch.checkout(checkout.dbapi_connection, checkout, checkout)
            except BaseException as error:
                checkout.invalidate(error)
                raise
        return checkout

    def _invalidate(self, connection: Any, exception: Any = None, _checkin: bool = True) -> None:
        """One lost connection says nothing about other tenants', and the pool checks each before lending."""

    def dispose(self) -> None:
        engine = self.pool._running()

        async def close_idle() -> None:
            engine.start()
            engine.retire(lambda slot: True, Reason.RETIRED)
            await engine.changed.until(
                lambda: not any(slot.state is State.CLOSING for slot in list(engine.scheduler.slots)),
                monotonic() + _CLOSING_TIME,
            )

        if engine.scheduler.slots:
            await_only(close_idle()) if self._dialect.is_async else drive(close_idle())

    def recreate(self) -> Self:
        return self  # a second pool would be a second budget

    def status(self) -> str:
        stats = self.pool.stats()
        return f"forebay: {stats.in_use} in use, {stats.idle} idle, {stats.waiting} waiting"


def _await_eagerly(steps: Any) -> Any:
    """A warm checkout never suspends, and so needs no switch to the loop's greenlet and back."""
    try:
        pending = steps.send(None)
    except StopIteration as end:
        return end.value
    return await_only(_resume(steps, pending))


@coroutine
def _resume(steps: Any, pending: Any) -> Generator[Any, None, Any]:
    while True:
        try:
            yield pending
        except BaseException as error:
            try:
                pending = steps.throw(error)
            except StopIteration as end:
                return end.value
        else:
            return (yield from steps)


class Checkout(pool.PoolProxiedConnection, pool.ConnectionPoolEntry):
    """Both the connection and the record that SQLAlchemy's events get. It lasts for one lease."""

    _bridge: Bridge
    _lease: Any
    dbapi_connection: Any = None
    tenant: str | None = None
    is_detached = False

    @property
    def is_valid(self) -> bool:
        return self.dbapi_connection is not None

    @property
    def in_use(self) -> bool:
        return self.is_valid

    @property
    def driver_connection(self) -> Any:  # type: ignore[override]
        return self._lease.handle

    @cached_property
    def info(self) -> dict[Any, Any]:
        """A copy, since the connection's next lease may be another tenant's."""
        return dict(self._bridge.connector.setups[self._lease.link].info)

    @cached_property
    def record_info(self) -> dict[Any, Any]:
        return dict(self._bridge.connector.setups[self._lease.link].record_info)

    @property
    def _connection_record(self) -> Self:
        return self

    @property
    def finalize_callback(self) -> deque[Any]:
        """SQLAlchemy's steps to undo an isolation level, which the end of a lease undoes anyway."""
        return deque()

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        if self.dbapi_connection is None:
            raise released()
        return self.dbapi_connection.cursor(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self.dbapi_connection is None and not name.startswith("_"):
            raise released()
        return getattr(self.dbapi_connection, name)

    def detach(self) -> None:
        raise exc.InvalidRequestError("a detached connection would escape the budget; keep it checked out")

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        connection, link, events = self.dbapi_connection, self._lease.link, self._bridge.dispatch
        if connection is None:
            return
        link.fault = link.fault or Fault.WORN
        if soft:
            events.soft_invalidate(connection, self, e)
            return
        try:
            events.invalidate(connection, self, e)
            events.checkin(None, self)
        finally:
            self._end(e or _ROLL_BACK)

    def close(self, transaction_reset: bool = False) -> None:
        connection, events = self.dbapi_connection, self._bridge.dispatch
        if connection is None:
            return
        try:
            if events.reset:
                events.reset(connection, self, pool.PoolResetState(transaction_reset, False, True))
            if events.checkin:
                events.checkin(connection, self)
        except BaseException:
            self._lease.link.fault = self._lease.link.fault or Fault.WORN
            raise
        finally:
            self._end(_ROLL_BACK)

    _close_special = close

    def _end(self, error: BaseException) -> None:
        self.dbapi_connection = None
        lease = self._lease
        if not self._bridge._dialect.is_async:
            lease.__exit__(type(error), error, None)
        elif in_greenlet() and isinstance(error, Exception):
            if lease._exit(type(error), error, None) is None:  # a clean release needs no trip to the loop
                await_only(lease.__aexit__(type(error), error, None))
        elif lease.token is not None:  # cancelled or being collected, so there is no waiting
            lease._hand_over()

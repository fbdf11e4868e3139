"""`Pool` and `AsyncPool`: the same calls, typed for threads and for asyncio."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from forebay._pool import mongodb
from forebay._pool.base import BasePool
from forebay._pool.drain import AsyncDrain, Drain
from forebay._pool.lease import AsyncLease, Lease
from forebay._pool.owners import AsyncOwnerIndex, IndexArguments, OwnerIndex, TenantSource
from forebay._pool.runtime import drive
from forebay._pool.sweep_results import Sweep, SweepArguments
from forebay._pool.sweeps import Sweeper, Tenants
from forebay._settings import check_timeout
from forebay._tenancy.context import TenantId

if TYPE_CHECKING:
    import psycopg
    import typing_extensions
    from psycopg.rows import TupleRow

    C = typing_extensions.TypeVar("C", default=psycopg.Connection[TupleRow])
    A = typing_extensions.TypeVar("A", default=psycopg.AsyncConnection[TupleRow])
else:
    C, A = TypeVar("C"), TypeVar("A")
T = TypeVar("T")

_DRAIN_TIMEOUT = 30.0


class Pool(BasePool, Generic[C]):
    """A pool for threads. Annotate it as `Pool[sqlite3.Connection]` for a driver other than psycopg."""

    _asynchronous = False

    if TYPE_CHECKING:

        def connection(
            self, tenant: TenantId | None = None, *, lane: str | None = None, timeout: float | None = None
        ) -> Lease[C]:
            """Hold a connection for a block, which DB-API drivers commit, or roll back on an exception."""

    else:
        connection = BasePool._lease

    def transaction(
        self, tenant: TenantId | None = None, *, lane: str | None = None, timeout: float | None = None
    ) -> Lease[C]:
        """Hold a connection for a block that is one transaction."""
        lease = self.connection(tenant, lane=lane, timeout=timeout)
        lease.transactional = True
        return lease

    def central(self, *, timeout: float | None = None) -> Lease[C]:
        """Hold a connection to the shared database, from slots that tenants cannot take."""
        return self._to_central(self.connection(timeout=timeout))

    def execute(
        self,
        sql: Any,
        params: Any = None,
        *,
        tenant: TenantId | None = None,
        lane: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """Run and commit one statement. Returns its row count, or -1 if it has none."""
        count: int = self.connection(tenant, lane=lane, timeout=timeout).run(sql, params, "count")
        return count

    def fetchone(
        self,
        sql: Any,
        params: Any = None,
        *,
        tenant: TenantId | None = None,
        lane: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Run and commit one statement. Returns its first row, or None."""
        return self.connection(tenant, lane=lane, timeout=timeout).run(sql, params, "one")

    def fetchall(
        self,
        sql: Any,
        params: Any = None,
        *,
        tenant: TenantId | None = None,
        lane: str | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Run and commit one statement. Returns its rows."""
        rows: list[Any] = self.connection(tenant, lane=lane, timeout=timeout).run(sql, params, "all")
        return rows

    def provision(self, tenant: TenantId | None = None) -> None:
        """Create a tenant's MongoDB database, which no other call will do. Safe to repeat."""
        drive(mongodb.provision(self.connection(tenant), asynchronous=False))

    def drain(self, tenant: TenantId | None = None, *, timeout: float = _DRAIN_TIMEOUT) -> Drain[C]:
        """Block the tenant's new leases, wait for current ones, close its connections, hold the block."""
        drain: Drain[C] = Drain(self, self._name(tenant), check_timeout(timeout))
        drive(drain._empty())
        return drain

    def each_tenant(
        self, fn: Callable[[str], T], tenants: Iterable[TenantId], **options: Unpack[SweepArguments]
    ) -> Sweep[T]:
        """Call `fn(tenant)` as each tenant, a few at once. Its leases wait in the background lane."""
        self._check_tool("each_tenant", options, SweepArguments.__annotations__)
        return drive(Sweeper[T](self._running(), fn, tenants, **options).run())

    def owner_index(
        self,
        name: str,
        probe: Callable[[str, Any], T | None],
        tenants: TenantSource,
        **options: Unpack[IndexArguments],
    ) -> OwnerIndex[T]:
        """An index from keys to tenants. `probe(tenant, key)` returns the tenant's object, or None."""
        self._check_tool("owner_index", options, IndexArguments.__annotations__)
        return OwnerIndex(self, name, probe, tenants, **options)

    def close(self, timeout: float | None = None) -> None:
        """Refuse new leases, give current ones `timeout` seconds to end, and close everything."""
        drive(self._close(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncPool(BasePool, Generic[A]):
    """A pool for asyncio. Annotate it as `AsyncPool[asyncpg.Connection]` for a driver other than psycopg."""

    _asynchronous = True

    if TYPE_CHECKING:

        def connection(
            self, tenant: TenantId | None = None, *, lane: str | None = None, timeout: float | None = None
        ) -> AsyncLease[A]:
            """Hold a connection for a block, which DB-API drivers commit, or roll back on an exception."""

    else:
        connection = BasePool._lease

    def transaction(
        self, tenant: TenantId | None = None, *, lane: str | None = None, timeout: float | None = None
    ) -> AsyncLease[A]:
        """Hold a connection for a block that is one transaction."""
        lease = self.connection(tenant, lane=lane, timeout=timeout)
        lease.transactional = True
        return lease

    def central(self, *, timeout: float | None = None) -> AsyncLease[A]:
        """Hold a connection to the shared database, from slots that tenants cannot take."""
        return self._to_central(self.connection(timeout=timeout))

    # These are not `async def`, so that the tenant and the call site are the caller's even in a new task.

    def execute(
        self,
        sql: Any,
        params: Any = None,
        *,
        tenant: TenantId | None = None,
        lane: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, int]:
        """Run and commit one statement. Returns its row count, or -1 if it has none."""
        return self.connection(tenant, lane=lane, timeout=timeout).run(sql, params, "count")

    def fetchone(
        self,
        sql: Any,
        params: Any = None,
        *,
        tenant: TenantId | None = None,
        lane: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Run and commit one statement. Returns its first row, or None."""
        return self.connection(tenant, lane=lane, timeout=timeout).run(sql, params, "one")

    def fetchall(
        self,
        sql: Any,
        params: Any = None,
        *,
        tenant: TenantId | None = None,
        lane: str | None = None,
        timeout: float | None = None,
    ) -> Coroutine[Any, Any, list[Any]]:
        """Run and commit one statement. Returns its rows."""
        return self.connection(tenant, lane=lane, timeout=timeout).run(sql, params, "all")

    async def provision(self, tenant: TenantId | None = None) -> None:
        """Create a tenant's MongoDB database, which no other call will do. Safe to repeat."""
        await mongodb.provision(self.connection(tenant), asynchronous=True)

    def drain(self, tenant: TenantId | None = None, *, timeout: float = _DRAIN_TIMEOUT) -> AsyncDrain[A]:
        """Block the tenant's new leases, wait for current ones, close its connections, hold the block."""
        return AsyncDrain(self, self._name(tenant), check_timeout(timeout))

    async def each_tenant(
        self, fn: Callable[[str], Awaitable[T]], tenants: Tenants, **options: Unpack[SweepArguments]
    ) -> Sweep[T]:
        """Await `fn(tenant)` as each tenant, a few at once. Its leases wait in the background lane."""
        self._check_tool("each_tenant", options, SweepArguments.__annotations__)
        return await Sweeper[T](self._running(), fn, tenants, **options).run()

    def owner_index(
        self,
        name: str,
        probe: Callable[[str, Any], Awaitable[T | None]],
        tenants: TenantSource,
        **options: Unpack[IndexArguments],
    ) -> AsyncOwnerIndex[T]:
        """An index from keys to tenants. `probe(tenant, key)` returns the tenant's object, or None."""
        self._check_tool("owner_index", options, IndexArguments.__annotations__)
        return AsyncOwnerIndex(self, name, probe, tenants, **options)

    async def close(self, timeout: float | None = None) -> None:
        """Refuse new leases, give current ones `timeout` seconds to end, and close everything."""
        await self._close(timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

"""What Django takes for its connection. It holds a lease only while something needs that very session."""

from __future__ import annotations

from functools import cache
from sys import _getframe
from typing import Any

import psycopg
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db.transaction import TransactionManagementError

from forebay._errors import NoTenant, TenantMismatch
from forebay._pool.placed import lease_from
from forebay._tenancy.context import current_tenant
from forebay.django._awaiting import awaiting
from forebay.django._config import get_pool, is_central, tenant_aliases
from forebay.django._parking import Lot, may_serve_again, park

# Frames that stand between the application's line and the pool.
_GO_BETWEENS = ("django.db.", "django.utils.", "django.template.", "django.shortcuts", "forebay.django.")
_UNFINISHED = Exception("a lease that ends with this is rolled back")


@cache
def _is_go_between(module: str | None) -> bool:
    return str(module).startswith(_GO_BETWEENS)


class NoTenantSelected(NoTenant, ImproperlyConfigured, CommandError):
    """Django's commands pass over an improperly configured database, so `runserver` starts.

    One that needs the database, such as `migrate`, prints a `CommandError` as one line.
    """


class Held:
    """A lease, and the reasons to keep it."""

    __slots__ = ("tenant", "lease", "handle", "stateful", "in_transaction", "cursors", "had_cursor")

    def __init__(self, tenant: str | None, lease: Any) -> None:
        self.tenant = tenant
        self.lease = lease
        self.handle = lease.__enter__()
        self.stateful = self.in_transaction = self.had_cursor = False
        self.cursors = 0  # open on the server

    def release(self) -> None:
        self.lease.__exit__(Exception, _UNFINISHED, None)


class LogicalConnection:
    def __init__(self, wrapper: Any, isolation_level: psycopg.IsolationLevel | None) -> None:
        self.held: dict[str | None, Held] = {}  # by tenant
        self.autocommit = True
        self.closed = False
        self.savepoints: list[str] = []
        self.addressing_transaction = False  # statements are for the transaction, whoever is current
        self._wrapper = wrapper
        self._isolation_level = isolation_level
        self._has_tenants = wrapper.alias in tenant_aliases()
        self._is_central = is_central(wrapper.alias)
        self._owners: dict[str, str | None] = {}  # by transaction
        self._parked: tuple[Held, Lot] | None = None

    def __getattr__(self, name: str) -> Any:
        """The rest of psycopg's connection."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.pin(), name)

    def tenant(self) -> str | None:
        return current_tenant() if self._has_tenants else None

    def pin(self) -> Any:
        """The driver's connection. Nobody can tell what is done with it, so it is kept like state."""
        held = self.borrow()
        held.stateful, held.lease.link.spare_cursor = True, None
        return held.handle

    def borrow(self) -> Held:
        """The current tenant's lease. Call `settle` after using it."""
        if self.closed:
            raise psycopg.OperationalError("the connection is closed")
        tenant = self.tenant()
        if tenant is None and self._has_tenants:
            raise NoTenantSelected(
                'no tenant is selected: use TenantMiddleware or `with forebay.tenant("...")`, '
                "and for commands `manage.py as_tenant` or `manage.py migrate_tenants`"
            )
        if not self.autocommit:
            self._claim_transaction(tenant)
        held = self.held.get(tenant)
        if held is None:
            held = self._parked and self._unpark(tenant)
            held = self.held[tenant] = held or Held(tenant, self._lease())
        if not (self.autocommit or held.in_transaction):
            self._join_transaction(held)
        return held

    def settle(self, held: Held) -> None:
        """Give the lease back, unless something still depends on its session."""
        if self.held.get(held.tenant) is not held:
            return
        link = held.lease.link
        if link.dirty and not held.had_cursor:  # a closed cursor leaves the link dirty, and nothing to keep
            held.stateful = True
        if not (held.stateful or held.in_transaction or held.cursors or link.in_transaction()):
            del self.held[held.tenant]
            contended = held.lease.engine.scheduler.queue.size
            if contended and self._parked is None and (lot := park(held.lease, held.release)):
                self._parked = held, lot
            else:
                held.release()

    def transaction_members(self) -> list[Held]:
        """One at most, except under a test case."""
        return [held for held in self.held.values() if held.in_transaction]

    def set_autocommit(self, autocommit: bool) -> None:
        if autocommit:
            for held in self.transaction_members():
                self._leave_transaction(held)
        self.autocommit = autocommit

    def commit(self) -> None:
        self._end_transaction("commit")

    def rollback(self) -> None:
        self._end_transaction("rollback")

    def close(self) -> None:
        self.closed = True
        self._unpark()
        for held in list(self.held.values()):
            self._release(held)

    def let_go(self, tenant: str) -> None:
        """End one tenant's lease, with whatever state it has."""
        self._unpark()
        if (held := self.held.get(tenant)) is not None:
            if held.in_transaction or held.lease.link.in_transaction():
                raise TransactionManagementError("this tenant's transaction is still open; end it first")
            self._release(held)

    def _unpark(self, *wanted: str | None) -> Held | None:
        """The parked lease, if it is still there and is a wanted tenant's. Any other is released."""
        parked, self._parked = self._parked, None
        if parked is not None and parked[1].take(parked[0].lease):
            if parked[0].tenant in wanted and may_serve_again(parked[0].lease):
                return parked[0]
            parked[0].release()
        return None

    def _lease(self) -> Any:
        frame = awaiting.get() or _getframe(2)
        while _is_go_between(frame.f_globals.get("__name__")) and (caller := frame.f_back):
            frame = caller
        return lease_from(frame, get_pool(self._wrapper.alias), central=self._is_central)

    def _release(self, held: Held) -> None:
        del self.held[held.tenant]
        held.release()

    def _claim_transaction(self, tenant: str | None) -> None:
        transaction: str | None = ""
        blocks = self._wrapper.atomic_blocks
        if blocks and blocks[0]._from_testcase:
            # A test case's transaction spans tenants. The application's own is then a savepoint.
            nested = zip(blocks[1:], self._wrapper.savepoint_ids, strict=False)
            transaction = next((sid for block, sid in nested if sid and not block._from_testcase), None)
        if transaction is not None and self._owners.setdefault(transaction, tenant) != tenant:
            raise TenantMismatch("this transaction belongs to another tenant; end it before you switch")

    def _join_transaction(self, held: Held) -> None:
        held.in_transaction = True
        held.handle.autocommit = False
        if self._isolation_level is not None:
            held.handle.isolation_level = self._isolation_level
        for sid in self.savepoints:
            held.handle.execute(self._wrapper.ops.savepoint_create_sql(sid))

    def _leave_transaction(self, held: Held) -> None:
        if not held.handle.closed:
            held.handle.autocommit = True
        held.in_transaction = False
        self.settle(held)

    def _end_transaction(self, verb: str) -> None:
        if self.closed:
            raise psycopg.OperationalError("the connection is closed")
        for held in list(self.held.values()):
            if held.in_transaction or held.tenant == self.tenant():
                getattr(held.handle, verb)()
                self._leave_transaction(held)
        self.savepoints.clear()
        self._owners.clear()

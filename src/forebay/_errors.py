"""The pool's errors. Applications show them to clients, so no message holds a password, a host or
another tenant's name. Query errors stay the driver's own."""

from contextvars import ContextVar
from dataclasses import dataclass


class Error(Exception):
    """The base of every error that the pool raises."""


# Web frameworks turn an exception into a 500 before any middleware sees it, so the middleware looks here.
refusals: ContextVar[list[Error] | None] = ContextVar("forebay.refusals", default=None)


class Refusal(Error):
    """An error that has an HTTP status of its own."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if (latest := refusals.get()) is not None:
            latest[:] = [self]


class ConfigError(Error):
    """A setting, URL or call cannot work. The message says how to mend it."""


class NoTenant(Refusal):
    """The pool has tenants and none was named."""


class UnknownTenant(Refusal):
    """No such tenant exists, or the name cannot be a tenant's."""


class TenantMismatch(Error):
    """Something that belongs to one tenant was used under another."""


class Overloaded(Refusal):
    """The queue is full, and this request belonged to the longest backlog."""


class SearchLimited(Overloaded):
    """A key is not in the owner index, and no search may start now. It may still have an owner."""


class OwnerConflict(Error):
    """Two tenants claim one key of an owner index."""


class Unavailable(Refusal):
    """The tenant's database cannot be reached. `__cause__` holds the driver's error."""


class ConnectionReleased(Error):
    """A connection, or something made from it, was used after its lease ended."""


class PoolClosed(Refusal):
    """The pool has been closed."""


class DrainTimeout(Error):
    """The tenant's leases did not end in time. The block has been lifted."""


@dataclass(frozen=True, slots=True)
class Holders:
    """The current leases from one call site. Times are means, in seconds."""

    site: str
    count: int
    held: float
    in_database: float


class AcquireTimeout(Refusal):
    """No connection came within the deadline."""

    def __init__(
        self,
        message: str,
        *,
        waited: float = 0.0,
        in_use: int = 0,
        waiting: int = 0,
        holders: tuple[Holders, ...] = (),
        limit: str | None = None,
        nested: bool = False,
    ) -> None:
        super().__init__(message)
        self.waited = waited
        self.in_use = in_use
        self.waiting = waiting
        self.holders = holders
        self.limit = limit  # the setting that was in the way, if one was
        self.nested = nested  # the caller held another connection while it waited


class ConnectTimeout(AcquireTimeout, Unavailable):
    """The deadline passed because of the database, and not because the pool was full."""


# SQLite and MySQL report these three as one type. There the driver's error is also one of these.


class StatementTimeout(Exception):
    """A statement ran past `statement_timeout`."""


class LockTimeout(Exception):
    """A statement waited past `lock_timeout`."""


class IdleInTransactionTimeout(Exception):
    """A transaction sat idle past `idle_in_transaction_timeout`, and was rolled back."""

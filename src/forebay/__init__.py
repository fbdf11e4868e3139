"""A connection pool that serves any number of tenants from one hard budget."""

from forebay._errors import (
    AcquireTimeout,
    ConfigError,
    ConnectionReleased,
    ConnectTimeout,
    DrainTimeout,
    Error,
    Holders,
    IdleInTransactionTimeout,
    LockTimeout,
    NoTenant,
    Overloaded,
    PoolClosed,
    StatementTimeout,
    TenantMismatch,
    Unavailable,
    UnknownTenant,
)
from forebay._observe.stats import LeaseStats, SiteStats, Stats
from forebay._pool.pools import AsyncPool, Pool
from forebay._settings import Settings, logarithmic
from forebay._tenancy.context import current_tenant, tenant
from forebay._tenancy.targets import Target

__all__ = [
    "Pool",
    "AsyncPool",
    "Target",
    "tenant",
    "current_tenant",
    "logarithmic",
    "Settings",
    "Stats",
    "LeaseStats",
    "SiteStats",
    "Holders",
    "Error",
    "AcquireTimeout",
    "ConfigError",
    "ConnectionReleased",
    "ConnectTimeout",
    "DrainTimeout",
    "NoTenant",
    "Overloaded",
    "PoolClosed",
    "TenantMismatch",
    "Unavailable",
    "UnknownTenant",
    "StatementTimeout",
    "LockTimeout",
    "IdleInTransactionTimeout",
]

"""The names that `forebay` exports."""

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
    OwnerConflict,
    PoolClosed,
    SearchLimited,
    StatementTimeout,
    TenantMismatch,
    Unavailable,
    UnknownTenant,
)
from forebay._fleet import Fleet
from forebay._observe.finding import Finding
from forebay._observe.report import Report
from forebay._observe.stats import LeaseStats, Percentiles, SiteStats, Stats
from forebay._pool.directory import Directory
from forebay._pool.owners import AsyncOwnerIndex, Owned, OwnerIndex
from forebay._pool.pools import AsyncPool, Pool
from forebay._pool.sweep_results import Progress, Sweep
from forebay._settings import Settings, logarithmic
from forebay._tenancy.context import carry, current_tenant, tenant
from forebay._tenancy.replicas import replica_for
from forebay._tenancy.targets import Target

__all__ = [
    "Pool",
    "AsyncPool",
    "Target",
    "Directory",
    "Fleet",
    "tenant",
    "current_tenant",
    "carry",
    "logarithmic",
    "replica_for",
    "Sweep",
    "Progress",
    "OwnerIndex",
    "AsyncOwnerIndex",
    "Owned",
    "Settings",
    "Stats",
    "LeaseStats",
    "SiteStats",
    "Percentiles",
    "Holders",
    "Finding",
    "Report",
    "Error",
    "AcquireTimeout",
    "ConfigError",
    "ConnectionReleased",
    "ConnectTimeout",
    "DrainTimeout",
    "NoTenant",
    "Overloaded",
    "OwnerConflict",
    "PoolClosed",
    "SearchLimited",
    "TenantMismatch",
    "Unavailable",
    "UnknownTenant",
    "StatementTimeout",
    "LockTimeout",
    "IdleInTransactionTimeout",
]

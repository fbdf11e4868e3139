"""Leases for a framework that knows where the application's line is.

The search for a call site stops at this module, which spares each checkout a walk that leads nowhere.
"""

from types import FrameType
from typing import Any


def lease_from(frame: FrameType, pool: Any, tenant: str | None = None, *, central: bool = False) -> Any:
    """Its call site is looked for from `frame` outwards."""
    lease = pool.central() if central else pool.connection(tenant)
    lease.site = pool._sites.find(frame)
    return lease

"""A PostgreSQL backend for Django: `"ENGINE": "forebay.django"`."""

from forebay.django._config import get_pool
from forebay.django._tenants import create_tenant, drop_tenant, each_tenant, list_tenants

__all__ = ["create_tenant", "drop_tenant", "each_tenant", "get_pool", "list_tenants"]

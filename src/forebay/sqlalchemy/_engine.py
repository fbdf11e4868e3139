"""Engines and connections that know their tenant."""

from typing import Any

from sqlalchemy.engine.base import Connection, Engine, OptionEngine

from forebay._tenancy.context import tenant


class TenantConnection(Connection):
    tenant: str | None = None

    def _revalidate_connection(self) -> Any:
        with tenant(self.tenant):  # the replacement for a lost connection leads to the same tenant
            return super()._revalidate_connection()


class TenantEngine(Engine):
    tenant: str | None = None  # None follows `forebay.tenant`
    pool: Any

    def connect(self) -> Connection:
        connection = TenantConnection(self)
        checkout: Any = connection._dbapi_connection
        connection.tenant = checkout.tenant
        return connection

    def raw_connection(self) -> Any:
        return self.pool.connect(self.tenant)


class TenantView(OptionEngine, TenantEngine):
    """What `for_tenant` and `execution_options` return."""

    def __init__(self, proxied: Any, execution_options: Any) -> None:
        super().__init__(proxied, execution_options)
        self.tenant = proxied.tenant


TenantEngine._option_cls = TenantView

"""Engines and connections that know their tenant."""

from typing import Any
from weakref import ref

from sqlalchemy.engine.base import Connection, Engine, OptionEngine
from sqlalchemy.engine.cursor import CursorFetchStrategy

from forebay._tenancy.context import tenant
from forebay.sqlalchemy._results import SQLITE_ROWS_KEPT, Unread


class TenantConnection(Connection):
    tenant: str | None = None
    _unread: set[ref[Unread]] | None = None

    def _execute_context(self, *args: Any, **kwargs: Any) -> Any:
        result: Any = Connection._execute_context(self, *args, **kwargs)
        if type(result.cursor_strategy) is CursorFetchStrategy and not self.dialect.is_async:
            if self._unread is None:
                self._unread = set()
            result.cursor_strategy = unread = Unread(result.cursor)
            self._unread.add(ref(unread, self._unread.discard))
        return result

    def close(self) -> None:
        try:
            while self._unread:
                if (unread := self._unread.pop()()) is not None:
                    unread.keep(SQLITE_ROWS_KEPT if self.dialect.name == "sqlite" else None)
        finally:
            Connection.close(self)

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

"""What a pool does differently for MongoDB: it leaves room for monitors, and it can create a tenant."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from forebay._errors import ConfigError
from forebay._settings import Settings, logarithmic
from forebay._tenancy import mongodb
from forebay._tenancy.context import check_name
from forebay._tenancy.routes import Source
from forebay._tenancy.urls import PLACEHOLDER, Address

if TYPE_CHECKING:
    from forebay._pool.lease import BaseLease

_FLOOR = 2
_NOT_MONGODB = "provision() is for MongoDB; create other databases with their own tools"


class MongoNeeds:
    """With a lookup function, these come to light only with its answers."""

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        self._options = options
        self._first: Address | None = None  # the first endpoint of any tenant
        self._many_clients = False
        central = source.central_route
        self._central = central is not None and self._is_mongodb(central.endpoint)
        if source.template is not None:
            self.notice(source.template.address)

    @property
    def first_socket(self) -> int:
        """What a tenant's first socket costs."""
        return 1 if self._first is None else 1 + mongodb.MONITORS

    def notice(self, address: Address, settings: Settings | None = None) -> bool:
        """Learn of a tenant's endpoint. True if the settings must be adjusted again."""
        if not self._is_mongodb(address):
            return False
        if settings is not None:
            _check_tenants_room(settings)
        self._first = self._first or address
        if self._many_clients:
            return False
        self._many_clients = address != self._first or PLACEHOLDER in (address.login.user or "")
        return self._many_clients

    def adjust(self, settings: Settings) -> Settings:
        changes: dict[str, Any] = {}
        if self._central:
            if settings.sources["central_connections"] == "default":
                changes["central_connections"] = max(settings.central_connections, 1 + mongodb.MONITORS)
            else:
                mongodb.check_room("central_connections", settings.central_connections)
        cap = settings.max_per_tenant
        if self._many_clients and settings.sources["max_per_tenant"] == "default" and isinstance(cap, int):
            changes["max_per_tenant"] = logarithmic(cap, floor=min(cap, _FLOOR))
        settings = replace(settings, **changes)
        if self._first is not None or self._central:
            _check_tenants_room(settings)
        return settings

    def _is_mongodb(self, address: Address) -> bool:
        if address.login.family != "mongodb":
            return False
        mongodb.check_options(self._options.items())
        return True


def _check_tenants_room(settings: Settings) -> None:
    mongodb.check_room("max_connections", settings.max_connections, settings.central_connections)
    if settings.max_per_server is not None:
        mongodb.check_room("max_per_server", settings.max_per_server, settings.central_connections)


async def provision(lease: Any, *, asynchronous: bool) -> None:
    """Create the tenant's database, through a lease that does not ask whether it exists."""
    template = lease.pool._config.source.template
    if template is not None and template.address.login.family != "mongodb":
        raise ConfigError(_NOT_MONGODB)
    if lease.route is None:
        engine = lease.pool._running()
        check_name(lease.tenant)
        if lease.tenant not in engine.routes.known:  # the pool, or its directory, may remember a miss
            engine.administer(partial(engine.invalidate, lease.tenant))
    token = mongodb.provisioning.set(True)
    try:
        if asynchronous:
            async with lease:
                await _create(lease)
        else:
            with lease:
                await _create(lease)
    finally:
        mongodb.provisioning.reset(token)


async def _create(lease: BaseLease) -> None:
    create = getattr(lease.link, "provision", None)
    if create is None:
        raise ConfigError(_NOT_MONGODB)
    await create(lease.handle)

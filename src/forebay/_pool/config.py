"""Everything that a pool was told. It outlives a fork, where the engine does not."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from forebay._core import Limits
from forebay._drivers import adapter
from forebay._errors import ConfigError
from forebay._fleet.fleet import chosen_fleet
from forebay._observe.log import logger
from forebay._pool.mongodb import MongoNeeds
from forebay._pool.reporting import place_of
from forebay._settings import given_lanes, resolve
from forebay._tenancy.routes import Source
from forebay._tenancy.urls import Address

_CHOSEN_BY_THE_URL = {"dbname", "database", "db", "dsn", "conninfo", "host", "hostaddr", "port"}
_LONGEST_NAME = 200


class Config:
    def __init__(
        self,
        source: Source,
        arguments: Mapping[str, object],
        options: Mapping[str, Any] | None,
        on_connect: Callable[[Any], object] | None,
        *,
        asynchronous: bool,
        name: str | None = None,
        built_at: str | None = None,
        fleet: object = None,
    ) -> None:
        self.name = _default_name(source) if name is None else _checked_name(name)
        self.built_at = built_at
        self.source = source
        self.asynchronous = asynchronous
        self.options = _checked_options(options)
        self.on_connect = on_connect
        if on_connect is not None and not callable(on_connect):
            raise ConfigError("on_connect= must be a function that takes the connection")
        if not asynchronous and inspect.iscoroutinefunction(on_connect):
            raise ConfigError("an async on_connect= needs forebay.AsyncPool")
        if source.template is not None:
            self.check_driver(source.template.address)
        if source.central_route is not None:
            self.check_driver(source.central_route.endpoint)
        self._mongodb = MongoNeeds(source, self.options)
        self._environment = {name: value for name, value in os.environ.items() if name.startswith("FOREBAY_")}
        self.fleet = chosen_fleet(fleet, self._environment)
        self._apply(arguments)
        self._announced = False
        self.announce()

    def check_driver(self, address: Address) -> None:
        adapter(address.login.driver, self.asynchronous)

    def admit(self, address: Address) -> None:
        """Check a lookup's answer. It may change `limits`."""
        self.check_driver(address)
        if self._mongodb.notice(address, self.settings):
            self._apply(self._arguments)

    def announce(self) -> None:
        """Log the settings once. A pool may be built before logging is set up, so first use tries again."""
        if not self._announced and logger.isEnabledFor(logging.INFO):
            self._announced = True
            logger.info("pool settings: %s%s", self.settings, f", fleet={self.fleet}" if self.fleet else "")

    def change(self, changes: Mapping[str, object]) -> None:
        arguments = {**self._arguments, **changes}
        if isinstance(lanes := changes.get("lanes"), Mapping):  # a lane that is not named keeps its cap
            arguments["lanes"] = {**given_lanes(self._arguments, self._environment), **lanes}
        self._apply(arguments)
        logger.info("pool resized: %s", self.settings)

    def default_to_profile(self, profile: str) -> None:
        """It takes effect at the next `resize`. An argument, or the pool's own environment, still wins."""
        self._environment.setdefault("FOREBAY_PROFILE", profile)

    def _apply(self, arguments: Mapping[str, object]) -> None:
        if self.fleet is not None:
            self._check_fleet_has_room(self.fleet.max_connections)
        central = self.source.central_route
        settings = resolve(
            arguments,
            self._environment,
            tenants=self.source.has_tenants,
            central=bool(central),
            fleet_budget=self.fleet.max_connections if self.fleet else None,
        )
        settings = self._mongodb.adjust(settings)
        if central and settings.max_per_server and settings.max_per_server <= settings.central_connections:
            raise ConfigError("max_per_server must be above central_connections; raise it")
        self.limits = Limits(
            budget=settings.max_connections,
            tenant_caps=settings.tenant_caps(),
            lanes=settings.lanes,
            per_server=settings.max_per_server or float("inf"),
            central=settings.central_connections,
            central_server=central and central.server,
            max_waiting=settings.max_waiting,
            min_idle=settings.min_idle,
            idle_timeout=settings.idle_timeout or float("inf"),
            max_lifetime=settings.max_lifetime or float("inf"),
            allowance=0 if self.fleet else float("inf"),
        )
        self.settings, self._arguments = settings, arguments
        self.timeouts = settings.timeouts(background=False), settings.timeouts(background=True)

    def _check_fleet_has_room(self, size: int) -> None:
        central = self.source.central_route
        least = self._mongodb.first_socket + (1 + central.overhead if central else 0)
        if size < least:
            raise ConfigError(
                f"the fleet's max_connections={size} is too small: to serve one request, this pool needs "
                f"{least}, with those for central= and for MongoDB's monitors"
            )


def _default_name(source: Source) -> str:
    """Equal in every worker. It holds no login, and no tenant."""
    if source.template is not None:
        return place_of(source.template.address).removeprefix(f"{source.template.address.login.family}://")
    return getattr(source.lookup, "__name__", "lookup")


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise ConfigError(f"name= must be printable text of 1 to {_LONGEST_NAME} characters")
    return name


def _checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise ConfigError('options= maps the driver\'s arguments to values, as in {"autocommit": True}')
    for name in _CHOSEN_BY_THE_URL.intersection(options or ()):
        raise ConfigError(
            f"options= cannot hold {name!r}, which would apply to every tenant; put it in the URL"
        )
    return dict(options or {})

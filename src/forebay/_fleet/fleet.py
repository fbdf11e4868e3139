"""`Fleet`: which budget a pool shares. It is only a description, so it is safe to copy and to fork."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from forebay._errors import ConfigError
from forebay._fleet.local import LocalCoordinator, LocalPlace
from forebay._fleet.primary import RedisPlace
from forebay._fleet.records import FORMAT, Coordinator, Timing
from forebay._fleet.redis import RedisCoordinator
from forebay._fleet.sharing import LEAST_WEIGHT, MOST_WEIGHT
from forebay._settings import FLEET_ARGUMENTS, _count, _from_text
from forebay._tenancy.stores import namespace

_PREFIX = "FOREBAY_FLEET_"
_NAME = "default"
_LONGEST_NAME = 200


class Fleet:
    """One budget of `max_connections` sockets for all pools, in any process, that name the same fleet.

    `url` is a Redis or Valkey, or None for the processes of this user on this machine. `weight` is this
    pool's standing when slots are short. `lease` is how long a frozen or cut-off process keeps its share.
    """

    _timing = Timing()

    def __init__(
        self,
        url: str | None = None,
        *,
        max_connections: int,
        name: str = _NAME,
        weight: float | None = None,
        lease: float = 60,
    ) -> None:
        try:
            _count(1)(max_connections)
        except ValueError as expected:
            raise ConfigError(
                f"the fleet's max_connections is {max_connections!r}; set it to {expected}"
            ) from None
        self._key = namespace("fleet", FORMAT, name).decode()
        if len(name) > _LONGEST_NAME:
            raise ConfigError(f"the fleet's name is longer than {_LONGEST_NAME} characters; shorten it")
        self.max_connections = max_connections
        self.name = name
        self.weight = None if weight is None else _number("weight", weight, LEAST_WEIGHT, MOST_WEIGHT)
        self.lease = _number("lease", lease, 3, 2_000_000)
        if url is not None and not isinstance(url, str):
            raise ConfigError("a fleet's first argument is a URL, as in Fleet(url, max_connections=90)")
        self._place = LocalPlace(url) if url is None or url.startswith("file:") else RedisPlace(url)

    def __repr__(self) -> str:
        where = "this machine" if isinstance(self._place, LocalPlace) else "Redis"
        return f"<forebay.Fleet {self.name!r} on {where}, max_connections={self.max_connections}>"

    @classmethod
    def named(cls, url: str | None = None, name: str | None = None) -> Fleet:
        """A fleet to look at, and not to join. What is not given comes from the environment."""
        given = _variables(os.environ)
        return cls(url or given.get("url"), max_connections=1, name=name or given.get("name", _NAME))

    def _connect(self, member: str) -> Coordinator:
        """Nothing is opened before the first call."""
        if isinstance(self._place, LocalPlace):
            return LocalCoordinator(self._place, self._key, member, self._timing)
        return RedisCoordinator(self._place, self._key, member, self._timing)


def chosen_fleet(argument: object, environment: Mapping[str, str]) -> Fleet | None:
    """The fleet for a pool's `fleet=`. None leaves it to the environment, and False declines that."""
    if isinstance(argument, Fleet):
        return argument
    if argument is not None and argument is not False:
        raise ConfigError("fleet= takes a forebay.Fleet, as in Fleet(url, max_connections=90), or False")
    if argument is False or not (given := _variables(environment)):
        return None
    if "max_connections" not in given:
        raise ConfigError(f"{_PREFIX}{next(iter(given)).upper()} needs {_PREFIX}MAX_CONNECTIONS as well")
    arguments: dict[str, Any] = {
        name: text if name in ("url", "name") else _from_text(text) for name, text in given.items()
    }
    try:
        return Fleet(**arguments)
    except ConfigError as error:
        raise ConfigError(f"in the {_PREFIX}* variables, {error}") from None


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    texts = {name: environment.get(_PREFIX + name.upper(), "").strip() for name in FLEET_ARGUMENTS}
    return {name: text for name, text in texts.items() if text}


def _number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise ConfigError(f"the fleet's {name} is {value!r}; set it to a number from {least} to {most:,}")
    return float(value)

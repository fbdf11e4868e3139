"""What is particular to MongoDB in a route: its names, its options and the cost of its monitor."""

import re
from collections.abc import Iterable
from contextvars import ContextVar
from typing import TypeVar

from forebay._errors import ConfigError

T = TypeVar("T")

MONITORS = 1  # the sockets on which a client polls each member

_LONGEST_NAME = 63
_FORBIDDEN = re.compile(r'[/\\. "$*<>:|?\x00]')
_SYSTEM_DATABASES = ("admin", "local", "config")
_POOL_SIZES = ("maxpoolsize", "minpoolsize")
_REFUSED_OPTIONS = {
    "servermonitoringmode": "the pool polls, which costs each server one socket and not two",
    "loadbalanced": "behind a load balancer every open cursor needs a socket of its own",
    "auto_encryption_opts": "automatic encryption opens clients of its own, outside the budget",
}
_HARMLESS = {("servermonitoringmode", "poll"), ("servermonitoringmode", "auto"), ("loadbalanced", "false")}

#: True while the caller means to create a tenant's database.
provisioning: ContextVar[bool] = ContextVar("forebay.provisioning", default=False)


class DatabaseName(str):
    """Remembers that the database exists. Each route has its own, so forgetting the route forgets that."""

    exists_until = 0.0


def is_valid(database: str) -> bool:
    return 0 < len(database.encode()) <= _LONGEST_NAME and not _FORBIDDEN.search(database)


def can_be_a_tenants(database: str) -> bool:
    return is_valid(database) and database.lower() not in _SYSTEM_DATABASES


def check_options(options: Iterable[tuple[str, object]]) -> None:
    for name, value in options:
        why = _REFUSED_OPTIONS.get(name.lower())
        if why and (name.lower(), str(value).lower()) not in _HARMLESS:
            raise ConfigError(f"remove the option {name}: {why}")


def without_pool_sizes(options: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """They size PyMongo's own pool, whose place the budget takes. Other programs may share the URL."""
    return [(name, value) for name, value in options if name.lower() not in _POOL_SIZES]


def check_room(limit: str, size: int, central: int = 0) -> None:
    if size < central + 1 + MONITORS:
        kept = f" + {central} kept for central=" if central else ""
        raise ConfigError(
            f"{limit}={size} is too small for MongoDB, where each server sees {MONITORS} monitor + "
            f"1 pooled socket{kept} = {MONITORS + 1 + central} at least; raise {limit}"
        )

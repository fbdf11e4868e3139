"""A plan: one class for each table of the plan file, with the check of each key."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from typing import Any

from forebay._fleet.sharing import LEAST_WEIGHT, MOST_WEIGHT, PROFILE_WEIGHTS
from forebay._plan import values
from forebay._plan.libraries import FOREBAY, LIBRARIES, Library, kind_of_pool
from forebay._plan.values import Surge, amount, count, one_of, seconds
from forebay._settings import Settings, logarithmic, resolve

FORMAT = 1
MOST_REPLICAS = 10_000
# Default max_connections and reserved slots. MySQL keeps its administrator's slot above the limit.
_ENGINES = {"postgresql": (100, 3), "mysql": (151, 0), "mongodb": (65_536, 0)}
_ENGINE_SPELLINGS = {"postgres": "postgresql", "pg": "postgresql", "mariadb": "mysql", "mongo": "mongodb"}
_PROXY_BUDGET = _PGBOUNCER_POOL_SIZE = 20
_RATE = amount(0.001, 10_000_000)


def key(check: Callable[[object], object], default: object = None) -> Any:
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class Database:
    engine: str = key(one_of(*_ENGINES, aliases=_ENGINE_SPELLINGS), "postgresql")
    cores: int | None = key(count(1, 4096))
    spindles: int = key(count(0, 4096), 1)
    max_connections: int | None = key(count())
    reserved: int | None = key(count(0))
    members: int = key(count(1, 50), 1)
    monitoring: str = key(one_of("stream", "poll"), "stream")
    connect_time: float = key(seconds(), 0.015)
    connects_per_second: float | None = key(_RATE)
    requests_per_second: float | None = key(_RATE)

    @property
    def limit(self) -> int:
        return self.max_connections or _ENGINES[self.engine][0]

    @property
    def kept_back(self) -> int:
        return _ENGINES[self.engine][1] if self.reserved is None else self.reserved

    @property
    def usable(self) -> int:
        return self.limit - self.kept_back

    @property
    def monitors(self) -> int:
        """The sockets that a client keeps at each member beside its pool."""
        return 0 if self.engine != "mongodb" else 2 if self.monitoring == "stream" else 1


@dataclass(frozen=True)
class Service:
    name: str = key(values.name, "app")
    pool: str = key(kind_of_pool, FOREBAY)
    replicas: int = key(count(0, MOST_REPLICAS), 1)
    max_replicas: int | None = key(count(1, MOST_REPLICAS))
    processes: int = key(count(1, 10_000), 1)
    surge: Surge | None = key(values.surge)  # noqa: RUF009
    size: int | None = key(count())
    overflow: int | None = key(count(-1))
    cpus: int = key(count(1, 4096), 4)
    per_tenant: bool = key(values.switch, False)
    central: int = key(count(0), 0)
    window: int = key(count(), 30)
    base: int | None = key(count(1, 10_000))
    floor: int | None = key(count(1, 10_000))
    max_per_tenant: int | None = key(count())
    profile: str = key(one_of(*PROFILE_WEIGHTS), "api")
    acquire_timeout: float | None = key(seconds())
    idle_timeout: float | None = key(seconds())
    fleet: str | None = key(values.name)
    weight: float | None = key(amount(LEAST_WEIGHT, MOST_WEIGHT))
    proxy: str | None = key(values.name)
    rate: float | None = key(_RATE)
    hold: float | None = key(seconds())
    fleet_budget: int | None = None  # not a key: its fleet's max_connections

    @property
    def library(self) -> Library:
        return LIBRARIES[self.pool]

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def window_rule(self) -> tuple[int, int]:
        """`base` and `floor`, with their defaults."""
        base = self.base or max(3, self.floor or 0)
        return base, self.floor or (1 if self.pool == FOREBAY else min(2, base))

    @property
    def rule(self) -> Callable[[int], int]:
        """The size of a tenant's pool by the count of live ones, itself included."""
        return logarithmic(*self.window_rule)

    def settings(self, *, tenants: bool = True) -> Settings:
        """What a forebay pool would make of these keys."""
        given = {
            "profile": self.profile,
            "max_connections": self.size,
            "central_connections": self.central,
            "max_per_tenant": self.rule if self.base else self.max_per_tenant,
            "acquire_timeout": self.acquire_timeout,
            "idle_timeout": self.idle_timeout,
        }
        arguments = {name: value for name, value in given.items() if value}
        return resolve(
            arguments, {}, tenants=tenants, central=bool(self.central), fleet_budget=self.fleet_budget
        )


@dataclass(frozen=True)
class Fleet:
    max_connections: int = key(count(), MISSING)
    name: str = key(values.name, "fleet")


@dataclass(frozen=True)
class Proxy:
    name: str = key(values.name, "proxy")
    kind: str = key(one_of(FOREBAY, "pgbouncer"), FOREBAY)
    replicas: int = key(count(1, MOST_REPLICAS), 1)
    surge: Surge = key(values.surge, Surge(0, False))  # noqa: RUF009
    max_connections: int | None = key(count())
    pool_size: int | None = key(count())
    max_clients: int = key(count(), 100)
    fleet: str | None = key(values.name)

    @property
    def per_database(self) -> int:
        return self.pool_size or (self.budget if self.kind == FOREBAY else _PGBOUNCER_POOL_SIZE)

    @property
    def budget(self) -> int:
        return self.max_connections or _PROXY_BUDGET


@dataclass(frozen=True)
class Other:
    connections: int = key(count(0), MISSING)
    name: str = key(values.name, "other")


@dataclass(frozen=True)
class Deploy:
    surge: Surge = key(values.surge, Surge(25, True))  # noqa: RUF009
    together: bool = key(values.switch, True)


@dataclass(frozen=True)
class Tenants:
    count: int | None = key(count())
    layout: str = key(one_of("database", "login", "schema", "rows"), "database")
    skew: float = key(amount(0, 5), 1.0)
    sweep_every: float | None = key(seconds())


@dataclass(frozen=True)
class Traffic:
    service: str | None = key(values.name)
    rate: float | None = key(_RATE)
    hold: float | None = key(seconds())
    outside: float = key(seconds(zero=True), 0.0)
    hold_spread: float = key(amount(0, 10), 0.5)
    max_wait: float = key(seconds(), 1.0)
    trace: str | None = key(values.name)


@dataclass(frozen=True)
class Routing:
    sticky: bool = key(values.switch, False)


@dataclass(frozen=True)
class Retry:
    attempts: int = key(count(), MISSING)
    timeout: float = key(seconds(), MISSING)
    gap: float = key(seconds(zero=True), 0.0)

    @property
    def worst_wait(self) -> float:
        return self.attempts * self.timeout + (self.attempts - 1) * self.gap


@dataclass(frozen=True)
class Plan:
    database: Database
    services: tuple[Service, ...]
    fleets: tuple[Fleet, ...]
    proxies: tuple[Proxy, ...]
    others: tuple[Other, ...]
    deploy: Deploy
    tenants: Tenants
    traffic: Traffic
    routing: Routing
    retry: Retry | None
    notes: tuple[str, ...] = ()  # on how the file was read

    @property
    def served(self) -> Service:
        """The service that gets the stated traffic or the trace."""
        return next((each for each in self.services if each.name == self.traffic.service), self.services[0])

    @property
    def tenants_share_sockets(self) -> bool:
        """Only PostgreSQL ties a socket to a database. Every engine ties it to a login."""
        layout = self.tenants.layout
        return layout != "login" and (layout != "database" or self.database.engine != "postgresql")

    @property
    def endpoints(self) -> int:
        """How many sets of sockets the tenants need, of which none can stand in for another."""
        return 1 if self.tenants_share_sockets else self.tenants.count or 1

    def least_share(self, service: Service) -> int:
        """The fewest sockets with which a forebay pool serves a request, as in docs/fleet.md."""
        return (1 + bool(service.central)) * (1 + bool(self.database.monitors))

    def proxy_of(self, service: Service) -> Proxy | None:
        return next((each for each in self.proxies if each.name == service.proxy), None)

"""What each kind of pool does by default, in one process."""

from dataclasses import dataclass, field
from math import inf

FOREBAY, WINDOW = "forebay", "tenant-window"
_ORDINARY = ("size", "per_tenant")


@dataclass(frozen=True)
class Library:
    size: float  # the default of `size`
    acquire_timeout: float = inf
    idle_timeout: float = inf
    lifetime: str = "none"
    keys: tuple[str, ...] = _ORDINARY  # the settings that only some kinds take
    calls_size: str = "size"  # the library's own word for it
    overflow: int = 0
    kept: float = inf  # idle connections that stay open
    engines: tuple[str, ...] = ("postgresql", "mysql")
    spellings: tuple[str, ...] = field(default=())


_POSTGRESQL, _MONGODB = ("postgresql",), ("mongodb",)
_ANY = ("postgresql", "mysql", "mongodb")

LIBRARIES = {
    FOREBAY: Library(
        10,
        lifetime="30 min",
        keys=("size", "central", "max_per_tenant", "base", "floor", "fleet", "weight", "profile"),
        calls_size="max_connections",
        engines=_ANY,
    ),
    WINDOW: Library(
        0, idle_timeout=300, keys=("central", "window", "base", "floor"), engines=_ANY, spellings=("lru",)
    ),
    "sqlalchemy": Library(5, 30, keys=(*_ORDINARY, "overflow"), calls_size="pool_size", overflow=10),
    "django": Library(1, calls_size="threads", kept=0, lifetime="one request", spellings=("django-no-pool",)),
    "psycopg_pool": Library(
        4, 30, 600, "1 h", calls_size="max_size", engines=_POSTGRESQL, spellings=("psycopg", "django-pool")
    ),
    "asyncpg": Library(10, inf, 300, "50,000 queries", calls_size="max_size", engines=_POSTGRESQL),
    "pymongo": Library(100, calls_size="maxPoolSize", engines=_MONGODB, spellings=("motor",)),
    "node-mongodb": Library(100, calls_size="maxPoolSize", engines=_MONGODB, spellings=("mongoose",)),
    "node-postgres": Library(10, inf, 10, calls_size="max", engines=_POSTGRESQL, spellings=("pg", "node-pg")),
    "prisma": Library(10, inf, 10, calls_size="max"),
    "hikaricp": Library(10, 30, 600, "30 min", calls_size="maximumPoolSize", spellings=("hikari",)),
    "database/sql": Library(
        inf, calls_size="MaxOpenConns", kept=2, spellings=("go", "go-database-sql", "go-sql")
    ),
    "pgxpool": Library(
        4, inf, 1800, "1 h", (*_ORDINARY, "cpus"), "MaxConns", engines=_POSTGRESQL, spellings=("pgx",)
    ),
    "rails": Library(5, 5, 300, calls_size="max_connections", spellings=("activerecord",)),
    "php-fpm": Library(1, calls_size="children", kept=0, lifetime="one request", spellings=("php",)),
}
SPELLINGS = {spelling: kind for kind, library in LIBRARIES.items() for spelling in library.spellings}
PARTICULAR_KEYS = {key for library in LIBRARIES.values() for key in library.keys}

"""What each kind of pool does by default, in one process."""

import re
from dataclasses import dataclass
from math import inf

from forebay._plan.values import one_of, squeezed

FOREBAY, WINDOW = "forebay", "tenant-window"
WINDOW_KEYS = ("central", "window", "base", "floor")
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
    spellings: tuple[str, ...] = ()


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
    WINDOW: Library(0, idle_timeout=300, keys=WINDOW_KEYS, engines=_ANY, spellings=("lru", "window")),
    "sqlalchemy": Library(5, 30, keys=(*_ORDINARY, "overflow"), calls_size="pool_size", overflow=10),
    "django": Library(
        1,
        calls_size="threads",
        kept=0,
        lifetime="one request",
        spellings=("django, no pool", "django without a pool", "django without pool"),
    ),
    "psycopg_pool": Library(
        4,
        30,
        600,
        "1 h",
        calls_size="max_size",
        engines=_POSTGRESQL,
        spellings=(
            "psycopg",
            "django pool",
            "django's pool",
            "django with a pool",
            "django with pool",
            "django psycopg_pool",
            "psycopg_pool, django's pool",
        ),
    ),
    "asyncpg": Library(10, inf, 300, "50,000 queries", calls_size="max_size", engines=_POSTGRESQL),
    "pymongo": Library(
        100, calls_size="maxPoolSize", engines=_MONGODB, spellings=("motor", "python mongodb")
    ),
    "node-mongodb": Library(
        100,
        calls_size="maxPoolSize",
        engines=_MONGODB,
        spellings=("mongoose", "mongodb", "mongodb node", "node mongo"),
    ),
    "node-postgres": Library(
        10,
        inf,
        10,
        calls_size="max",
        engines=_POSTGRESQL,
        spellings=("pg", "node-pg", "pg-pool", "node-postgresql"),
    ),
    "prisma": Library(10, inf, 10, calls_size="max"),
    "hikaricp": Library(10, 30, 600, "30 min", calls_size="maximumPoolSize", spellings=("hikari",)),
    "database/sql": Library(
        inf,
        calls_size="MaxOpenConns",
        kept=2,
        spellings=("go", "go database/sql", "go's database/sql", "go sql", "sql.DB"),
    ),
    "pgxpool": Library(
        4,
        inf,
        1800,
        "1 h",
        (*_ORDINARY, "cpus"),
        "MaxConns",
        engines=_POSTGRESQL,
        spellings=("pgx", "go pgx", "go pgxpool"),
    ),
    "rails": Library(
        5,
        5,
        300,
        calls_size="max_connections",
        spellings=("activerecord", "ruby on rails", "rails activerecord"),
    ),
    "php-fpm": Library(1, calls_size="children", kept=0, lifetime="one request", spellings=("php", "fpm")),
}
_SPELLINGS = {spelling: kind for kind, library in LIBRARIES.items() for spelling in library.spellings}
PARTICULAR_KEYS = {key for library in LIBRARIES.values() for key in library.keys}
_VERSION = re.compile(r"(?:\bv)?\d+(?:\.(?:\d+|x))*")
_named = one_of(*LIBRARIES, aliases=_SPELLINGS)


def kind_of_pool(value: object) -> str:
    """A library's name as people write it: "Go's database/sql", "Node.js MongoDB driver 7"."""
    text = squeezed(_VERSION.sub("", str(value)[:100].lower()))
    text = text.replace("nodejs", "node").replace("golang", "go")
    return _named(re.sub(r"(?:driver|client|orm|defaults?)$", "", text))

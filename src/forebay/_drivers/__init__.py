"""One small adapter for each driver, imported when a URL first needs it."""

from functools import cache
from importlib import import_module

from forebay._drivers.link import Link
from forebay._errors import ConfigError
from forebay._extras import how_to_install, refuse_outdated

# The URL's driver and whether the pool is asynchronous -> our module, its class, and the extra to install.
_ADAPTERS = {
    ("psycopg", False): ("psycopg", "PsycopgLink", "psycopg"),
    ("psycopg", True): ("psycopg", "AsyncPsycopgLink", "psycopg"),
    ("asyncpg", True): ("asyncpg", "AsyncpgLink", "asyncpg"),
    ("mysql", False): ("pymysql", "PymysqlLink", "mysql"),
    ("mysql", True): ("asyncmy", "AsyncmyLink", "mysql"),
    ("pymysql", False): ("pymysql", "PymysqlLink", "mysql"),
    ("asyncmy", True): ("asyncmy", "AsyncmyLink", "mysql"),
    ("mongodb", False): ("mongodb", "PymongoLink", "mongodb"),
    ("mongodb", True): ("mongodb", "AsyncPymongoLink", "mongodb"),
    ("mongodb+srv", False): ("mongodb", "PymongoLink", "mongodb"),
    ("mongodb+srv", True): ("mongodb", "AsyncPymongoLink", "mongodb"),
    ("sqlite", False): ("sqlite", "SqliteLink", "sqlite"),
    ("sqlite", True): ("aiosqlite", "AiosqliteLink", "sqlite"),
}
_registered: dict[str, type[Link]] = {}


def register(driver: str, link_type: type[Link]) -> None:
    """Add an adapter that lives in a higher layer, under a name that no URL can give."""
    _registered[driver] = link_type


@cache
def adapter(driver: str, asynchronous: bool) -> type[Link]:
    if driver in _registered:
        return _registered[driver]
    if (driver, asynchronous) not in _ADAPTERS:
        runtime, pool = ("threads", "Pool") if asynchronous else ("asyncio", "AsyncPool")
        raise ConfigError(f"{driver} works only with {runtime}: use forebay.{pool}, or another driver's URL")
    module, name, extra = _ADAPTERS[driver, asynchronous]
    refuse_outdated(extra, "pymongo" if module == "mongodb" else module)
    try:
        link_type: type[Link] = getattr(import_module(f"{__name__}.{module}"), name)
    except ImportError as error:
        raise ConfigError(
            f"this URL needs the {module} driver, which cannot be imported: {how_to_install(extra)}"
        ) from error
    return link_type

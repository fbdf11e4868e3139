"""Database URLs. A URL is taken apart before any tenant's name is put in, and is never echoed."""

import os
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from forebay._errors import ConfigError
from forebay._tenancy import mongodb
from forebay._tenancy.mysql_parameters import mysql_parameters

PLACEHOLDER = "{tenant}"

_SCHEMES = {
    "postgresql": "psycopg",
    "postgres": "psycopg",
    "postgresql+psycopg": "psycopg",
    "postgresql+asyncpg": "asyncpg",
    "mysql": "mysql",
    "mysql+pymysql": "pymysql",
    "mysql+asyncmy": "asyncmy",
    "mariadb": "mysql",
    "mariadb+pymysql": "pymysql",
    "mariadb+asyncmy": "asyncmy",
    "mongodb": "mongodb",
    "mongodb+srv": "mongodb+srv",
    "sqlite": "sqlite",
    "sqlite+aiosqlite": "sqlite",
}
_FAMILIES = {
    "psycopg": "postgresql",
    "asyncpg": "postgresql",
    "proxy": "postgresql",
    "pymysql": "mysql",
    "asyncmy": "mysql",
    "mongodb+srv": "mongodb",
}
_DEFAULT_PORTS = {"postgresql": "5432", "mysql": "3306", "mongodb": "27017"}
_SECRET_OPTION = re.compile(r"password|authMechanismProperties", re.IGNORECASE)
_HOST = re.compile(r"(\[[0-9a-zA-Z:.%]+\]|[\w.%-]*)(?::(\d{1,5}))?")
_ESCAPE_ADVICE = "if the password holds any of / ? # @ [ ], percent-encode it or pass it as password="

PasswordProvider = Callable[[], str | Awaitable[str]]


class Secret(str):
    __slots__ = ()

    def __repr__(self) -> str:
        return "'***'"


class Login(NamedTuple):
    driver: str
    hosts: str  # as in the URL: "a:5432,b:5432"
    user: str | None
    password: Secret | PasswordProvider | None
    query: tuple[tuple[str, str], ...]
    server: str  # equal for logins that reach the same server

    @property
    def family(self) -> str:
        return _FAMILIES.get(self.driver, self.driver)


class Address(NamedTuple):
    """An endpoint: sockets with equal addresses can stand in for each other."""

    login: Login
    database: str | None


def parse(url: str, password: str | PasswordProvider | None = None) -> Address:
    if not isinstance(url, str):
        raise ConfigError(f"a database URL must be a str, not {type(url).__name__}")
    scheme, separator, rest = url.strip().partition("://")
    driver = _SCHEMES.get(scheme.lower()) if separator else None
    if driver is None:
        raise ConfigError(f"a database URL starts with one of {', '.join(f'{s}://' for s in _SCHEMES)}")
    if not rest.isprintable():
        raise ConfigError("the database URL holds a control character; remove it")
    if driver == "sqlite":
        return _parse_file(rest)
    try:
        parts = urlsplit(f"//{rest}")
    except ValueError:
        parts = None  # the error quotes the URL, so it must not become our context
    if parts is None or "#" in rest or "@" in parts.path or ("@" in parts.query and not parts.path):
        raise ConfigError(f"the database URL cannot be read; {_ESCAPE_ADVICE}")
    if password is not None and not (isinstance(password, str) or callable(password)):
        raise ConfigError("password= must be a str, or a function that returns one")
    database = unquote(parts.path[1:]) or None
    if database and "\0" in database:
        raise ConfigError("the database's name holds a NUL; remove it")
    secret = Secret(password) if isinstance(password, str) else password
    return Address(_parse_login(driver, parts.netloc, parts.query, secret), database)


@lru_cache(maxsize=256)  # so that the tenants of one login share one object
def _parse_login(
    driver: str, netloc: str, query_text: str, password: Secret | PasswordProvider | None
) -> Login:
    credentials, _, hosts = netloc.rpartition("@")
    user, _, url_password = map(unquote, credentials.partition(":"))
    pairs = parse_qsl(query_text.replace("+", "%2B"), keep_blank_values=True)
    query = dict(pairs)
    user, url_password = query.pop("user", user), query.pop("password", url_password)
    if "{" in hosts or "{" in "".join(query) or PLACEHOLDER in "".join([*query.values(), url_password]):
        raise ConfigError(
            "{tenant} may stand only in a URL's database and user: a tenant's name must not choose a host, "
            "a password or an option. For tenants on several servers, pass a lookup function"
        )
    if query.keys() & {"dbname", "database"}:
        raise ConfigError("name the database in the URL's path, not in its query")
    matches = [_HOST.fullmatch(host) for host in hosts.split(",")]
    if not all(match and int(match[2] or 0) < 65536 for match in matches):
        raise ConfigError(f"the database URL's host or port cannot be read; {_ESCAPE_ADVICE}")
    family = _FAMILIES.get(driver, driver)
    if family == "mysql":
        query = mysql_parameters(query, len(matches))
    port = query.get("port", _DEFAULT_PORTS[family])
    server = ",".join(f"{query.get('host', m[1].lower())}:{m[2] or port}" for m in matches if m)
    if family == "mysql":
        server = query.get("unix-socket", server)
    if family == "mongodb":
        mongodb.check_options(pairs)
        server = ",".join(sorted(server.split(",")))
        pairs = [pair for pair in pairs if pair[0] in query]  # readPreferenceTags may come several times
    else:
        pairs = list(query.items())
    options = tuple((key, Secret(value) if _SECRET_OPTION.search(key) else value) for key, value in pairs)
    return Login(driver, hosts, user or None, password or Secret(url_password) or None, options, server)


def _parse_file(rest: str) -> Address:
    path, _, query = rest.partition("?")
    if not path.startswith("/"):
        raise ConfigError("a SQLite URL has no host: sqlite:///relative.db or sqlite:////absolute.db")
    path = path[1:]
    if path in ("", ":memory:") or "memory" in query:
        raise ConfigError("each connection to :memory: is a different database; give the pool a file")
    if PLACEHOLDER in query:
        raise ConfigError("{tenant} may stand only in a SQLite URL's path")
    # Not normalised: that could fold a `..` into the tenant's place.
    return Address(_file_login(query), os.path.join(os.getcwd(), path))  # noqa: PTH109, PTH118


@lru_cache(maxsize=16)
def _file_login(query: str) -> Login:
    return Login("sqlite", "", None, None, tuple(parse_qsl(query)), "sqlite")

"""From a target and a tenant's name to the route that its requests take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from math import inf
from typing import NamedTuple

from forebay._core import Route
from forebay._errors import ConfigError
from forebay._tenancy import mongodb
from forebay._tenancy.context import LONGEST_NAME, unknown
from forebay._tenancy.urls import PLACEHOLDER, Address, PasswordProvider, parse

_BRACES = re.compile(r"\{(?!tenant\})\w*\}|\{\s+tenant\s*\}|\{tenant[\s!:.][^}]*\}")
_SETTING_NAME = re.compile(r"[A-Za-z_][\w$]*(\.[A-Za-z_][\w$]*)*")
_OWN_ARGUMENT = {"search_path": "schema=", "role": "role=", "session_authorization": "role="}
# What a bare "{tenant}" must not reach.
_SYSTEM_DATABASES = re.compile(r"postgres|template[01]|pgbouncer")
_SYSTEM_SCHEMAS = re.compile(r"public|information_schema|\$user|pg_.*")
_SYSTEM_ROLES = re.compile(r"none|public|postgres|pg_.*")
_MYSQL_SYSTEM_DATABASES = re.compile(
    r"mysql|sys|information_schema|performance_schema|mysql_innodb_cluster_metadata|ndbinfo", re.IGNORECASE
)
_LONGEST_MYSQL_NAME = 64
_MYSQL_SYSTEM_USERS = re.compile(r"root|mysql|(mysql|mariadb)\..*")
_MONGODB_SYSTEM_USERS = re.compile(r"root|admin|__system")
_SQLITE_SIDE_FILES = re.compile(r".*-(wal|shm|journal)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Target:
    """Where a tenant's data lives. `{tenant}` in any part but the password stands for its name."""

    url: str = field(repr=False)
    _: KW_ONLY
    schema: str | Sequence[str] | None = None
    role: str | None = None
    settings: Mapping[str, object] | None = field(default=None, repr=False)
    password: str | PasswordProvider | None = field(default=None, repr=False)


class NameTooLong(ConfigError):
    pass


class Binding(NamedTuple):
    """Session state that makes a socket serve one tenant."""

    schemas: tuple[str, ...] = ()
    role: str | None = None
    settings: tuple[tuple[str, str], ...] = ()
    database: str | None = None  # MySQL's current database, or the one that a MongoDB handle is for
    among_tenants: bool = False  # the central route's, to which a pooler may give bound tenants' sessions


UNBOUND = Binding()


@dataclass(eq=False, slots=True)
class TenantRoute(Route):
    endpoint: Address
    binding: Binding = UNBOUND
    expires_at: float = inf


class Template:
    """A target, checked and taken apart."""

    def __init__(self, target: Target) -> None:
        self.address = address = parse(target.url, target.password)
        self.binding = binding = binding_of(target)
        if binding != UNBOUND and address.login.family != "postgresql":
            raise ConfigError("schema=, role= and settings= need PostgreSQL; put {tenant} in the URL instead")
        names = [address.database or "", address.login.user or "", *binding.schemas, binding.role or ""]
        for name in names:
            if wrong := _BRACES.search(name):
                raise ConfigError(f"unknown placeholder {wrong[0]}; the only one is {PLACEHOLDER}")
        for _, value in binding.settings:
            if "tenant" in value.lower() and (wrong := _BRACES.search(value)):
                raise ConfigError(f"unknown placeholder {wrong[0]}; the only one is {PLACEHOLDER}")
        if address.login.family == "mongodb" and not mongodb.is_valid(names[0].replace(PLACEHOLDER, "x")):
            raise ConfigError(
                "a MongoDB URL needs a database, as in mongodb://host/tenant_{tenant}, "
                'whose name has at most 63 bytes and no space or any of / \\ . " $ * < > : | ?'
            )
        self.names_endpoint = PLACEHOLDER in names[0] or PLACEHOLDER in names[1]
        self.has_tenants = any(PLACEHOLDER in text for text in (*names, *(v for _, v in binding.settings)))

    def route(self, tenant: str, *, central: bool = False) -> TenantRoute:
        address, binding = self.address, self.binding
        family = address.login.family
        if family == "mysql":
            return self._mysql_route(tenant, central)
        if family == "mongodb":
            return self._mongodb_route(tenant, central)
        if self.names_endpoint:
            address = self._fill_address(tenant)
        if binding is not UNBOUND:
            binding = self._fill_binding(tenant)
        server, vouched = address.login.server, not self.names_endpoint
        return TenantRoute(
            tenant, address, server, central, vouched, leaves_caches=bool(binding.schemas), binding=binding
        )

    def _fill_address(self, tenant: str) -> Address:
        login, database = self.address
        if login.user and PLACEHOLDER in login.user:
            login = login._replace(user=_fill_name(login.user, tenant, _SYSTEM_ROLES))
        if database and login.driver == "sqlite":
            database = _fill_path(database, tenant)
        elif database:
            database = _fill_name(database, tenant, _SYSTEM_DATABASES)
        return Address(login, database)

    def _fill_binding(self, tenant: str) -> Binding:
        """Plain loops, since a pool with more tenants than it caches comes here for most checkouts."""
        pattern, schemas, settings = self.binding, [], []
        for own in pattern.schemas:
            name = _fill_name(own, tenant, _SYSTEM_SCHEMAS)
            if name != own and name in pattern.schemas:  # a later schema is every tenant's
                raise unknown(tenant)
            schemas.append(name)
        role = pattern.role and _fill_name(pattern.role, tenant, _SYSTEM_ROLES)
        if role != pattern.role and role == self.address.login.user:  # which may become every tenant's role
            raise unknown(tenant)
        for name, value in pattern.settings:
            settings.append((name, value.replace(PLACEHOLDER, tenant)))
        return Binding(tuple(schemas), role, tuple(settings))

    def _mysql_route(self, tenant: str, central: bool) -> TenantRoute:
        """The database is part of the binding wherever a socket might go on to serve another."""
        login, database = self.address
        own_login = PLACEHOLDER in (login.user or "")
        if own_login:
            login = login._replace(user=_fill_name(login.user or "", tenant, _MYSQL_SYSTEM_USERS))
        binding = UNBOUND
        if database and tenant and (PLACEHOLDER in database or not own_login):
            name = database.replace(PLACEHOLDER, tenant)
            if not central and not _can_be_a_tenants(name):
                raise unknown(tenant)
            binding, database = Binding(database=name), None
        address = Address(login, database)
        return TenantRoute(tenant, address, login.server, central, not own_login, binding=binding)

    def _mongodb_route(self, tenant: str, central: bool) -> TenantRoute:
        """The endpoint's database is the one that holds the login, where the URL's path has to say so."""
        login, pattern = self.address.login, self.address.database or ""
        name = pattern.replace(PLACEHOLDER, tenant)
        if tenant and not central and not mongodb.can_be_a_tenants(name):
            raise unknown(tenant)
        own_login = PLACEHOLDER in (login.user or "")
        if own_login:
            login = login._replace(user=_fill_name(login.user or "", tenant, _MONGODB_SYSTEM_USERS))
        # One login for every tenant cannot live in each one's database, so it is looked for in `admin`.
        holds_login = (
            login.user
            and (own_login or PLACEHOLDER not in pattern)
            and not any(key.lower() == "authsource" for key, _ in login.query)
        )
        return TenantRoute(
            tenant,
            Address(login, name if holds_login else None),
            login.server,
            central,
            overhead=mongodb.MONITORS,
            binding=Binding(database=mongodb.DatabaseName(name)),
        )


def binding_of(target: Target) -> Binding:
    schema, role, settings = target.schema, target.role, target.settings or {}
    if schema is None and role is None and not settings:
        return UNBOUND
    schemas = tuple(schema) if isinstance(schema, list | tuple) else () if schema is None else (schema,)
    if schema is not None and not schemas:
        raise ConfigError("schema= needs at least one name")
    names = [*schemas, *([] if role is None else [role])]
    for name in names:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ConfigError(f"a schema or role must be a name, not {name!r}")
        if len(name.replace(PLACEHOLDER, "x").encode()) > LONGEST_NAME:
            raise NameTooLong(f"a schema or role has at most {LONGEST_NAME} bytes; shorten it")
    if not isinstance(settings, Mapping):
        raise ConfigError('settings= maps names to values, as in {"app.tenant_id": "{tenant}"}')
    for name, value in settings.items():
        if not isinstance(name, str) or not _SETTING_NAME.fullmatch(name) or len(name) > LONGEST_NAME:
            raise ConfigError(f"{name!r} cannot be the name of a PostgreSQL setting")
        if name.lower() in _OWN_ARGUMENT:
            raise ConfigError(f"pass {name} as {_OWN_ARGUMENT[name.lower()]}, which quotes and checks it")
        if value is None or "\0" in str(value):
            raise ConfigError(f"the setting {name} needs a value, and one without a NUL")
    return Binding(
        tuple(names[: len(schemas)]), role, tuple((name, str(value)) for name, value in settings.items())
    )


def _fill_name(template: str, tenant: str, reserved: re.Pattern[str]) -> str:
    if PLACEHOLDER not in template:
        return template
    name = template.replace(PLACEHOLDER, tenant)
    if len(name.encode()) > LONGEST_NAME or reserved.fullmatch(name):
        raise unknown(tenant)
    return name


def _can_be_a_tenants(database: str) -> bool:
    # MySQL keeps names in three-byte UTF-8, and may read a longer character as a question mark.
    fits = len(database) <= _LONGEST_MYSQL_NAME and max(database) <= "\uffff"
    return fits and not _MYSQL_SYSTEM_DATABASES.fullmatch(database)


def _fill_path(template: str, tenant: str) -> str:
    path = template.replace(PLACEHOLDER, tenant)
    if path != template and _SQLITE_SIDE_FILES.fullmatch(path):
        raise unknown(tenant)
    return path

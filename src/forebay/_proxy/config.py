"""What a proxy was told. Fields have the names of PgBouncer's settings; a time or a limit of 0 is none."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Literal

from forebay._errors import ConfigError
from forebay._proxy.hba import Rule, methods
from forebay._proxy.records import Destination, Mode, Rules
from forebay._tenancy.urls import PLACEHOLDER

SslMode = Literal["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]
ChannelBinding = Literal["disable", "prefer", "require"]
AuthType = Literal["scram-sha-256", "md5", "plain", "cert", "hba", "trust", "any"]

CONSOLE = "pgbouncer"
FALLBACK = "*"
LONGEST_NAME = 63  # in bytes; PostgreSQL cuts longer names, so that two could mean the same
_RULES = Rules()
AUTH_QUERY = (
    "SELECT rolname, CASE WHEN rolvaliduntil < pg_catalog.now() THEN NULL ELSE rolpassword END "
    "FROM pg_catalog.pg_authid WHERE rolname = $1 AND rolcanlogin"
)


@dataclass(frozen=True, slots=True)
class Tls:
    sslmode: SslMode
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    protocols: str = "secure"
    ciphers: str = "default"

    @property
    def is_required(self) -> bool:
        return self.sslmode not in ("disable", "allow", "prefer")


@dataclass(frozen=True, slots=True)
class Database:
    """A line of [databases]. None stands for the value in [pgbouncer]."""

    name: str
    host: str = ""  # a name, an address, or the directory of a Unix socket
    port: int = 5432
    dbname: str = ""  # empty: the name that the client gave, for which {tenant} also stands
    user: str = ""  # empty: the client's own
    password: str = field(default="", repr=False)
    auth_user: str | None = None
    auth_dbname: str | None = None
    auth_query: str | None = None
    pool_mode: Mode | None = None
    pool_size: int | None = None
    reserve_pool_size: int | None = None
    max_db_connections: int | None = None
    max_db_client_connections: int | None = None
    connect_query: str = ""
    parameters: tuple[tuple[str, str], ...] = ()  # defaults for its clients


@dataclass(frozen=True, slots=True)
class User:
    """A line of [users]. None stands for the database's value, or that in [pgbouncer]."""

    pool_mode: Mode | None = None
    pool_size: int | None = None
    reserve_pool_size: int | None = None
    max_user_connections: int | None = None
    max_user_client_connections: int | None = None


@dataclass(frozen=True)
class ProxyConfig:
    databases: Mapping[str, Database] = field(default_factory=dict)
    users: Mapping[str, User] = field(default_factory=dict)
    passwords: Mapping[str, str] = field(default_factory=dict, repr=False)  # as in auth_file
    hba: tuple[Rule, ...] = ()
    client_tls: Tls = Tls("disable")
    server_tls: Tls = Tls("prefer")
    conffile: str = ""
    notes: tuple[str, ...] = ()  # for the log at start-up: what was ignored, and what was derived

    places: Mapping[str, str] = field(default_factory=dict, compare=False)  # each setting's file and line

    # The proxy's own settings.
    max_connections: int = 20  # the budget: every server socket of this proxy
    max_per_tenant: int = 0
    fleet_url: str = field(default="", repr=False)
    fleet_name: str = "default"
    fleet_max_connections: int = 0
    pool_name: str = "proxy"  # in metrics, doctor and top
    metrics_addr: str = "127.0.0.1"
    metrics_port: int = 0
    shutdown_timeout: float = 30
    client_stall_timeout: float = _RULES.client_stall_timeout
    server_channel_binding: ChannelBinding = "prefer"

    listen_addr: tuple[str, ...] = ()
    listen_port: int = 6432
    listen_backlog: int = 4096
    unix_socket_dir: str = "/tmp"
    unix_socket_mode: int = 0o777
    unix_socket_group: str = ""
    so_reuseport: bool = False
    tcp_keepalive: bool = True
    tcp_keepcnt: int = 0
    tcp_keepidle: int = 0
    tcp_keepintvl: int = 0
    tcp_user_timeout: int = 0
    user: str = ""
    pidfile: str = ""
    logfile: str = ""
    log_connections: bool = True
    log_disconnections: bool = True
    log_pooler_errors: bool = True
    log_stats: bool = True
    stats_period: float = 60
    verbose: int = 0

    auth_type: AuthType = "md5"
    auth_file: str = ""
    auth_hba_file: str = ""
    auth_salt_file: str = ""
    auth_user: str = ""
    auth_dbname: str = ""
    auth_query: str = AUTH_QUERY
    admin_users: tuple[str, ...] = ()
    stats_users: tuple[str, ...] = ()

    pool_mode: Mode = "session"
    default_pool_size: int = 20
    reserve_pool_size: int = 0
    max_db_connections: int = 0
    max_user_connections: int = 0
    max_client_conn: int = 100
    max_db_client_connections: int = 0
    max_user_client_connections: int = 0
    max_packet_size: int = _RULES.max_packet_size
    max_prepared_statements: int = _RULES.max_prepared_statements
    ignore_startup_parameters: tuple[str, ...] = ()
    application_name_add_host: bool = False
    disable_pqexec: bool = False

    server_lifetime: float = 3600  # 0 is the exception: a socket is used once
    server_idle_timeout: float = 600
    server_connect_timeout: float = 15
    client_login_timeout: float = 60
    client_idle_timeout: float = 0
    query_timeout: float = 0
    query_wait_timeout: float = _RULES.query_wait_timeout
    idle_transaction_timeout: float = 0
    transaction_timeout: float = 0

    def database(self, name: str) -> Database | None:
        """The entry for the name that a client gave."""
        if name != FALLBACK and (entry := self.databases.get(name)) is not None:
            return entry
        if (fallback := self.databases.get(FALLBACK)) is None:
            return None
        dbname = (fallback.dbname or PLACEHOLDER).replace(PLACEHOLDER, name)
        return replace(fallback, name=name, dbname=dbname) if len(dbname.encode()) <= LONGEST_NAME else None

    def destination(self, database: Database, server_user: str, credentials: object = None) -> Destination:
        own = self.users.get(server_user, _ANYONE)
        size = first_given(own.pool_size, database.pool_size, self.default_pool_size)
        reserve = first_given(own.reserve_pool_size, database.reserve_pool_size, self.reserve_pool_size)
        return Destination(
            database.name,
            database.host or self.unix_socket_dir,
            database.port,
            database.dbname or database.name,
            server_user,
            database.connect_query,
            tls=(self.server_tls, self.server_channel_binding),
            mode=own.pool_mode or database.pool_mode or self.pool_mode,
            pool_size=size and size + reserve,
            max_db_connections=first_given(database.max_db_connections, self.max_db_connections),
            max_user_connections=first_given(own.max_user_connections, self.max_user_connections),
            listed=database.name in self.databases,
            credentials=credentials,
        )

    def login_methods(self, host: str | None, tls: bool, database: str, user: str) -> tuple[str, str]:
        """As `hba.methods`, for any `auth_type`."""
        if self.auth_type == "hba":
            return methods(self.hba, host, tls, database, user)
        return self.auth_type, "reject"

    def most_clients_of(self, user: str) -> int:
        own = self.users.get(user, _ANYONE)
        return first_given(own.max_user_client_connections, self.max_user_client_connections)

    def rules(self) -> Rules:
        given = {rule.name: getattr(self, rule.name) for rule in fields(Rules) if hasattr(self, rule.name)}
        given["max_prepared_statements"] = self.max_prepared_statements or _RULES.max_prepared_statements
        given["max_packet_size"] = self.max_packet_size or _RULES.max_packet_size
        return Rules(**given, reuse_servers=self.server_lifetime > 0)

    @contextmanager
    def naming_lines(self) -> Iterator[None]:
        """Put the file and line in front of an error about one of the settings."""
        try:
            yield
        except ConfigError as error:
            places = (
                self.places[word] for word in re.findall(r"(?<![\w/])\w+", str(error)) if word in self.places
            )
            raise ConfigError(f"{place}: {error}" if (place := next(places, None)) else str(error)) from None

    @property
    def asks_servers(self) -> bool:
        """Whether `auth_query` may bring users that `auth_file` lacks."""
        return bool(self.auth_user) or any(database.auth_user for database in self.databases.values())


_ANYONE = User()


def first_given(*limits: int | None) -> int:
    return next(limit for limit in limits if limit is not None)

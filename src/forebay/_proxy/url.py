"""A configuration from one server's URL."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from forebay._errors import ConfigError
from forebay._proxy import settings
from forebay._proxy.assembly import assemble, check_login
from forebay._proxy.config import CONSOLE, FALLBACK, Database, ProxyConfig
from forebay._proxy.hba import BY_PASSWORD, read_rules
from forebay._proxy.passwords import read_auth_file
from forebay._tenancy.urls import PLACEHOLDER, Secret, parse

_DEFAULTS = {
    "listen_addr": ("127.0.0.1",),
    "unix_socket_dir": "",
    "auth_type": "scram-sha-256",
    "pool_mode": "transaction",
    "default_pool_size": 0,
    "max_client_conn": 15_000,
    "log_connections": False,
    "log_disconnections": False,
}
_SETTINGS_OF_OPTIONS = {
    "sslmode": "server_tls_sslmode",
    "sslrootcert": "server_tls_ca_file",
    "sslcert": "server_tls_cert_file",
    "sslkey": "server_tls_key_file",
    "channel_binding": "server_channel_binding",
    "connect_timeout": "server_connect_timeout",
}
_PARAMETERS = ("application_name", "client_encoding", "options")


def from_url(url: str, overrides: Mapping[str, Any]) -> ProxyConfig:
    login, dbname = parse(url)
    if login.family != "postgresql":
        raise ConfigError("the proxy speaks only PostgreSQL; give a postgresql:// URL")
    if not login.user or PLACEHOLDER in login.user:
        raise ConfigError(
            "the URL must name one user, as in postgresql://app@host/; for several, use an ini file"
        )
    options = dict(login.query)
    if "," in login.hosts + options.get("host", ""):
        raise ConfigError("a list of hosts is not supported; give one host, or one name for them all")
    address = urlsplit(f"//{login.hosts}")
    host = unquote(login.hosts.partition(":")[0]) if "%2f" in login.hosts.lower() else address.hostname
    password = Secret(login.password or os.environ.get("PGPASSWORD", ""))
    database = Database(
        FALLBACK if dbname is None or PLACEHOLDER in dbname else dbname,
        host=options.pop("host", "") or host or "localhost",
        port=_read("port", options.pop("port", str(address.port or 5432)), settings.DATABASE["port"]),
        dbname=dbname or "",
        user=login.user,
        password=password,
        parameters=tuple((name, options.pop(name)) for name in _PARAMETERS if name in options),
    )
    if database.name == CONSOLE:
        raise ConfigError(
            f"{CONSOLE} is the console's name; to serve a database of that name, use an ini file"
        )
    values = {**_DEFAULTS, "admin_users": (login.user,), **_server_settings(options), **overrides}
    passwords: Mapping[str, str] = {login.user: password}
    if values.get("auth_file"):
        passwords = read_auth_file(values["auth_file"], None)
    elif not password and values["auth_type"] in BY_PASSWORD:
        raise ConfigError(
            "clients log in with the URL's user and password, and the URL has no password. Put it in the URL "
            "or in PGPASSWORD, name the clients with --auth-file, "
            "or let them in unchecked with --auth-type trust"
        )
    rules = read_rules(values["auth_hba_file"], None) if values.get("auth_hba_file") else ()
    config = assemble(values, databases={database.name: database}, passwords=passwords, hba=rules)
    check_login(config, None)
    return config


def _server_settings(options: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for option, text in options.items():
        if (name := _SETTINGS_OF_OPTIONS.get(option)) is None:
            known = ", ".join([*_SETTINGS_OF_OPTIONS, *_PARAMETERS, "host", "port"])
            raise ConfigError(f"the proxy does not support the URL's option {option!r}; it knows {known}")
        values[name] = _read(option, text, settings.GENERAL[name])
    # The rest is as libpq reads these options.
    mode, authority = values.get("server_tls_sslmode"), values.get("server_tls_ca_file")
    if authority == "system":
        values |= {"server_tls_ca_file": "", "server_tls_sslmode": "verify-full"}
    elif authority and mode == "require":
        values["server_tls_sslmode"] = "verify-ca"
    return values


def _read(option: str, text: str, reader: settings.Reader) -> Any:
    try:
        return reader(text)
    except ValueError as expected:
        raise ConfigError(f"set the URL's {option} to {expected}") from None

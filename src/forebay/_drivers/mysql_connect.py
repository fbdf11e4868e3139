"""From a MySQL URL to the arguments that both drivers connect with."""

import ssl
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from forebay._errors import ConfigError
from forebay._tenancy.urls import Address

_TLS_FILES = ("ssl-ca", "ssl-cert", "ssl-key")


def connect_arguments(
    address: Address, password: str | None, options: Mapping[str, Any]
) -> tuple[dict[str, Any], bool]:
    """The arguments, and whether to go on without TLS if the server has none."""
    login = address.login
    query, where = dict(login.query), urlsplit(f"//{login.hosts}")
    from_url = {
        "host": where.hostname and unquote(where.hostname),
        "port": where.port,
        "unix_socket": query.get("unix-socket"),
        "charset": query.get("charset"),
        "user": login.user,
        "password": password and password.encode(),  # the drivers would send a str as Latin-1
        "database": address.database,
    }
    arguments = {**options, **{name: value for name, value in from_url.items() if value is not None}}
    if any(name.startswith(("ssl", "read_default")) for name in options):
        if any(name.startswith("ssl") for name in query):
            raise ConfigError("set TLS in the URL or in options=, not in both")
        return arguments, False
    mode = query.get("ssl-mode") or _default_mode(query, local="unix_socket" in arguments)
    files = [query.get(name) for name in _TLS_FILES]
    renewed = tuple(Path(file).stat().st_mtime_ns for file in files if file)
    arguments["ssl"] = False if mode == "disabled" else _context(mode, *files, renewed)
    return arguments, mode == "preferred"


def _default_mode(query: Mapping[str, str], *, local: bool) -> str:
    if "ssl-ca" in query:
        return "verify_identity"
    if "ssl-cert" in query:
        return "required"
    return "disabled" if local else "preferred"


@lru_cache(maxsize=32)  # building a context can cost several connects
def _context(mode: str, ca: str | None, cert: str | None, key: str | None, renewed: object) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "verify_identity"
    if ca:
        context.load_verify_locations(ca)
    elif context.check_hostname:
        context.load_default_certs()
    else:
        context.verify_mode = ssl.CERT_NONE
    if cert:
        context.load_cert_chain(cert, key)
    return context

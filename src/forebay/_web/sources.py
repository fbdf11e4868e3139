"""Where a request's tenant comes from. The client chooses all of these, so none of them authorises."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from forebay._errors import ConfigError, UnknownTenant


@dataclass(frozen=True, slots=True, repr=False)
class Request:
    """What a tenant source sees."""

    method: str
    path: str  # below the application's mount point
    headers: Mapping[str, str]  # names in lower case; the values of a repeated one are joined by commas
    raw: Any  # the ASGI scope or the WSGI environ


Source = Callable[[Request], str | None]


def _only_value(request: Request, header: str) -> str:
    value = request.headers.get(header, "")
    if "," in value:  # a proxy may have checked one of them, and we cannot tell which
        raise UnknownTenant("the request names more than one tenant")
    return value


def from_header(name: str) -> Source:
    """The value of a header, which a proxy of yours should set."""
    if not re.fullmatch("[A-Za-z0-9-]+", name):  # WSGI cannot tell an underscore from a hyphen
        raise ConfigError(f'from_header takes letters, digits and hyphens, as in "x-tenant", not {name!r}')
    key = name.lower()
    return lambda request: _only_value(request, key) or None


def from_subdomain(domain: str) -> Source:
    """`acme` for the host `acme.<domain>`. Any other host has no tenant."""
    if not domain.strip(".") or not re.fullmatch(r"[\w.-]+", domain, re.ASCII):
        raise ConfigError(f'from_subdomain takes a bare ASCII domain such as "example.com", not {domain!r}')
    host = re.compile(rf"([\w-]+)\.{re.escape(domain.strip('.'))}\.?(:\d*)?", re.ASCII | re.IGNORECASE)

    def source(request: Request) -> str | None:
        match = host.fullmatch(_only_value(request, "host"))
        return match[1].lower() if match else None

    return source


def from_path(prefix: str = "/") -> Source:
    """The path segment after `prefix`. The application still sees the whole path."""
    start = f"/{prefix.strip('/')}/".replace("//", "/")

    def source(request: Request) -> str | None:
        if not request.path.startswith(start):
            return None
        return request.path.removeprefix(start).partition("/")[0] or None

    return source

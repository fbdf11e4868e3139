"""Where a request's tenant comes from. The client chooses all of these, so none of them authorises."""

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


def from_header(name: str) -> Source:
    """The value of a header, which a proxy of yours should set."""
    key = name.lower()

    def source(request: Request) -> str | None:
        value = request.headers.get(key)
        if value and "," in value:  # a proxy may have checked one of them, and we cannot tell which
            raise UnknownTenant("the request names more than one tenant")
        return value or None

    return source


def from_subdomain(domain: str) -> Source:
    """`acme` for the host `acme.<domain>`. Any other host has no tenant."""
    if not domain.strip(".") or set(domain) & set(":/*"):
        raise ConfigError(f'from_subdomain takes a bare domain such as "example.com", not {domain!r}')
    suffix = "." + domain.strip(".").lower()

    def source(request: Request) -> str | None:
        host = request.headers.get("host", "").partition(":")[0].lower().removesuffix(".")
        label = host.removesuffix(suffix)
        return label if label and label != host and "." not in label else None

    return source


def from_path(prefix: str = "/") -> Source:
    """The path segment after `prefix`. The application still sees the whole path."""
    start = f"/{prefix.strip('/')}/".replace("//", "/")

    def source(request: Request) -> str | None:
        if not request.path.startswith(start):
            return None
        return request.path.removeprefix(start).partition("/")[0] or None

    return source

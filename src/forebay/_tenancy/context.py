"""The current tenant, and which names a tenant may have."""

import re
from contextvars import ContextVar, Token
from uuid import UUID

from forebay._errors import NoTenant, UnknownTenant

TenantId = str | int | UUID

LONGEST_NAME = 63  # bytes; PostgreSQL cuts names there, which would merge two tenants
# What could restructure a path or URL that a lookup function builds around the name.
_STRUCTURAL = re.compile(r"[/\\?#%{}]|^[.\s]|[.\s]$")

current: ContextVar[str | None] = ContextVar("forebay.tenant", default=None)


def name_of(tenant: object) -> str:
    if tenant is None:
        raise NoTenant('this pool has tenants: pass one, or name it with `with forebay.tenant("...")`')
    if isinstance(tenant, str):
        return str.__str__(tenant)
    if isinstance(tenant, int | UUID) and not isinstance(tenant, bool):
        return str(tenant)
    raise TypeError(f"a tenant is named by a str, an int or a UUID, not by {type(tenant).__name__}")


def check_name(name: str) -> None:
    if not name:
        raise UnknownTenant("a tenant's name cannot be empty")
    if len(name) > LONGEST_NAME or len(name.encode(errors="replace")) > LONGEST_NAME:
        raise UnknownTenant(f"a tenant's name has at most {LONGEST_NAME} bytes")
    if not name.isprintable() or _STRUCTURAL.search(name):
        raise UnknownTenant(
            "a tenant's name cannot hold control characters or any of / \\ ? # % { }, "
            "nor begin or end with a dot or a space"
        )


def unknown(name: str) -> UnknownTenant:
    return UnknownTenant(f"there is no tenant {name!r}")


def current_tenant() -> str | None:
    """The tenant named by the innermost `forebay.tenant` block, if there is one."""
    return current.get()


class tenant:
    """Name the tenant for everything inside the block, tasks started there included. None clears it."""

    __slots__ = ("_name", "_tokens")

    def __init__(self, name: TenantId | None) -> None:
        self._name = None if name is None else name_of(name)
        self._tokens: list[Token[str | None]] = []

    def __enter__(self) -> str | None:
        self._tokens.append(current.set(self._name))
        return self._name

    def __exit__(self, *_: object) -> None:
        # A token works only in the context that made it. Others belong to concurrent uses of this
        # object, or to a generator that is being finished elsewhere, where there is nothing to undo.
        for token in self._tokens[::-1]:
            try:
                current.reset(token)
            except (ValueError, RuntimeError):
                continue
            self._tokens.remove(token)
            return

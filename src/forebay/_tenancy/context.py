"""The current tenant, and which names a tenant may have."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, Token, copy_context
from typing import Any, ParamSpec, TypeVar, cast
from uuid import UUID

from forebay._errors import NoTenant, UnknownTenant

TenantId = str | int | UUID
P = ParamSpec("P")
T = TypeVar("T")

LONGEST_NAME = 63  # bytes; PostgreSQL cuts names there, which would merge two tenants
# What could restructure a path or URL that a lookup function builds around the name.
_STRUCTURAL = re.compile(r"[/\\?#%{}]|^[.\s]|[.\s]$")

# Read it through `current_tenant`, since it may hold a `ScopedName` that has expired.
current: ContextVar[str | None] = ContextVar("forebay.tenant", default=None)


class ScopedName(str):
    """The tenant of one request or job. Copies of its context may outlive it, and then have no tenant."""

    live: str | None


def name_of(tenant: object) -> str:
    if tenant is None:
        raise NoTenant('this pool has tenants: pass `tenant=`, or name one with `with forebay.tenant("...")`')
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
    """The tenant of the innermost `forebay.tenant` block, request or job, if there is one."""
    name = current.get()
    return name.live if type(name) is ScopedName else name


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

    # So that it can share one `async with` with a lease.
    async def __aenter__(self) -> str | None:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def carry(function: Callable[P, T]) -> Callable[P, T]:
    """Tie a function to the current tenant, to be called on another thread or after the request has ended."""
    name, context = current_tenant(), copy_context()
    context.run(current.set, name)

    async def finish(coroutine: Awaitable[Any]) -> Any:
        with tenant(name):
            return await coroutine

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        result = context.copy().run(function, *args, **kwargs)
        # From a lambda or a decorator, say. It would run as the tenant of whoever awaits it.
        return cast(T, finish(result)) if inspect.iscoroutine(result) else result

    @functools.wraps(function)
    async def wait(*args: P.args, **kwargs: P.kwargs) -> Any:
        return await cast(Any, call)(*args, **kwargs)

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("a generator runs as the tenant of whoever iterates it; carry that function instead")
    return cast(Callable[P, T], wait) if inspect.iscoroutinefunction(function) else call

"""What `each_tenant` takes and gives back, and the mistakes that it refuses."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypedDict, TypeVar

from forebay._errors import ConfigError
from forebay._tenancy.context import TenantId, name_of

T = TypeVar("T")

_CONNECTION_NAME = re.compile(r"_*(conn|connection|con|cnx|cur|cursor|session)")
_CONNECTION_TYPE = re.compile(r"(Connection|Cursor|Database|Session)\b")


@dataclass(frozen=True, slots=True)
class Progress:
    """One tenant's outcome, and the counts so far. `total` is None if the tenants have no length."""

    tenant: str
    result: Any
    error: Exception | None
    succeeded: int
    failed: int
    skipped: int
    total: int | None


class Sweep(Mapping[str, T | Exception], Generic[T]):
    """Each visited tenant's result, or the exception that it raised."""

    def __init__(self) -> None:
        self.results: dict[str, T] = {}
        self.errors: dict[str, Exception] = {}
        self.succeeded = self.failed = self.skipped = 0
        self.stopped = False  # `stop_when` ended it

    def __getitem__(self, tenant: TenantId) -> T | Exception:
        name = name_of(tenant)
        return self.errors[name] if name in self.errors else self.results[name]

    def __iter__(self) -> Iterator[str]:
        return chain(self.results, self.errors)

    def __len__(self) -> int:
        return len(self.results) + len(self.errors)

    def __repr__(self) -> str:
        counts = f"{self.succeeded} succeeded, {self.failed} failed, {self.skipped} skipped"
        return f"<forebay.Sweep {counts}{', stopped' * self.stopped}>"

    def raise_errors(self) -> None:
        """Raise the errors as an `ExceptionGroup`, if there are any."""
        if self.errors:
            raise ExceptionGroup(f"the sweep failed for {self.failed} tenants", list(self.errors.values()))


class SweepArguments(TypedDict, total=False):
    concurrency: int | None
    patience: float
    progress: Callable[[Progress], object] | None
    stop_when: Callable[[Progress], object] | None
    resume: Sweep[Any] | None
    checkpoint: str | os.PathLike[str] | None
    keep_results: bool


def not_a_connection() -> ConfigError:
    return ConfigError(
        "the function is given the tenant's name, not a connection: "
        "write `def fn(tenant)`, and take one inside it with `pool.connection()`"
    )


def check_function(function: Callable[..., object], *arguments: str) -> None:
    """Refuse what cannot be called as `function(tenant, *arguments)`, or was written for a connection."""
    form = f"fn({', '.join(['tenant', *arguments])})"
    if not callable(function):
        raise ConfigError(f"expected a function {form}, not {type(function).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError("the function is a generator, so its body would never run; return a list instead")
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return
    try:
        first = signature.parameters[next(iter(signature.bind("", *arguments).arguments))]
    except TypeError as error:
        raise ConfigError(f"the function is called as {form}: {error}") from None
    if _CONNECTION_NAME.fullmatch(first.name) or _CONNECTION_TYPE.search(str(first.annotation)):
        raise not_a_connection()

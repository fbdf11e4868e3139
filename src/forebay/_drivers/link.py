"""A link is one open connection as the pool sees it. A handle is what one lease sees of it.

Every I/O step is an `async def`. For a synchronous driver it never suspends, and the thread runtime
drives it to its end. A `deadline` is a reading of `time.monotonic`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from enum import Enum, auto
from time import monotonic
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar

from forebay._core import Failure
from forebay._errors import ConnectionReleased, Error
from forebay._settings import Timeouts
from forebay._tenancy.targets import Binding
from forebay._tenancy.urls import Address

T = TypeVar("T")
Fetch = Literal["count", "one", "all"]


class Io(Protocol):
    """What adapters need from a runtime."""

    async def readable(self, fd: int, deadline: float) -> bool: ...
    async def within(self, work: Awaitable[T], deadline: float) -> T: ...
    async def call(self, function: Callable[..., Any], *args: object, blocks: bool = True) -> Any: ...


class Fault(Enum):
    """Why a link must not be lent again."""

    INTERRUPTED = auto()  # a statement, or its cancel request, may still be on its way
    WORN = auto()  # it works, but holds state or caches that a reset does not clear
    SILENT = auto()  # its server did not answer in time, and other idle sockets to it are suspect
    STALE_SERVER = auto()  # its server is no longer the one to talk to: retire all that lead there


class MissingBinding(Exception):
    """The tenant's schema, role or database does not exist. The link is unharmed."""


class BindingRefused(Exception):
    """The server refused a part of the binding; the cause says why. The link is unharmed."""


class CannotReset(Exception):
    """Only a new connection would be clean."""


def released() -> ConnectionReleased:
    return ConnectionReleased(
        "this connection went back to the pool when its `with` block ended; "
        "use it, and fetch its results, inside the block"
    )


def closed_in_transaction() -> Error:
    return Error("the connection was closed inside pool.transaction(), so nothing was committed")


class Link(ABC):
    #: Whether a block that ends normally commits, as the users of DB-API drivers expect.
    commits: ClassVar[bool] = True
    #: Whether a server elsewhere can drop it while it is idle.
    remote: ClassVar[bool] = True

    def __init__(self, io: Io) -> None:
        self.io = io
        # Kept by the adapter, about the current lease:
        self.dirty = False  # a statement may have left state in the session
        self.tied = False  # no reset can make it fit for another tenant
        self.fault: Fault | None = None
        self.running = 0  # driver calls in progress
        self.clocked = 0.0  # the sum of the calls' end times less their start times
        self.quiet_since = monotonic()  # when the last call ended
        # Kept by the pool:
        self.revoked: Callable[[], Exception] | None = None  # set if the lease was ended from outside
        # Whether revoking undid work of which the borrower has not been told; None until that is judged.
        self.work_lost: bool | None = None
        self.atomic = False  # the lease was promised one transaction
        self.on_abandoned: Callable[[object], None] = lambda token: None

    def enter(self) -> None:
        """Before each driver call. It counts itself first, so that whoever revokes can see it."""
        self.running += 1
        if self.revoked is not None:
            self.running -= 1
            raise self.revocation(self.revoked)
        self.clocked -= monotonic()

    def leave(self) -> None:
        self.quiet_since = now = monotonic()
        self.clocked += now
        self.running -= 1

    def revocation(self, revoked: Callable[[], Exception]) -> Exception:
        """The error to raise to the borrower, who from then on has lost no work unawares."""
        self.work_lost = False
        return revoked()

    def revoke_if_idle(self, limit: float, now: float, error: Callable[[], Exception]) -> None:
        """For `police`, where no server ends a transaction that does nothing."""
        if limit and not self.running and now - self.quiet_since > limit and self.in_transaction():
            self.revoked = error
            if self.running:  # the holder came back just in time
                self.revoked = None

    def blame_revocation(self, error: BaseException) -> None:
        """For a call that failed. If the pool has ended the lease, the driver's error is only an effect."""
        if self.revoked is not None and isinstance(error, Exception):
            raise self.revocation(self.revoked) from error

    def doom(self, error: Callable[[], Exception]) -> None:
        """An error has rolled back earlier work. Nothing that follows may commit as if it had not."""
        self.work_lost, self.revoked = True, error

    def in_database(self, now: float) -> float:
        seconds = self.clocked + self.running * now
        # Read from another thread, the two counts can be one step apart.
        return seconds if 0 <= seconds < now / 2 else 0.0

    # Opening and closing

    @classmethod
    @abstractmethod
    async def open(
        cls,
        io: Io,
        address: Address,
        password: str | None,
        options: Mapping[str, Any],
        deadline: float,
        *,
        create: bool,
    ) -> Self:
        """`create` allows a database that does not exist to be made, where connecting can do that."""

    async def greet(self, deadline: float) -> None:  # noqa: B027
        """Learn what there is to know about a new session. If this fails, the link is closed."""

    @classmethod
    @abstractmethod
    def failure_of(cls, error: Exception) -> Failure:
        """What an error from `open` means."""

    @abstractmethod
    async def close(self) -> None:
        """Stop any statement, close, and wait a bounded time until the server no longer counts it.

        Runs in any state, also while a revoked lease is still using the connection from another thread,
        and on an event loop other than the one that opened it.
        """

    @abstractmethod
    def disown(self) -> None:
        """In a forked child: let nothing here, finalizers included, touch the parent's session."""

    # Between leases

    def looks_alive(self) -> bool:
        """A check that costs no round trip. If false, `ping` decides."""
        return True

    async def ping(self, deadline: float) -> None:  # noqa: B027
        """Raise unless the server answers."""

    async def server_use(self, deadline: float) -> tuple[int, int] | None:
        """How many connections the server allows, and how many all its clients have. None if unknown."""
        return None

    @abstractmethod
    async def finds(self, address: Address, deadline: float) -> bool:
        """False if another endpoint on this link's server certainly does not exist."""

    @abstractmethod
    async def bind(self, binding: Binding, timeouts: Timeouts, deadline: float, *, reset: bool) -> None:
        """Set the timeouts and the binding, after clearing all session state if `reset`."""

    async def bind_only(self, binding: Binding, deadline: float) -> None:  # noqa: B027
        """Set the binding and nothing else, so that what the connect hook set stays."""

    async def run_hook(self, hook: Callable[[Any], object], *, first: bool) -> bool:
        """Run the connect hook. True if it set session state, and so must run again after each reset."""
        self.dirty = False
        handle = self.lend(None)
        try:
            await self.io.call(hook, handle, blocks=False)
            await self.commit(handle)
            if first:
                self.keep_configuration(handle)
        finally:
            self.take_back(handle)
        sets_state, self.dirty = self.dirty, False
        return sets_state

    def keep_configuration(self, handle: Any) -> None:  # noqa: B027
        """Make what was set on this handle the starting point of every later one."""

    def police(self, timeouts: Timeouts, now: float) -> None:  # noqa: B027
        """Enforce on a lent link what no server does, by setting `revoked`. Must not block."""

    # A lease

    @abstractmethod
    def lend(self, token: object) -> Any:
        """A new handle. If it is collected before `take_back`, it calls `on_abandoned(token)`."""

    @abstractmethod
    def take_back(self, handle: Any) -> None:
        """Kill the handle and all that was made from it. No I/O, no lock; safe to repeat."""

    @abstractmethod
    def at_rest(self) -> bool:
        """Open, in no transaction, and with nothing in progress."""

    @abstractmethod
    def in_transaction(self) -> bool: ...

    @abstractmethod
    async def begin(self, handle: Any) -> None: ...

    @abstractmethod
    async def commit(self, handle: Any) -> None:
        """Commit what `begin` or the driver began, if anything, or raise."""

    @abstractmethod
    async def rollback(self, deadline: float) -> None:
        """After `take_back`: bring the session to rest, or raise."""

    def is_rollback_request(self, error: BaseException) -> bool:
        """Whether this is the driver's way to leave a transaction block quietly."""
        return False

    @abstractmethod
    async def run(self, handle: Any, sql: Any, params: Any, fetch: Fetch) -> Any:
        """One statement, in as few round trips as the driver allows."""

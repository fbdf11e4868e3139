"""What the pool needs from threads or from asyncio."""

from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, Protocol, TypeVar

from forebay._drivers.link import Io

T = TypeVar("T")
Job = Callable[..., Coroutine[Any, Any, None]]


class Runtime(Io, Protocol):
    loop: Any  # the event loop in use; None with threads

    def waker(self) -> Any:
        """Something to `wait` on once. A `wake` that comes first is not lost."""

    def wake(self, waker: Any) -> None:
        """Safe to repeat."""

    async def wait(self, waker: Any, seconds: float) -> None: ...

    def spawn(self, job: Job, *args: object) -> None:
        """Run a job of the pool's own, in an empty context, beyond any caller's cancellation."""

    def ring(self) -> None:
        """Have the janitor run soon. Safe from any thread, and from a finalizer."""

    def start(self, tend: Callable[[], float | None]) -> None:
        """Keep the janitor going. `tend` returns when it is next due, or None to stop."""

    def is_elsewhere(self) -> bool:
        """Whether `wake` and `spawn` would be unsafe from the calling thread."""


def drive(sequence: Coroutine[Any, Any, T]) -> T:
    """Run a sequence whose every step blocks instead of suspending."""
    try:
        sequence.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a step of the thread runtime tried to suspend")


class Signal:
    """Lets any number of callers wait for a condition that somebody else brings about."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.wakers: dict[Any, None] = {}

    def fire(self) -> None:
        for waker in list(self.wakers):
            self._runtime.wake(waker)

    async def until(self, condition: Callable[[], object], deadline: float) -> bool:
        while True:
            waker = self._runtime.waker()
            self.wakers[waker] = None  # before the check, so that no `fire` falls between the two
            try:
                if condition():
                    return True
                remaining = deadline - monotonic()
                if remaining <= 0:
                    return False
                await self._runtime.wait(waker, remaining)
            finally:
                del self.wakers[waker]

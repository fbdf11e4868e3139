"""Ctrl-C for commands that must clean up on a server."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_ENDING_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Act on signals only where asked, so that none cuts a statement or the cleaning up short."""
    received: list[int] = []

    def exit_if_signalled() -> None:
        if received:
            raise SystemExit(128 + received[0])

    with ExitStack() as restore:
        for number in _ENDING_SIGNALS:
            previous = signal.signal(number, lambda number, _: received.append(number))
            restore.callback(signal.signal, number, previous)
        yield exit_if_signalled
    exit_if_signalled()

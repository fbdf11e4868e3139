"""A forked child must neither use nor close the connections that it inherits."""

from __future__ import annotations

import atexit
import ctypes
import os
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from forebay._errors import ConnectionReleased
from forebay._fleet import member
from forebay._pool import sqlite_files

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

engines: WeakSet[Engine] = WeakSet()


def disown_inherited() -> None:
    """Takes no lock: another thread may have held it at the fork, and does not exist here."""
    _never_free(sqlite_files.freeze_inherited())
    member.disown_inherited()
    for engine in _all_engines():
        if engine.pid != os.getpid():
            engines.discard(engine)
            _never_free(engine)
            for slot in list(engine.scheduler.slots):
                if slot.payload is not None:
                    link = slot.payload.link
                    link.revoked = partial(
                        ConnectionReleased, "this connection belongs to the parent process"
                    )
                    link.on_abandoned = lambda token: None
                    link.disown()


def _never_free(kept: object) -> None:
    """Keep the drivers' finalizers from running, even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


def _before_fork() -> None:
    sqlite_files.close_before_fork(_all_engines())


def _all_engines() -> list[Engine]:
    while True:
        try:
            return list(engines)
        except RuntimeError:  # another thread has just added one
            continue


# The end of the process closes the sockets. Finalizers would only warn that nobody else had.
atexit.register(lambda: _never_free(_all_engines()))
# Some servers fork without running these hooks, so each checkout compares process ids as well.
os.register_at_fork(
    before=_before_fork, after_in_parent=sqlite_files.reopen_after_fork, after_in_child=disown_inherited
)

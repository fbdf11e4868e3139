"""A forked child must neither use nor close the connections that it inherits."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from forebay._errors import ConnectionReleased

if TYPE_CHECKING:
    from forebay._pool.engine import Engine

engines: WeakSet[Engine] = WeakSet()
_inherited: list[Engine] = []  # never freed, so that no driver's finalizer runs


def disown_inherited() -> None:
    """Takes no lock: another thread may have held it at the fork, and does not exist here."""
    for engine in list(engines):
        if engine.pid != os.getpid():
            engines.discard(engine)
            _inherited.append(engine)
            for slot in list(engine.scheduler.slots):
                if slot.payload is not None:
                    link = slot.payload.link
                    link.revoked = partial(
                        ConnectionReleased, "this connection belongs to the parent process"
                    )
                    link.on_abandoned = lambda token: None
                    link.disown()


# Some servers fork without running these hooks, so each checkout compares process ids as well.
os.register_at_fork(after_in_child=disown_inherited)

"""SQLite files that this process has open, which a fork makes dangerous.

SQLite takes a file's POSIX locks once for the whole process and remembers that it has them. A child
inherits the memory but not the locks, so even a new connection of its own would work unlocked, and the
parent's close would delete the WAL under it. Closing the inherited connection would do harm too. So files
are closed before a fork, and a child refuses those that could not be.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from forebay._core import Reason, Slot, State
from forebay._errors import Unavailable

if TYPE_CHECKING:
    from forebay._drivers.sqlite import SqliteLink
    from forebay._pool.engine import Engine

_FORK_WAITS = 1.0
_LOOK_AGAIN_AFTER = 0.002
_WAL_FLAG_AT, _WAL = 18, b"\x02"  # in the file's header


class InheritedFile(Unavailable):
    pass


@dataclass(slots=True)
class _Use:
    path: str
    pid: int
    link: SqliteLink | None = None  # None while the pool cannot tell what state it is in
    unlocked: bool | None = None  # in a child: whether it held no lock at the fork


_uses: dict[Slot, _Use] = {}
_forking: list[int] = []  # the process id, once for each fork that is being prepared


async def claim(engine: Engine, slot: Slot, path: str) -> None:
    """Call before opening the file."""
    pid = os.getpid()
    for use in list(_uses.values()):
        if use.pid != pid and _is_same_file(use.path, path) and not _was_unlocked(use):
            raise InheritedFile(
                "this SQLite file was open when the process was forked, so its locks would not hold here. "
                "End leases before forking, or start workers with spawn; under uWSGI, set lazy-apps"
            )
    while True:
        _uses[slot] = _Use(path, pid)  # before the check, so that a fork either sees it or stops it
        if pid not in _forking:
            return
        del _uses[slot]
        await engine.runtime.wait(engine.runtime.waker(), _LOOK_AGAIN_AFTER)


def note_open(slot: Slot) -> None:
    if (use := _uses.get(slot)) is not None:
        use.link = slot.payload.link


def note_closed(slot: Slot) -> None:
    use = _uses.get(slot)
    if use is not None and use.link is not None and use.link.running:  # it closes when its borrower lets go
        weakref.finalize(use.link, _uses.pop, slot, None)
        use.link = None
    else:
        _uses.pop(slot, None)


def close_before_fork(engines: Iterable[Engine]) -> None:
    """No file is opened from here until `reopen_after_fork`."""
    _forking.append(os.getpid())
    closing = [slot for engine in engines for slot in _close_files_of(engine)]
    deadline = time.monotonic() + _FORK_WAITS
    while any(slot in _uses for slot in closing) and time.monotonic() < deadline:
        time.sleep(_LOOK_AGAIN_AFTER)


def reopen_after_fork() -> None:
    if _forking:
        _forking.pop()


def freeze_inherited() -> list[object]:
    """In a child. Returns cursors that must never be freed, since ending a statement can commit it."""
    cursors: list[object] = []
    for use in list(_uses.values()):
        if use.pid != os.getpid() and (link := use.link) is not None and link.reading:
            cursors += link.reading
            link.dirty = True
            link.reading.clear()
    return cursors


def _close_files_of(engine: Engine) -> list[Slot]:
    """Close the idle ones. Returns those that other threads will close soon."""
    if (
        engine.pid != os.getpid()
        or engine.lock._is_owned()
        or _uses.keys().isdisjoint(list(engine.scheduler.slots))
    ):
        return []
    with engine.lock:
        slots = [slot for slot in engine.scheduler.slots if slot in _uses]
        for slot in slots:
            if slot.state is State.IDLE:
                # Not by a job: the event loop that would run it may be the one that is forking.
                pooled = slot.payload
                pooled.route = pooled.ready_for = None
                pooled.link.closed = pooled.link.tied = True
                pooled.link.raw.close()
                del _uses[slot]
        here = threading.get_ident()
        own = [slot for slot in slots if slot.payload and slot.payload.site and slot.payload.holder == here]
    engine.administer(partial(engine.retire, slots.__contains__, Reason.RETIRED))
    loop = engine.runtime.loop
    if loop is not None and not (loop.is_running() and engine.runtime.is_elsewhere()):
        return []
    return [slot for slot in slots if slot not in own]


def _is_same_file(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)  # noqa: PTH121
    except OSError:
        return False


def _was_unlocked(use: _Use) -> bool:
    """A connection at rest holds no lock, except in WAL mode."""
    if use.unlocked is None:
        link = use.link
        at_rest = link is not None and link.at_rest() and not (link.running or link.reading or link.dirty)
        # The descriptor stays open: closing any would drop every lock that this process has on the file.
        use.unlocked = at_rest and os.pread(os.open(use.path, os.O_RDONLY), 1, _WAL_FLAG_AT) != _WAL
    return use.unlocked

"""The counts of a service, which must outlive its workers and be the same whichever of them is asked.

One small file for each service holds the highest counts seen of each living worker, and one sum for all that
have ended. A scrape reports only what the file holds, so no later scrape can report less. Counts are whole
numbers: a sum of floats changes with its order, and Prometheus takes the least drop for a restart.
"""

import fcntl
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from operator import add
from pathlib import Path

from forebay._observe.channel.places import private_directory
from forebay._observe.channel.processes import Identity, is_alive, master_of
from forebay._observe.channel.totals import Counts, label

_PREFIX = "totals-1."  # with the version of the format
_PATIENCE = 0.5  # with a worker that was frozen while it held the lock


@dataclass(slots=True)
class Book:
    pools: list[str] = field(default_factory=list)  # the names that are kept apart: the first to be seen
    ended: Counts = field(default_factory=dict)
    counts: dict[str, Counts] = field(default_factory=dict)  # by the token of a living worker
    pids: dict[str, int] = field(default_factory=dict)

    def enter(self, seen: Mapping[Identity, Counts]) -> None:
        for worker, counts in seen.items():
            # One that has ended since it answered may be in the sum already.
            if worker.token in self.pids or is_alive(worker.pid):
                bounded = _joined(add, ({label(pool, self.pools): each} for pool, each in counts.items()))
                self.pids[worker.token] = worker.pid
                self.counts[worker.token] = _joined(max, [self.counts.get(worker.token, {}), bounded])
        for token, pid in list(self.pids.items()):
            if not is_alive(pid):
                del self.pids[token]
                self.ended = _joined(add, [self.ended, self.counts.pop(token)])

    def totals(self) -> Counts:
        return _joined(add, [self.ended, *self.counts.values()])


class SharedBook:
    """A service's `Book`, in a file that all its workers write."""

    def __init__(self, service: str) -> None:
        self._name = _PREFIX + service

    def exists(self) -> bool:
        return any(os.path.lexists(each / f"forebay-{os.geteuid()}" / self._name) for each in _parents())

    def settle(self, seen: Mapping[Identity, Counts]) -> Counts:
        """Enter the latest counts, and return the service's. Raises OSError if there is nowhere to write."""
        directory = self._directory()
        with _locked(directory) as locked:
            book = _read(directory)
            if locked:
                book.enter(seen)
                (draft := directory / "draft").write_text(json.dumps(asdict(book)))
                draft.replace(directory / "book")
        return book.totals()

    def remove(self) -> None:
        shutil.rmtree(self._directory(), ignore_errors=True)

    def _directory(self) -> Path:
        refusals = []
        for parent in _parents():
            try:
                directory = private_directory(parent) / self._name
                if not directory.exists():
                    _sweep(directory.parent)
                    directory.mkdir(exist_ok=True)
                return directory
            except OSError as error:
                refusals.append(str(error))
        raise OSError("; ".join(refusals))


def _parents() -> Iterator[Path]:
    with suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir())
    yield Path("/dev/shm")  # which a container has even when its root is read-only


def _sweep(parent: Path) -> None:
    """Remove the books of services that are over."""
    for directory in parent.glob(f"{_PREFIX}*"):
        master = master_of(directory.name.removeprefix(_PREFIX))
        if master and not any(map(is_alive, [master, *_read(directory).pids.values()])):
            shutil.rmtree(directory, ignore_errors=True)


def _read(directory: Path) -> Book:
    try:
        return Book(**json.loads((directory / "book").read_bytes()))
    except (FileNotFoundError, ValueError):  # a crash of the machine can leave it empty
        return Book()


@contextmanager
def _locked(directory: Path) -> Iterator[bool]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _PATIENCE
        while not (locked := _try_lock(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield locked
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not free it from a child forked meanwhile
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _joined(rule: Callable[[int, int], int], parts: Iterable[Counts]) -> Counts:
    whole: Counts = {}
    for part in parts:
        for pool, numbers in part.items():
            kept = whole.setdefault(pool, {})
            for name, number in numbers.items():
                kept[name] = rule(kept.get(name, 0), number)
    return whole

"""The tenants that a sweep has finished, by name, so that the list may change before it is resumed."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from forebay._errors import ConfigError
from forebay._tenancy.stores import FileStore, namespace

_PREFIX = namespace("sweep", 1, "done")


class Checkpoint(FileStore):
    def has(self, tenant: str) -> bool:
        return self.read([_key(tenant)]) != [None]

    def add(self, tenant: str) -> None:
        self.swap(_key(tenant), None, b"1")


@contextmanager
def held(path: str | os.PathLike[str]) -> Iterator[Checkpoint]:
    """For one sweep at a time. The system drops the lock of a process that dies."""
    try:
        lock = Path(f"{os.fspath(path)}.lock").open("ab")  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"the checkpoint cannot be written: {error.strerror}") from error
    with lock, closing(Checkpoint(path)) as checkpoint:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError("another sweep is using this checkpoint") from None
        try:
            yield checkpoint
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if a forked child has the file open


def _key(tenant: str) -> bytes:
    return _PREFIX + tenant.encode(errors="surrogatepass")

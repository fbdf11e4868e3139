"""What members on one machine can tell about each other, and Redis cannot: who has died.

A mark names a process for good, as `machine:pid:start`. It is empty where the system does not say when a
process started, since a restarted container has the same host name and hands out the same ids again.
"""

import os
from contextlib import suppress
from pathlib import Path

from forebay._observe.channel.processes import _STARTED, _stat, digest, is_alive, pid_space


def own_mark() -> str:
    with suppress(OSError, IndexError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        if int(started := _stat(os.getpid())[_STARTED]):
            return f"{digest(os.uname().nodename, boot)}{pid_space()}:{os.getpid()}:{started}"
    return ""


def machine_of(mark: str) -> str:
    return mark.partition(":")[0]


def has_died(mark: str) -> bool:
    """For a process of this machine."""
    _, pid, started = mark.split(":")
    if not (fields := _stat(int(pid))):
        return not is_alive(int(pid))  # /proc may hide it
    return fields[0] == "Z" or fields[_STARTED] != started

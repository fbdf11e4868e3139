"""Which processes belong together.

A *service* is one tree of workers: a master and what it forked or spawned through `multiprocessing`. Its
workers share a port, so any of them may answer a scrape. An *application* is every service that was started
with one command in one directory, or under one FOREBAY_SERVICE.
"""

import hashlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

_PARENT, _SESSION, _FLAGS, _STARTED, _STACK = 1, 3, 6, 19, 25  # in what `_stat` returns
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_SPAWNED = re.compile(rb"from (multiprocessing|billiard)\.(spawn|forkserver) import")
_ENTRY_POINT = re.compile(r"([\w.]+)(:[A-Za-z_][\w.]*(\(\))?)?")


@dataclass(frozen=True, slots=True)
class Identity:
    token: str  # unlike a process id, never used twice
    host: str
    pid: int
    service: str
    application: str
    title: str
    directory: str


def identify() -> Identity:
    name = os.environ.get("FOREBAY_SERVICE", "").strip()
    try:
        directory = str(Path.cwd())
    except OSError:
        directory = ""
    # `multiprocessing` gives a spawned worker its parent's `argv`, but `argv` leaves out the code of `-c`.
    command = sys.orig_argv if sys.argv[:1] == ["-c"] else sys.argv
    master = _master()
    return Identity(
        token=os.urandom(6).hex(),
        host=os.uname().nodename,
        pid=os.getpid(),
        service=f"{pid_space()}-{master}-{digest(name, _stat(master)[_STARTED : _STARTED + 1])}",
        application=digest(name or (directory, command)),
        title=name or _title(),
        directory=directory,
    )


def master_of(service: str) -> int | None:
    """The process id at the top of a service, if it is one that means something here."""
    found = re.fullmatch(rf"{pid_space()}-(\d+)-\w+", service)
    return int(found[1]) if found else None


def pid_space() -> str:
    """Containers can share a network or a directory and still number their processes apart."""
    try:
        return digest(Path("/proc/self/ns/pid").stat().st_ino)
    except OSError:
        return digest()


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def user_of(pid: int) -> int | None:
    found = re.search(rb"^Uid:\s+\d+\s+(\d+)", _read(pid, "status"), re.MULTILINE)
    return int(found[1]) if found else None


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def _master() -> int:
    pid = os.getpid()
    if _stat(pid)[_STACK : _STACK + 1] in ([], ["0"]):  # not Linux, or a sandbox that leaves these fields out
        return os.getpgrp()  # shells and service managers give each job a process group
    while (parent := _employer(pid)) is not None:
        pid = parent
    return pid


def _employer(pid: int) -> int | None:
    """The parent, if the process is a worker of it."""
    ours = _stat(pid)
    if not ours or not (theirs := _stat(parent := int(ours[_PARENT]))):
        return None
    if not int(ours[_FLAGS]) & _FORKED_WITHOUT_EXEC:
        return parent if _SPAWNED.search(_read(pid, "cmdline")) else None
    # A daemon was forked too, but then adopted by another program, whose stack begins elsewhere. That
    # address is hidden from a worker that has given up root, which goes by the session that a daemon leaves.
    field = _SESSION if "0" in (ours[_STACK], theirs[_STACK]) else _STACK
    return parent if ours[field] == theirs[field] else None


def _title() -> str:
    """The program and the application that it serves. Other arguments may hold passwords."""
    program = Path(sys.argv[0] if sys.argv else "")
    words = [program.parent.name if program.name == "__main__.py" else program.name]
    if words[0] in ("", "-", "-c", "-m"):
        words = ["python"]
    for argument in sys.argv[1:]:
        if (found := _ENTRY_POINT.fullmatch(argument)) and found[1] in sys.modules:
            words.append(found[1])
    return " ".join(words)


def _stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on. Empty on systems that have none."""
    return _read(pid, "stat").rpartition(b")")[2].decode().split()


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""

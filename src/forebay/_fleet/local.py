"""The coordinator for one machine: a private directory, and locks that the kernel frees at a death.

They are POSIX record locks, which no forked child inherits, whether or not Python's hooks run. Such locks
belong to a process and all end when it closes any descriptor of their file, so a process opens that once.
"""

from __future__ import annotations

import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any
from urllib.parse import unquote
from uuid import uuid4
from zlib import crc32

from forebay._errors import ConfigError, Unavailable
from forebay._fleet.descriptors import drain, readable
from forebay._fleet.ledger import Ledger
from forebay._fleet.records import FORMAT, Post, Reply, Seen, Summary, Table, Timing, dump
from forebay._observe.channel.places import private_directory
from forebay._observe.log import logger
from forebay._tenancy.stores import PerProcess

_PATIENCE = 1.0
_QUESTION_LASTS = 5.0


class LocalPlace:
    def __init__(self, url: str | None) -> None:
        # Not TMPDIR or XDG_RUNTIME_DIR, on which a service, a cron job and a shell disagree.
        url = url or "file:///tmp"
        if not url.startswith("file:///"):
            raise ConfigError("write a fleet's directory with three slashes, as in file:///run/shop")
        self.parent = Path(unquote(url.removeprefix("file://")))


class _Damaged(Unavailable):
    """The table is not as a member wrote it, as after a power cut."""


class _Locks:
    """Byte 0 guards the table. Each member keeps the byte that its id spells for as long as it lives."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._threads = threading.Lock()
        self._descriptor = -1
        self._own: set[int] = set()

    def open(self) -> None:
        """Again, if the file has been removed."""
        with self._threads:
            with suppress(OSError):
                if os.path.samestat(self._path.stat(), os.fstat(self._descriptor)):
                    os.utime(self._descriptor)  # cleaners of /tmp go by age
                    return
            stale, self._descriptor = self._descriptor, os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            self._own = {byte for byte in self._own if self._try(byte)}
            if stale >= 0:
                os.close(stale)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Keep the block short: in a busy process each system call may have to wait for the GIL."""
        deadline = monotonic() + _PATIENCE
        with self._threads:
            while not self._try(0):
                if monotonic() > deadline:
                    raise TimeoutError("a stopped process has the table locked")
                time.sleep(0.001)
            try:
                yield
            finally:
                self._free(0)

    def keep(self, member: str) -> None:
        with self._threads:
            if (byte := int(member, 16)) not in self._own:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                self._own.add(byte)

    def release(self, member: str) -> None:
        with self._threads:
            if (byte := int(member, 16)) in self._own:
                self._own.remove(byte)
                self._free(byte)

    def is_kept(self, member: str) -> bool:
        with self._threads:
            if (byte := int(member, 16)) in self._own or not self._try(byte, fcntl.LOCK_SH):
                return True
            self._free(byte)
            return False

    def _try(self, byte: int, kind: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.lockf(self._descriptor, kind | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _free(self, byte: int) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)


_locks: PerProcess[dict[Path, _Locks]] = PerProcess(dict)


class LocalCoordinator:
    def __init__(self, place: LocalPlace, key: str, member: str, timing: Timing) -> None:
        self._place, self._member = place, member
        self._name = f"fleet-{FORMAT}-{sha256(key.encode()).hexdigest()[:16]}"
        # The kernel knows who is alive, and the files outlive every process: nothing needs waiting out.
        self._timing = timing._replace(grace=0.0, gone=0.0, gone_when_needed=0.0)
        self._grace_after_damage = timing.grace
        self._directory = Path()
        self._locks: _Locks | None = None
        self._news = -1
        self._probe_at = 0.0

    def exchange(self, post: Post) -> Reply:
        try:
            return self._exchange(post)
        except _Damaged:
            self._replace_damaged_table()
        return self._exchange(post)

    def wait(self, seconds: float, bell: int) -> bool:
        if self._news not in readable([bell, *self.descriptors()], seconds):
            return False
        drain(self._news)
        return True

    def answer(self, question: str, report: str) -> None:
        with self._opened():
            self._write(f"{self._member}.answer", f"{question}\n{report}")

    def table(self) -> Table:
        with self._opened() as locks:
            state = self._read()
            return Table(_now(state), _members(state, self._dead(locks)), Summary(*state["summary"]))

    def ask(self, question: str, members: list[str]) -> None:
        with self._opened() as locks, locks.guarding():
            state = self._read()
            self._store(state | {"question": question, "asked_at": _now(state)})
        self._wake(members)

    def answers(self, question: str) -> dict[str, str]:
        found = {}
        for path in self._directory.glob("*.answer"):
            with suppress(FileNotFoundError):
                answered, _, report = path.read_text().partition("\n")
                if answered == question:
                    found[path.stem] = report
        return found

    def descriptors(self) -> list[int]:
        return [self._news] if self._news >= 0 else []

    def close(self) -> None:
        news, self._news = self._news, -1
        if news >= 0:
            os.close(news)
        if self._locks is not None:
            self._locks.release(self._member)

    def _exchange(self, post: Post) -> Reply:
        with self._opened() as locks:
            locks.keep(self._member)
            self._listen()
            own_post = post._replace(lease=inf, mark="")  # its lock says whether it lives
            dead = self._dead(locks) if monotonic() >= self._probe_at else []
            with locks.guarding():
                state = self._read()
                now = state["clock"] = _now(state)
                state["at"] = monotonic()
                members = _members(state, dead) | {self._member: Seen(own_post, now)}
                ledger = Ledger.load(state["ledger"])
                deal = ledger.deal(members, now, self._timing)
                state["members"] = {name: members[name] for name in ledger.accounts}
                state["ledger"], state["summary"] = ledger.dump(), deal.summary
                self._store(state)
            for name in deal.dropped:
                self._remove_files(name)
        self._wake([name for name in deal.granted if name != self._member])
        own = ledger.accounts.get(self._member)
        serial, share = (own.serial, own.share) if own else (0, 0)
        question = state["question"] if now - state["asked_at"] < _QUESTION_LASTS else ""
        return Reply(ledger.epoch, serial, share, deal.summary, deal.due - now, question)

    def _replace_damaged_table(self) -> None:
        """Who holds what is lost with it, so the new epoch begins only when holders have had time to post."""
        with self._opened() as locks, locks.guarding():
            with suppress(_Damaged):
                self._read()
                return  # another member was first
            self._store(_new_state(clock=-self._grace_after_damage))
        logger.warning(
            "the fleet's table %s was damaged, and has been replaced; holders have %g s to register again",
            self._directory / "table",
            self._grace_after_damage,
        )

    @contextmanager
    def _opened(self) -> Iterator[_Locks]:
        try:
            self._directory = private_directory(self._place.parent.resolve()) / self._name
            self._directory.mkdir(0o700, exist_ok=True)
            path = self._directory / "locks"
            locks = self._locks = _locks.get().setdefault(path, _Locks(path))
            locks.open()
            yield locks
        except OSError as error:
            raise Unavailable(f"the fleet's directory cannot be used: {error}") from error

    def _dead(self, locks: _Locks) -> list[str]:
        self._probe_at = monotonic() + self._timing.linger
        return [name for name in self._read()["members"] if not locks.is_kept(name)]

    def _read(self) -> dict[str, Any]:
        path = self._directory / "table"
        try:
            checksum, _, content = path.read_bytes().partition(b"\n")
        except FileNotFoundError:
            return _new_state(clock=0.0)
        if checksum != b"%d" % crc32(content) or not content:
            raise _Damaged(
                f"the fleet's table is damaged: {path} will be replaced by the next member to post"
            )
        state: dict[str, Any] = json.loads(content)
        return state

    def _store(self, state: dict[str, Any]) -> None:
        content = dump(state)
        self._write("table", f"{crc32(content.encode())}\n{content}")

    def _write(self, name: str, text: str) -> None:
        draft = self._directory / f"{name}.draft"
        draft.write_bytes(text.encode())
        draft.replace(self._directory / name)

    def _listen(self) -> None:
        path = self._directory / f"{self._member}.news"
        if not path.exists():
            os.mkfifo(path, 0o600)
            stale, self._news = self._news, os.open(path, os.O_RDWR | os.O_NONBLOCK)
            if stale >= 0:
                os.close(stale)

    def _wake(self, members: list[str]) -> None:
        for name in members:
            with suppress(OSError):  # opened for reading too, so that a death raises no SIGPIPE
                pipe = os.open(self._directory / f"{name}.news", os.O_RDWR | os.O_NONBLOCK)
                try:
                    os.write(pipe, b".")
                finally:
                    os.close(pipe)

    def _remove_files(self, member: str) -> None:
        for kind in ("news", "answer", "answer.draft"):
            (self._directory / f"{member}.{kind}").unlink(missing_ok=True)


def _new_state(clock: float) -> dict[str, Any]:
    return {
        "ledger": Ledger(uuid4().hex).dump(),
        "members": {},
        "summary": (),
        "clock": clock,
        "at": monotonic(),
        "question": "",
        "asked_at": 0.0,
    }


def _now(state: dict[str, Any]) -> float:
    now: float = state["clock"] + max(0.0, monotonic() - state["at"])  # a reboot sets `monotonic` back
    return now


def _members(state: dict[str, Any], dead: list[str]) -> dict[str, Seen]:
    return {
        name: Seen(Post.load(post), at, alive and name not in dead)
        for name, (post, at, alive) in state["members"].items()
    }

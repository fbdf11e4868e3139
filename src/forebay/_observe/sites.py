"""Call sites: the line of the application that asked for each lease."""

import asyncio
import dis
import sys
import threading
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

_SITES_KEPT = 4096
_ENTERS_A_BLOCK = {"BEFORE_WITH", "BEFORE_ASYNC_WITH", "LOAD_SPECIAL"}
# Their frames stand between the application and the pool.
_GO_BETWEENS = {"forebay", "contextlib", "sqlalchemy", "sqlmodel"}
_DRIVERS = {"psycopg", "asyncpg", "sqlite3", "aiosqlite", "pymysql", "asyncmy", "pymongo"}
_WAITING_ROOMS = {"asyncio", "threading", "selectors", "queue", "concurrent", "gevent", "socket", "ssl"}


@dataclass(eq=False, slots=True)
class Site:
    name: str
    code: CodeType | None = None  # kept alive, so that its id stays its own
    passes_on: bool = False  # a wrapper: the site is further up the stack
    line: int = 0
    tallies: dict[object, Any] = field(default_factory=dict)  # of the current tick, by route
    waits: dict[object, Any] = field(default_factory=dict)  # the tick's first, by tenant or route
    routes: dict[str | None, Any] = field(default_factory=dict)  # the tick's requests
    nests: bool = False  # it has been seen waiting while its caller held another connection
    _is_block: bool | None = None

    def begin_tick(self) -> None:
        self.tallies.clear()
        self.waits.clear()
        self.routes.clear()

    def is_block(self) -> bool:
        """Whether the line is a `with` statement, which releases whatever happens."""
        if self._is_block is None:
            self._is_block = self.code is not None and any(
                step.opname in _ENTERS_A_BLOCK and step.positions and step.positions.lineno == self.line
                for step in dis.get_instructions(self.code)
            )
        return self._is_block


class Sites:
    def __init__(self) -> None:
        self.known: dict[tuple[int, int], Site] = {}  # by the id of the code and the instruction in it
        self.latest: dict[int, Site] = {}  # a quicker way, by the instruction alone: check `code`
        self.overflow = Site("(other call sites)")

    def find(self, frame: FrameType) -> Site:
        while True:
            key = (id(frame.f_code), frame.f_lasti)
            site = self.known.get(key)
            if site is None:
                if len(self.known) >= _SITES_KEPT:
                    return self.overflow
                site = Site(_name(frame), frame.f_code, _is_wrapper(frame), frame.f_lineno)
                site = self.known.setdefault(key, site)
            if not site.passes_on:
                self.latest[key[1]] = site
                return site
            if frame.f_back is None:
                return site
            frame = frame.f_back


def caller_of(frame: FrameType) -> str:
    """The nearest line, from this frame outwards, that is not our own."""
    while _is_wrapper(frame) and frame.f_back is not None:
        frame = frame.f_back
    return _name(frame)


class Stacks:
    """Where threads (by their ident) or a loop's tasks (by their id) are now. Works from any thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._known: dict[int, list[FrameType]] = {}

    def of(self, owner: int) -> list[FrameType]:
        """Innermost first. Empty if it has ended."""
        if owner not in self._known:
            self._known[owner] = self._of_task(owner) if self._loop else _outwards(self._threads.get(owner))
        return self._known[owner]

    @property
    def are_hidden(self) -> bool:
        """Under gevent an owner is a greenlet, and we know only its id."""
        return self._loop is None and threading.get_ident.__module__ != "_thread"

    def line_of(self, owner: int) -> str | None:
        # The innermost line that is the application's own, else a library's, says most.
        frames = self.of(owner)
        frames = [f for f in frames if _package(f) not in _GO_BETWEENS | _DRIVERS | _WAITING_ROOMS] or frames
        frames = [f for f in frames if not _is_library(f)] or frames
        return _name(frames[0]) if frames else None

    @cached_property
    def _threads(self) -> dict[int, FrameType]:
        return sys._current_frames()

    @cached_property
    def _tasks(self) -> dict[int, asyncio.Task[Any]]:
        return {id(task): task for task in asyncio.all_tasks(self._loop)}

    def _of_task(self, owner: int) -> list[FrameType]:
        frames: list[FrameType] = []
        task = self._tasks.get(owner)
        awaited: object = task and task.get_coro()
        if getattr(awaited, "cr_running", False):  # it awaits nothing: its frames are on the loop's thread
            stacks = map(_outwards, self._threads.values())
            return next((stack for stack in stacks if getattr(awaited, "cr_frame", None) in stack), [])
        while frame := getattr(awaited, "cr_frame", None):
            frames.insert(0, frame)
            awaited = getattr(awaited, "cr_await", None)
        return frames


def _outwards(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _name(frame: FrameType) -> str:
    return f"{'/'.join(PurePath(frame.f_code.co_filename).parts[-2:]).lstrip('/')}:{frame.f_lineno}"


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_library(frame: FrameType) -> bool:
    return _package(frame) in sys.stdlib_module_names or "-packages" in frame.f_code.co_filename


def _is_wrapper(frame: FrameType) -> bool:
    """Our own code, or a `@contextmanager` helper, which would otherwise be every lease's site."""
    if _package(frame) in _GO_BETWEENS:
        return not str(frame.f_globals.get("__name__")).startswith(("forebay._cli", "forebay._pool.placed"))
    caller = frame.f_back
    entered = caller is not None and caller.f_code.co_name in ("__enter__", "__aenter__")
    if not (entered and caller and _package(caller) == "contextlib"):
        return False
    # A framework's dependency is entered by the framework, so there the helper is the best site.
    while caller is not None and _package(caller) == "contextlib":
        caller = caller.f_back
    return caller is not None and (_is_library(frame) or not _is_library(caller))

"""Call sites: the line of the application that asked for each lease."""

import asyncio
import sys
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType, FrameType

_SITES_KEPT = 4096
# Their frames stand between the application and the pool.
_GO_BETWEENS = {"forebay", "contextlib", "sqlalchemy", "sqlmodel"}
_DRIVERS = {"psycopg", "asyncpg", "sqlite3", "aiosqlite", "pymysql", "asyncmy", "pymongo"}
_WAITING_ROOMS = {"asyncio", "threading", "selectors", "queue", "concurrent", "gevent", "socket", "ssl"}


@dataclass(eq=False, slots=True)
class Site:
    """Totals change under the engine's lock. Times are in seconds."""

    name: str
    code: CodeType | None = None  # kept alive, so that its id stays its own
    passes_on: bool = False  # a wrapper: the site is further up the stack
    leases: int = 0
    waited: float = 0.0
    held: float = 0.0
    in_database: float = 0.0
    longest_hold: float = 0.0


class Sites:
    def __init__(self) -> None:
        self.known: dict[tuple[int, int], Site] = {}  # by the id of the code and the instruction in it
        self.overflow = Site("(other call sites)")

    def find(self, frame: FrameType) -> Site:
        while True:
            key = (id(frame.f_code), frame.f_lasti)
            site = self.known.get(key)
            if site is None:
                if len(self.known) >= _SITES_KEPT:
                    return self.overflow
                site = self.known.setdefault(key, Site(_name(frame), frame.f_code, _is_wrapper(frame)))
            if not site.passes_on or frame.f_back is None:
                return site
            frame = frame.f_back


def line_of(holder: int, loop: asyncio.AbstractEventLoop | None) -> str | None:
    """Where a thread (by its ident) or a task (by its id) is now, or None if it has ended."""
    frames: list[FrameType] = []
    if loop is None:
        frame = sys._current_frames().get(holder)
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    else:
        task = next((task for task in asyncio.all_tasks(loop) if id(task) == holder), None)
        awaited: object = task and task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.insert(0, frame)
            awaited = getattr(awaited, "cr_await", None)
    # The innermost line that is the application's own, else a library's, says most.
    frames = [f for f in frames if _package(f) not in _GO_BETWEENS | _DRIVERS | _WAITING_ROOMS] or frames
    frames = [f for f in frames if not _is_library(f)] or frames
    return _name(frames[0]) if frames else None


def _name(frame: FrameType) -> str:
    return f"{'/'.join(PurePath(frame.f_code.co_filename).parts[-2:]).lstrip('/')}:{frame.f_lineno}"


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_library(frame: FrameType) -> bool:
    return _package(frame) in sys.stdlib_module_names or "-packages" in frame.f_code.co_filename


def _is_wrapper(frame: FrameType) -> bool:
    """Our own code, or a `@contextmanager` helper, which would otherwise be every lease's site."""
    if _package(frame) in _GO_BETWEENS:
        return not str(frame.f_globals.get("__name__")).startswith("forebay._cli")
    caller = frame.f_back
    entered = caller is not None and caller.f_code.co_name in ("__enter__", "__aenter__")
    if not (entered and caller and _package(caller) == "contextlib"):
        return False
    # A framework's dependency is entered by the framework, so there the helper is the best site.
    while caller is not None and _package(caller) == "contextlib":
        caller = caller.f_back
    return caller is not None and (_is_library(frame) or not _is_library(caller))

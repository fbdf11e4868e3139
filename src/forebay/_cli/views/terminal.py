"""The loop of `top`: readings on a thread, so that keys and resizing never wait for a slow process."""

import os
import re
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from rich.console import Console, Group
from rich.text import Text

from forebay._cli.text import literal
from forebay._cli.views import frame
from forebay._cli.views.history import History, Key
from forebay._cli.views.scene import Patient, Scene, Source, look
from forebay._cli.views.verdict import Verdict, show
from forebay._cli.views.wording import open_console
from forebay._errors import ConfigError, Error

_KEY = re.compile(rb"\x1b[\[O][0-9;]*.|.", re.DOTALL)
_MOVES = {b"j": 1, b"\t": 1, b"\x1b[B": 1, b"\x1bOB": 1, b"k": -1, b"\x1b[A": -1, b"\x1bOA": -1}
_IN_ASCII = str.maketrans("▁▂▃▄▅▆▇█▒·…↑↓", "__--==##=.~kj")
_TICK = 0.1
_PRINTED_HEIGHT = 45


class Screen:
    def __init__(self) -> None:
        self.scene = Scene(nothing="Looking for pools.")
        self.paused = False
        self._history = History()
        self._chosen: Key | None = None

    def update(self, scene: Scene) -> None:
        self._history.add(scene)
        self.scene = scene
        if self._chosen is None and scene.patients:
            self._chosen = max(scene.patients, key=lambda each: bool(each.findings)).key

    def move(self, step: int) -> None:
        if keys := [patient.key for patient in self.scene.patients]:
            index = keys.index(self._chosen) if self._chosen in keys else 0
            self._chosen = keys[(index + step) % len(keys)]

    def detail(self, patient: Patient | None, width: int, height: int) -> list[Text]:
        waits = self._history.waits[patient.key] if patient else ()
        return frame.detail(self.scene, patient, waits, width, height)

    def draw(self, console: Console, width: int, height: int) -> list[Text]:
        scene = self.scene
        patient = max(scene.patients, key=lambda each: each.key == self._chosen, default=None)
        keys = "paused  " * self.paused + "↑↓ pool  " * (len(scene.patients) > 1) + "q quit"
        lines = [Text("forebay top" + keys.rjust(width - len("forebay top")), "reverse")]
        lines += frame.overview(scene, patient, width, max(2, height // 6))
        if scene.nothing:
            return [*lines, Text(), *literal(scene.nothing).wrap(console, width)][:height]
        return (lines + self.detail(patient, width, height - len(lines)))[:height]


def watch(source: Source, interval: float, *, once: bool) -> int:
    """Returns the exit code."""
    console, screen = open_console(), Screen()
    try:
        if once or not (sys.stdout.isatty() and console.is_terminal) or console.is_dumb_terminal:
            screen.update(look(source))
            return _print_once(console, screen)
        with suppress(KeyboardInterrupt), _keyboard() as keyboard:
            _keep_drawing(console, screen, keyboard, _readings(source, interval))
    except Error as error:
        show(Verdict(Scene(nothing=str(error))))
        return 2
    return 0


def _print_once(console: Console, screen: Screen) -> int:
    if screen.scene.nothing:
        show(Verdict(screen.scene))
        return 2
    lines = frame.overview(screen.scene, None, console.width, len(screen.scene.patients))
    for patient in screen.scene.patients or [None]:  # type: ignore[list-item]
        lines += [*screen.detail(patient, console.width, _PRINTED_HEIGHT), Text()]
    console.print(_unwrapped(console, lines[:-1]))
    return 0


def _keep_drawing(
    console: Console, screen: Screen, keyboard: list[int], readings: SimpleQueue[Scene | Exception]
) -> None:
    drawn_at = None
    with console.screen() as display:
        while True:
            while not readings.empty():
                if isinstance(reading := readings.get(), Exception):
                    raise reading
                if not screen.paused:
                    screen.update(reading)
                    drawn_at = None
            if drawn_at != (size := console.size):
                display.update(_unwrapped(console, screen.draw(console, *size)))
                drawn_at = size
            if select.select(keyboard, [], [], _TICK)[0]:
                typed = os.read(keyboard[0], 1024) or b"q"  # nothing: the terminal is gone
                for key in _KEY.findall(typed):
                    if key in (b"q", b"Q"):
                        return
                    screen.paused ^= key == b" "
                    screen.move(_MOVES.get(key, 0))
                drawn_at = None


def _unwrapped(console: Console, lines: list[Text]) -> Group:
    for line in lines:
        line.no_wrap, line.overflow = True, "ellipsis"
        if console.options.ascii_only:
            line.plain, line.overflow = line.plain.translate(_IN_ASCII), "crop"
    return Group(*lines)


def _readings(source: Source, interval: float) -> SimpleQueue[Scene | Exception]:
    readings: SimpleQueue[Scene | Exception] = SimpleQueue()

    def read() -> None:
        while True:
            due = time.monotonic() + interval
            try:
                readings.put(look(source))
            except Exception as error:
                passing = isinstance(error, Error) and not isinstance(error, ConfigError)
                readings.put(Scene(nothing=str(error)) if passing else error)
            time.sleep(max(_TICK, due - time.monotonic()))

    threading.Thread(target=read, daemon=True).start()
    return readings


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """The descriptor to read single keys from, if there is one. Any signal to end restores the terminal."""
    for number in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, signal.default_int_handler)
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # it would leave the shell on this screen
    if not sys.stdin.isatty():
        yield []
        return
    before = termios.tcgetattr(descriptor := sys.stdin.fileno())
    try:
        tty.setcbreak(descriptor)
        yield [descriptor]
    finally:
        with suppress(termios.error):
            termios.tcsetattr(descriptor, termios.TCSAFLUSH, before)

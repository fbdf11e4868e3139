"""Steps through the connection counts, up, down and up again, inside the server's free slots."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from forebay._errors import ConfigError, Error
from forebay._examine.limits import Limit, limits_of
from forebay._examine.visit import ServerFull, Visit, require_driver
from forebay._tenancy.targets import Target, Template
from forebay._tenancy.urls import Address, parse
from forebay._tune.clients import CLIENTS, NAME
from forebay._tune.curve import Curve, Point, conclude, knee_among, rate_of
from forebay._tune.generator import Generator, cores
from forebay._tune.knee import ladder
from forebay._tune.script import Script, read_script
from forebay._tune.worker import Tally

PASSES = 3
_HEADROOM = 0.1  # of each limit, left free for others
_WARM_UP = 0.2  # of a pass, run before it and not counted
_FAR_PAST = 4  # times the knee: going further would only burden the server
_FEWEST_TRIED = 12


@dataclass(frozen=True, slots=True)
class Options:
    most: int = 64
    seconds: float = 3.0  # for each count, over all passes
    timeout: float = 10.0
    writes: bool = False


class _Crowded(Exception):
    """Others have connected, and the headroom is no longer free."""


def tune(url: str, sql: Path, options: Options, progress: Callable[[str], None]) -> Curve:
    """`progress` is called several times a second, and may raise to stop the sweep."""
    address = parse(url)
    if address.login.family not in CLIENTS:
        raise ConfigError("tune measures PostgreSQL, MySQL and MariaDB; give a postgresql:// or mysql:// URL")
    if Template(Target(url)).has_tenants:
        raise ConfigError("tune measures one database; write a typical tenant's name in place of {tenant}")
    require_driver(address.login)
    script = read_script(sql, address.login.family, writes=options.writes)
    return _Sweep(address, script, options, progress).run()


def headroom(limit: Limit) -> int:
    return math.ceil(_HEADROOM * limit.usable)


class _Sweep:
    def __init__(
        self, address: Address, script: Script, options: Options, progress: Callable[[str], None]
    ) -> None:
        self._client = CLIENTS[address.login.family]
        control = self._client.visit_type(address, NAME)
        self._generator = Generator(control, address, script, options.timeout, self._report)
        self._progress = progress
        self._status = "Connecting"
        self._seconds = options.seconds / PASSES
        self._most, self._timeout = options.most, options.timeout
        self._ceiling = "Raise --max-connections."
        self._passes: dict[int, list[list[Tally]]] = {}

    def run(self) -> Curve:
        generator = self._generator
        try:
            self._client.check_control(generator.control)
            shared_cores = cores() if _is_local(generator.control) else None
            self._lower_ceiling()
            self._climb()
            for number in range(2, PASSES + 1):
                for count in sorted(self._passes, reverse=number % 2 == 0):
                    self._measure(count, number)
        finally:
            try:
                generator.stop()
            finally:
                generator.control.close()
        if not self._passes:
            raise Error(f"the server has no slot to spare. {self._ceiling}")
        return conclude(generator.control.login.server, self._points(), self._ceiling, shared_cores)

    def _climb(self) -> None:
        for count in ladder(self._most):
            self._measure(count, 1)
            knee = knee_among(self._points())
            if knee and count >= max(_FAR_PAST * knee, _FEWEST_TRIED):
                self._ceiling = "The first pass looked level and the later ones did not; raise --seconds."
                return

    def _measure(self, count: int, number: int) -> None:
        generator = self._generator
        self._status = f"Pass {number} of {PASSES}, connections: {count}"
        self._report()
        try:
            generator.resize(min(count, generator.size))
            while self._lower_ceiling() >= count > generator.size:
                self._report()
                generator.resize(generator.size + 1)
            if generator.size > self._most:
                raise _Crowded
            if not 0 < count <= self._most:
                return
            if not self._passes:
                generator.rehearse()
            # Queues take one run's time to form, and a window shorter than a run would measure only that.
            best = max((rate_of(each) for passes in self._passes.values() for each in passes), default=0.0)
            latency = min(count / best, self._timeout) if best else 0.0
            warm_up = max(_WARM_UP * self._seconds, latency)
            tallies = generator.load(warm_up, max(self._seconds, latency), self._check_room)
        except _Crowded:
            generator.stop()
        except ServerFull as refusal:
            self._most, self._ceiling = generator.size - 1, f"The server refused a further login: {refusal}"
            generator.stop()
        else:
            self._passes.setdefault(count, []).append(tallies)

    def _report(self) -> None:
        self._progress(self._status)

    def _check_room(self) -> None:
        if self._lower_ceiling() < self._generator.size:
            raise _Crowded

    def _lower_ceiling(self) -> int:
        """It never rises again: slots that others needed once, they may need again."""
        for limit in limits_of(self._generator.control):
            room = self._generator.size + limit.usable - limit.used - headroom(limit)
            if limit.applies and room < self._most:
                self._most = max(0, room)
                self._ceiling = (
                    f"No more fit: {limit.holder} allows {limit.usable} ({limit.setting}), of which others"
                    f" held {limit.used - self._generator.size - 1}, tune watches on 1,"
                    f" and {headroom(limit)} must stay free."
                )
        return self._most

    def _points(self) -> list[Point]:
        return [Point.of(count, passes) for count, passes in sorted(self._passes.items())]


def _is_local(control: Visit) -> bool:
    with socket.socket(fileno=os.dup(control.fileno())) as same:
        return same.family == socket.AF_UNIX or same.getpeername()[0] == same.getsockname()[0]

"""A request log, in an order and a form that do not depend on how its file was written."""

import zlib
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from gzip import BadGzipFile
from itertools import pairwise
from random import Random
from unicodedata import normalize

from forebay._errors import ConfigError
from forebay._plan.cells import MICRO, NAME_THE_UNIT, CellError, Durations, Times
from forebay._plan.rows import Columns, Row, TraceError, opened, rows
from forebay._plan.values import LARGEST, LONGEST, plural, quoted, squeezed

MOST_REQUESTS = 10_000_000
MOST_TENANTS = LARGEST
LONGEST_NAME = 1000
_TENANT_BITS, _HOLD_BITS = 20, 37  # a million tenants; a day in microseconds
_NO_TENANT = {"", "-", "NULL", "\\N"}
_MOST_COMPARED = 50_000
_NO_VALUE = {"", "-", "null", "none", "n/a", "na", "nan", "\\n"}


@dataclass(frozen=True)
class TraceOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    duration_unit: float | None = None
    day_first: bool | None = None


@dataclass(frozen=True)
class Trace:
    names: list[str]
    times: "array[float]"  # seconds since the first request, ascending
    tenants: "array[int]"  # places in `names`
    holds: "array[float]"  # negative where the log has no duration
    notes: list[str]

    @property
    def rate(self) -> float:
        return len(self.times) / self.times[-1]


def read_trace(source: str, options: TraceOptions) -> Trace:
    try:
        with opened(source) as lines:
            return _Reading(options).of(rows(lines, options.columns))
    except TraceError as error:
        where = ("standard input" if source == "-" else source) + (
            f", line {error.line}" if error.line else ""
        )
        raise ConfigError(f"{where}: {error.problem}") from None
    except (BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"{source}: its gzip data is damaged ({error}); copy or export it again") from None


class _Reading:
    def __init__(self, options: TraceOptions) -> None:
        self._options = options
        self._names: dict[str, int] = {}
        self._times, self._tenants, self._holds = array("q"), array("i"), array("q")
        self._lines = array("q")
        self._notes: list[str] = []
        self._clock: Times | None = None
        self._lengths: dict[float | None, Durations] = {}

    def of(self, found: Iterable[Row]) -> Trace:
        self._collect(found)
        self._refuse_what_reads_two_ways()
        return self._in_order()

    def _readers(self, columns: Columns) -> tuple[Times, Durations]:
        options, commas = self._options, columns.commas_are_usual
        self._clock = self._clock or Times(columns.time.unit, options.day_first, commas)
        unit = options.duration_unit or (columns.duration.unit if columns.duration else None)
        return self._clock, self._lengths.setdefault(unit, Durations(unit, commas))

    def _collect(self, found: Iterable[Row]) -> None:
        names, times, tenants, holds = self._names, self._times, self._tenants, self._holds
        current, tenantless = None, 0
        for line, columns, time, tenant, duration in found:
            if tenant in _NO_TENANT:
                tenantless += 1
                continue
            if columns is not current:
                current = columns
                clock, lengths = self._readers(columns)
            role, cell = "time", time
            try:
                if not time:
                    raise ValueError("every request needs one; fill it in or remove the row")
                times.append(clock.read(time, len(times)))
                role, cell = "duration", duration
                holds.append(-1 if duration.lower() in _NO_VALUE else lengths.read(duration, len(holds)))
            except ValueError as error:
                raise TraceError(line, f"the {role} is {quoted(cell)}: {error}") from None
            place = names.get(tenant)
            if place is None:
                if len(tenant) > LONGEST_NAME or len(names) >= MOST_TENANTS:
                    limits = f"{MOST_TENANTS:,} tenants of {LONGEST_NAME:,} characters"
                    raise TraceError(line, f"a trace has at most {limits}; check --tenant-column")
                place = names[tenant] = len(names)
            tenants.append(place)
            self._lines.append(line)
            if len(times) > MOST_REQUESTS:
                raise TraceError(
                    line, f"a trace has at most {MOST_REQUESTS:,} requests; export a shorter period"
                )
        if tenantless:
            self._notes.append(f"Left out: {plural(tenantless, 'row')} without a tenant.")

    def _refuse_what_reads_two_ways(self) -> None:
        clock = self._clock
        if clock is None or not self._times:
            raise TraceError(None, "it has no request with a tenant; put one on each line under the header")
        role = "time"
        try:
            clock.settle(self._times)
            role = "duration"
            for each in self._lengths.values():
                each.numbers.settle(self._holds, LONGEST * MICRO)
        except CellError as error:
            raise TraceError(self._lines[error.row], f"the {role} is in doubt: {error}") from None
        if clock.may_be_days(self._times):
            problem = "its times may be seconds or a spreadsheet's days; name the column time_s or time_days"
            raise TraceError(None, problem)
        if any(each.assumed_seconds for each in self._lengths.values()):
            if sum(hold >= MICRO for hold in self._holds) > sum(0 < hold < MICRO for hold in self._holds):
                raise TraceError(
                    None,
                    "its durations have no unit, and most are 1 or more, so they may be seconds or"
                    f" something shorter; {NAME_THE_UNIT}",
                )
            self._notes.append("The durations have no unit and are read as seconds.")

    def _in_order(self) -> Trace:
        """Each request is packed into one integer, which sorts fast and takes a third of a tuple's room."""
        names = sorted(self._names)
        if len(names) <= _MOST_COMPARED:
            self._note_lookalikes(names)
        places = array("i", [0]) * len(names)
        for place, name in enumerate(names):
            places[self._names[name]] = place
        self._names.clear()
        del self._lines[:]
        start, shift = min(self._times), _TENANT_BITS + _HOLD_BITS
        packed = [
            (time - start) << shift | places[tenant] << _HOLD_BITS | hold + 1
            for time, tenant, hold in zip(self._times, self._tenants, self._holds, strict=True)
        ]
        packed.sort()
        tick = self._coarse_tick()
        del self._times[:], self._tenants[:], self._holds[:]
        if packed[0] >> shift == packed[-1] >> shift:
            raise TraceError(
                None, "all its requests have one time, so it has no rate; export a longer period"
            )
        if tick and any(one >> shift == other >> shift for one, other in pairwise(packed)):
            draw = Random(0).random
            for index, each in enumerate(packed):
                packed[index] = each + (int(draw() * tick) << shift)
            packed.sort()
            unit = "minute" if tick > MICRO else "second"
            self._notes.append(
                f"The times are whole {unit}s, so requests are spread at random within theirs."
            )
        tenant_mask, hold_mask = (1 << _TENANT_BITS) - 1, (1 << _HOLD_BITS) - 1
        return Trace(
            names,
            array("d", ((each >> shift) / MICRO for each in packed)),
            array("i", (each >> _HOLD_BITS & tenant_mask for each in packed)),
            array("d", (((each & hold_mask) - 1) / MICRO for each in packed)),
            self._notes,
        )

    def _note_lookalikes(self, names: list[str]) -> None:
        """A pool tells such names apart, so the plan does too."""
        first_of: dict[str, str] = {}
        for name in names:
            first = first_of.setdefault(squeezed(normalize("NFKC", name)), name)
            if first is not name:
                self._notes.append(
                    f"Names as alike as {quoted(first)} and {quoted(name)} count as two tenants."
                )
                return

    def _coarse_tick(self) -> int:
        """A minute or a second if the log's clock has nothing finer, else 0."""
        for tick in (60 * MICRO, MICRO):
            if not any(time % tick for time in self._times):
                return tick
        return 0

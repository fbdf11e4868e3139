"""The times and durations of a trace, as exports spell them. Both come out in whole microseconds.

A ValueError says what is wrong with the cell, and the mend.
"""

import re
from array import array
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from dateutil import parser, tz

from forebay._plan.values import LONGEST, split_unit

MICRO = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = _EPOCH.replace(tzinfo=None)
_TICK = timedelta(microseconds=1)
_LATEST = 253_402_300_800 * MICRO  # the year 10000
_SPREADSHEET_DAYS = (36_526, 73_051)  # the years 2000 to 2099
_NO_DATE = datetime(4, 1, 1)  # noqa: DTZ001
_CLOCK = re.compile(r"(?<!\d)(\d\d?):([0-5]\d)(?::([0-5]\d|60)(?:[.,:](\d+))?)?(?!\d)")
_NUMERIC_DATE = re.compile(r"(?<![\d/.-])(\d\d?)([/.-]) ?(\d\d?)\2 ?(?:\d\d|\d{4})(?![\d/.-])")
_NUMBER = re.compile(r"[+-]?[\d.,'\u2019\s]*\d[\d.,]*(?:[eE][+-]?\d+)?")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPING = re.compile(r"['\u2019\s]")
# Days, hours, minutes and seconds: as pandas and PostgreSQL write them, then as ISO 8601 and Go do.
_INTERVAL = re.compile(r"(?:(\d+) days?,? )?(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_IN_PARTS = re.compile(
    r"(?=P.*\d|\d+[hm]\d)P?(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?", re.IGNORECASE
)
_COMPACT = re.compile(r"(?:19|20)\d{12}(?:\.\d+)?")
_ZONE_HOURS = {
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "WET": 0,
    "WEST": 1,
    "JST": 9,
    "AEST": 10,
    "AEDT": 11,
}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
NAME_THE_UNIT = "name the unit in the header, as in duration_ms or duration_ns, or add --duration-unit"
_YEAR = 366 * 86_400 * MICRO
_SPELL_TIME = "write it as 2027-01-04T13:26:02.250Z, or as seconds since 1970"


class CellError(ValueError):
    """A cell that turns out wrong only once its whole column is read."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


class Numbers:
    """One column's numbers. Until `settle`, 1,234 and 1.234 are taken to have decimals, not thousands."""

    def __init__(self, commas_are_usual: bool) -> None:
        self._mark: str | None = None  # the decimal mark, once a cell has shown it
        self._commas_are_usual = commas_are_usual
        self._has_whole_numbers = False
        self._doubts: dict[str, tuple[array[int], array[float]]] = {}  # rows and values, by their mark

    def read(self, text: str, row: int, scale: float) -> float:
        """`scale` is the microseconds in one of this cell's units, should `settle` have to correct it."""
        if text.isdecimal():
            self._has_whole_numbers = True
            return float(text)
        if "," not in text and self._mark == ".":
            try:
                return float(text)
            except ValueError:
                pass
        text = _GROUPING.sub("", text)
        last = text[max(text.rfind(","), text.rfind("."))]
        if last not in ",.":
            return float(text)
        if text.count(last) > 1:
            self._mark = "," if last == "." else "."
        elif not _EITHER_WAY.fullmatch(text):
            self._mark = last
        elif self._mark is None:
            number = float(text.replace(",", "."))
            rows, values = self._doubts.setdefault(last, (array("q"), array("d")))
            rows.append(row)
            values.append(number * scale)
            return number
        return float(text.replace("," if self._mark == "." else ".", "").replace(",", "."))

    def settle(self, column: "array[int]", most: float) -> None:
        """Put right the cells that were read before the decimal mark was known."""
        for mark, (rows, values) in self._doubts.items():
            if self._mark is None:
                # Between semicolons a point is as likely decimal, unless other cells have no decimals.
                foreign = (mark == ",") != self._commas_are_usual
                if foreign and (mark == "," or self._has_whole_numbers):
                    problem = f"its {mark!r} may mark decimals or thousands, and no other row tells"
                    raise CellError(rows[0], f"{problem}; export numbers without marks for thousands")
            elif self._mark != mark:
                for row, value in zip(rows, values, strict=True):
                    if value * 1000 > most:
                        raise CellError(row, "it is out of range; name its unit in the header")
                    column[row] = round(value * 1000)


class Durations:
    def __init__(self, unit: float | None, commas_are_usual: bool) -> None:
        self._unit = unit
        self.numbers = Numbers(commas_are_usual)
        self.assumed_seconds = False

    def read(self, text: str, row: int) -> int:
        unit = self._unit
        if _NUMBER.fullmatch(text):
            seconds = self._number(text, row, unit)
        elif parts := _INTERVAL.fullmatch(text) or _IN_PARTS.fullmatch(text):
            sizes = zip(parts.groups(), (86_400, 3600, 60, 1), strict=True)
            seconds = sum(float(part.replace(",", ".")) * size for part, size in sizes if part)
        else:
            try:
                text, unit = split_unit(text)
            except ValueError:
                text = ""
            if not _NUMBER.fullmatch(text):
                raise ValueError('it is not a number; write it as 0.012 or "12ms", or leave it empty')
            seconds = self._number(text, row, unit)
        if not 0 <= seconds <= LONGEST:
            raise ValueError(f"a duration is from 0 to a day; {NAME_THE_UNIT}")
        return round(seconds * MICRO)

    def _number(self, text: str, row: int, unit: float | None) -> float:
        if unit is None:
            unit, self.assumed_seconds = 1.0, True
        return self.numbers.read(text, row, unit * MICRO) * unit


class Times:
    """One column's times. Until `settle`, a date that reads two ways is taken month first."""

    def __init__(self, unit: float | None, day_first: bool | None, commas_are_usual: bool) -> None:
        self._unit = unit
        self._day_first = day_first
        self._told_order = day_first is not None
        self._numbers = Numbers(commas_are_usual)
        self._zone: str | None = None
        self._hour = lru_cache(maxsize=4096)(self._read_hour)
        self._doubtful_rows, self._shifts = array("q"), array("q")
        self._longest = 10 * _YEAR

    def read(self, text: str, row: int) -> int:
        if ":" not in text and _NUMBER.fullmatch(text):
            if not _COMPACT.fullmatch(text):
                return self._from_number(text, row)
            text = f"{text[:8]}T{text[8:]}"
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            return self._from_words(text.strip("[]") if text[0] == "[" else text, row)
        if len(text) <= len("2027-01-04"):
            raise ValueError(f"it has no time of day; {_SPELL_TIME}")
        self._in_zone("" if moment.tzinfo else "no zone")
        return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)) // _TICK

    def settle(self, times: "array[int]") -> None:
        """Put right what was read before the order of day and month, or the decimal mark, was known."""
        self._numbers.settle(times, _LATEST)
        if self._day_first:
            for row, shift in zip(self._doubtful_rows, self._shifts, strict=True):
                times[row] += shift
        elif self._day_first is None and self._doubtful_rows:
            raise CellError(
                self._doubtful_rows[0],
                "it may have the day or the month first, and no other row tells;"
                " add --date-order dmy or --date-order mdy",
            )
        first, last = min(times), max(times)
        if last - first > self._longest:  # one stray time would thin the whole trace's rate to nothing
            stray = first if sum(times) / len(times) >= (first + last) / 2 else last
            problem = f"it is {(last - first) // (86_400 * MICRO):,} days from another row's"
            raise CellError(times.index(stray), f"{problem}; give each its full date, or remove the row")

    def may_be_days(self, times: "array[int]") -> bool:
        """Whether these numbers, taken as seconds, are as likely a spreadsheet's count of days."""
        first, last = (day * MICRO for day in _SPREADSHEET_DAYS)
        return self._unit is None and first <= min(times) and max(times) < last

    def _in_zone(self, zone: str) -> None:
        if zone != self._zone:
            if self._zone is not None:
                here, above = (each or "a known zone" for each in (zone, self._zone))
                raise ValueError(
                    f"it has {here} where the rows above have {above}; give each an offset, as +01:00"
                )
            self._zone = zone

    def _from_number(self, text: str, row: int) -> int:
        self._in_zone("")
        if text.isdecimal() and 15 < len(text) < 30:  # more digits than a float keeps
            number: float = int(text)
        else:
            number = self._numbers.read(text, row, (self._unit or 1) * MICRO)
        if number >= 1e9 and "E" in text and len(text.partition("E")[0]) < 11:
            raise ValueError("a spreadsheet has rounded it; export the column as whole numbers or as text")
        unit = self._unit
        if unit is None:
            unit = 1.0 if number < 1e11 else 1e-3 if number < 1e14 else 1e-6 if number < 1e17 else 1e-9
        if not 0 <= number * unit * MICRO < _LATEST:
            raise ValueError(f"it is out of range; {_SPELL_TIME}")
        if unit == 1e-9:
            return int(number + 500) // 1000
        return round(number * round(unit * MICRO))

    def _from_words(self, text: str, row: int) -> int:
        clock = _CLOCK.search(text)
        if clock is None or len(text) > 100:
            raise ValueError(f"it has no time of day; {_SPELL_TIME}")
        # dateutil takes 50 microseconds a call, so it reads each hour once.
        date, rest = text[: clock.start()].removesuffix(":"), text[clock.end() :]
        hour, shift = self._hour(date, clock[1], rest)
        if shift and self._day_first is None:
            self._doubtful_rows.append(row)
            self._shifts.append(shift)
        return hour + shift * bool(self._day_first) + _past_the_hour(clock)

    def _read_hour(self, date: str, hour: str, rest: str) -> tuple[int, int]:
        """The start of the hour, and how much later it is if the day comes first."""
        # dateutil gives GMT+1 the POSIX meaning, an hour behind, which no export means.
        rest = re.sub(r"(?:GMT|UTC)(?=[+-])|\(.*\)|\[.*\]", "", rest)
        rest = re.sub(r"(?<=[+-]\d{4}) \S+( m=\S+)?$", "", rest)  # Go names the zone after its offset
        text = f"{date.rstrip('T_ ') if date[-2:-1].isdecimal() else date} {hour}:00:00 {rest}"
        numeric = _NUMERIC_DATE.search(date + " " + rest)
        if numeric is None:
            return self._parse(text, day_first=False), 0
        first, second = int(numeric[1]), int(numeric[3])
        if first > 12 or second > 12 or (numeric[2] == "." and not self._told_order):
            day_first = second <= 12
            if self._day_first not in (None, day_first):
                order = "day" if day_first else "month"
                raise ValueError(
                    f"its {order} comes first, unlike in other rows or in --date-order; use one order"
                )
            self._day_first = day_first
            return self._parse(text, day_first=day_first), 0
        month_first = self._parse(text, day_first=False)
        return month_first, self._parse(text, day_first=True) - month_first

    def _parse(self, text: str, *, day_first: bool) -> int:
        zone = "no zone"

        def zone_of(name: str | None, offset: int | None) -> tz.tzoffset:
            nonlocal zone
            if offset is None and name in _ZONE_HOURS:
                offset = _ZONE_HOURS[name] * 3600
            if offset is not None or name:
                zone = "" if offset is not None else f"the zone {name}"
            return tz.tzoffset(None, offset or 0)

        try:
            moment = parser.parse(text, default=_NO_DATE, dayfirst=day_first, tzinfos=zone_of)
            start = (moment - _EPOCH) // _TICK
        except (ValueError, ArithmeticError):
            raise ValueError(f"it is not a date that is known here; {_SPELL_TIME}") from None
        if not re.search(r"\d", re.sub(r"\d+:00:00|[+-]\d\d:?\d\d\s*$", "", text)):
            raise ValueError(f"it has no date; {_SPELL_TIME}")
        self._in_zone(zone)
        if moment.year == _NO_DATE.year:  # without years, December and January cannot be put in order
            self._longest = _YEAR // 2
        return start


def _past_the_hour(clock: re.Match[str]) -> int:
    _, minutes, seconds, fraction = clock.groups()
    return (int(minutes) * 60 + int(seconds or 0)) * MICRO + int(f"{fraction or '':0<6}"[:6])

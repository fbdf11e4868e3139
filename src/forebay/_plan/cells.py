"""The times and durations of a trace, as exports spell them. Both come out in whole microseconds.

A ValueError says what is wrong with the cell, and the mend.
"""

import re
from array import array
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from dateutil import parser, tz

from forebay._plan.values import LONGEST, quoted, split_unit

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
_SPELL_TIME = "write it as 2027-01-04T13:26:02.250Z, or as seconds since 1970"


class Numbers:
    """One column's numbers. Whether 1,234 has a decimal comma is known only from the file's other cells."""

    def __init__(self, commas_are_usual: bool) -> None:
        self.mark: str | None = None  # the decimal mark, once a cell has shown it
        self._commas_are_usual = commas_are_usual
        self._assumed: tuple[str, str] | None = None

    def read(self, text: str) -> float:
        if "," not in text and self.mark == ".":
            try:
                return float(text)
            except ValueError:
                pass
        text = re.sub(r"['\u2019\s]", "", text) if not text.isdecimal() else text
        last = text[max(text.rfind(","), text.rfind("."))]
        if last not in ",.":
            return float(text)
        other = "," if last == "." else "."
        if text.count(last) > 1:
            mark = other
        elif _EITHER_WAY.fullmatch(text):
            if self.mark is None:
                if last == "," and not self._commas_are_usual:
                    raise ValueError("its comma may mark decimals or thousands; write it as 1.234 or 1234")
                self._assumed = last, text
                return float(text.replace(",", "."))
            mark = self.mark
        else:
            mark = last
        if self._assumed and self._assumed[0] != mark and self.mark is None:
            raise ValueError(
                f"{quoted(self._assumed[1])} above has thousands marked; export numbers without them"
            )
        self.mark = mark
        return float(text.replace("," if mark == "." else ".", "").replace(",", "."))


class Durations:
    def __init__(self, unit: float | None, commas_are_usual: bool) -> None:
        self._unit = unit
        self._numbers = Numbers(commas_are_usual)
        self.assumed_seconds = False

    def read(self, text: str) -> int:
        unit = self._unit
        if clock := ":" in text and _CLOCK.fullmatch(text):
            number, unit = _past_the_hour(clock) / MICRO + int(clock[1]) * 3600, 1.0
        else:
            if not text[-1].isdecimal():
                try:
                    text, own_unit = split_unit(text)
                except ValueError:
                    own_unit = None
                unit = own_unit or unit
            if not text.isdecimal() and not _NUMBER.fullmatch(text):
                raise ValueError('it is not a number; write it as 0.012 or "12ms", or leave it empty')
            number = self._numbers.read(text)
        if unit is None:
            unit, self.assumed_seconds = 1.0, True
        if not 0 <= number * unit <= LONGEST:
            raise ValueError("a duration is from 0 to a day; name its unit in the header, as in duration_ms")
        return round(number * unit * MICRO)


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
        self.doubt: tuple[int, str] | None = None  # the first line whose date reads two ways

    def read(self, text: str, row: int, line: int) -> int:
        if ":" not in text and _NUMBER.fullmatch(text):
            if not _COMPACT.fullmatch(text):
                return self._from_number(text)
            text = f"{text[:8]}T{text[8:]}"
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            return self._from_words(text, row, line)
        if len(text) <= len("2027-01-04"):
            raise ValueError(f"it has no time of day; {_SPELL_TIME}")
        self._in_zone("" if moment.tzinfo else "no zone")
        return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)) // _TICK

    def settle(self, times: "array[int]") -> bool:
        """Put right the dates that were read before their order was known. False if it never was."""
        if self._day_first:
            for row, shift in zip(self._doubtful_rows, self._shifts, strict=True):
                times[row] += shift
        return self.doubt is None or self._day_first is not None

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

    def _from_number(self, text: str) -> int:
        self._in_zone("")
        number = int(text) if text.isdecimal() and len(text) < 30 else self._numbers.read(text)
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

    def _from_words(self, text: str, row: int, line: int) -> int:
        clock = _CLOCK.search(text)
        if clock is None or len(text) > 100:
            raise ValueError(f"it has no time of day; {_SPELL_TIME}")
        # dateutil takes 50 microseconds a call, so it reads each hour once.
        date, rest = text[: clock.start()].removesuffix(":"), text[clock.end() :]
        hour, shift = self._hour(date, clock[1], rest)
        if shift and self._day_first is None:
            self.doubt = self.doubt or (line, text)
            self._doubtful_rows.append(row)
            self._shifts.append(shift)
        return hour + shift * bool(self._day_first) + _past_the_hour(clock)

    def _read_hour(self, date: str, hour: str, rest: str) -> tuple[int, int]:
        """The start of the hour, and how much later it is if the day comes first."""
        # dateutil gives GMT+1 the POSIX meaning, an hour behind, which no export means.
        rest = re.sub(r"(?:GMT|UTC)(?=[+-])|\(.*\)|\[.*\]", "", rest)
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
        return start


def _past_the_hour(clock: re.Match[str]) -> int:
    _, minutes, seconds, fraction = clock.groups()
    return (int(minutes) * 60 + int(seconds or 0)) * MICRO + int(f"{fraction or '':0<6}"[:6])

"""Values as people type them, and as reports show them. A check's ValueError says what it expected."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

LARGEST = 1_000_000
LONGEST = 86_400.0
SECONDS_IN = {
    name: size
    for size, names in {
        1e-9: "ns nanos nanosecond nanoseconds",
        1e-6: "us µs μs usec micros microsecond microseconds",
        1e-3: "ms msec msecs millis millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hour hours",
        86400.0: "days",
    }.items()
    for name in names.split()
}
_WITH_UNIT = re.compile(r"(.*?[\d.])\s*([^\W\d_]*)")


@dataclass(frozen=True)
class Surge:
    """The replicas that a deploy adds: a count, or a percentage that is rounded up."""

    amount: float
    is_percent: bool

    def of(self, replicas: int) -> int:
        return math.ceil(replicas * self.amount / 100) if self.is_percent else int(self.amount)


def split_unit(text: str) -> tuple[str, float | None]:
    """ "50 ms" gives "50" and 0.001."""
    match = _WITH_UNIT.fullmatch(text.strip())
    if match is None or (match[2] and match[2].lower() not in SECONDS_IN):
        raise ValueError(text)
    return match[1], SECONDS_IN.get(match[2].lower())


def _as_number(value: object) -> float:
    try:
        return (
            math.nan if isinstance(value, bool) or not isinstance(value, int | float | str) else float(value)
        )
    except (ValueError, OverflowError):
        return math.nan


def count(least: int = 1, most: int = LARGEST) -> Callable[[object], int]:
    def check(value: object) -> int:
        number = _as_number(value)
        if least <= number <= most and number.is_integer():
            return int(number)
        raise ValueError(f"a whole number from {least} to {most:,}")

    return check


def amount(least: float, most: float) -> Callable[[object], float]:
    def check(value: object) -> float:
        if least <= (number := _as_number(value)) <= most:
            return number
        raise ValueError(f"a number from {least:g} to {most:,.0f}")

    return check


def seconds(*, zero: bool = False) -> Callable[[object], float]:
    def check(value: object) -> float:
        try:
            digits, unit = split_unit(value) if isinstance(value, str) else (value, None)
        except ValueError:
            digits, unit = None, None
        time = round(_as_number(digits) * (unit or 1), 9)
        if 1e-6 <= time <= LONGEST or (zero and time == 0):
            return time
        raise ValueError(f'a time {"from" if zero else "above"} 0 and up to a day: seconds, or as in "50ms"')

    return check


def name(value: object) -> str:
    if isinstance(value, str) and 0 < len(value.strip()) <= 1000:
        return value.strip()
    raise ValueError("a text in quotes, of 1 to 1,000 characters")


def switch(value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise ValueError("true or false, without quotes")


def surge(value: object) -> Surge:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    number = _as_number(str(value).strip()[:-1] if is_percent else value)
    if 0 <= number <= 10_000 and (is_percent or number.is_integer()):
        return Surge(number, is_percent)
    raise ValueError('a whole number of replicas, or a percentage as in "25%"')


def one_of(*choices: str, aliases: Mapping[str, str] | None = None) -> Callable[[object], str]:
    known = {squeezed(spelling): choice for spelling, choice in (aliases or {}).items()}
    known |= {squeezed(choice): choice for choice in choices}

    def check(value: object) -> str:
        key = squeezed(str(value))
        if key in known:
            return known[key]
        close = difflib.get_close_matches(key[:100], known, n=1, cutoff=0.7)
        raise ValueError(
            f"one of {', '.join(choices)}" + (f" (did you mean {known[close[0]]}?)" if close else "")
        )

    return check


def squeezed(text: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", text).lower()


def quoted(value: object) -> str:
    """A user's value, short and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def figure(value: float) -> str:
    if value == math.inf:
        return "unlimited"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.001 or not value else "<0.001"


def span(time: float) -> str:
    for least, unit, size in ((7200, "h", 3600), (600, "min", 60), (1, "s", 1)):
        if time >= least:
            return f"{figure(time / size)} {unit}"
    return f"{figure(round(time * 1000, 2))} ms"


def plural(number: float, noun: str, nouns: str | None = None) -> str:
    return f"{figure(number)} {noun if number == 1 else nouns or noun + 's'}"

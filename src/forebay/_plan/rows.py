"""The rows of a CSV or JSON Lines file, streamed, with the time, tenant and duration of each picked out."""

import csv
import gzip
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from forebay._plan.values import SECONDS_IN, quoted, squeezed

LONGEST_LINE = 1_000_000
_HEADER_WITHIN = 50
_SEPARATORS = ",;\t|"
# In order of preference, without case, punctuation or a unit.
_NAMES = {
    "time": "timestamp datetime starttime startedat start time ts eventtime"
    " requestedat createdat logtime receivedat arrival arrivedat arrivaltime epoch unixtime"
    " msec timeiso8601 timelocal when at t zeitstempel zeitpunkt uhrzeit zeit date datum",
    "tenant": "tenant tenantid tenantname tenantslug tenantkey customer customerid customername org orgid"
    " organization organizationid organisation organisationid account accountid workspace workspaceid company"
    " companyid shop shopid mandant kunde client clientid database db dbname datname schema",
    "duration": "hold holdtime held dbtime dbduration querytime duration elapsed elapsedtime latency"
    " upstreamresponsetime responsetime requesttime requestduration timetaken took dur runtime dauer",
}
_RANKS = {
    role: {name: rank for rank, name in enumerate(names.split())}
    for role, names in (_NAMES | {"date": "date datum"}).items()
}
_HEADER_PREFIX = re.compile(r"^(?:http[_-])?x[_-]|^http_", re.IGNORECASE)  # nginx's $http_x_tenant_id
_WORD = re.compile(r"[^\W_A-Z]+|[A-Z]+(?![a-z])|[A-Z][a-z0-9]+")
_STARTS_WITH_DIGIT = re.compile(rf"""(?:^|[{_SEPARATORS}])[\s"]*\d""")  # any cell of a line
_ASIDES = {"in", "utc", "gmt", "local", "iso", "unix", "epoch"}


class TraceError(Exception):
    def __init__(self, line: int | None, problem: str) -> None:
        self.line, self.problem = line, problem


class Column(NamedTuple):
    position: int
    name: str
    unit: float | None


@dataclass(frozen=True)
class Columns:
    time: Column
    tenant: Column
    duration: Column | None
    date: Column | None  # where the date stands apart from the time of day
    commas_are_usual: bool = False
    time_is_chosen: bool = False


_NO_COLUMNS = Columns(Column(0, "", None), Column(0, "", None), None, None)
Row = tuple[int, Columns, str, str, str]  # the line, then the time, tenant and duration


@contextmanager
def opened(source: str) -> Iterator[Iterator[str]]:
    """The lines of a file or, for "-", of standard input. Bytes that are not UTF-8 stay distinct."""
    with ExitStack() as stack:
        raw: Any = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))
        buffered = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
        binary: Any = gzip.GzipFile(fileobj=buffered) if buffered.peek(2)[:2] == b"\x1f\x8b" else buffered
        text = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape")
        stack.callback(text.detach)
        yield _bounded_lines(text)


def _bounded_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise TraceError(number, f"it is over {LONGEST_LINE:,} characters; put one request on each line")
        yield line


def rows(lines: Iterator[str], chosen: Mapping[str, str]) -> Iterator[Row]:
    """`chosen` names the column of a role, where the user did."""
    head = list(islice(lines, _HEADER_WITHIN))
    if head and ("\0" in head[0] or head[0].startswith("PK\x03\x04")):
        raise TraceError(1, "this is not UTF-8 text; export the file as CSV in UTF-8")
    for skipped, line in enumerate(head):
        if line.lstrip().startswith("{"):
            return _json_rows(chain(head[skipped:], lines), skipped, chosen)
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise TraceError(
                skipped + 1, "this is one JSON array; write an object a line, as jq -c '.[]' does"
            )
        if header := _header(line, chosen):
            # A title may hold the words of a header, but then the real one follows it.
            below = next((each for each in head[skipped + 1 :] if each.strip(_SEPARATORS + " \n")), "")
            if _STARTS_WITH_DIGIT.search(below) or not _header(below, chosen):
                return _csv_rows(chain(head[skipped:], lines), skipped, *header)
    if not any(line.strip() for line in head):
        raise TraceError(None, "it is empty; give a header and one request a line")
    widths = [(_cells(line, each), number) for number, line in enumerate(head, 1) for each in _SEPARATORS]
    cells, number = max(widths, key=lambda each: sum(bool(cell.strip()) for cell in each[0]))
    raise TraceError(number, _lacking(cells, chosen))


def _header(line: str, chosen: Mapping[str, str]) -> tuple[str, Columns] | None:
    for separator in _SEPARATORS:
        if columns := _columns(_cells(line, separator), chosen, separator == ";"):
            return separator, columns
    return None


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


@lru_cache(maxsize=4096)
def _meanings(name: str) -> tuple[tuple[str, ...], float | None]:
    """ "http.Duration (ms)" may mean "httpduration" or "duration", and has the unit 0.001."""
    if name.strip(" $") == "time_local":  # nginx's has whole seconds, so its msec comes first
        return ("timelocal",), None
    parts = [
        [word.lower() for word in _WORD.findall(_HEADER_PREFIX.sub("", part))] for part in name.split(".")
    ]
    words = [word for part in parts for word in part]
    unit = None
    while len(words) > 1 and (words[-1] in _ASIDES or words[-1] in SECONDS_IN):
        unit = SECONDS_IN.get(words.pop(), unit)
    starts = accumulate(map(len, parts[:-1]), initial=0)
    return tuple("".join(words[start:]) for start in starts), unit


def _find(role: str, names: Sequence[str], chosen: Mapping[str, str]) -> Column | None:
    meanings = [_meanings(name[:200]) for name in names]
    if role in chosen:
        matches = (at for at, name in enumerate(names) if squeezed(name) == squeezed(chosen[role]))
    else:
        ranks = _RANKS[role]
        known = [
            (ranks[word], at) for at, (words, _) in enumerate(meanings) for word in words if word in ranks
        ]
        matches = (at for _, at in sorted(known))
    at = next(matches, None)
    return None if at is None else Column(at, names[at].strip(), meanings[at][1])


def _columns(names: Sequence[str], chosen: Mapping[str, str], commas_are_usual: bool) -> Columns | None:
    time, tenant, duration, date = (_find(role, names, chosen) for role in _RANKS)
    if time is None or tenant is None or (duration is None and "duration" in chosen):
        return None
    return Columns(time, tenant, duration, None if date == time else date, commas_are_usual, "time" in chosen)


def _lacking(names: Sequence[str], chosen: Mapping[str, str]) -> str:
    needed = [role for role in _NAMES if role != "duration" or role in chosen]
    role = next((role for role in needed if _find(role, names, chosen) is None), "time")
    found = ", ".join(quoted(name) for name in names[:12])
    what = f"is called {quoted(chosen[role])}" if role in chosen else f"is known as the {role}"
    return (
        f"no column {what} among {found}; call one {role!r} in the header, or choose it with --{role}-column"
    )


def _with_date(date: str, time: str, columns: Columns, line: int) -> str:
    if ":" in time[:3]:
        return f"{date} {time}"
    if ":" in date and not columns.time_is_chosen and re.fullmatch(r"\d{1,8}([.,]\d+)?", time):
        problem = f"{quoted(columns.time.name)} may be a duration, since the date has a time of day"
        raise TraceError(line, f"{problem}; choose with --time-column and --duration-column")
    return time


def _csv_rows(lines: Iterable[str], skipped: int, separator: str, columns: Columns) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    header = next(reader)
    width = len(header)
    time, tenant, duration, date = (
        columns.time.position,
        columns.tenant.position,
        columns.duration,
        columns.date,
    )
    line = skipped + reader.line_num
    try:
        for cells in reader:
            line, last = line + 1, skipped + reader.line_num
            if len(cells) != width or not cells[time] or cells[time] == header[time] or last != line:
                filled = [cell.strip() for cell in cells if cell.strip()]
                if not filled or filled[0].startswith("#") or cells == header or _is_footer(filled):
                    line = last
                    continue
                if any(cell.strip() for cell in cells[width:]):
                    mend = f"put quotes around a cell that holds {separator!r}"
                    raise TraceError(line, f"it has {len(cells)} cells under a header of {width}; {mend}")
                cells += [""] * (width - len(cells))  # noqa: PLW2901
                if "\n" in cells[tenant].strip():
                    raise TraceError(line, "the tenant runs over several lines; close its quotes")
            when = cells[time].strip()
            if (
                line == skipped + 2
                and duration
                and (unit := SECONDS_IN.get(squeezed(cells[duration.position])))
            ):
                columns = replace(columns, duration=duration._replace(unit=unit))  # a row of units
                continue
            if date:
                when = _with_date(cells[date.position].strip(), when, columns, line)
            yield (
                line,
                columns,
                when,
                cells[tenant].strip(),
                cells[duration.position].strip() if duration else "",
            )
            line = last
    except csv.Error as error:
        raise TraceError(line + 1, f"{error}; check that its quotes are closed") from None


def _is_footer(cells: Sequence[str]) -> bool:
    """psql ends its output with "(3 rows)", and draws a rule under the header."""
    return len(cells) == 1 and bool(re.fullmatch(r"\(\d+ rows?\)|[-+]+", cells[0]))


def _json_rows(lines: Iterable[str], skipped: int, chosen: Mapping[str, str]) -> Iterator[Row]:
    # Numbers stay as they were typed, so that both formats read them alike.
    decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
    columns_of = lru_cache(maxsize=2048)(partial(_columns, chosen=chosen, commas_are_usual=False))
    first_stray, has_tenants = None, False
    for number, line in enumerate(lines, skipped + 1):
        if line.isspace() or line.startswith("#"):
            continue
        try:
            record = decode(line)
            if not isinstance(record, dict):
                raise ValueError("not an object")
            if line.count("{") > 1:
                record = _flattened(record, "", {})
        except (ValueError, RecursionError) as error:
            problem = getattr(
                error, "msg", "too deeply nested" if isinstance(error, RecursionError) else error
            )
            raise TraceError(
                number, f"it is not JSON Lines ({problem}); write one whole object a line"
            ) from None
        columns = columns_of(tuple(record))
        if columns is None:
            # A log has lines that are no tenant's request, but a request without a time is a mistake.
            if _find("tenant", list(record), chosen):
                raise TraceError(number, _lacking(list(record), chosen))
            first_stray = first_stray or (number, list(record))
            yield number, _NO_COLUMNS, "", "", ""
            continue
        has_tenants = True
        cells = list(record.values())
        time, tenant = cells[columns.time.position], cells[columns.tenant.position]
        duration = columns.duration and cells[columns.duration.position]
        if type(time) is not str or type(tenant) is not str or type(duration) is not str:
            time, tenant, duration = (_json_text(cell, number) for cell in (time, tenant, duration))
        if columns.date:
            time = _with_date(_json_text(cells[columns.date.position], number), time, columns, number)
        yield number, columns, time.strip(), tenant.strip(), duration.strip()
    if first_stray and not has_tenants:
        raise TraceError(first_stray[0], _lacking(first_stray[1], chosen))


def _json_text(cell: object, line: int) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    raise TraceError(line, f"{quoted(cell)} cannot be a time, tenant or duration; write a text or a number")


def _flattened(record: Mapping[str, object], prefix: str, flat: dict[str, object]) -> dict[str, object]:
    for name, value in record.items():
        if type(value) is dict:
            _flattened(value, f"{prefix}{name}.", flat)
        else:
            flat[prefix + name] = value
    return flat

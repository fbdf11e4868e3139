"""Where each value of a plan was written, so that a mistake can name its line or its flag."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from forebay._errors import ConfigError
from forebay._settings import refuse_unknown

_HEADER = re.compile(r"""\s*\[\[?\s*["']?([^\]"'.]+?)["']?\s*[\].]""")
_KEY = re.compile(r"""\s*["']?([^\s="'#.]+)["']?\s*[=.]""")

Place = tuple[str, int, str]  # a table, which one of that name, and a key or ""


class Origins:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.written_at: dict[Place, str] = {}  # a file's line, or a flag
        self.given: set[Place] = set()  # the keys that do not have their default

    def note_lines(self, text: str) -> None:
        self.written_at = {
            place: f"{self._path}, line {line}" for place, line in _lines_of_keys(text).items()
        }

    def fail(self, place: Place, problem: str) -> NoReturn:
        table, index, _ = place
        origins = (self.written_at.get(each) for each in (place, (table, index, ""), (table, 0, "")))
        origin = next(filter(None, origins), self._path)
        raise ConfigError(f"{origin}: {problem}" if origin else problem) from None

    def refuse_unknown(self, place: Place, name: str, known: Iterable[str], kind: str) -> None:
        try:
            refuse_unknown([name[:100]], known, kind)
        except ConfigError as error:
            self.fail(place, str(error))


def _lines_of_keys(text: str) -> dict[Place, int]:
    """tomllib keeps no positions. A key inside an inline table is found at its table's line."""
    lines: dict[Place, int] = {}
    seen: Counter[str] = Counter()
    table = None
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            table = header[1].lower()
            seen[table] += 1
            lines[table, seen[table] - 1, ""] = number
        elif key := _KEY.match(line):
            lines.setdefault((table, seen[table] - 1, key[1]) if table else (key[1].lower(), 0, ""), number)
    return lines

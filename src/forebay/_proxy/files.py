"""Lines of configuration files, each with the place to name in an error."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from forebay._errors import ConfigError

_LARGEST = 64 * 2**20


@dataclass(frozen=True, slots=True)
class Line:
    path: str
    number: int
    text: str = field(repr=False)  # it may hold a password

    def __str__(self) -> str:
        return f"{self.path}:{self.number}"

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self}: {problem}")


def read_lines(path: str, named_at: Line | None = None) -> Iterator[Line]:
    """The lines that are neither empty nor comments, without the space around them."""
    origin = f"{named_at}: " if named_at else ""
    try:
        with Path(path).open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_LARGEST + 1)
    except OSError as error:
        where = "" if Path(path).is_absolute() else f" (a relative path starts at {Path.cwd()})"
        raise ConfigError(
            f"{origin}cannot read {path}: {error.strerror}{where}; check the path and its permissions"
        ) from None
    if len(text) > _LARGEST:
        raise ConfigError(f"{origin}{path} is larger than {_LARGEST >> 20} MB; check the path")
    if "\0" in text:
        raise ConfigError(f"{origin}{path} is not UTF-8 text; save it as UTF-8")
    for number, raw in enumerate(text.split("\n"), 1):
        line = Line(path, number, raw.strip())
        if line.text and line.text[0] not in ";#":
            try:
                line.text.encode()
            except UnicodeError:
                raise line.error("this line is not UTF-8; save the file as UTF-8") from None
            yield line

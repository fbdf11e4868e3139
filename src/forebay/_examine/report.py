"""What an examination of a server gives. Its texts hold no secret, but may hold any character."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from forebay._observe.finding import Finding

Cell = str | int | float | None

FORMAT_VERSION = 1
MOST_ROWS = 15


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[Cell, ...]]
    omitted: int = 0  # rows of less weight, left out

    @classmethod
    def top(cls, title: str, columns: tuple[str, ...], rows: list[tuple[Cell, ...]]) -> Self:
        return cls(title, columns, rows[:MOST_ROWS], max(0, len(rows) - MOST_ROWS))


@dataclass(frozen=True, slots=True)
class Advice:
    """Worth changing, though nothing is wrong now."""

    summary: str
    statements: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Unseen:
    what: str
    mend: str
    statements: tuple[str, ...] = ()


@dataclass(slots=True)
class Examination:
    product: str  # as in "PostgreSQL 18.1"
    server: str
    seconds: float  # between the two readings of the server's counters
    tables: list[Table] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # worst first
    advice: list[Advice] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}

"""What an examination of a server gives. Its texts hold no secret, but may hold any character."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

Cell = str | int | float | None

FORMAT_VERSION = 1


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[Cell, ...]]
    omitted: int = 0  # rows of less weight, left out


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
    findings: list[Any] = field(default_factory=list)  # worst first
    advice: list[Advice] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}

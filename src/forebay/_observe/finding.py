"""One cause of trouble, with its evidence and its remedy."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Finding:
    """It may name tenants and servers, so it is for operators and not for clients."""

    code: str
    summary: str  # what is wrong, in sentences, with the figures that show it
    remedy: str
    price: str  # what the remedy costs
    figures: Mapping[str, float] = field(default_factory=dict, hash=False)  # times in seconds
    site: str | None = None  # the line at fault, as "shop/checkout.py:41"
    line: str | None = None  # where the holders from that site spend their time, or ask again
    route: str | None = None
    tenant: str | None = None

    def __str__(self) -> str:
        lines = f"{self.code}: {self.summary}", f"  Remedy: {self.remedy}", f"  Price: {self.price}"
        return "\n".join(map(printable, lines))

    def to_json(self) -> dict[str, Any]:
        """For `json.dumps`. `Finding(**data)` reads it back."""
        return asdict(self)


def printable(value: object) -> str:
    """Spell out what a terminal would obey or hide: controls, escapes, direction marks and surrogates."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))

"""Users' text, such as a tenant's name, as it may be shown in a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.text import Text


def printable(value: object) -> str:
    """Spell out what a terminal would obey or hide: controls, escapes, direction marks and surrogates.

    For `click.echo`; rich needs `literal`.
    """
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(value)
    )


def literal(value: object, style: str = "") -> Text:
    """Printable text in which rich looks for neither markup nor emoji codes."""
    from rich.text import Text

    return Text(printable(value), style)

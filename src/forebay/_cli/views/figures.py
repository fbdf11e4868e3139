"""Numbers and tables that fit a terminal of any width."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from forebay._observe.finding import printable

_ROOM_FOR_A_NAME = 18
_GAP = "  "


def span(seconds: float) -> str:
    if seconds >= 99.95:
        return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.0f} h"
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.{1 if 0.00005 <= seconds < 0.00995 else 0}f} ms"


def shortened(text: str, width: int) -> str:
    """Cut the middle: names of tenants and call sites tend to differ at their ends."""
    if cell_len(text) <= width:
        return text
    head = max(0, width - 1) // 3
    return set_cell_size(text, head) + "…" + set_cell_size(text[::-1], max(0, width - 1 - head))[::-1]


def grid(header: Sequence[str], rows: Sequence[Sequence[object]], width: int, names: int = 1) -> list[Text]:
    """A line for the header and each row: `names` columns of text, then figures, the last of which may go."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    wanted = sum(min(each, _ROOM_FOR_A_NAME // names + 2 * names) for each in widths[:names])

    def room() -> int:
        return width - sum(widths[names:]) - len(_GAP) * (len(widths) - 1)

    while room() < wanted and len(widths) > names + 1:
        widths.pop()
    widths[:names] = [min(each, width) for each in widths[:names]]
    while sum(widths[:names]) > max(room(), names):
        widths[widths.index(max(widths[:names]))] -= 1
    widths[names - 1] += max(0, room() - sum(widths[:names]))
    lines = [
        Text(
            _GAP.join(
                set_cell_size(shortened(cell, size), size) if index < names else cell.rjust(size)
                for index, (cell, size) in enumerate(zip(row, widths, strict=False))
            )
        )
        for row in cells
    ]
    lines[0].stylize("bold underline")
    return lines

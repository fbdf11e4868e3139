"""Users' text, such as a tenant's name, as rich may show it. For `click.echo`, `printable` is enough."""

from rich.text import Text

from forebay._observe.finding import printable


def literal(value: object, style: str = "") -> Text:
    """Printable text in which rich looks for neither markup nor emoji codes."""
    return Text(printable(value), style)

"""`forebay doctor URL`: a read-only look at a server's connections."""

from forebay._errors import ConfigError
from forebay._examine.report import Advice, Examination, Table, Unseen

__all__ = ["Advice", "Examination", "Table", "Unseen", "examine"]


def examine(url: str, seconds: float = 2.0) -> Examination:
    """Raises `forebay.Error`, with a message fit to show, if the server cannot be examined."""
    raise ConfigError("no kind of server can be examined yet")

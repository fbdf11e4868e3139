"""Text from a server or a driver, made fit to paste into a ticket."""

import re
from urllib.parse import quote

from forebay._sql import lexer
from forebay._tenancy.urls import Login, Secret

_LONGEST = 160
_READ = 2048  # characters of a statement; what follows could not be shown anyway
_CREDENTIALS = re.compile(
    r"(?<=://)([^:/@\s]*:)(?:\S+(?=@)|[^\s/]+$)|((?:password|passwd|pwd|secret|token|key)\s*[=:]\s*).+",
    re.I | re.S,
)


def without_secrets(text: str, login: Login) -> str:
    """Hides the login's own secrets, and whatever is written like a credential."""
    own = [value for value in (login.password, *dict(login.query).values()) if isinstance(value, Secret)]
    for secret in sorted(filter(None, own), key=len, reverse=True):
        text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
    return _CREDENTIALS.sub(lambda match: f"{match[1] or match[2]}***", text)


def shape_of(statement: str | None, family: str) -> str:
    """The statement without its comments, and with `?` for each value."""
    mysql = family == "mysql"
    reader = (lexer.MYSQL if mysql else lexer.POSTGRESQL)[0]
    text = (statement or "")[:_READ].encode(errors="replace").decode("latin-1")
    shape = ""
    for match in reader.scan(text):
        if (kind := match.lastgroup) is None:
            break
        token = match[kind]
        shape += " " * (match.start(kind) > match.start())
        # A setting that we cannot see decides where a string with a backslash ends.
        if kind == "doubt" or "\\" in token:
            shape += "..."
            break
        is_number = token[0] in "0123456789" and not shape.endswith("$")
        shape += "?" if kind == "string" or is_number or (mysql and token[0] == '"') else token
    shape = shape.encode("latin-1").decode(errors="replace").strip()
    return shape if len(shape) <= _LONGEST else shape[: _LONGEST - 3] + "..."

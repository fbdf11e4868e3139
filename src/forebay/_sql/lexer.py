"""Splits SQL into statements of tokens, with one regular expression filled in per server.

A token is a lower-case word, a number, punctuation, a string as written, or a quoted name as
`"` followed by the name. Every repetition is atomic and lexing stops at the first token in doubt,
so time is linear.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

Tokens = list[str]

# Each ends the last statement of a text that could not be read to its end.
UNCERTAIN = "<uncertain>"
SYNTAX_ERROR = "<syntax error>"

_LETTER = r"A-Za-z_\x80-\xff"
_WORD_PART = rf"[{_LETTER}0-9$]"
_NUMBER = rf"(?>0[xX][0-9a-fA-F]+|0[bB][01]+|[0-9]+\.?[0-9]*(?:[eE][+-]?[0-9]+)?)(?!{_WORD_PART})"
_FLAT_COMMENT = r"/\*(?>.*?\*/)"
_NEVER = "(?!)"


@dataclass(frozen=True)
class Lexer:
    """One way in which a server may read a text, given as regular expressions."""

    comment: str
    string: str
    name: str
    uncertain: str
    parameter: str = _NEVER
    names_keep_case: bool = False

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(
            rf"""(?>(?:[ \t\n\r\f\v]+|{self.comment})*)(?:
                (?P<plain>[(),.=]|(?![eEuU]['&])[{_LETTER}]{_WORD_PART}*+|{_NUMBER})
              | (?P<string>{self.string})
              | (?P<name>{self.name})
              | (?P<doubt>(?:{self.uncertain}|/\*|[0-9'"\\]).*)
              | (?P<other>{self.parameter}|[{_LETTER}]|::|:=|.)
              | \Z)""",
            re.DOTALL | re.VERBOSE,
        )

    def scan(self, text: str) -> Iterator[re.Match[str]]:
        """Each token with its place. `lastgroup` is its kind, or None at the end of the text."""
        return self._pattern.finditer(text)

    def statements(self, text: str) -> list[Tokens]:
        """Split a text that holds one character for each byte."""
        tokens: Tokens = []
        statements = [tokens]
        for match in self.scan(text):
            kind = match.lastgroup
            if kind == "plain":
                tokens.append(match[kind].lower())
            elif kind == "string":
                tokens.append("'" + match[kind])
            elif kind == "name":
                name = match[kind][1:-1]
                tokens.append('"' + (name if self.names_keep_case else name.lower()))
            elif kind == "doubt":
                rest = match[kind]
                # MySQL's \N is the only backslash that is valid outside quotes.
                invalid = rest[0] in "'\"\\" and not rest.startswith("\\N")
                tokens.append(SYNTAX_ERROR if invalid else UNCERTAIN)
            elif kind == "other":
                if match[kind] == ";":
                    statements.append(tokens := [])
                else:
                    tokens.append(match[kind].lower())
        return statements


def _quoted(quote: str, *, backslashes: bool = False) -> str:
    part = rf"[^{quote}\\]+|\\." if backslashes else f"[^{quote}]+"
    return f"{quote}(?>(?:{part}|{quote}{quote})*){quote}"


def _nested_comment(depth: int) -> str:
    inner = _nested_comment(depth - 1) if depth > 1 else _NEVER
    return rf"/\*(?>(?:[^*/]+|\*(?!/)|/(?!\*)|{inner})*)\*/"


def _postgresql(*, backslashes: bool) -> Lexer:
    line_comment = r"--[^\n\r]*+"
    escaped = _quoted("'", backslashes=True)
    # A string continued on another line keeps the escape rules of its first part.
    line_break = rf"(?>(?:[ \t\f\v]|{line_comment})*)[\n\r](?>(?:[ \t\n\r\f\v]|{line_comment})*)"
    tag = rf"\$(?:[{_LETTER}][{_LETTER}0-9]*+)?\$"
    return Lexer(
        comment=f"{line_comment}|{_nested_comment(4)}",
        string="|".join(
            [
                f"[eE]{escaped}(?>(?:{line_break}{escaped})*)(?!{line_break}')",
                _quoted("'", backslashes=backslashes),
                f"(?P<tag>{tag})(?>.*?(?P=tag))",
            ]
        ),
        name=_quoted('"'),
        uncertain=f"""{tag}|[eE]'|[uU]&"|`""",
        names_keep_case=True,
    )


def _mysql(*, backslashes: bool, ansi_quotes: bool = False) -> Lexer:
    return Lexer(
        # The server runs /*! */ and /*M! */, and reads quotes inside an optimizer hint.
        comment=(
            r"(?:\#|--(?=[\x00-\x20\x7f]|\Z))[^\n]*+"
            rf"""|(?!/\*(?:M?!|\+)){_FLAT_COMMENT}|/\*\+[^*'"`]*+\*/"""
        ),
        string=_quoted("'", backslashes=backslashes),
        name=_quoted("`") + "|" + _quoted('"', backslashes=backslashes and not ansi_quotes),
        uncertain=r"[`\[]",
    )


_SQLITE_PARAMETER = rf"[$@:\#][{_LETTER}0-9$:]*+"

# Settings that the text does not show decide what a backslash means, so there is a lexer for each.
POSTGRESQL = (_postgresql(backslashes=False), _postgresql(backslashes=True))
MYSQL = (
    _mysql(backslashes=True),
    _mysql(backslashes=False),
    _mysql(backslashes=True, ansi_quotes=True),
)
SQLITE = (
    Lexer(
        comment=rf"--[^\n]*+|{_FLAT_COMMENT}",
        string=_quoted("'"),
        name="|".join([_quoted('"'), _quoted("`"), r"\[[^\]]*+\]"]),
        # In $name(...) the brackets are part of the parameter, quotes and all.
        uncertain=rf"[`\[]|{_SQLITE_PARAMETER}\(",
        parameter=_SQLITE_PARAMETER,
    ),
)

"""A server's lexers, grammar and quoting behind one object, with a cache of verdicts."""

import re
import sys
from collections.abc import Callable
from typing import Any

from forebay._sql import lexer, mysql, postgresql, sqlite
from forebay._sql.grammar import NONE, QUERIES, SESSION, UNKNOWN, Effect, Grammar, at, words, worse
from forebay._sql.lexer import SYNTAX_ERROR, UNCERTAIN, Lexer, Tokens

MAX_LENGTH = 65_536
MAX_CACHED_LENGTH = 16_384
MAX_CACHE_ENTRIES = 4_096
MAX_CACHE_BYTES = 4 * 1024 * 1024

# In Shift JIS, GBK and Big5 these marks can be the second byte of a character.
_DEPENDS_ON_ENCODING = re.compile(rb"[\x80-\xff][\\`]")

# No word that a grammar knows holds a 9, so none can be taken for another.
_NINES = bytes.maketrans(b"012345678", b"9" * 9)
_SEVERAL_NINES = re.compile(rb"99+")
_BACKSLASH, _QUOTE = b"\\'"

_ROUTINES = words("begin function procedure trigger event")
_CONTROL_FLOW = words("if case loop while repeat for")


class Dialect:
    """Classifies and quotes SQL for one kind of server. Safe to share between threads."""

    __slots__ = (
        "_cache",
        "_cache_bytes",
        "_grammar",
        "_identifier",
        "_lexers",
        "_literal",
        "_outlines",
        "name",
    )

    def __init__(
        self,
        name: str,
        lexers: tuple[Lexer, ...],
        grammar: Grammar,
        identifier: Callable[[str], str],
        literal: Callable[[str], str],
    ) -> None:
        self.name = name
        self._lexers = lexers
        self._grammar = grammar
        self._identifier = identifier
        self._literal = literal
        self._cache: dict[str | bytes, Effect] = {}
        self._outlines: dict[bytes, bool] = {}  # whether every text with that outline leaves nothing
        self._cache_bytes = 0

    def __repr__(self) -> str:
        return f"<Dialect {self.name}>"

    def leaves_state(self, sql: str | bytes) -> bool:
        """False only if every statement is known to leave nothing after its transaction."""
        try:
            return (self._cache.get(sql) or self.effect(sql)) is not NONE
        except TypeError:
            return self.effect(sql) is not NONE

    def effect(self, sql: str | bytes) -> Effect:
        """The worst effect of any statement. A text longer than `MAX_LENGTH` is unknown.

        Harmless texts that differ only in their numbers and strings are read once, and share a cache entry.
        """
        if len(sql) > MAX_LENGTH:
            return UNKNOWN
        if not isinstance(sql, (bytes, str)):  # PyMySQL's executemany sends a bytearray.
            sql = bytes(sql)
        effect = self._cache.get(sql)
        if effect is not None:
            return effect
        outline = _outline(sql)
        harmless = outline and self._outlines.get(outline)
        if harmless:
            return NONE
        if outline and harmless is None:
            harmless = self._is_harmless(outline)
            self._remember(self._outlines, outline, harmless)
        effect = NONE if harmless else self._classify(sql)
        self._remember(self._cache, sql, effect)
        return effect

    def identifier(self, name: str) -> str:
        """Quote a name. Raises `ValueError` for one that the server cannot hold as it is."""
        if not name:
            raise ValueError("a SQL name cannot be empty")
        return self._identifier(_without_nul(name))

    def literal(self, text: str) -> str:
        """Quote a string, whatever the server's settings. `%` is left as it is."""
        return self._literal(_without_nul(text))

    def _remember(self, cache: dict[Any, Any], sql: str | bytes, verdict: object) -> None:
        if len(sql) > MAX_CACHED_LENGTH:
            return
        # No lock, which a fork or a signal could leave held. A race can only miscount bytes
        # until the cache is next emptied, and emptying it keeps hits free of bookkeeping.
        size = sys.getsizeof(sql)
        if len(cache) >= MAX_CACHE_ENTRIES or self._cache_bytes + size > MAX_CACHE_BYTES:
            self._cache_bytes = 0
            self._cache.clear()
            self._outlines.clear()
        self._cache_bytes += size
        cache[sql] = verdict

    def _is_harmless(self, outline: bytes) -> bool:
        """Whether it leaves nothing, and what was cut out of it can have changed nothing about that."""
        statements = self._lexers[0].statements(outline.decode("latin-1"))
        strings = "".join(
            token[1:].lstrip("eE") for tokens in statements for token in tokens if token[0] == "'"
        )
        return (
            # After a quote in a comment or a name, it was code that was cut out. A string that holds more
            # than quotes has a comment between its lines, or a tag that may have differed in a digit.
            strings == "'" * outline.count(b"'")
            and b"set_config" not in outline.lower()  # the one call that is judged by a string
            and self._classify(outline) is NONE
        )

    def _classify(self, sql: str | bytes) -> Effect:
        if isinstance(sql, str):
            sql = sql.encode(errors="surrogatepass")
        elif not sql.isascii() and _DEPENDS_ON_ENCODING.search(sql):
            return UNKNOWN
        # Servers lex bytes and fold only ASCII case. In Latin-1, lower() makes no new ASCII.
        text = sql.decode("latin-1")
        if "\0" in text:
            return UNKNOWN
        lexers = self._lexers if "\\" in text else self._lexers[:1]
        readings = [self._read(each, text) for each in lexers]
        # A reading that the server would refuse counts only for what runs before the error.
        effects = {effect for effect, valid in readings if valid}
        if effects == {SESSION}:
            return SESSION
        return NONE if effects and all(effect is NONE for effect, _ in readings) else UNKNOWN

    def _read(self, reader: Lexer, text: str) -> tuple[Effect, bool]:
        """The effect under one lexer, and whether the text may be valid under it."""
        effect = NONE
        for tokens in filter(None, reader.statements(text)):
            if tokens[-1] is SYNTAX_ERROR:
                return effect, False
            found = self._grammar.statement(tokens)
            if tokens[-1] is UNCERTAIN:
                found = UNKNOWN
            effect = worse(effect, found)
            if found is UNKNOWN and _may_open_program(tokens):
                break
        return effect, True


def _outline(sql: str | bytes) -> bytes:
    """The text with its strings emptied and 9 for each run of digits. Empty if quotes may be escaped."""
    text = sql.encode(errors="surrogatepass") if isinstance(sql, str) else sql
    if _BACKSLASH in text or 0 in text:
        return b""
    if _QUOTE in text:
        parts = text.split(b"'")
        if len(parts) % 2 == 0:
            return b""
        text = b"''".join(parts[::2])
    return _SEVERAL_NINES.sub(b"9", text.translate(_NINES))


def _may_open_program(tokens: Tokens) -> bool:
    """Whether what follows may be the body of a stored program, which need not run now."""
    if tokens[0] in QUERIES:
        return False
    labelled = at(tokens, 1) == ":"
    return labelled or tokens[0] in _CONTROL_FLOW or not _ROUTINES.isdisjoint(tokens)


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("SQL text cannot hold a NUL character")
    return text


POSTGRESQL = Dialect(
    "postgresql", lexer.POSTGRESQL, postgresql.GRAMMAR, postgresql.identifier, postgresql.literal
)
MYSQL = Dialect("mysql", lexer.MYSQL, mysql.GRAMMAR, mysql.identifier, mysql.literal)
SQLITE = Dialect("sqlite", lexer.SQLITE, sqlite.GRAMMAR, sqlite.identifier, sqlite.literal)

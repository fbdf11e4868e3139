"""A server's lexers, grammar and quoting behind one object, with a cache of verdicts."""

import re
import sys
from collections.abc import Callable

from forebay._sql import lexer, mysql, postgresql, sqlite
from forebay._sql.grammar import NONE, QUERIES, SESSION, UNKNOWN, Effect, Grammar, at, words, worse
from forebay._sql.lexer import SYNTAX_ERROR, UNCERTAIN, Lexer, Tokens

MAX_LENGTH = 65_536
MAX_CACHED_LENGTH = 16_384
MAX_CACHE_ENTRIES = 4_096
MAX_CACHE_BYTES = 4 * 1024 * 1024

# In Shift JIS, GBK and Big5 these marks can be the second byte of a character.
_DEPENDS_ON_ENCODING = re.compile(rb"[\x80-\xff][\\`]")

_ROUTINES = words("begin function procedure trigger event")
_CONTROL_FLOW = words("if case loop while repeat for")


class Dialect:
    """Classifies and quotes SQL for one kind of server. Safe to share between threads."""

    __slots__ = ("_cache", "_cache_bytes", "_grammar", "_identifier", "_lexers", "_literal", "name")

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
        self._cache_bytes = 0

    def __repr__(self) -> str:
        return f"<Dialect {self.name}>"

    def leaves_state(self, sql: str | bytes) -> bool:
        """False only if every statement is known to leave nothing after its transaction."""
        try:
            return self._cache[sql] is not NONE
        except (KeyError, TypeError):
            return self.effect(sql) is not NONE

    def effect(self, sql: str | bytes) -> Effect:
        """The worst effect of any statement. A text longer than `MAX_LENGTH` is unknown."""
        if len(sql) > MAX_LENGTH:
            return UNKNOWN
        if isinstance(sql, bytearray | memoryview):  # PyMySQL's executemany sends a bytearray.
            sql = bytes(sql)
        effect = self._cache.get(sql)
        if effect is None:
            effect = self._classify(sql)
            if len(sql) <= MAX_CACHED_LENGTH:
                self._remember(sql, effect)
        return effect

    def identifier(self, name: str) -> str:
        """Quote a name. Raises `ValueError` for one that the server cannot hold as it is."""
        if not name:
            raise ValueError("a SQL name cannot be empty")
        return self._identifier(_without_nul(name))

    def literal(self, text: str) -> str:
        """Quote a string, whatever the server's settings. `%` is left as it is."""
        return self._literal(_without_nul(text))

    def _remember(self, sql: str | bytes, effect: Effect) -> None:
        # No lock, which a fork or a signal could leave held. A race can only miscount bytes
        # until the cache is next emptied, and emptying it keeps hits free of bookkeeping.
        size = sys.getsizeof(sql)
        if len(self._cache) >= MAX_CACHE_ENTRIES or self._cache_bytes + size > MAX_CACHE_BYTES:
            self._cache_bytes = 0
            self._cache.clear()
        self._cache_bytes += size
        self._cache[sql] = effect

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

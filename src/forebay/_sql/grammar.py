"""The rules that all servers share: statements by their first word, and calls inside queries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum

from forebay._sql.lexer import Tokens


class Effect(Enum):
    """What a text leaves in the session once its transaction has ended."""

    NONE = "none"
    """Known to leave nothing."""
    UNKNOWN = "unknown"
    """May leave something."""
    SESSION = "session"
    """Sets something that outlives the transaction."""


NONE, UNKNOWN, SESSION = Effect.NONE, Effect.UNKNOWN, Effect.SESSION


def worse(first: Effect, second: Effect) -> Effect:
    return second if first is NONE or second is SESSION else first


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def quote(text: str, mark: str) -> str:
    return mark + text.replace(mark, mark * 2) + mark


def at(tokens: Tokens, index: int) -> str:
    """The token at `index`, or an empty one beyond either end."""
    return tokens[index] if 0 <= index < len(tokens) else ""


def unquoted(token: str) -> str:
    return token.removeprefix('"')


def name_start(tokens: Tokens, index: int) -> int:
    """Where the name that ends at `index` starts: it has at most a database and a schema."""
    for _ in range(2):
        if index >= 2 and tokens[index - 1] == ".":
            index -= 2
    return index


_OPERATORS = frozenset("(),=<>+-*/%^&|~!@#?[:") | {":="}
_BEFORE_COLUMNS_OR_MODIFIERS = words("as into ::")
_BEFORE_TARGET = words("insert merge replace ignore low_priority high_priority delayed abort fail rollback")
_STRUCTURE = words("( ) , select from with into")


@dataclass(slots=True)
class _Group:
    """A pair of parentheses, or the statement around them all."""

    opener: str = ""
    function: str = ""
    last_comma: int = 0
    selects: bool = False
    lists_ctes: bool = False


@dataclass(frozen=True)
class Grammar:
    """One server's word tables and special cases."""

    statements: Mapping[str, Callable[["Grammar", Tokens], Effect]]
    """By first word. Any other statement is unknown."""
    keywords: frozenset[str]
    """Words that are syntax before `(`. `a+b` stands for `b` after `a`."""
    functions: frozenset[str]
    session_functions: frozenset[str]
    by_last_argument: Mapping[str, Callable[[Tokens], Effect]]
    """Functions judged by the first few tokens of their last argument."""
    watched: Mapping[str, Callable[[Tokens, int], Effect]]
    """Tokens judged wherever they stand in a query."""
    select_into: Callable[[Tokens, int], Effect]
    catalog: str | None = None

    def statement(self, tokens: Tokens) -> Effect:
        rule = self.statements.get(at(tokens, 0))
        return rule(self, tokens) if rule else UNKNOWN

    def query(self, tokens: Tokens) -> Effect:
        """Judge a statement that is harmless unless something inside it is not."""
        effect = NONE
        group = closed = _Group()
        outer: list[_Group] = []
        watched = self.watched
        for index, token in enumerate(tokens):
            if token not in _STRUCTURE:
                if token in watched:
                    effect = worse(effect, watched[token](tokens, index))
            elif token == ",":
                group.last_comma = index
            elif token == "(":
                outer.append(group)
                opener, function = at(tokens, index - 1), ""
                if index and self._is_call(tokens, index - 1, group, closed):
                    function = self._builtin_name(tokens, index - 1)
                    if function in self.session_functions:
                        effect = SESSION
                    elif function not in self.functions and function not in self.by_last_argument:
                        effect = worse(effect, UNKNOWN)
                group = _Group(opener, function, index)
            elif token == ")":
                if not outer:
                    return worse(effect, UNKNOWN)
                if judge := self.by_last_argument.get(group.function):
                    start = group.last_comma + 1
                    effect = worse(effect, judge(tokens[start : min(index, start + 4)]))
                closed, group = group, outer.pop()
            elif at(tokens, index - 1) == ".":
                continue  # A column that is named like a keyword.
            elif token == "select":
                group.selects = True
            elif token == "from":
                group.lists_ctes = False
            elif token == "with":
                group.lists_ctes = _starts_ctes(tokens, index)
            elif group.selects or at(tokens, index - 1) not in _BEFORE_TARGET:
                effect = worse(effect, self.select_into(tokens, index))
        return worse(effect, UNKNOWN) if outer else effect

    def _is_call(self, tokens: Tokens, index: int, group: _Group, closed: _Group) -> bool:
        """Whether the token at `index`, which stands before `(`, may name a function."""
        name = tokens[index]
        if name in _OPERATORS:
            return False
        start = name_start(tokens, index)
        before = at(tokens, start - 1)
        if start == index and (name in self.keywords or f"{before}+{name}" in self.keywords):
            return False
        if before == ")":
            # An alias or a clause, except after DISTINCT ON (...) and OPERATOR(...).
            return closed.opener in ("on", "operator")
        if before == ",":
            follows_cte = at(tokens, start - 2) == ")" and closed.opener in ("as", "materialized")
            return not (group.lists_ctes and follows_cte)
        if before == "with" or (before == "recursive" and at(tokens, start - 2) == "with"):
            return not group.lists_ctes
        return not (before in _BEFORE_COLUMNS_OR_MODIFIERS or (before == "copy" and start == 1))

    def _builtin_name(self, tokens: Tokens, index: int) -> str:
        start = name_start(tokens, index)
        if start == index or (start == index - 2 and unquoted(tokens[start]) == self.catalog):
            return unquoted(tokens[index])
        return ""


def _starts_ctes(tokens: Tokens, index: int) -> bool:
    following = at(tokens, index + 1)
    return following == "recursive" or (following != "ordinality" and at(tokens, index + 2) in ("as", "("))


def always(effect: Effect) -> Callable[[object, object], Effect]:
    return lambda _first, _second: effect


def explained(grammar: Grammar, tokens: Tokens, *, runs: bool) -> Effect:
    """Judge what follows EXPLAIN. Planning alone may evaluate a function, but need not."""
    effect = UNKNOWN if at(tokens, 0) == "explain" else grammar.statement(tokens)
    return effect if runs or effect is NONE else UNKNOWN


QUERIES = dict.fromkeys(words("( select insert update delete with values"), Grammar.query)
KEYWORDS = words("""
    all and as between case cast distinct else escape except exists from group having in intersect
    is join like limit not offset on or returning select set then union using values when where
    order+by group+by partition+by as+materialized not+materialized on+conflict
""")
FUNCTIONS = words("""
    abs acos asin atan atan2 avg ceil ceiling coalesce concat concat_ws cos count cume_dist degrees
    dense_rank exp first_value floor format lag last_value lead length ln log log10 lower ltrim max
    min mod nth_value ntile nullif octet_length percent_rank pi pow power radians rank replace
    round row_number rtrim sign sin sqrt substr substring sum tan trim upper
""")

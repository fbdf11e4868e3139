"""What to send around a borrower's statement when a pooler, such as PgBouncer, stands before PostgreSQL.

A client cannot ask a pooler for its mode, so these rules hold in all of them. Any transaction may run
in a session that other clients use before and after it. Therefore:

- every transaction, an autocommit statement's too, starts by setting the binding and timeouts locally;
- ahead of that, in the same message, it clears what another tenant may have left. No text shows what a
  trigger, a view or a serial column leaves;
- a statement that is known to outlive its transaction is refused;
- one that may do so runs in a transaction block, and the message that ends the block also cleans the
  session. A pooler keeps a session with its client until the whole message has been answered.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from forebay._errors import ConfigError
from forebay._sql import POSTGRESQL, Effect, lexer
from forebay._tenancy.targets import UNBOUND, Binding

identifier, literal = POSTGRESQL.identifier, POSTGRESQL.literal

SESSION_SETTINGS = (
    "SELECT name, pg_catalog.encode(pg_catalog.convert_to(setting, 'UTF8'), 'hex') "
    "FROM pg_catalog.pg_show_all_settings() WHERE source = 'session'"
)
_ALWAYS_TRACKED = {
    "client_encoding",
    "DateStyle",
    "TimeZone",
    "standard_conforming_strings",
    "application_name",
}
_LONGEST_CACHED = 4096
_MAY_CONTROL = re.compile(
    r"\b(begin|start|commit|end|rollback|abort|prepare|vacuum|concurrently|database|tablespace|system)\b",
    re.IGNORECASE,
)
# Commits what came before it in the message, without the warning that a bare COMMIT draws.
_COMMIT_SO_FAR = ("BEGIN", "COMMIT")
_NO_BLOCKS = "not allowed in statement pooling mode"


class Shape(NamedTuple):
    """What a text does to the transaction around it."""

    effect: Effect
    opens: bool = False
    ends: str = ""  # COMMIT or ROLLBACK, if its last statement is one
    controls: bool = False  # it has nothing but statements that open, end or rewind a transaction
    goes_on: bool = False  # a transaction ends, and more follows
    alone: bool = False  # the server runs it only outside a transaction


class Plan(NamedTuple):
    """Statements to send with the borrower's, with no pause in which the pooler could switch sessions."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    wraps: bool = False  # `before` opens a block, which after an error needs `Pooler.end("ROLLBACK")`


def tracked(
    settings: Iterable[Sequence[str]], startup_options: str, reported: Callable[[str], str | None]
) -> Iterator[tuple[str, str]]:
    """The settings that PgBouncer keeps for this client. It would take their reset for the client's wish.

    `track_extra_parameters` adds to them. One that this client did not ask for is what another has left.
    """
    asked = startup_options.lower().replace("-", "_")
    for name, encoded in settings:
        value = bytes.fromhex(encoded).decode()
        if name in _ALWAYS_TRACKED or (name.lower() in asked and reported(name) == value):
            yield name, value


def refusal(why: str) -> ConfigError:
    return ConfigError(f"the database is behind a pooler such as PgBouncer, {why}")


def allows_no_blocks(error: BaseException) -> bool:
    return _NO_BLOCKS in str(error)


def explain_refusal(error: BaseException) -> None:
    """Raise if this is the pooler's way of saying that it allows no transaction blocks."""
    if allows_no_blocks(error):
        raise refusal(
            "in statement mode, and this needs a transaction; use the pool's execute, fetchone and fetchall "
            "or autocommit for plain statements, or set pool_mode = transaction"
        ) from error


class Pooler:
    """One link's way through a pooler. It does no I/O."""

    def __init__(self, reset: Iterable[str], tracked: Iterable[tuple[str, str]]) -> None:
        self._cleanup = (*reset, *(f"SET {identifier(name)}={literal(value)}" for name, value in tracked))
        self._unclean = False  # the current transaction may have left state
        self.timeouts: tuple[tuple[str, int], ...] = ()
        self.bind(UNBOUND)

    def bind(self, binding: Binding) -> None:
        self._bound = bool(binding.schemas or binding.role or binding.settings)
        #: The binding as statements that take no snapshot, so that an isolation level can still follow,
        #: and as one query without rows, for the extended protocol, where SET LOCAL would draw a warning.
        self.statements, self.query = _prelude(binding, self.timeouts)
        #: Tenants share sessions only through bindings. Anybody could get another client's `lastval()`.
        self.clearing = (*(self._cleanup if binding != UNBOUND else ["DISCARD SEQUENCES"]), *_COMMIT_SO_FAR)
        #: All that starts an implicit transaction in the extended protocol.
        self.queries = (*self.clearing, self.query)

    def admit(self, sql: str) -> Shape:
        shape = _cached_shape(sql) if len(sql) <= _LONGEST_CACHED else _shape(sql)
        if shape.effect is Effect.SESSION:
            raise refusal(
                "and this statement would leave state in a session that other clients share; use settings=, "
                "SET LOCAL, pg_advisory_xact_lock() or ON COMMIT DROP, or connect to the server directly"
            )
        if shape.goes_on:
            raise refusal(
                "where the binding and timeouts end with each transaction; "
                "send what follows COMMIT or ROLLBACK as a statement of its own, without AND CHAIN"
            )
        if shape.alone and self._bound:
            raise refusal(
                "where schema=, role= and settings= hold only in a transaction, and this statement "
                "cannot run in one; connect to the server directly"
            )
        self._unclean |= shape.effect is Effect.UNKNOWN
        return shape

    def plan(self, sql: str, *, in_transaction: bool) -> Plan:
        self._unclean &= in_transaction
        shape = self.admit(sql)
        if shape.alone:
            return Plan()
        after = self._cleanup if self._unclean and shape.ends else ()
        if in_transaction:
            return Plan((), after)
        if self._unclean and not shape.opens:
            return Plan((*self.clearing, "BEGIN", *self.statements), after or self.end("COMMIT"), wraps=True)
        return Plan(self.clearing + self.statements, after)

    def end(self, command: str) -> tuple[str, ...]:
        return (command, *self._cleanup) if self._unclean else (command,)


def joined(before: Iterable[str], sql: str, after: Iterable[str]) -> str:
    """One text. The line breaks end a trailing comment, and keep our SQL out of the server's quotations."""
    head, tail = ";".join(before), ";".join(after)
    return (head and f"{head};\n") + sql + (tail and f"\n;{tail}")


@lru_cache(maxsize=2048)
def _prelude(binding: Binding, timeouts: tuple[tuple[str, int], ...]) -> tuple[tuple[str, ...], str]:
    values = [(name, str(value)) for name, value in (*timeouts, *binding.settings)]
    if binding.role is not None:
        values.append(("role", binding.role))
    statements = [f"SET LOCAL {identifier(name)}={literal(value)}" for name, value in values]
    if binding.schemas:
        path = ",".join(map(identifier, binding.schemas))
        values.append(("search_path", path))
        statements.append(f"SET LOCAL search_path={path}")
    calls = (f"pg_catalog.set_config({literal(name)},{literal(value)},true)" for name, value in values)
    return tuple(statements), f"SELECT WHERE ARRAY[{','.join(calls)}]::text[] IS NULL"


def _shape(sql: str) -> Shape:
    effect = POSTGRESQL.effect(sql)
    if not _MAY_CONTROL.search(sql):
        return Shape(effect)
    # Where backslashes allow two readings, each must be safe.
    shapes = [_read(effect, list(_statements(reader, sql))) for reader in lexer.POSTGRESQL]
    return shapes[0]._replace(goes_on=any(shape.goes_on for shape in shapes))


_cached_shape = lru_cache(maxsize=1024)(_shape)


def _statements(reader: lexer.Lexer, sql: str) -> Iterator[lexer.Tokens]:
    """Those that run now: the body of a BEGIN ATOMIC function has statements, and an END, of its own."""
    in_body = False
    for tokens in filter(None, reader.statements(sql.encode(errors="surrogatepass").decode("latin-1"))):
        if in_body:
            in_body = tokens != ["end"]
        elif tokens[-1] is not lexer.SYNTAX_ERROR:
            atomic = tokens[0] == "create" and ("begin", "atomic") in pairwise(tokens)
            in_body = atomic and tokens[-2:] != ["atomic", "end"]
            yield tokens


def _read(effect: Effect, statements: list[lexer.Tokens]) -> Shape:
    opens = goes_on = False
    ends, controls = "", bool(statements)
    for tokens in statements:
        first = tokens[0]
        goes_on |= bool(ends)
        if first in ("begin", "start"):
            opens = True
        elif tokens[1:2] == ["prepared"] and len(statements) == 1:
            return Shape(Effect.NONE, alone=True)
        elif first in ("commit", "end") or tokens[:2] == ["prepare", "transaction"]:
            ends = "COMMIT"
        elif first in ("rollback", "abort"):
            ends = "" if "to" in tokens else "ROLLBACK"
        else:
            controls = False
        goes_on |= bool(ends) and tokens[-2:] == ["and", "chain"]
    alone = len(statements) == 1 and _runs_alone(statements[0])
    return Shape(effect, opens, ends, controls, goes_on, alone)


def _runs_alone(tokens: lexer.Tokens) -> bool:
    if tokens[0] == "vacuum" or tokens[:2] == ["alter", "system"]:
        return True
    if tokens[0] in ("create", "drop") and tokens[1:2] in (["database"], ["tablespace"]):
        return True
    return tokens[0] in ("create", "drop", "reindex", "alter") and "concurrently" in tokens

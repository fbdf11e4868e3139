"""A SQL file as the statements of one transaction."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from forebay._errors import ConfigError
from forebay._sql import lexer
from forebay._sql.grammar import words

LARGEST_FILE = 1024 * 1024

# None of these can end the transaction that it runs in, so the server's READ ONLY holds for what follows.
_READING = {
    "postgresql": words("select with values table ( show explain set call do"),
    "mysql": words("select with values table ( show explain"),
}
_WRITING = words("insert update delete merge replace call do set lock notify")
_TRANSACTION_CONTROL = words("begin start commit end rollback abort")
_PLAIN_BEGIN = words("begin start transaction work read only")
_PLAIN_END = words("commit end rollback transaction work")
_OWN_SETTINGS = words(
    "transaction characteristics transaction_read_only default_transaction_read_only tx_read_only autocommit"
    " statement_timeout role authorization global persist persist_only password"
)


class Statement(NamedTuple):
    line: int
    text: str
    tokens: tuple[str, ...]  # in lower case, without strings


class Script(NamedTuple):
    statements: tuple[Statement, ...]
    writes: bool
    commits: bool


def read_script(path: Path, family: str, *, writes: bool) -> Script:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the SQL file: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ConfigError("the SQL file is not UTF-8 text; save it as UTF-8")
    if len(text) > LARGEST_FILE:
        raise ConfigError("the SQL file is over 1 MiB; give the statements of one request")
    return parse_script(text, family, writes=writes)


def parse_script(text: str, family: str, *, writes: bool) -> Script:
    statements = list(_split(text, family))
    if statements and _PLAIN_BEGIN.issuperset(statements[0].tokens):
        writes = writes and "only" not in statements[0].tokens
        del statements[0]
    commits = writes
    if statements and _PLAIN_END.issuperset(statements[-1].tokens):
        commits = "rollback" not in statements.pop().tokens and writes
    if not statements:
        raise ConfigError("the SQL file holds no statement to measure")
    for statement in statements:
        if objection := _objection(statement, family, writes):
            raise ConfigError(f"line {statement.line} of the SQL file: {objection}")
    return Script(tuple(statements), writes, commits)


def _objection(statement: Statement, family: str, writes: bool) -> str | None:
    tokens = statement.tokens
    verb = tokens[0]
    if verb in _TRANSACTION_CONTROL:
        return f"each run of the file is one transaction, which tune begins and ends; remove {verb.upper()}"
    if verb == "set" and (own := _OWN_SETTINGS.intersection(token.strip('"`') for token in tokens)):
        return f"tune does not run a SET of {min(own).upper()}; remove it"
    if verb not in _READING[family] | _WRITING:
        start = statement.text.partition(" ")[0][:30]
        return f"tune repeats queries and changes of rows, and a statement cannot start with {start!r}"
    to_file = family == "mysql" and _exports(statement.text)
    if not writes and (verb not in _READING[family] or to_file):
        return f"{'INTO a file' if to_file else verb.upper()} may write, so it needs --allow-writes"
    return None


def _exports(text: str) -> bool:
    """READ ONLY lets MySQL write a file. Its sql_mode decides where strings end, so each reading counts."""
    readings = [each for reader in lexer.MYSQL for each in reader.statements(text.encode().decode("latin-1"))]
    return any(
        {"outfile", "dumpfile"}.intersection(tokens) or tokens[-1:] == [lexer.UNCERTAIN]
        for tokens in readings
    )


def _split(text: str, family: str) -> Iterator[Statement]:
    reader = (lexer.MYSQL if family == "mysql" else lexer.POSTGRESQL)[0]
    source = text.encode().decode("latin-1") + "\n;"
    tokens: list[str] = []
    start, end, line = 0, 0, 1
    for match in reader.scan(source):
        if (kind := match.lastgroup) is None:
            break
        token, at = match[kind], match.start(kind)
        if kind == "doubt":
            line += source.count("\n", start, at)
            raise ConfigError(f"line {line} of the SQL file: {_unreadable(token)}")
        if token != ";":
            if not tokens:
                line += source.count("\n", start, at)
                start = at
            tokens.append("'" if kind == "string" else token.lower())
            end = match.end()
        elif tokens:
            yield Statement(line, source[start:end].encode("latin-1").decode(), tuple(tokens))
            tokens = []


def _unreadable(rest: str) -> str:
    if rest.startswith("\\"):
        return "a backslash command of psql, pgbench or mysql is not SQL; remove it"
    if rest.startswith(("/*!", "/*M!")):
        return "the server would run this comment; write its content as plain SQL, or remove it"
    if rest[0].isdigit():
        return "a name that starts with a digit needs quotes"
    return "a quote or comment starts here, and is not closed or cannot be read"

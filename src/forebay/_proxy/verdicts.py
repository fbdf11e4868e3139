"""What the proxy must do about a statement.

The library's classifier says whether it may leave state. The text only hints at which state: the server is
asked afterwards, so a false hint costs time and nothing else.
"""

import re
from dataclasses import dataclass

from forebay._sql import POSTGRESQL, Effect, lexer
from forebay._sql.dialect import MAX_LENGTH

_CACHE_ENTRIES, _LONGEST_CACHED = 4096, 1024
_LONGEST_SEARCHED = 2048
_NINES = bytes.maketrans(b"012345678", b"9" * 9)

_WORD = rb"[a-z_\x80-\xff][\w$\x80-\xff]*+"
_DOTTED_NAME = re.compile(rb"(?<![\w$\x80-\xff.])%b(?:\.%b)++" % (_WORD, _WORD))
_MAY_BE_QUOTED = re.compile(rb"'|\$(?!9)")
_SET_STATEMENT = re.compile(rb"(?:\A|;|\*/)\s*+set\b")
_SET = re.compile(rb"set\b")
_SET_NAME = re.compile(rb"set(?:_config)?\W{1,40}(?:session\s{1,40})?(%b(?:\.%b)++)" % (_WORD, _WORD))
_PROGRAM = re.compile(rb"(?:\A|;|\*/|\n)[ \t]*+(?:do(?!\s+(?:update|nothing)\b)|call|discard|reset)\b")
_INDELIBLE = re.compile(rb"setseed\s*\(|(?:\A|;)\s*+(?:load\s*'|set\s+seed\b)")
_RESETS = re.compile(rb"\b(?:reset|discard|default|null)\b")
_WRITES = re.compile(rb"(?:insert|delete|merge|copy|update(?<!\bfor update))\b")
_CALL = re.compile(rb'(?<![\w$\x80-\xff])(%b)"?\s*+\(' % _WORD)
_DEFINITIONS = ("create", "alter", "drop", "comment", "grant", "revoke")
_ENDS = re.compile(rb"(?:commit|rollback|abort|end)\b")
_ENDS_OR_WRITES = re.compile(rb"(?:commit|rollback|abort|end|insert|delete|merge|copy|update)\b")
_WIPES = re.compile(rb"\b(?:deallocate|discard)\b")
_DEALLOCATES = re.compile(rb'\s*deallocate\s+(?:prepare\s+)?(?:"([^"]+)"|(\w+))[\s;]*', re.IGNORECASE)
# Custom settings and timeouts have no say in how a statement is parsed.
_INERT = rb"(?:\w++\.|\w+_timeout\b)"
_RESHAPES = re.compile(rb"\blocal\b(?!\s+%b)|set_config(?!\s*\(\s*'%b)" % (_INERT, _INERT))


@dataclass(frozen=True, slots=True)
class Verdict:
    leaves_state: bool = False
    sets: bool = False  # it may change any setting for the session
    resets: bool = False  # it may return one to its default
    reshapes: bool = False  # what follows it may be parsed differently
    ends: bool = False  # it may end a transaction or return to a savepoint
    wipes: bool = False  # it may drop every prepared statement
    closes: bool = False  # it may close a cursor
    indelible: bool = False  # no reset undoes it
    defines: bool = False  # it only makes or changes objects, and runs none of their code
    writes: bool = False  # triggers and column defaults may run, and leave what no text shows
    deallocates: bytes = b""  # the one prepared statement that it drops
    names: frozenset[bytes] = frozenset()  # of custom settings that it may set, which no catalog lists
    calls: frozenset[bytes] = frozenset()  # the functions that it may call


_PLAIN = Verdict()
_verdicts: dict[bytes, Verdict] = {}  # of harmless texts, with 9 for each digit


def judge(sql: bytes) -> Verdict | None:
    """None for a statement that needs no attention, as most do not."""
    outline = sql.translate(_NINES)
    verdict = _verdicts.get(outline)
    if verdict is None:
        verdict = _read(sql)
        cacheable = not verdict.leaves_state and len(sql) <= _LONGEST_CACHED
        if cacheable and not _MAY_BE_QUOTED.search(outline) and not POSTGRESQL.leaves_state(outline):
            if len(_verdicts) >= _CACHE_ENTRIES:
                _verdicts.clear()
            _verdicts[outline] = verdict
    return None if verdict is _PLAIN else verdict


def custom_names(text: bytes) -> frozenset[bytes]:
    """Every dotted name of a short text. A long one has too many, so only those that follow SET."""
    pattern = _SET_NAME if len(text) > _LONGEST_SEARCHED else _DOTTED_NAME
    return frozenset(pattern.findall(text.lower().replace(b'"', b"")))


def _read(sql: bytes) -> Verdict:
    effect, text = POSTGRESQL.effect(sql), sql.lower()
    if effect is Effect.NONE:
        reshapes = (b"local" in text or b"set_config" in text) and bool(_RESHAPES.search(text))
        ends = writes = False
        if _ENDS_OR_WRITES.search(text):  # so that a read is searched once
            ends, writes = bool(_ENDS.search(text)), bool(_WRITES.search(text))
        closes = b"close " in text
        if reshapes or ends or closes or writes:
            return Verdict(reshapes=reshapes, ends=ends, closes=closes, writes=writes)
        return _PLAIN
    unread = len(sql) > MAX_LENGTH and bool(_SET.search(text))
    sets = effect is Effect.SESSION or unread or b"set_config" in text or bool(_PROGRAM.search(text))
    sets = sets or bool(_SET_STATEMENT.search(text))  # in a text that the classifier could not read
    defines = _only_defines(text)
    dropped = _DEALLOCATES.fullmatch(sql)
    return Verdict(
        leaves_state=True,
        sets=sets,
        resets=sets and bool(_RESETS.search(text)),
        reshapes=sets or bool(_RESHAPES.search(text)),
        ends=True,
        wipes=(b"deallocate" in text or b"discard" in text) and bool(_WIPES.search(text)),
        indelible=effect is Effect.SESSION and bool(_INDELIBLE.search(text)),
        deallocates=(dropped[1] or dropped[2].lower()) if dropped else b"",
        names=custom_names(text) if sets else frozenset(),
        defines=defines,
        calls=frozenset(() if defines else _CALL.findall(text[:MAX_LENGTH])),
    )


def _only_defines(text: bytes) -> bool:
    if len(text) > MAX_LENGTH or not any(word.encode() in text for word in _DEFINITIONS):
        return False
    return all(
        tokens[0] in _DEFINITIONS and ("select" not in tokens or "view" in tokens[:4])
        for tokens in lexer.POSTGRESQL[0].statements(text.decode("latin-1"))
        if tokens
    )

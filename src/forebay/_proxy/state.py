"""Session state: the settings that follow a client, and the SQL that reads, moves and clears them.

Names and values are bytes in the server's encoding. They travel as hex, so that no setting of the client's
can change how they are read.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from forebay._drivers.postgres import RESET
from forebay._proxy.verdicts import Verdict
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.routines import Routines

Rows = list[list[bytes | None]]

APPLICATION, ENCODING = b"application_name", b"client_encoding"
_ROLE, _AUTHORIZATION = b"role", b"session_authorization"
_SET_LAST = {_AUTHORIZATION: 1, _ROLE: 2}  # they may give up the right to set the others
_SET_DIRECTLY = re.compile(rb"(application_name|client_encoding)=[ -\[\]-~]*")  # cheaper than a SELECT
_OPTION_WORD = re.compile(rb"(?:\\.|[^\s\\])+", re.DOTALL)

_MOST_NAMES, _LONGEST_NAME = 20_000, 200

RESET_ALL = RESET.encode()
RESET_BUT_STATEMENTS = RESET_ALL.replace(b"DEALLOCATE ALL;", b"")
_RESET_SETTINGS = b"SET SESSION AUTHORIZATION DEFAULT;RESET ROLE;RESET ALL;"

TEMP_TABLE = "temp table"
_PINS = {
    "listen": "pg_catalog.pg_listening_channels()",
    "advisory lock": (
        "pg_catalog.pg_lock_status() WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()"
    ),
    TEMP_TABLE: (
        "pg_catalog.pg_depend WHERE refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass "
        "AND refobjid = pg_catalog.pg_my_temp_schema()"
    ),
    "held cursor": "pg_catalog.pg_cursor() WHERE is_holdable",
    "prepare": "pg_catalog.pg_prepared_statement() WHERE from_sql",
}
_ROW_VERSIONS = b" UNION ALL ".join(
    b"SELECT xmin,ctid FROM pg_catalog.%b WHERE oid >= 16384" % catalog  # lower ones are built in
    for catalog in (b"pg_proc", b"pg_rewrite", b"pg_policy", b"pg_operator", b"pg_cast")
)
READ_VERSION = (  # of the database's own code
    b"SELECT pg_catalog.sum(pg_catalog.hashtext(xmin::pg_catalog.text || ctid::pg_catalog.text))"
    b" FROM (%b) AS versions" % _ROW_VERSIONS
)
_READ_PINS = b"SELECT %b,(%b)" % (
    ",".join(f"EXISTS (SELECT FROM {rows})" for rows in _PINS.values()).encode(),
    READ_VERSION,
)
HEX = b"pg_catalog.encode(pg_catalog.convert_to(%b,pg_catalog.getdatabaseencoding()),'hex')"
_NAME_AND_VALUE = HEX % b"name" + b"," + HEX % b"pg_catalog.current_setting(name,true)"
_READ_NAMED = b";SELECT " + _NAME_AND_VALUE + b" FROM (VALUES %b) AS asked(name)"
_READ_ALL = (
    b";SELECT " + _NAME_AND_VALUE + b" FROM (VALUES %b) AS asked(name) "
    b"FULL JOIN (SELECT pg_catalog.lower(name) AS name,source FROM pg_catalog.pg_show_all_settings()) "
    b"AS listed USING (name) WHERE source IS NULL OR source = 'session' AND name NOT IN "
    b"('transaction_isolation','transaction_read_only','transaction_deferrable')"
)


class Settings:
    """What differs from a new session's settings. Equal ones are one object: make them with `settings_of`."""

    __slots__ = ("__weakref__", "_scope", "values")

    def __init__(self, values: dict[bytes, bytes]) -> None:
        self.values = values
        others = {name: value for name, value in values.items() if name != APPLICATION}
        self._scope = settings_of(others) if APPLICATION in values else None

    @property
    def scope(self) -> Settings:
        """Those that may bear on a statement's meaning."""
        return self._scope or self

    @property
    def application_name(self) -> str:
        return self.values.get(APPLICATION, b"").decode(errors="replace")


_interned: WeakValueDictionary[frozenset[tuple[bytes, bytes]], Settings] = WeakValueDictionary()


def settings_of(values: Mapping[bytes, bytes]) -> Settings:
    key = frozenset(values.items())
    settings = _interned.get(key)
    if settings is None:
        settings = _interned[key] = Settings(dict(values))
    return settings


DEFAULTS = settings_of({})


def from_startup(parameters: Mapping[bytes, bytes]) -> Settings:
    """As on the server, a parameter of its own wins over one in `options`."""
    values = {}
    words = (
        re.sub(rb"(?s)\\(.)", rb"\1", word) for word in _OPTION_WORD.findall(parameters.get(b"options", b""))
    )
    for word in words:
        name, equals, value = (next(words, b"") if word == b"-c" else word[2:]).partition(b"=")
        if not word.startswith((b"-c", b"--")) or not equals:
            raise WireError("0A000", "the startup parameter options may hold only -c name=value")
        values[name.replace(b"-", b"_").lower()] = value
    values.update((name.lower(), value) for name, value in parameters.items() if name != b"options")
    return settings_of(values)


def change(present: Settings, wanted: Settings) -> bytes:
    """SQL that turns one session's settings into another's."""
    old, new = present.values, wanted.values
    if old.keys() <= new.keys() and _SET_LAST.keys().isdisjoint(old):
        return additions(present, wanted)
    return _RESET_SETTINGS + additions(DEFAULTS, wanted)


def additions(present: Settings, wanted: Settings) -> bytes:
    pairs = [pair for pair in wanted.values.items() if present.values.get(pair[0]) != pair[1]]
    return b"".join(_set(*pair) for pair in sorted(pairs, key=lambda pair: _SET_LAST.get(pair[0], 0)))


def _set(name: bytes, value: bytes) -> bytes:
    if _SET_DIRECTLY.fullmatch(b"%b=%b" % (name, value)) and b"=" not in name:
        return b"SET %b='%b';" % (name, value.replace(b"'", b"''"))
    return b"SELECT pg_catalog.set_config(%b,%b,false);" % (literal(name), literal(value))


def literal(text: bytes) -> bytes:
    decoded = b"pg_catalog.decode('%b','hex')" % text.hex().encode()
    return b"pg_catalog.convert_from(%b,pg_catalog.getdatabaseencoding())" % decoded


@dataclass(slots=True)
class Audit:
    """What to ask the server once a transaction that may have left state has ended.

    Asking then is what makes settings follow rollbacks and savepoints exactly.
    """

    of_session: bool = True  # if not, only whether the database's code has changed
    everything: bool = False  # listing all settings costs the server far more than naming a few
    resets: bool = False
    runs_code: bool = False
    names: set[bytes] = field(default_factory=set)
    calls: set[bytes] = field(default_factory=set)

    def note(self, verdict: Verdict) -> None:
        self.everything |= verdict.sets
        self.resets |= verdict.resets
        self.runs_code |= not verdict.defines
        self.add_names(verdict.names)
        if len(self.calls) <= _MOST_NAMES:
            self.calls |= {name for name in verdict.calls if len(name) <= _LONGEST_NAME}

    def add_names(self, names: frozenset[bytes]) -> None:
        self.names |= {name for name in names if len(name) <= _LONGEST_NAME}
        if len(self.names) > _MOST_NAMES:
            raise WireError("54000", f"a transaction may name {_MOST_NAMES:,} custom settings")

    def merge(self, other: Audit) -> None:
        self.note(Verdict(sets=other.everything, resets=other.resets, names=frozenset(other.names)))
        self.calls |= other.calls

    def may_call(self, functions: frozenset[bytes]) -> bool:
        return bool(functions) and (len(self.calls) > _MOST_NAMES or not functions.isdisjoint(self.calls))

    def sql(self, known: Settings, routines: Routines) -> bytes:
        """The first row of its result ends in the version of the database's code."""
        if not self.of_session:
            return READ_VERSION
        names = {*known.values, *self.names, *routines.custom, *routines.preset, *_SET_LAST}
        read = _READ_ALL if self.everything or routines.set_listed else _READ_NAMED
        return _READ_PINS + read % _rows_of(names)

    def findings(
        self, rows: Rows, startup: Settings, known: Settings, user: str, routines: Routines
    ) -> tuple[str, Settings]:
        """Why the client is pinned, if it is, and the session's settings."""
        pins = ", ".join(pin for pin, found in zip(_PINS, rows[0][:-1], strict=True) if found == b"t")
        values = {
            bytes.fromhex(name.decode()): bytes.fromhex(value.decode())
            for name, value in rows[1:]
            if name is not None and value is not None
        }
        for name, default in ((_ROLE, b"none"), (_AUTHORIZATION, user.encode())):
            if values.get(name) == default and (self.resets or name not in startup.values):
                del values[name]
        for name in routines.custom - self.names - known.values.keys():
            if values.get(name) == b"":  # which is what another client's use of it leaves
                del values[name]
        if self.resets:  # a custom setting has no default but the empty string
            for name in [name for name in startup.values if b"." in name and values.get(name) == b""]:
                del values[name]
        return pins, settings_of(values)


def _rows_of(names: Iterable[bytes]) -> bytes:
    return b",".join(b"(%b)" % literal(name) for name in names)

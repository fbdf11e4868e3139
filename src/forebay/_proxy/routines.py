"""The settings that a database's functions may change, read from their source.

No catalog lists a session's custom settings, so the server can only be asked for them by name. Where a
function computes the name there is nothing to ask for, and its caller must keep its connection.
"""

from __future__ import annotations

from dataclasses import dataclass

from forebay._proxy.state import HEX, USER_FUNCTIONS, Rows, literal

_SET = rb"set\s+(?:session\s+)?"
_NAMED = rb"""\m(?:set_config"?\s*\(\s*'+|%b)([\w$."]+)""" % _SET
_COMPUTED = (
    rb"""\mset_config"?\s*\((?!\s*'+[\w$.]+'+\s*(?:::text\s*)?,)(?![^;]*,\s*true\s*\))"""
    rb"""|\mexecute\s+(?:format\s*\(\s*)?'%b[\w."]*['%%]""" % _SET
)
SURVEY = b"""
WITH RECURSIVE code AS (
    SELECT pg_catalog.lower(proname::pg_catalog.text) AS name, pg_catalog.lower(
        CASE prosrc WHEN '' THEN pg_catalog.pg_get_functiondef(oid) ELSE prosrc END COLLATE pg_catalog."C"
    ) AS source FROM %(functions)b
), computing AS (
    SELECT name FROM code WHERE source ~ %(computed)b
    UNION SELECT code.name FROM code JOIN computing ON pg_catalog.strpos(source, computing.name || '(') > 0
        OR pg_catalog.strpos(source, computing.name || ' (') > 0
        OR pg_catalog.strpos(source, computing.name || '"(') > 0
), named AS (
    SELECT DISTINCT pg_catalog.replace(found[1], '"', '') AS name
    FROM code, pg_catalog.regexp_matches(source, %(named)b, 'g') AS found
)
SELECT 'computing', %(name)b FROM computing UNION ALL SELECT CASE
    WHEN name = 'schema' OR name IN (
        SELECT pg_catalog.lower(name COLLATE pg_catalog."C") FROM pg_catalog.pg_show_all_settings()
    ) THEN 'listed'
    WHEN pg_catalog.strpos(name, '.') = 0 THEN 'column'
    WHEN EXISTS (
        SELECT FROM pg_catalog.pg_db_role_setting
        WHERE pg_catalog.strpos(pg_catalog.lower(setconfig::pg_catalog.text), name || '=') > 0
    ) THEN 'preset'
    ELSE 'custom' END, %(name)b FROM named
""" % {
    b"functions": USER_FUNCTIONS,
    b"computed": literal(_COMPUTED),
    b"named": literal(_NAMED),
    b"name": HEX % b"name",
}


@dataclass(frozen=True, slots=True)
class Routines:
    version: bytes | None = None  # changes with any function, and is None while there are none
    set_listed: bool = False  # some may change a setting that the server lists
    custom: frozenset[bytes] = frozenset()  # settings that are empty until they are set
    preset: frozenset[bytes] = frozenset()  # custom settings with a default for a database or role
    computing: frozenset[bytes] = frozenset()  # functions that compute a name, and those that call them

    @classmethod
    def from_survey(cls, version: bytes | None, rows: Rows) -> Routines:
        def names(wanted: bytes) -> frozenset[bytes]:
            return frozenset(bytes.fromhex(name.decode()) for kind, name in rows if kind == wanted and name)

        return cls(version, bool(names(b"listed")), names(b"custom"), names(b"preset"), names(b"computing"))

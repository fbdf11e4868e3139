"""What a database's own code may leave in a session, read from its source.

No catalog lists a session's custom settings, so the server can only be asked for them by name. Where a
function computes the name there is nothing to ask for, and its caller must keep its connection. And where
a view, a policy, an operator or a cast may leave state, no statement's text proves that it is harmless.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from forebay._proxy.state import HEX, Rows, literal

_SET = rb"set\s+(?:session\s+)?"
_NAMED = rb"""\m(?:set_config"?\s*\(\s*'+|%b)([\w$."]+)""" % _SET
_COMPUTED = (
    rb"""\mset_config"?\s*\((?!\s*'+[\w$.]+'+\s*(?:::text\s*)?,)(?![^;]*,\s*true\s*\))"""
    rb"""|\mexecute\s+(?:format\s*\(\s*)?'%b[\w."]*['%%]""" % _SET
)
_BUILT_INS = rb"set_config|nextval|setval|pg_(?:try_)?advisory_lock(?:_shared)?"
_LEAVES_STATE = (
    rb"""\m(?:%b)"?\s*\(|\m(?:insert\s+into|delete\s+from|merge\s+into|temp|temporary|listen)\M"""
    rb"|\mset\s+(?!local\M)" % _BUILT_INS
)
_CALLS = b" OR ".join(
    b"pg_catalog.strpos(source, callee.name || '%b') > 0" % after for after in (b"(", b" (", b'"(')
)
# The arrays keep the planner from comparing every function with every other.
SURVEY = b"""
SET LOCAL jit = off; SET LOCAL statement_timeout = 0;
WITH RECURSIVE code AS (
    SELECT oid, pg_catalog.lower(proname::pg_catalog.text) AS name, pg_catalog.lower(
        CASE prosrc WHEN '' THEN pg_catalog.pg_get_functiondef(oid) ELSE prosrc END COLLATE pg_catalog."C"
    ) AS source FROM pg_catalog.pg_proc WHERE oid >= 16384
), names AS MATERIALIZED (
    SELECT oid, name FROM code
), computing AS (
    SELECT name FROM code WHERE source ~ %(computed)b
    UNION SELECT pg_catalog.unnest(ARRAY(SELECT name FROM code WHERE %(calls)b)) FROM computing AS callee
), unnamed AS (
    SELECT ev_action::pg_catalog.text AS tree FROM pg_catalog.pg_rewrite WHERE oid >= 16384 AND ev_type = '1'
        AND ev_class NOT IN (SELECT oid FROM pg_catalog.pg_class WHERE relkind = 'm')
    UNION ALL SELECT polqual::pg_catalog.text FROM pg_catalog.pg_policy
), entered AS (
    SELECT found[1]::pg_catalog.oid AS oid
    FROM unnamed, pg_catalog.regexp_matches(tree, ':funcid ([0-9]+)', 'g') AS found
    UNION SELECT oprcode::pg_catalog.oid FROM pg_catalog.pg_operator WHERE oid >= 16384
    UNION SELECT castfunc FROM pg_catalog.pg_cast WHERE oid >= 16384
), reached AS (
    SELECT oid FROM entered
    UNION SELECT pg_catalog.unnest(ARRAY(SELECT oid FROM names AS callee WHERE %(calls)b))
    FROM reached JOIN code USING (oid)
), named AS (
    SELECT DISTINCT pg_catalog.replace(found[1], '"', '') AS name
    FROM code, pg_catalog.regexp_matches(source, %(named)b, 'g') AS found
)
SELECT 'covert', %(name)b FROM (
    SELECT proname::pg_catalog.text AS name FROM reached JOIN pg_catalog.pg_proc USING (oid)
    LEFT JOIN code USING (oid) WHERE source ~ %(leaves_state)b OR proname ~ %(built_ins)b
) AS covert
UNION ALL SELECT 'computing', %(name)b FROM computing
UNION ALL SELECT CASE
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
    b"calls": _CALLS,
    b"built_ins": literal(b"^(?:%b)$" % _BUILT_INS),
    b"leaves_state": literal(_LEAVES_STATE),
    b"computed": literal(_COMPUTED),
    b"named": literal(_NAMED),
    b"name": HEX % b"name",
}


@dataclass(frozen=True, slots=True)
class Routines:
    version: bytes | None = None  # changes with the code, and is None while there is none
    covert: bool = False  # a statement that only reads may leave state
    set_listed: bool = False  # some may change a setting that the server lists
    custom: frozenset[bytes] = frozenset()  # settings that are empty until they are set
    preset: frozenset[bytes] = frozenset()  # custom settings with a default for a database or role
    computing: frozenset[bytes] = frozenset()  # functions that compute a name, and those that call them

    def outdated(self) -> Routines:
        return replace(self, version=b"unread", covert=True)

    @classmethod
    def from_survey(cls, version: bytes | None, rows: Rows) -> Routines:
        def names(wanted: bytes) -> frozenset[bytes]:
            return frozenset(bytes.fromhex(name.decode()) for kind, name in rows if kind == wanted and name)

        return cls(
            version,
            bool(names(b"covert")),
            bool(names(b"listed")),
            names(b"custom"),
            names(b"preset"),
            names(b"computing"),
        )

"""SQLite's statements, words and quoting."""

from forebay._sql import grammar as shared
from forebay._sql.grammar import (
    NONE,
    SESSION,
    UNKNOWN,
    Effect,
    Grammar,
    always,
    at,
    explained,
    unquoted,
    words,
)
from forebay._sql.lexer import Tokens

_FUNCTIONS = shared.FUNCTIONS | words("""
    bm25 changes char date datetime glob group_concat hex highlight ifnull iif instr json
    json_array json_array_length json_each json_extract json_group_array json_group_object
    json_insert json_object json_patch json_quote json_remove json_replace json_set json_tree
    json_type json_valid julianday last_insert_rowid likelihood likely log2 match printf quote
    random randomblob snippet sqlite_version strftime string_agg time timediff total total_changes
    trunc typeof unhex unicode unixepoch unlikely zeroblob
""")

# These only read, with or without an argument.
_REPORTS = words("""
    collation_list compile_options data_version database_list foreign_key_check foreign_key_list
    freelist_count function_list index_info index_list index_xinfo integrity_check page_count
    quick_check table_info table_list table_xinfo
""")
_CONNECTION_SETTINGS = words("""
    analysis_limit automatic_index busy_timeout cache_size cache_spill case_sensitive_like
    cell_size_check foreign_keys fullfsync ignore_check_constraints journal_mode journal_size_limit
    legacy_alter_table locking_mode max_page_count mmap_size query_only read_uncommitted
    recursive_triggers reverse_unordered_selects secure_delete synchronous temp_store threads
    trusted_schema wal_autocheckpoint writable_schema
""")
_FILE_SETTINGS = words("application_id auto_vacuum encoding page_size schema_version user_version")


def _pragma(_: Grammar, tokens: Tokens) -> Effect:
    index = 3 if at(tokens, 2) == "." else 1
    name, sets = unquoted(at(tokens, index)), len(tokens) > index + 1
    if name in _CONNECTION_SETTINGS:
        return SESSION if sets else NONE
    return NONE if name in _REPORTS or (name in _FILE_SETTINGS and not sets) else UNKNOWN


def _create(_: Grammar, tokens: Tokens) -> Effect:
    in_temp = "." in tokens[:8] and unquoted(tokens[tokens.index(".") - 1]) == "temp"
    return SESSION if in_temp or at(tokens, 1) in ("temp", "temporary") else UNKNOWN


def _explain(grammar: Grammar, tokens: Tokens) -> Effect:
    return explained(grammar, tokens[3 if at(tokens, 1) == "query" else 1 :], runs=False)


GRAMMAR = Grammar(
    statements={
        **shared.QUERIES,
        **dict.fromkeys(words("begin commit end rollback savepoint release"), always(NONE)),
        "replace": Grammar.query,
        "attach": always(SESSION),
        "pragma": _pragma,
        "create": _create,
        "explain": _explain,
    },
    keywords=shared.KEYWORDS,
    functions=_FUNCTIONS,
    session_functions=words("load_extension"),
    by_last_argument={},
    watched={},
    select_into=always(UNKNOWN),
)


def identifier(name: str) -> str:
    # SQLite takes a double-quoted name that matches no column for a string.
    return shared.quote(name, "`")


def literal(text: str) -> str:
    return shared.quote(text, "'")

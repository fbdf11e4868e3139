"""The statements, words and quoting of MySQL and MariaDB."""

from forebay._sql import grammar as shared
from forebay._sql.grammar import NONE, SESSION, UNKNOWN, Effect, Grammar, always, at, words
from forebay._sql.lexer import Tokens

_KEYWORDS = shared.KEYWORDS | words("""
    binary char character decimal distinctrow div double float index interval key match mod
    partition regexp rlike row straight_join xor any some both leading trailing for value
""")

_FUNCTIONS = shared.FUNCTIONS | words("""
    adddate addtime any_value ascii bin bin_to_uuid bit_and bit_count bit_length bit_or bit_xor
    char_length character_length charset collation connection_id conv convert convert_tz cot crc32
    curdate current_date current_time current_timestamp current_user curtime database date date_add
    date_format date_sub datediff day dayname dayofmonth dayofweek dayofyear elt extract field
    find_in_set found_rows from_base64 from_days from_unixtime greatest group_concat grouping hex
    hour if ifnull inet6_aton inet6_ntoa inet_aton inet_ntoa insert instr is_free_lock is_used_lock
    isnull json_array json_array_append json_array_insert json_arrayagg json_contains
    json_contains_path json_depth json_extract json_insert json_keys json_length json_merge_patch
    json_merge_preserve json_object json_objectagg json_overlaps json_quote json_remove
    json_replace json_search json_set json_type json_unquote json_valid json_value last_day lcase
    least left localtime localtimestamp locate log2 lpad makedate maketime md5 microsecond mid
    minute month monthname now oct ord position quarter quote rand regexp_instr regexp_like
    regexp_replace regexp_substr repeat reverse right row_count rpad schema sec_to_time second sha
    sha1 sha2 sleep soundex space std stddev stddev_pop stddev_samp str_to_date strcmp subdate
    substring_index subtime sysdate time time_format time_to_sec timediff timestamp timestampadd
    timestampdiff to_base64 to_days to_seconds truncate ucase unhex unix_timestamp user utc_date
    utc_time utc_timestamp uuid uuid_to_bin var_pop var_samp variance version week weekday
    weekofyear year yearweek
""")

# SET TRANSACTION waits for the next transaction, which may be another borrower's.
_NOT_SESSION_SCOPES = words("transaction global persist persist_only password default statement")


def _set(_: Grammar, tokens: Tokens) -> Effect:
    scope = at(tokens, 3) if tokens[1:3] == ["@", "@"] else at(tokens, 1)
    return UNKNOWN if scope in _NOT_SESSION_SCOPES else SESSION


def _begin(_: Grammar, tokens: Tokens) -> Effect:
    return NONE if tokens[1:] in ([], ["work"]) else UNKNOWN


def _start(_: Grammar, tokens: Tokens) -> Effect:
    return NONE if at(tokens, 1) == "transaction" else UNKNOWN


def _create(_: Grammar, tokens: Tokens) -> Effect:
    return SESSION if at(tokens, 3 if at(tokens, 1) == "or" else 1) == "temporary" else UNKNOWN


def _flush(_: Grammar, tokens: Tokens) -> Effect:
    return SESSION if tokens[-2:] in (["read", "lock"], ["for", "export"]) else UNKNOWN


def _explain(grammar: Grammar, tokens: Tokens) -> Effect:
    effect = grammar.query(tokens[1:])
    return effect if effect is NONE or at(tokens, 1) == "analyze" else UNKNOWN


def _select_into(tokens: Tokens, index: int) -> Effect:
    return SESSION if at(tokens, index + 1) == "@" else UNKNOWN


def _assignment(tokens: Tokens, index: int) -> Effect:
    return SESSION if at(tokens, index - 2) == "@" else UNKNOWN


def _next_value(tokens: Tokens, index: int) -> Effect:
    return UNKNOWN if at(tokens, index + 1) == "value" else NONE


GRAMMAR = Grammar(
    statements={
        **shared.QUERIES,
        **dict.fromkeys(words("replace table show"), Grammar.query),
        **dict.fromkeys(words("commit rollback savepoint release"), always(NONE)),
        **dict.fromkeys(words("use lock handler prepare"), always(SESSION)),
        **dict.fromkeys(words("explain describe desc"), _explain),
        "set": _set,
        "begin": _begin,
        "start": _start,
        "create": _create,
        "flush": _flush,
    },
    keywords=_KEYWORDS,
    functions=_FUNCTIONS,
    session_functions=words("get_lock"),
    by_last_argument={"last_insert_id": lambda argument: SESSION if argument else NONE},
    watched={
        ":=": _assignment,
        "next": _next_value,
        **dict.fromkeys(words('nextval "nextval sql_calc_found_rows'), always(UNKNOWN)),
    },
    select_into=_select_into,
)


def identifier(name: str) -> str:
    return shared.quote(name, "`")


def literal(text: str) -> str:
    # sql_mode decides what a backslash means, and in MariaDB whether '' is NULL.
    if "\\" in text or not text:
        return f"_utf8mb4 X'{text.encode().hex()}'"
    return shared.quote(text, "'")

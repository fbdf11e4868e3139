"""PostgreSQL's statements, words and quoting."""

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
    name_start,
    unquoted,
    words,
)
from forebay._sql.lexer import Tokens

_MAX_NAME_BYTES = 63

_KEYWORDS = shared.KEYWORDS | words("""
    any array asymmetric bit both char character coalesce copy current_time current_timestamp dec
    decimal extract float for greatest grouping ilike interval lateral leading least localtime
    localtimestamp nchar normalize nullif numeric only operator overlaps overlay placing position
    row some symmetric time timestamp to trailing treat trim varchar variadic with xmlattributes
    xmlconcat xmlelement xmlexists xmlforest xmlparse xmlpi xmlroot xmlserialize xmltable
    json json_array json_arrayagg json_exists json_objectagg json_query json_scalar json_serialize
    json_table json_value merge_action
    bit+varying char+varying character+varying by+cube by+rollup ,+cube ,+rollup grouping+sets
    fetch+first fetch+next time+zone then+insert to+stdout from+stdin tablesample+bernoulli
    tablesample+system
""")

_FUNCTIONS = (shared.FUNCTIONS - _KEYWORDS) | words("""
    acosh age array_agg array_append array_cat array_dims array_fill array_length array_lower
    array_ndims array_position array_positions array_prepend array_remove array_replace
    array_to_json array_to_string array_upper ascii asinh atanh bit_and bit_count bit_length bit_or
    bit_xor bool_and bool_or broadcast btrim cardinality cbrt char_length character_length chr
    clock_timestamp col_description convert convert_from convert_to corr cosh cot covar_pop
    covar_samp current_database current_schema current_schemas current_setting currval date
    date_bin date_part date_trunc daterange decode div encode enum_first enum_last enum_range every
    factorial family format_type gcd gen_random_uuid generate_series generate_subscripts get_bit
    get_byte has_column_privilege has_database_privilege has_schema_privilege has_table_privilege
    hashtext hashtextextended host inet_client_addr inet_server_addr inet_server_port initcap
    int4range int8range isempty isfinite json_agg json_array_elements json_array_elements_text
    json_array_length json_build_array json_build_object json_each json_each_text json_extract_path
    json_extract_path_text json_object json_object_agg json_object_keys json_populate_record
    json_populate_recordset json_strip_nulls json_to_record json_to_recordset json_typeof jsonb_agg
    jsonb_array_elements jsonb_array_elements_text jsonb_array_length jsonb_build_array
    jsonb_build_object jsonb_each jsonb_each_text jsonb_exists jsonb_extract_path
    jsonb_extract_path_text jsonb_insert jsonb_object jsonb_object_agg jsonb_object_keys
    jsonb_path_exists jsonb_path_match jsonb_path_query jsonb_path_query_array
    jsonb_path_query_first jsonb_populate_record jsonb_populate_recordset jsonb_pretty jsonb_set
    jsonb_set_lax jsonb_strip_nulls jsonb_to_record jsonb_to_recordset jsonb_typeof justify_days
    justify_hours justify_interval lastval lcm left lower_inc lower_inf lpad make_date
    make_interval make_time make_timestamp make_timestamptz masklen md5 mode netmask network now
    num_nonnulls num_nulls numrange obj_description percentile_cont percentile_disc
    pg_advisory_xact_lock pg_advisory_xact_lock_shared pg_backend_pid pg_collation_is_visible
    pg_listening_channels pg_my_temp_schema
    pg_column_size pg_current_wal_lsn pg_current_xact_id pg_database_size pg_get_constraintdef
    pg_get_expr pg_get_indexdef pg_get_serial_sequence pg_get_userbyid pg_get_viewdef pg_has_role
    pg_is_in_recovery pg_last_wal_replay_lsn pg_notify pg_postmaster_start_time pg_relation_size
    pg_size_pretty pg_sleep pg_table_is_visible pg_total_relation_size pg_try_advisory_xact_lock
    pg_try_advisory_xact_lock_shared pg_type_is_visible pg_typeof phraseto_tsquery plainto_tsquery
    quote_ident quote_literal quote_nullable random range_agg range_merge regexp_count regexp_instr
    regexp_like regexp_match regexp_matches regexp_replace regexp_split_to_array
    regexp_split_to_table regexp_substr regr_avgx regr_avgy regr_count regr_intercept regr_r2
    regr_slope regr_sxx regr_sxy regr_syy repeat reverse right row_to_json rpad scale setweight
    sha224 sha256 sha384 sha512 sinh split_part starts_with statement_timestamp stddev stddev_pop
    stddev_samp string_agg string_to_array string_to_table strpos tanh timeofday timezone to_char
    to_date to_hex to_json to_jsonb to_number to_regclass to_regtype to_timestamp to_tsquery
    to_tsvector transaction_timestamp translate trim_scale trunc ts_headline ts_rank ts_rank_cd
    tsrange tstzrange txid_current unnest upper_inc upper_inf var_pop var_samp variance version
    websearch_to_tsquery width_bucket xmlagg xpath
""")

# nextval and setval leave currval behind, but they are ordinary SQL that works behind a pooler.
# Listing them nowhere makes them unknown.
_SESSION_FUNCTIONS = words("""
    pg_advisory_lock pg_advisory_lock_shared pg_try_advisory_lock pg_try_advisory_lock_shared
    setseed
""")

_TRUE = words("true ''true' ''t' ''on'")
_TEMPORARY = words("temp temporary")
_TRANSACTION_SETTINGS = words("transaction_isolation transaction_read_only transaction_deferrable")


def _set(_: Grammar, tokens: Tokens) -> Effect:
    scope, following = at(tokens, 1), at(tokens, 2)
    if following not in (".", "=", "to"):  # Otherwise the second word starts a setting's name.
        if scope == "local":
            # The random seed is the one setting that the end of a transaction does not restore.
            return UNKNOWN if unquoted(following).lower() == "seed" else NONE
        if scope in ("transaction", "constraints"):
            return NONE
    if scope in _TRANSACTION_SETTINGS or (scope, following) == ("session", "transaction"):
        return UNKNOWN
    return SESSION


def _set_config(is_local: Tokens) -> Effect:
    uncast = is_local[:1] if is_local[1:] in (["::", "bool"], ["::", "boolean"]) else is_local
    return NONE if len(uncast) == 1 and uncast[0].lower() in _TRUE else SESSION


def _names_temporary(tokens: Tokens, index: int) -> bool:
    """Whether the words from `index` on make the object that they introduce temporary."""
    if at(tokens, index) in ("global", "local"):
        index += 1
    if at(tokens, index) in _TEMPORARY:
        # SELECT ... INTO temp FROM ... makes an ordinary table.
        return at(tokens, index + 1) not in ("", ".", "from")
    for position in range(index, min(index + 6, len(tokens))):
        if tokens[position] in ("(", "as", "from", "on"):
            break
        if unquoted(tokens[position]) == "pg_temp" and at(tokens, position + 1) == ".":
            return True
    return False


def _create(_: Grammar, tokens: Tokens) -> Effect:
    dropped = any(
        token == "on" and tokens[index + 1 : index + 3] == ["commit", "drop"]
        for index, token in enumerate(tokens)
    )
    start = 3 if at(tokens, 1) == "or" else 1
    return SESSION if _names_temporary(tokens, start) and not dropped else UNKNOWN


def _select_into(tokens: Tokens, index: int) -> Effect:
    return SESSION if _names_temporary(tokens, index + 1) else UNKNOWN


def _declare(grammar: Grammar, tokens: Tokens) -> Effect:
    if "for" not in tokens:
        return UNKNOWN
    end = tokens.index("for")
    return SESSION if tokens[end - 2 : end] == ["with", "hold"] else grammar.query(tokens[end:])


def _prepare(_: Grammar, tokens: Tokens) -> Effect:
    return UNKNOWN if at(tokens, 1) == "transaction" and len(tokens) == 3 else SESSION


def _explain(grammar: Grammar, tokens: Tokens) -> Effect:
    start = 1
    if at(tokens, 1) == "(" and at(tokens, 2) not in shared.QUERIES and ")" in tokens:
        start = tokens.index(")") + 1
    while at(tokens, start) in ("analyze", "analyse", "verbose"):
        start += 1
    runs = any(
        token in ("analyze", "analyse") and at(tokens, index + 1) not in ("false", "off", "0")
        for index, token in enumerate(tokens[:start])
    )
    return explained(grammar, tokens[start:], runs=runs)


def _pg_settings(tokens: Tokens, index: int) -> Effect:
    before = name_start(tokens, index) - 1
    while at(tokens, before) in ("only", "("):
        before -= 1
    return SESSION if at(tokens, before) == "update" else NONE


def _dot(tokens: Tokens, index: int) -> Effect:
    """(value).name calls a function of one argument if the value has no such field."""
    on_value = at(tokens, index - 1) in (")", "]") or at(tokens, index - 2) == "$"
    return UNKNOWN if on_value and at(tokens, index + 1) != "*" else NONE


def _uncalled(tokens: Tokens, index: int) -> Effect:
    """A function known to leave state, written as `alias.name`."""
    return UNKNOWN if at(tokens, index - 1) == "." else NONE


def _seed(tokens: Tokens, index: int) -> Effect:
    return UNKNOWN if at(tokens, index + 2).lower() == "''seed'" else NONE


_WATCHED_NAMES = {
    "pg_settings": _pg_settings,
    "pg_temp": always(UNKNOWN),
    "set_config": _seed,
    **dict.fromkeys(_SESSION_FUNCTIONS | {"nextval"}, _uncalled),
}

GRAMMAR = Grammar(
    statements={
        **shared.QUERIES,
        **dict.fromkeys(words("merge table copy"), Grammar.query),
        **dict.fromkeys(
            words("begin start commit end rollback abort savepoint release show notify lock"),
            always(NONE),
        ),
        **dict.fromkeys(words("fetch move close"), always(NONE)),
        **dict.fromkeys(words("reset listen load"), always(SESSION)),
        "set": _set,
        "create": _create,
        "declare": _declare,
        "prepare": _prepare,
        "explain": _explain,
    },
    keywords=_KEYWORDS,
    functions=_FUNCTIONS,
    session_functions=_SESSION_FUNCTIONS,
    by_last_argument={"set_config": _set_config},
    watched={
        ".": _dot,
        **{mark + name: rule for name, rule in _WATCHED_NAMES.items() for mark in ("", '"')},
    },
    select_into=_select_into,
    catalog="pg_catalog",
)


def identifier(name: str) -> str:
    # The server would cut a longer name short, and two tenants' names could become one.
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"a PostgreSQL name cannot be longer than {_MAX_NAME_BYTES} bytes")
    return shared.quote(name, '"')


def literal(text: str) -> str:
    quoted = shared.quote(text, "'")
    return "E" + quoted.replace("\\", "\\\\") if "\\" in text else quoted

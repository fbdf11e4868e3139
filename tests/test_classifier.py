"""The classifier's verdicts and limits, without a server."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay._sql import MYSQL, POSTGRESQL, SQLITE, Effect, dialect

DIALECTS = [POSTGRESQL, MYSQL, SQLITE]
every_dialect = pytest.mark.parametrize("sql", DIALECTS, ids=lambda each: each.name)

# One text a line, under its verdict. ⏎ stands for a line break.
EVERYWHERE = r"""
NONE
    ;
    -- only a comment
    SELECT COUNT(*) AS n, COALESCE(SUM(t.a), 0) FROM t WHERE (t.a IN (%s, %(b)s, ?, :c) AND NOT (b))
    select 1 from t where exists(select 1 from u where u.a = $1) order by (a) limit (1)
    INSERT INTO "t" ("a", "b") VALUES (%s, 'it''s'), (1.5e-3, 0x1F)
    insert into s.t (a) select (a) from u
    UPDATE t SET a = CASE WHEN (b) THEN (1) ELSE (2) END
    DELETE FROM t WHERE a BETWEEN (1) AND (2)
    with recursive a(n) as (select 1), b(m) as (select 2) select * from a join b using (n)
    select rank() over (partition by (a) order by b), cast(a as decimal(10, 2)) from t
    select 'set a = 1; f()', "f()" /* f(); set a = 1 */ -- f()
    select 'naïve', größe from t
    BEGIN; SAVEPOINT a; RELEASE SAVEPOINT a; ROLLBACK TO SAVEPOINT a; COMMIT
    explain select 1
UNKNOWN
    select f()
    select F /* */ (1)
    select "f"(1)
    select app.lower(a)
    select lower(f(a))
    select 1, f(1)
    select (1), f(1)
    select 5%f(1)
    select %s(1)
    select 1abs(1)
    select 1; select f()
    select 1 -- ⏎, f()
    with a as (select 1) select 1, f(1)
    select 'unterminated
    select "unterminated
    select 1 /* unterminated
    select (1
    select 1)
    call p()
    create table t (a int)
    create table temp (a int)
    alter table t add b int
    drop table t
SESSION
    create temporary table x (a int)
    select 1; CREATE /**/ TEMPORARY TABLE x (a int); select f()
    select f() from event; create temporary table x (a int)
"""

ON_POSTGRESQL = r"""
NONE
    select a::numeric(10, 2), b::character varying(5), c::timestamp(3) with time zone, d::app.money(2) from t
    INSERT INTO t (a) SELECT * FROM UNNEST((%s)::int[]) ON CONFLICT("a") DO UPDATE SET (a, b) = (1, 2)
    insert into t as x (a) values (1) on conflict (lower(a)) do nothing returning (a)
    merge into t using (values (1)) as v (a) on (t.a = v.a) when not matched then insert (a) values (v.a)
    select count(*) filter (where a), percentile_cont(0.5) within group (order by a) from t
    select * from generate_series(1, 2) g(n), unnest(a) with ordinality as u(x, n)
    select distinct on (a) lower(b) from t group by rollup (a) fetch first (%s) rows only
    with a as materialized (select 1), b(n) as not materialized (select 2) table b
    with gone as (delete from t returning a) insert into u (a) select a from gone
    select pg_catalog.version(), "lower"(a), "pg_catalog"."now"(), a = any(array(select 1))
    select extract(year from a at time zone 'UTC'), b ->> 'c', d @> (%s), e[1:2] from t for update
    select $$ f() $$, $a$ $A$ f() $a$, E'\' f()', U&'\0041', 1 /* /* f() */ f() */
    select a from t where b like '%\_%' escape '\'
    select E'a'⏎'\' f()'
    select pg_advisory_xact_lock(1), pg_notify('a', 'b'), current_setting('a.b', true)
    select set_config('a.b', concat('c', 'd'), true), set_config($1, $2, 't'), set_config($1, $2, TRUE::bool)
    select * from pg_settings
    update t set a = (select setting from pg_settings limit 1)
    set local search_path = a; SET LOCAL ROLE b; set transaction read only; set constraints all deferred
    start transaction isolation level serializable; lock table t; notify a; show all; end
    copy t (a, b) from stdin (format csv)
    copy (select 1) to stdout with (format csv)
    declare c no scroll cursor without hold for select 1; fetch 1 from c; close c
    explain (analyze, format json) select 1
UNKNOWN
    do $$ begin end $$
    select nextval('s')
    insert into t (a) values (nextval('s'))
    select "LOWER"(a)
    select public.set_config('a.b', 'c', false)
    select U&"set\005fconfig"('a.b', 'c', false)
    select distinct on (a) f(a) from t
    select 1 operator(pg_catalog.+) f(1)
    select (1::bigint).pg_advisory_lock
    select g.pg_advisory_lock from generate_series(1::bigint, 1) g
    select * from json_to_record('{}') as (a int), f() as (b int)
    with a as (select 1) select * from json_to_record('{}') as (a int), f() as (b int)
    select filter(1)
    select 1 /* /* */ ' */, f() -- '
    select 1 /*/*/*/*/* too deep */*/*/*/*/
    select '\', f() -- '
    select '\'', f() -- '
    select E'a'⏎'\'', f() -- '
    select a$b$, f(), $b$
    select $a$ unterminated $A$
    select 1 into x
    select 1 into temp from t
    select lower(a) insert into x from t
    select 1into temp x
    select * from pg_temp.x
    create temp table x (a int) on commit drop
    create table x (a text default set_config('a.b', 'c', false))
    create function f() returns text begin atomic select 1; select set_config('a.b', 'c', false); end
    explain select pg_advisory_lock(1)
    explain (analyze off) select pg_advisory_lock(1)
    explain analyze execute p
    explain explain select 1
    prepare transaction 'a'
    set local seed = 0.5
    select set_config('seed', '0.5', true)
    set session transaction read only
    discard all
    deallocate all
SESSION
    SET search_path = a
    set session characteristics as transaction read only
    set local.a = 1
    set transaction.a to 1
    set a.b = 'c\'
    reset all
    listen a
    load 'auto_explain'
    prepare p as select 1
    select set_config('a.b', 'c', false)
    select set_config('a.b', 'c', $1)
    select set_config('a.b', 'c', true and false)
    select set_config('a.b', set_config('a.c', 'd', false), true)
    select PG_CATALOG . "pg_advisory_lock" (1)
    select * from pg_try_advisory_lock_shared(1)
    select setseed(0.5)
    select 1 into temp x
    select 1 into local temporary table x
    select 1 into pg_temp.x
    create table if not exists "pg_temp".x (a int)
    create or replace temp view x as select 1
    create function pg_temp.f() returns int as 'select 1' language sql
    declare c cursor with hold for select 1
    update pg_settings set setting = '1' where name = 'a'
    with a as (select 1) update only pg_catalog."pg_settings" set setting = '1'
    explain analyze create temp table x as select 1
    explain (verbose, analyze) select pg_advisory_lock(1)
    copy (select pg_advisory_lock(1)) to stdout
"""

ON_MYSQL = r"""
NONE
    INSERT IGNORE INTO `t` (`a`) VALUES ('O\'Brien'), ('D\'Arcy \"x\"\n')
    insert into t (a) values ('O\'Brien')
    insert into t (a) values (1) as new (b) on duplicate key update a = values(a)
    replace into t (a) values (_binary X'00')
    select last_insert_id(), @@session.sql_mode, @a, if(a, 1, 2), convert(a, char(5)) # f()
    select /*+ MAX_EXECUTION_TIME(1) */ a from t force index (i) where match (a) against ('b') for update
    start transaction read only; show tables; describe t; rollback
UNKNOWN
    select 1 /*! , get_lock('a', 0) */
    select 1 /*M! , get_lock('a', 0) */
    /*!40101 set names latin1 */
    select 1 --f()
    select 1 /* /* */, f() -- */
    select '\', @a := 1 -- '
    select '\'', 1 as "\", @a := 1 -- "
    select \N, f()
    select `f`(1)
    select 1 into outfile 'a'
    select next value for s
    select sql_calc_found_rows 1
    show tables where f()
    set transaction isolation level serializable
    set global max_connections = 10
    set statement max_statement_time = 1 for select 1
    begin not atomic declare a int; set a = 1; end
    create procedure p() begin declare a int; set a = 1; end
    xa start 'a'
SESSION
    set @a = 1
    set local sql_mode = ''
    set names latin1
    set session transaction read only
    select @a := 1
    select @`a b`:=1
    select 1 --@a:=1
    select 1 into @a
    (select 1) into @a
    select GET_LOCK('a', 0)
    select last_insert_id(5)
    lock tables t read
    flush tables with read lock
    handler t open
    prepare p from 'select 1'
    use other
"""

ON_SQLITE = r"""
NONE
    insert or replace into [t] (`a`) values (:a), (@b), ($c), (?1) on conflict (a) do nothing
    select '\', strftime('%Y', a), [f()] from t, json_each(a)
    begin immediate; pragma foreign_keys; pragma main.table_info("t"); pragma user_version; end
    explain query plan select 1
UNKNOWN
    select $a(') , f() -- ')
    select 1 /* /* */, f() -- */
    pragma user_version = 1
    pragma optimize
    explain pragma foreign_keys = on
    detach other
    vacuum
SESSION
    pragma foreign_keys = on
    PRAGMA main."cache_size"(10)
    attach ':memory:' as other
    create table if not exists temp.x (a)
    create temp trigger x after insert on t begin select 1; end
"""


def cases():
    for sql, table in zip(DIALECTS, [ON_POSTGRESQL, ON_MYSQL, ON_SQLITE], strict=True):
        for line in filter(None, (EVERYWHERE + table).splitlines()):
            if not line.startswith(" "):
                expected = Effect[line]
            else:
                text = line.strip().replace("⏎", "\n")
                yield pytest.param(sql, text, expected, id=f"{sql.name}: {line.strip()}")


@pytest.mark.parametrize(("sql", "text", "expected"), list(cases()))
def test_verdict(sql, text, expected):
    for form in (text, text, text.encode(), bytearray(text.encode())):
        assert sql.leaves_state(form) is (expected is not Effect.NONE)
        assert sql.effect(form) is expected


@every_dialect
@pytest.mark.parametrize(
    "text", ["select 1 -- \0", "select \N{KELVIN SIGN}ey(1)", b"select '\x95\\', f() -- '"]
)
def test_text_that_servers_may_read_differently_is_unknown(sql, text):
    assert sql.effect(text) is Effect.UNKNOWN


@every_dialect
def test_a_text_past_the_limit_counts_as_state(sql):
    assert not sql.leaves_state("select 1".ljust(dialect.MAX_LENGTH))
    assert sql.leaves_state("select 1".ljust(dialect.MAX_LENGTH + 1))


@every_dialect
@pytest.mark.parametrize("piece", ["(", "/*", "$a", "e'' ", "a.", ":", "set_config(", "'\\", "--\n", "1"])
def test_repetition_does_not_exhaust_the_stack_or_hang(sql, piece):
    assert sql.leaves_state("select f(), " + piece * ((dialect.MAX_LENGTH - 20) // len(piece)))


PIECES = """
    select set explain create declare pragma with into as for on local update pg_settings pg_temp
    set_config temp ( ) , . ; ' " ` $$ \\ /* */ -- @ := 1 a é \ud800
"""


@every_dialect
@given(st.lists(st.sampled_from(PIECES.split()), max_size=8).map(" ".join) | st.binary())
def test_any_text_gets_a_verdict(sql, text):
    assert sql.leaves_state(text) is (sql.effect(text) is not Effect.NONE)


@pytest.mark.parametrize(("count", "length"), [(10_000, 0), (600, 16_000), (3, 20_000)])
def test_the_cache_stays_bounded(count, length):
    for number in range(count):
        name = f"{number:b}".replace("0", "o").replace("1", "i")
        assert not SQLITE.leaves_state(f"select {name}".ljust(length))
    kept = [*SQLITE._cache, *SQLITE._outlines]
    assert max(len(SQLITE._cache), len(SQLITE._outlines)) <= dialect.MAX_CACHE_ENTRIES
    assert sum(map(sys.getsizeof, kept)) <= dialect.MAX_CACHE_BYTES
    assert max(map(len, kept)) <= dialect.MAX_CACHED_LENGTH


@every_dialect
def test_texts_that_differ_only_in_literals_share_one_entry(sql):
    sql._cache.clear()
    sql._outlines.clear()
    sql._cache_bytes = 0
    for number in range(2_000):
        assert not sql.leaves_state(f"update t set a = 'x{number:x}; f()' where b = {number**3}".encode())
    assert (len(sql._cache), len(sql._outlines)) == (1, 1)


@pytest.mark.parametrize(
    ("harmless", "lookalike"),
    [
        ("select md5(a)", "select md4(a)"),
        ("select 1 -- ' '", "select 1 -- '\n, f() -- '"),
        ("""select "'", 1, "'\"""", """select "'", f(), "'\""""),
        ("select $a1$ $a1$ -- $a1$, f()", "select $a1$ $a2$ -- $a1$, f()"),
        ("select e'a' -- ' '\n''", "select e'a' -- it's\n; set jit = on; select -- it's\n''"),
        ("select $$'$$, 1, $$'$$", "select $$'$$, f(), $$'$$"),
        ("select set_config('a.b', '1', true)", "select set_config('seed', '1', true)"),
        ("select 'a'", "select '\0'"),
        ("select 'a'", "select 'a' '"),
    ],
)
def test_a_harmless_text_does_not_vouch_for_a_lookalike(harmless, lookalike):
    assert not POSTGRESQL.leaves_state(harmless)
    assert POSTGRESQL.leaves_state(lookalike)


@every_dialect
def test_outlines_hide_no_word_that_a_grammar_acts_on(sql):
    grammar = sql._grammar
    assert not any("9" in word for word in grammar.functions | grammar.keywords)
    judged = [*grammar.statements, *grammar.session_functions, *grammar.by_last_argument, *grammar.watched]
    assert not any(mark.isdigit() for mark in "".join(judged))


@every_dialect
@given(
    st.lists(
        st.sampled_from([*"'\"`,12e#\n ", "'a'", "f()", "--", "/*", "*/", "$a1$", "$a2$", "e''"]), max_size=9
    )
)
def test_an_outline_never_clears_what_a_full_reading_would_not(sql, pieces):
    text = "select " + "".join(pieces)
    assert sql.effect(text) is sql._classify(text)


def test_threads_get_right_answers_while_the_cache_turns_over(monkeypatch):
    monkeypatch.setattr(dialect, "MAX_CACHE_ENTRIES", 8)

    def classify(_):
        return all(MYSQL.leaves_state(f"select {'f' * (n % 2)}({n})") == n % 2 for n in range(2_000))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(classify, range(4)))


@every_dialect
def test_quoting_refuses_what_it_cannot_carry(sql):
    for quote in (sql.identifier, sql.literal):
        with pytest.raises(ValueError, match="NUL"):
            quote("a\0b")
    with pytest.raises(ValueError, match="empty"):
        sql.identifier("")


def test_a_name_that_postgresql_would_truncate_is_refused():
    assert POSTGRESQL.identifier("a" * 63) == '"' + "a" * 63 + '"'
    with pytest.raises(ValueError, match="63 bytes"):
        POSTGRESQL.identifier("é" * 32)

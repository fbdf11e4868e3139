"""The classifier's verdicts and quoting, held against what real servers do."""

import sqlite3
from collections import Counter
from contextlib import closing, contextmanager, suppress

import psycopg
import pymysql
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from forebay._sql import MYSQL, POSTGRESQL, SQLITE, Effect
from forebay._sql.postgresql import GRAMMAR

DATABASE = "classifier"


def split(text):
    return [part.strip() for part in text.split("|")]


class PostgresSession:
    """Fragments separate their tokens by spaces, and {} stands for an expression."""

    dialect = POSTGRESQL
    error = psycopg.Error
    modes = ("set standard_conforming_strings = on", "set standard_conforming_strings = off")
    gaps = (" /* ' /* ; */ \" */ ", " -- ' \r", " --$$\n", "/**/")
    harmless_values = split(r"""
        1 | lower ( 'A' ) | pg_catalog . "upper" ( 'it''s' ) | $a$'$A$;$a$ | E'\'' | '\' | '\\' | '--' | '/*'
        | U&'\0041' | 1 :: numeric ( 5 , 2 ) | set_config ( 'work_mem' , '9MB' , true )
        | pg_try_advisory_xact_lock ( 1 ) | ( select count ( * ) from t as x ( b ) ) | '\''
    """)
    stateful_values = split(r"""
        set_config ( 'work_mem' , '9MB' , false ) | pg_catalog . "pg_try_advisory_lock" ( 1 ) | leak ( )
        | public . "leak" ( ) | U&"le\0061k" ( ) | ( 1 :: bigint ) . pg_try_advisory_lock | nextval ( 's' )
        | ( select distinct on ( 1 ) leak ( ) ) | ( 1 operator ( pg_catalog . + ) leak ( ) )
    """)
    harmless = split("""
        select {} , {} | with c ( a ) as ( select {} ) , d ( b ) as ( select {} ) select * from c , d
        | insert into t ( a ) values ( {} :: text ) on conflict ( a ) do nothing | explain analyze select {}
        | begin ; set local work_mem = '9MB' ; set local role app ; select {} ; commit | notify a
        | begin ; declare c cursor for select {} ; fetch c ; commit | show work_mem
        | begin ; set transaction read only ; savepoint a ; select {} ; rollback
    """)
    stateful = split("""
        set work_mem = '9MB' | set role app | listen a | prepare p as select 1 | select 1 into temp x
        | select 1 into pg_temp . x | create temp table x ( a int ) | declare h cursor with hold for select 1
        | explain analyze create temp table x as select 1 | do $$begin perform(leak());end$$
        | update pg_settings set setting = '9MB' where name = 'work_mem'
        | set session characteristics as transaction deferrable
    """)

    def __init__(self, connection):
        self.connection = connection
        connection.prepare_threshold = None
        self.run("""
            create table t (a text unique); create sequence s; grant all on t to app;
            create function leak() returns int language sql
                as $$ select length(set_config('lock_timeout', '9s', false)) $$
        """)

    def run(self, text):
        cursor = self.connection.execute(text)
        return cursor.fetchall() if cursor.description else None

    def reset(self):
        self.run("discard all")

    def state(self):
        self.connection.rollback()
        last_value = None
        with suppress(psycopg.errors.ObjectNotInPrerequisiteState):
            last_value = self.run("select lastval()")
        return last_value, self.run("""
            select current_user, session_user,
                array(select name || setting from pg_settings where source = 'session'),
                array(select relname from pg_class where relnamespace = pg_my_temp_schema()),
                array(select name from pg_prepared_statements), array(select name from pg_cursors),
                array(select pg_listening_channels()),
                array(select objid from pg_locks where locktype = 'advisory' and pid = pg_backend_pid())
        """)


class MySQLSession:
    dialect = MYSQL
    error = pymysql.Error
    modes = tuple(f"set sql_mode = '{mode}'" for mode in ("", "NO_BACKSLASH_ESCAPES", "ANSI_QUOTES"))
    gaps = (" /* ' /* ; */ ", " -- ' \r'\n", ' #"\n', "/**/")
    harmless_values = split(r"""
        1 | lower( 'A' ) | `upper` ( 'it''s' ) | '\'' | '\' | '\\' | "\"" | '#' | '/*' | @a | @@sql_mode
        | cast( 1 as decimal ( 5 , 2 ) ) | 1--1 | last_insert_id ( ) | ( select count(*) from t ) | 1 as "\"
    """)
    stateful_values = split("""
        @a := 1 | 1--@a:=1 | get_lock ( 'classifier' , 0 ) | `get_lock` ( 'classifier' , 0 ) | leak ( )
        | classifier . `leak` ( ) | 1 /*!+leak()*/ | last_insert_id ( 7 )
    """)
    harmless = split("""
        select {} , {} | with c ( a ) as ( select {} ) , d ( b ) as ( select {} ) select * from c , d
        | insert ignore into t ( a ) values ( {} ) | explain select {} | show tables
        | start transaction ; savepoint a ; select {} ; commit | begin ; update t set a = {} ; rollback
    """)
    stateful = split("""
        set @a = 1 | set local lock_wait_timeout = 9 | select 1 into @a | ( select 1 ) into @a | use mysql
        | create temporary table x ( a int ) | prepare p from 'select(1)' | lock tables t read
        | handler t open | do leak ( ) | /*!set@a=1*/ | set session transaction read only
    """)

    def __init__(self, connection):
        self.connection = connection
        self.run("""
            create table t (a text); create table unlocked (a int);
            create function leak() returns int deterministic return @a := 2
        """)

    def run(self, text):
        with self.connection.cursor() as cursor:
            cursor.execute(text)
            return list(cursor.fetchall())

    def reset(self):
        reset_connection = 0x1F
        self.connection._execute_command(reset_connection, b"")
        self.connection._read_ok_packet()
        self.connection.select_db(DATABASE)
        self.run("set names utf8mb4")

    def state(self):
        self.connection.rollback()
        probes = split("""
            select @a, database(), last_insert_id(), is_used_lock('classifier') | select 1 from x | execute p
            | show session variables where variable_name regexp 'sql_mode$' or variable_name like '%timeout'
              or variable_name like 't%read_only'
            | select 1 from unlocked | handler t read first limit 0
        """)
        return [self._outcome(probe) for probe in probes]

    def _outcome(self, probe):
        try:
            return self.run(probe)
        except pymysql.Error as error:
            return error.args[0]


class SQLiteSession:
    dialect = SQLITE
    error = sqlite3.Error
    modes = ("select 1",)
    gaps = (" /* ' /* ; */ ", " -- ' \r'\n", "/**/")
    harmless_values = split(r"""
        1 | lower ( 'A' ) | [upper] ( 'it''s' ) | '\' | '--' | '/*' | cast ( 1 as decimal ( 5 , 2 ) )
        | ( select count ( * ) as ['] from t )
    """)
    stateful_values = split("""leak ( ) | "leak" ( ) | [leak] ( ) | `leak` ( ) | $a(') + leak ( )""")
    harmless = split("""
        select {} , {} | with c ( a ) as ( select {} ) , d ( b ) as ( select {} ) select * from c , d
        | insert or replace into t ( a ) values ( {} ) | pragma foreign_keys | pragma table_info ( t )
        | begin ; savepoint a ; update t set a = {} ; commit
    """)
    stateful = split("""
        pragma foreign_keys = on | pragma main . cache_size ( 9 ) | attach ':memory:' as other
        | create temp table x ( a ) | create table temp . x ( a ) | explain pragma foreign_keys = on
    """)
    connection = None

    def run(self, text):
        if ";" not in text:
            with suppress(sqlite3.ProgrammingError):  # Only a script may leave parameters unbound.
                return self.connection.execute(text).fetchall()
        self.connection.executescript(text)
        return None

    def reset(self):
        self.close()
        self.leaks = []
        self.connection = sqlite3.connect(":memory:", isolation_level=None)
        self.connection.create_function("leak", 0, lambda: self.leaks.append(1) or 1)
        self.run("create table t (a)")

    def close(self):
        if self.connection:
            self.connection.close()

    def state(self):
        self.connection.rollback()
        probes = split("""
            select name from temp.sqlite_master | pragma foreign_keys | pragma cache_size
            | pragma database_list
        """)
        return len(self.leaks), [self.run(probe) for probe in probes]


@contextmanager
def postgres_session(server):
    server.create_databases([DATABASE])
    with server.admin(DATABASE) as connection:
        yield PostgresSession(connection)
    server.drop_databases([DATABASE])


@contextmanager
def mysql_session(server):
    with server.admin() as connection:
        connection.query(f"create database {DATABASE}")
        connection.select_db(DATABASE)
        opened = MySQLSession(connection)
        yield opened
        opened.reset()
        connection.query(f"drop database {DATABASE}")


@pytest.fixture(scope="module", params=["postgres", "mysql", "mariadb", "sqlite"])
def session(request):
    if request.param == "sqlite":
        opener = closing(SQLiteSession())
    else:
        server = request.getfixturevalue(request.param)
        opener = (postgres_session if request.param == "postgres" else mysql_session)(server)
    with opener as opened:
        yield opened


@st.composite
def scripts(draw, session):
    """Mostly harmless, so that a stateful part has to be found among harmless ones."""

    def pick(harmless, stateful):
        return draw(st.sampled_from(stateful if draw(st.integers(0, 7)) == 7 else harmless))

    text = " ; ".join(pick(session.harmless, session.stateful) for _ in range(draw(st.integers(1, 3))))
    while "{}" in text:
        text = text.replace("{}", pick(session.harmless_values, session.stateful_values), 1)
    gaps = st.sampled_from((" ", " ", "\n", "\t", *session.gaps))
    return "".join(
        (token.upper() if token.isalpha() and draw(st.booleans()) else token) + draw(gaps)
        for token in text.split()
    )


def observe(session, mode, text):
    """Whether the text ran without an error, and whether it changed the session."""
    session.reset()
    session.run(mode)
    before, ran = session.state(), False
    with suppress(session.error):
        session.run(text)
        ran = True
    return ran, session.state() != before


def test_a_text_judged_harmless_leaves_the_session_as_it_was(session):
    outcomes = Counter()

    @settings(max_examples=250)
    @given(st.sampled_from(session.modes), scripts(session))
    def check(mode, text):
        ran, changed = observe(session, mode, text)
        harmless = not session.dialect.leaves_state(text)
        assert not (harmless and changed)
        outcomes.update(harmless=harmless and ran, changed=changed)

    check()
    assert outcomes["harmless"] > 30
    assert outcomes["changed"] > 10


def test_each_stateful_fragment_is_seen_by_both_the_server_and_the_classifier(session):
    for text in session.stateful + [f"select {value}" for value in session.stateful_values]:
        assert observe(session, session.modes[0], text) == (True, True), text
        assert session.dialect.leaves_state(text), text


def test_a_backslash_cannot_hide_state_in_any_mode(session):
    for string in (r"'\'", r"'\''", r"'\\'", r'"\"', r'"\""', r"'\'', 1 as " + r'"\"'):
        for tail in ("", "'", '"'):
            text = f"select {string}, leak() -- {tail}"
            if any(observe(session, mode, text)[1] for mode in session.modes):
                assert session.dialect.leaves_state(text), text


def test_quoting_round_trips_in_every_mode(session):
    alphabet = st.sampled_from("'\"`\\%_;$-/*\n\r\x1aé ") | st.characters(codec="utf-8", min_codepoint=1)

    @given(st.sampled_from(session.modes), st.text(alphabet, max_size=12))
    @example(session.modes[-1], "")
    def check(mode, text):
        # MySQL has no names outside the Basic Multilingual Plane, and trims their spaces.
        name = "<" + "".join(each for each in text if each <= "\uffff") + ">"
        query = f"select {session.dialect.literal(text)} as {session.dialect.identifier(name)}"
        session.reset()
        session.run(mode)
        with closing(session.connection.cursor()) as cursor:
            cursor.execute(query)
            assert (cursor.fetchone()[0], cursor.description[0][0]) == (text, name)
        assert session.dialect.effect(query) is Effect.NONE

    check()


def test_postgresql_functions_on_the_allow_list_are_built_in_and_cannot_write(postgres):
    with postgres.admin() as admin:
        volatile = dict(
            admin.execute("""
                select proname, bool_or(provolatile = 'v') from pg_proc
                where pronamespace = 'pg_catalog'::regnamespace group by proname
            """)
        )
    assert GRAMMAR.functions | GRAMMAR.session_functions <= volatile.keys()
    # These are volatile because they read a clock, a size or a counter, or act within the transaction.
    assert {name for name in GRAMMAR.functions if volatile[name]} == set(
        split("""
            clock_timestamp | timeofday | random | gen_random_uuid | currval | lastval | pg_sleep | pg_notify
            | pg_advisory_xact_lock | pg_advisory_xact_lock_shared | pg_try_advisory_xact_lock
            | pg_try_advisory_xact_lock_shared | pg_current_wal_lsn | pg_last_wal_replay_lsn
            | pg_is_in_recovery | pg_database_size | pg_relation_size | pg_total_relation_size
        """)
    )

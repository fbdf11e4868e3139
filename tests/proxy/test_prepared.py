"""Named statements follow their client, and are never run with another's types."""

import asyncpg
import pytest

from forebay._proxy import statements
from tests.proxy.raw import DATABASE, FLUSH, SYNC, USER, close, describe, parse, query, run

_STORE = "insert into codes values ($1) returning code"


def test_clients_may_use_one_name_for_different_statements(narrow, raw):
    clients = [raw(narrow) for _ in range(8)]  # more than a socket keeps
    for number, client in enumerate(clients):
        client.ask(parse("s", f"select {number}"), SYNC)
    for number, client in enumerate(clients):
        assert client.rows(run("s"), SYNC) == [[b"%d" % number]]
    assert clients[0].rows(query("select count(*) from pg_prepared_statements")) == [[b"5"]]
    assert raw(narrow).rows(run("s"), SYNC) == ["26000"]


def test_a_statement_follows_its_client_to_another_socket(wide, raw):
    mine, blocker = raw(wide), raw(wide)
    [first] = mine.rows(parse("s", "select pg_backend_pid()"), describe("s"), run("s"), SYNC)
    assert blocker.rows(query("begin; select pg_backend_pid()")) == [first]
    [[second]] = mine.rows(run("s"), SYNC)
    assert int(second) != int(first[0])


@pytest.mark.parametrize(
    "bind",
    [
        "set search_path = {}",
        "begin; set local search_path = {}",
        "begin; select from set_config('search_path', '{}', true) where false or true limit 1",
    ],
)
def test_a_statement_is_not_shared_across_search_paths(narrow, raw, bind):
    texts, numbers = raw(narrow), raw(narrow)
    for step in (parse("s", _STORE), b"", b""):
        for client, schema, stored in ((texts, "texts", b"007"), (numbers, "numbers", b"7")):
            client.ask(query(bind.format(schema)))
            assert client.rows(step, run("s", "007"), SYNC) == [[stored]]
            client.ask(query("commit"))


def test_a_statement_is_not_shared_across_time_zones(narrow, raw):
    sql = "select extract(epoch from '1970-01-01 12:00'::timestamptz)::int / 3600"
    tokyo, utc = raw(narrow, timezone="Asia/Tokyo"), raw(narrow, timezone="UTC")
    for step in (parse("s", sql), b""):
        assert tokyo.rows(step, run("s"), SYNC) + utc.rows(step, run("s"), SYNC) == [[b"3"], [b"12"]]


def test_a_copy_from_before_a_migration_does_not_serve_a_later_statement(wide, raw):
    old, new, blocker = raw(wide), raw(wide), raw(wide)
    sql = "insert into migrated values ($1) returning code::text"
    old.ask(query("create table migrated (code int)"))
    assert old.rows(parse("s", sql), run("s", "007"), SYNC) == [[b"7"]]
    blocker.ask(query("begin"))
    new.ask(query("alter table migrated alter code type text"))
    new.ask(parse("s", sql), SYNC)
    blocker.ask(query("commit"))
    assert new.rows(run("s", "007"), SYNC) == [[b"007"]]


async def test_asyncpg_hears_of_a_changed_result_type_on_any_socket(narrow):
    conn = await asyncpg.connect(narrow.url(DATABASE, USER))
    try:
        await conn.execute("create table retyped as select 1::int4 as n")
        assert await conn.fetchval("select n from retyped") == 1
        await conn.execute("alter table retyped alter n type float4")
        for number in range(6):  # so that the socket forgets it
            await conn.fetchval(f"select {number}")
        assert await conn.fetchval("select n from retyped") == 1.0
    finally:
        await conn.close()


async def test_a_drivers_cache_does_not_carry_types_to_another_schema(narrow):
    conn = await asyncpg.connect(narrow.url(DATABASE, USER))
    try:
        for schema, kind in (("whole", "int"), ("fractional", "float8")):
            await conn.execute(
                f"create schema {schema}; set search_path = {schema}; create table t (n {kind})"
            )
            await conn.execute("insert into t values ($1)", 1.5)
        assert await conn.fetchval("select n from t") == 1.5
    finally:
        await conn.close()


def test_a_statement_prepared_without_a_sync_frees_its_socket(narrow, raw):
    mine = raw(narrow)
    mine.send(parse("s", "select 1"), describe("s"), FLUSH)
    mine.read(until="T")
    assert raw(narrow).rows(query("select 2")) == [[b"2"]]
    assert mine.rows(run("s"), SYNC) == [[b"1"]]


@pytest.mark.parametrize("drop", [query("DEALLOCATE s"), query("discard all"), close("s") + SYNC])
def test_dropping_a_statement_drops_only_ones_own(narrow, raw, drop):
    mine, theirs = raw(narrow), raw(narrow)
    for client in (mine, theirs):
        client.ask(parse("s", "select 1"), SYNC)
    assert mine.rows(drop) == []
    assert mine.rows(run("s"), SYNC) == ["26000"]
    assert theirs.rows(run("s"), SYNC) == [[b"1"]]


def test_the_proxys_own_names_cannot_be_used(narrow, raw):
    mine, theirs = raw(narrow), raw(narrow)
    mine.ask(parse("s", "select 1"), SYNC)
    [[name]] = theirs.rows(query("select name from pg_prepared_statements limit 1"))
    assert theirs.rows(run(name.decode()), SYNC) == ["08P01"]


def test_a_clients_statements_are_bounded(narrow, raw):
    client, sql = raw(narrow), "--" + " " * (statements.MOST_BYTES // 2)
    assert client.rows(parse("a", sql), SYNC) == []
    assert client.rows(parse("b", sql), SYNC) == ["54000"]
    assert client.rows(close("a"), parse("b", "select 1"), run("b"), SYNC) == [[b"1"]]

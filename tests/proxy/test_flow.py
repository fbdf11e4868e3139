"""COPY, cancelling, back-pressure, limits, and clients or servers that go away."""

import socket
import struct
import threading

import pytest

from forebay._proxy import wire
from testbed import eventually
from testbed.proxy import peak_megabytes
from tests.proxy.conftest import running
from tests.proxy.raw import DATABASE, OTHER_DATABASE, SYNC, USER, parse, query, run, value

_DONE, _FAIL = wire.message(b"c"), wire.message(b"f", b"no\0")
_COPY = "copy numbers.codes from stdin"


def _data(text):
    return wire.message(b"d", text)


@pytest.fixture
def is_running(backend, connect):
    direct = connect(backend)
    sql = "select count(*) from pg_stat_activity where state = 'active' and query = %s"
    return lambda text: value(direct, sql, text)


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("rest", [_data(b"1\n") + _DONE, _data(b"x\n") + _data(b"1\n") + _DONE, _FAIL])
@pytest.mark.parametrize("extended", [True, False])
def test_copy_in_ends_as_it_would_directly(backend, narrow, raw, extended, rest, waits):
    def converse(client):
        start = parse("", _COPY) + run("") + SYNC if extended else query(_COPY)
        end = rest + SYNC * extended
        client.send(start if waits else start + end)
        replies = client.read(until="G")
        return replies + client.ask(end if waits else b"") + client.ask(query("select 1"))

    assert converse(raw(narrow)) == converse(raw(backend))
    assert raw(narrow).rows(query("select 2")) == [[b"2"]]


def test_a_copy_that_fails_before_reading_leaves_no_reply_for_another_client(backend, narrow, raw):
    raw(backend).ask(
        query(
            "create table guarded (n int); create function guard() returns trigger language plpgsql as"
            " $$begin raise 'no'; end$$;"
            " create trigger guard before insert on guarded execute function guard()"
        )
    )
    mine, theirs = raw(narrow), raw(narrow)
    replies = mine.ask(parse("", "copy guarded from stdin"), run(""), SYNC, _DONE, SYNC, times=2)
    assert [kind for kind, _ in replies] == list("12GEZZ")
    assert theirs.rows(query("select 1")) == [[b"1"]]


def test_copy_and_large_values_pass_both_ways(narrow, connect):
    conn, blob = connect(narrow), bytes(range(256)) * 20_000
    with conn.transaction(force_rollback=True), conn.cursor() as cursor:
        with cursor.copy("copy texts.codes from stdin") as copy:
            for number in range(20_000):
                copy.write_row([f"c{number}"])
        with cursor.copy("copy (select * from texts.codes where code ~ '^c') to stdout") as copy:
            assert sum(1 for _ in copy.rows()) == 20_000
    for prepare in (False, True):
        assert value(conn, "select %b", blob, prepare=prepare, binary=True) == blob


def test_long_notices_and_errors_pass(narrow, raw):
    sql = "do $$begin raise notice '%', repeat('n', 3000000); raise '%', repeat('e', 3000000); end$$"
    assert raw(narrow).ask(query(sql)) == [("N", "00000"), ("E", "P0001"), ("Z", b"I")]


def test_a_setting_too_large_to_carry_ends_only_its_client(narrow, raw):
    sql = "select length(set_config('app.large', repeat('x', 9000000), false))"
    assert raw(narrow).ask(query(sql), times=2)[-1] == ("E", "54000")
    assert raw(narrow).rows(query("select 1")) == [[b"1"]]


def test_a_cancel_stops_its_own_statement_only(narrow, raw, is_running):
    mine, idle, waiting = raw(narrow), raw(narrow), raw(narrow)
    idle.ask(query("select"))
    mine.send(query(sql := "select pg_sleep(41)"))
    eventually(lambda: is_running(sql))
    idle.cancel()
    mine.cancel(mine.key[:4] + bytes(4))
    waiting.send(parse("", "select 1"), run(""), SYNC)
    eventually(lambda: _waiting(narrow))
    waiting.cancel()
    assert waiting.read() == [("E", "57014"), ("Z", b"I")]
    assert is_running(sql)
    mine.cancel()
    assert mine.rows() == ["57014"]
    assert waiting.rows(query("select 1")) == [[b"1"]]


def test_a_cancel_that_races_its_statement_never_hits_the_next_client(narrow, raw):
    mine, theirs = raw(narrow), raw(narrow)
    for _ in range(40):
        mine.send(query("select pg_sleep(0.001)"))
        theirs.send(query("select 1 from pg_sleep(0.005)"))
        mine.cancel()
        mine.read()
        assert theirs.rows() == [[b"1"]]


def _waiting(proxy):
    with proxy.admin() as console:
        return sum(row[3] for row in console.execute("show pools"))


def test_a_client_may_leave_at_any_byte(narrow, raw):
    other = raw(narrow)
    data = (
        query("begin; set work_mem='9MB'")
        + parse("s", "select")
        + run("s")
        + SYNC
        + query("copy items from stdin")
    )
    for length in range(len(data) + 1):
        client = raw(narrow)
        client.send(data[:length])
        client.close()
        assert other.ask(query("show work_mem"))[1:] == [("D", [b"4MB"]), ("C", b"SHOW\0"), ("Z", b"I")]


def test_clients_that_reset_their_connections_disturb_nobody(wide, raw):
    other = raw(wide)
    for _ in range(10):
        clients = [raw(wide) for _ in range(6)]
        for client in clients:
            client.send(query("select generate_series(1, 20000)"))
        for client in clients:
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.close()
        assert other.rows(query("select 1")) == [[b"1"]]


def test_the_statement_of_a_client_that_leaves_is_stopped(narrow, raw, is_running):
    client = raw(narrow)
    client.send(query(sql := "select pg_sleep(42)"))
    eventually(lambda: is_running(sql))
    client.close()
    assert raw(narrow).rows(query("select 1")) == [[b"1"]]
    assert not is_running(sql)


@pytest.mark.parametrize(
    "junk", [b"?\0\0\0\4", b"Q\0\0\0\3", b"Q\xff\xff\xff\xff", wire.message(b"B", b"x"), wire.message(b"P")]
)
def test_a_malformed_message_ends_only_its_client(narrow, raw, junk):
    assert raw(narrow).ask(junk) == [("E", "08P01")]
    assert raw(narrow).rows(query("select 1")) == [[b"1"]]


def test_a_client_that_never_reads_takes_little_memory_and_gives_way(backend, raw):
    with running(backend, default_pool_size=1, client_stall_timeout=0.3) as proxy:
        greedy, other = raw(proxy), raw(proxy)
        before = peak_megabytes(proxy)
        greedy.send(query("select repeat('x', 100000) from generate_series(1, 100000)"))
        greedy.read(until="T")
        assert other.rows(query("select 1")) == [[b"1"]]
        assert peak_megabytes(proxy) < before + 20


@pytest.mark.parametrize("has_socket", [False, True])
def test_a_client_that_floods_is_held_back(backend, raw, has_socket):
    with running(backend, default_pool_size=1) as proxy:
        holder, flooder = raw(proxy), raw(proxy)
        before = peak_megabytes(proxy)
        holder.ask(query("select" if has_socket else "begin"))
        flooder.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            flooder.send(query("select pg_sleep(5) --" + "x" * 1000) * 100_000)
        assert peak_megabytes(proxy) < before + 20


def test_a_long_pipeline_is_answered_in_order(narrow, raw):
    client, count = raw(narrow), 5000
    requests = parse("s", "select $1::int, repeat('x', 1000)") + b"".join(
        run("s", n) + SYNC for n in range(count)
    )
    sender = threading.Thread(target=client.send, args=[requests])
    sender.start()
    assert [int(body[0]) for kind, body in client.read(times=count) if kind == "D"] == list(range(count))
    sender.join()


@pytest.mark.parametrize(
    "requests",
    [
        [query("select pg_sleep(0.005)")],
        [parse("", "select pg_sleep(0.005)") + run("") + SYNC],
        [query("begin"), query("select pg_sleep(0.005)"), query("set app.n = 1"), query("commit")],
    ],
    ids=["simple", "extended", "transactions"],
)
def test_an_endless_pipeline_takes_turns(narrow, raw, requests):
    greedy, other = raw(narrow), raw(narrow)
    greedy.send(b"".join(requests) * 1000, query("select pg_sleep(45)"))
    greedy.read()
    assert other.ask(query("select"))[-1] == ("Z", b"I")
    assert "E" not in dict(greedy.read(times=150))


def test_begin_is_prepared_while_every_socket_is_taken(narrow, raw):
    """As pgbench does, in the one thread that could also end the other transactions."""
    holder, client = raw(narrow), raw(narrow)
    holder.ask(query("begin"))
    assert client.ask(parse("P_0", "BEGIN;"), SYNC) == [("1", b""), ("Z", b"I")]
    holder.ask(query("commit"))
    assert client.ask(run("P_0"), SYNC)[-2:] == [("C", b"BEGIN\0"), ("Z", b"T")]


def test_a_wait_that_times_out_is_an_error_and_the_client_goes_on(backend, raw):
    with running(backend, default_pool_size=1, query_wait_timeout=1) as proxy:
        holder, single, extended, pipelined = (raw(proxy) for _ in range(4))
        holder.ask(query("begin"))
        single.send(query("select 1"))
        extended.send(parse("", "select 1"), run(""), SYNC)
        pipelined.send(query("begin"), query("select 1"))
        assert single.read() == extended.read() == [("E", "53300"), ("Z", b"I")]
        assert pipelined.read() == [("E", "53300")]  # or the second would run outside its transaction
        holder.ask(query("commit"))
        assert single.rows(query("select 1")) == extended.rows(query("select 1")) == [[b"1"]]


@pytest.mark.parametrize(
    ("setting", "sql", "sqlstate"),
    [
        ("query_timeout", "select pg_sleep(44)", "57014"),
        ("idle_transaction_timeout", "begin", "25P03"),
        ("transaction_timeout", "begin", "25P04"),
        ("client_idle_timeout", "select", "57P05"),
        ("disable_pqexec", "select", "08P01"),
    ],
)
def test_a_limit_ends_the_client_with_a_fitting_code(backend, raw, setting, sql, sqlstate):
    with running(backend, **{setting: 1 if setting == "disable_pqexec" else 0.3}) as proxy:
        assert raw(proxy).ask(query(sql), times=2)[-1] == ("E", sqlstate)


def test_a_killed_session_ends_only_the_client_that_has_it(backend, wide, raw, connect):
    holder, other, direct = raw(wide), raw(wide), connect(backend)
    pids = holder.rows(query("begin; select pg_backend_pid()")) + other.rows(query("select pg_backend_pid()"))
    for [pid] in reversed(pids):
        assert value(direct, "select pg_terminate_backend(%s, 20000)", int(pid))
    assert holder.read() == [("E", "57P01")]
    assert other.rows(query("select 1")) == [[b"1"]]


def test_a_database_that_does_not_exist(narrow, raw):
    raw(narrow).ask(query("select"))
    assert raw(narrow, database="relay_nowhere").greeting[-1] == ("E", "3D000")


@pytest.mark.parametrize("cap", ["max_user_connections", "max_db_connections"])
def test_caps_are_hard(backend, raw, cap):
    with running(backend, default_pool_size=5, **{cap: 2}) as proxy:
        names = [DATABASE, OTHER_DATABASE] if cap == "max_user_connections" else [DATABASE]
        clients = [raw(proxy, database=name, application_name=cap) for name in names * 4]
        sql = f"select count(*), pg_sleep(0.01) from pg_stat_activity where application_name = '{cap}'"
        for client in clients:
            client.send(query(f"{sql} and usename = '{USER}'"))
        assert max(int(client.rows()[0][0]) for client in clients) <= 2

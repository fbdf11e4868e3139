import ssl

import pymysql
import pytest

import testbed
from forebay._examine import mysql
from testbed import eventually
from tests.examine.conftest import codes, look, statements, table, text_of


@pytest.fixture(scope="module", params=["mysql", "mariadb"])
def small_server(request):
    with testbed.MySQL(request.param, max_connections=20, settings={"performance_schema": "on"}) as server:
        server.create_databases(
            ["shop"], "create table stock (id int, note text); insert stock values (1, '')"
        )
        server.create_role("boss")
        server.query("grant all on *.* to boss@'127.0.0.1'")
        yield server


@pytest.fixture
def my(small_server, background):
    server, opened = small_server, []
    tls = ssl.create_default_context(cafile=server.ca_file)

    def connect(user="app", **options):
        login = {"host": server.host, "port": server.port, "user": user, "password": testbed.PASSWORD}
        opened.append(pymysql.connect(**login, database="shop", ssl=tls, **options))
        return opened[-1]

    server.connect = connect
    server.look = lambda user="boss": look(server.url("tenant_{tenant}", user))
    yield server
    server.kill_sessions(None)
    for connection in opened:
        connection._force_close()


def test_a_stock_server_has_advice_that_runs_and_no_finding(my):
    for _ in range(3):
        my.connect(program_name="web")
    found = my.look()
    assert (found.findings, found.unseen) == ([], [])
    assert table(found, "Connections by application")[0] == {
        "application": "web",
        "connections": 3,
        "idle": 3,
    }
    assert statements(found.advice)
    my.query(" ".join(statements(found.advice)))
    assert my.look().advice == []
    my.query("set global lock_wait_timeout = 3600")


def test_a_wait_for_a_table_that_the_server_does_not_record(my, background):
    my.query(mysql._RECORD_TABLE_LOCKS.replace("YES", "NO"))
    my.connect().query("update stock set note = 'x'")
    background(my.connect().query, "alter table stock comment ''")
    [unseen] = eventually(lambda: my.look().unseen)
    assert "1 session must wait" in unseen.what


@pytest.mark.parametrize(
    "blocked", ['update stock set note = "hunter2"', "alter table stock comment 'hunter2'"]
)
def test_an_idle_transaction_is_named_with_what_it_blocks(my, impatient, background, blocked):
    my.query(mysql._RECORD_TABLE_LOCKS)
    holder = my.connect()
    holder.query("update stock set note = 'x'")
    background(my.connect().query, blocked)
    # InnoDB renews its table of transactions only when that has not been read for 0.1 s.
    eventually(lambda: codes(look(my.url("", "boss"), 0.15)))
    found = my.look()
    [finding] = found.findings
    assert (finding.code, finding.figures["blocked"]) == ("idle-in-transaction", 1)
    assert f"KILL {holder.thread_id()};" in finding.remedy
    assert "hunter2" not in text_of(found)


def test_the_grants_that_it_names_show_what_was_hidden(my):
    my.create_role("o'd`d", database="shop")
    my.connect()
    found = my.look("o'd`d")
    assert "Connections by user" not in [each.title for each in found.tables]
    for line in statements(found.unseen):
        my.query(line)
    found = my.look("o'd`d")
    assert (found.unseen, table(found, "Connections by user")[0]["user"]) == ([], "app")


def test_the_limit_of_a_user(my):
    my.create_role("capped", connection_limit=2)
    for _ in range(2):
        my.connect("capped")
    assert codes(my.look("capped")) == ["server-limit"]
    assert "user capped" in my.look().findings[0].summary


def test_connections_that_are_opened_without_end(my, meanwhile):
    meanwhile(lambda: [my.admin().close() for _ in range(20)])
    assert codes(my.look()) == ["pool-per-request"]


def test_a_full_server(my):
    eventually(lambda: my.query("show global status like 'Threads_connected'")[0][1] == "1")
    held = [my.connect() for _ in range(18)]
    assert my.look().findings[0].figures["usable"] == 20

    def fill():
        try:
            held.append(my.connect())
        except pymysql.OperationalError:
            return len(held) == 20

    eventually(fill)
    try:
        [finding] = my.look("app").findings
        assert (finding.code, "Too many connections" in finding.summary) == ("server-limit", True)
    finally:
        for connection in held:
            connection.close()
        eventually(my._is_ready)

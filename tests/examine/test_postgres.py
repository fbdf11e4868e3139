import sys

import psycopg
import pytest
from click.testing import CliRunner
from psycopg.sql import SQL, Identifier

import forebay
import testbed
from forebay._cli import main
from forebay._examine import examine, postgres, sessions, visit
from testbed import eventually
from tests.examine.conftest import codes, look, statements, table, text_of


@pytest.fixture(params=["psycopg", "asyncpg"])
def either_driver(request, monkeypatch):
    for module in (postgres, visit):
        monkeypatch.setattr(module, "has", lambda driver: driver == request.param)
    return request.param


either = pytest.mark.usefixtures("either_driver")


def as_admin(pg):
    return look(pg.url("shop", "postgres"))


def run(pg, *lines):
    with pg.admin() as admin:
        for line in lines:
            admin.execute(line)


def waiters(pg):
    return pg._observe("select count(distinct pid) from pg_locks where not granted", None)[0][0]


@either
def test_a_stock_server_with_idle_connections_has_advice_and_no_finding(pg):
    for name in ["web"] * 5 + ["cron"]:
        pg.connect(application_name=name)
    pg.connect().execute("begin; select 1")
    found = as_admin(pg)
    assert (found.findings, found.unseen) == ([], [])
    assert table(found, "Connections by application")[0]["application"] == "web"
    assert table(found, "Connections by client")[0] == {
        "client": "127.0.0.1",
        "connections": 7,
        "idle": 6,
        "idle in transaction": 1,
    }
    assert "ALTER ROLE \"app\" SET statement_timeout = '15s';" in statements(found.advice)


@either
def test_an_idle_transaction_is_named_with_all_that_it_blocks(pg, impatient, background, monkeypatch):
    monkeypatch.setattr(sessions, "LONG_STATEMENT", 0)
    holder = pg.connect(application_name="checkout token=t0ps3cret")
    holder.execute("begin; update stock set note = 'hunter2' /* hunter3 */ where id = 1")
    for _ in range(3):
        background(pg.connect().execute, "update stock set note = $$hunter4$$")
    eventually(lambda: waiters(pg) == 3)
    found = as_admin(pg)
    [finding] = found.findings
    assert (finding.code, finding.figures["blocked"]) == ("idle-in-transaction", 3)
    assert "update stock set note = ? where id = ?" in finding.summary
    assert f"pg_terminate_backend({holder.info.backend_pid})" in finding.remedy
    assert len(table(found, "Blocked sessions")) == 3
    assert "hunter" not in text_of(found)
    assert "t0ps3cret" not in text_of(found)


def test_an_old_transaction_is_a_finding_though_it_blocks_nobody(pg, monkeypatch):
    monkeypatch.setattr(sessions, "LONG_IDLE", 0)
    pg.connect().execute("begin")
    assert codes(as_admin(pg)) == ["idle-in-transaction"]


@pytest.mark.parametrize(("count", "expected"), [(1, []), (3, ["slow-queries"])])
def test_one_long_statement_is_advice_and_several_are_a_finding(pg, background, monkeypatch, count, expected):
    monkeypatch.setattr(sessions, "LONG_STATEMENT", 0)
    for _ in range(count):
        background(pg.connect().execute, "select pg_sleep(60)")
    sleeping = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'"
    eventually(lambda: pg._observe(sleeping, None) == [(count,)])
    found = as_admin(pg)
    assert codes(found) == expected
    assert len(table(found, "Long statements")) == count


@either
def test_a_full_server_is_a_finding_whether_or_not_the_login_gets_in(pg):
    while pg.sessions() < 19:
        pg.connect(application_name="api")
    refused = look(pg.url("shop"))
    assert codes(refused) == ["server-limit"]
    assert refused.unseen
    eventually(lambda: pg.sessions() == 19)
    [finding] = as_admin(pg).findings
    assert finding.figures == {"used": 20, "usable": 20}
    assert "api holds 19" in finding.summary


@pytest.mark.parametrize("holder", ["role other", "database shop"])
def test_the_limit_of_a_role_or_database(pg, holder):
    run(pg, f"alter {holder} connection limit 2")
    try:
        pg.connect("other")
        assert codes(look(pg.url("shop", "other"))) == []
        eventually(lambda: pg.sessions() == 1)
        pg.connect("other")
        assert codes(look(pg.url("shop", "other"))) == ["server-limit"]
        assert holder in look(pg.url("postgres")).findings[0].summary
    finally:
        run(pg, f"alter {holder} connection limit -1")


@pytest.mark.parametrize(("databases", "code"), [(1, "pool-per-request"), (10, "tenant-churn")])
def test_connections_that_are_opened_without_end(pg, meanwhile, databases, code):
    names = [f"churn_{databases}_{number}" for number in range(databases)]
    pg.create_databases(names)

    def requests():
        for number in range(20):
            pg.admin(names[number % databases]).close()
        eventually(lambda: pg.sessions() == 1)

    meanwhile(requests)
    [finding] = as_admin(pg).findings
    assert (finding.code, finding.figures["created"] >= 20) == (code, True)


def test_a_pool_that_fills_is_no_finding(pg, meanwhile):
    meanwhile(lambda: [pg.connect().execute("select 1") for _ in range(12)])
    assert codes(as_admin(pg)) == []


def test_the_grant_that_it_names_shows_what_was_hidden(pg, monkeypatch):
    monkeypatch.setattr(sessions, "LONG_IDLE", 0)
    pg.connect().execute("begin")
    found = look(pg.url("shop", "other"))
    assert (codes(found), table(found, "Connections by state")) == (
        [],
        [{"state": "hidden", "connections": 2}],
    )
    run(pg, *statements(found.unseen))
    try:
        found = look(pg.url("shop", "other"))
        assert (codes(found), found.unseen) == (["idle-in-transaction"], [])
    finally:
        run(pg, "revoke pg_read_all_stats from other")


@pytest.mark.parametrize("role", ['Mixed "Case"; --', "select", "zoë %s", 'line\nbreak\x1b[2J\\"'])
def test_the_lines_run_as_they_are_for_any_name(pg, role):
    run(pg, SQL("create role {} login").format(Identifier(role)))
    try:
        lines = statements(as_admin(pg).advice)
        assert all(line.isprintable() for line in lines)
        run(pg, *lines)
        assert pg._observe("select rolconfig from pg_roles where rolname = %s", [role]) == [
            (["statement_timeout=15s", "idle_in_transaction_session_timeout=30s", "lock_timeout=3s"],)
        ]
        assert statements(as_admin(pg).advice) == []
    finally:
        run(pg, SQL("drop role {}").format(Identifier(role)))


@either
def test_the_lines_override_nothing_that_is_set(pg):
    run(
        pg,
        "alter role app set statement_timeout = 0",
        "alter database shop set lock_timeout = '1min'",
        "alter role all set idle_in_transaction_session_timeout = '1h'",
    )
    pg.connect()
    pg.connect(database="postgres")
    assert statements(look(pg.url("postgres", "postgres")).advice) == [
        'ALTER ROLE "app" IN DATABASE "postgres" SET lock_timeout = \'3s\';',
        "ALTER ROLE \"other\" SET statement_timeout = '15s';",
    ]
    blind = look(pg.url("shop"))
    assert statements(blind.advice) == []
    assert "statement_timeout, lock_timeout" in blind.unseen[0].what


def test_a_timeout_of_the_server_counts(pg):
    def reload(change, expected):
        run(pg, f"alter system {change}", "select pg_reload_conf()")
        eventually(lambda: pg._observe("show lock_timeout", None) == [(expected,)])

    reload("set lock_timeout = '9s'", "9s")
    try:
        lines = "".join(statements(as_admin(pg).advice))
        assert ("statement_timeout" in lines, "lock_timeout" in lines) == (True, False)
    finally:
        reload("reset lock_timeout", "0")


def test_a_statement_in_another_encoding(pg, monkeypatch, either_driver):
    monkeypatch.setattr(sessions, "LONG_IDLE", 0)
    run(pg, f"create database latin_{either_driver} encoding 'LATIN1' locale 'C' template template0")
    pg.connect(database=f"latin_{either_driver}").execute('begin; select 1 as "café"')
    assert "caf" in as_admin(pg).findings[0].summary


def test_it_uses_one_connection_and_only_reads(pg, either_driver):
    sent = 4 if either_driver == "asyncpg" else 2  # which parses an unnamed statement twice
    with testbed.Relay(pg.port) as relay:
        look(pg.url("shop", "postgres", port=relay.port))
        assert relay.total == 1
        assert relay.sent.count(b"begin read only") == relay.sent.count(b"rollback") == sent


@either
def test_a_server_that_goes_silent_is_given_up(pg, meanwhile, monkeypatch):
    def silence():
        monkeypatch.setattr(visit, "PATIENCE", 0.1)
        relay.hold()

    meanwhile(silence)
    with testbed.Relay(pg.port) as relay, pytest.raises(forebay.Error, match="no answer"):
        look(pg.url("shop", port=relay.port))


@pytest.mark.parametrize(
    ("scheme", "database", "query"),
    [
        ("postgres", "tenant_{tenant}", ""),
        ("postgresql+psycopg", "shop", "?sslmode=disable"),
        ("postgresql+asyncpg", "shop", "?search_path=a,%20b"),
    ],
)
def test_the_urls_of_the_pool(pg, scheme, database, query):
    assert look(pg.url(database, scheme=scheme) + query).product.startswith("PostgreSQL")


def test_with_asyncpg_alone_a_server_is_examined_and_the_rest_names_psycopg(pg, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    url = pg.url("shop", scheme="postgresql+asyncpg")
    assert look(url + "?search_path=a").product.startswith("PostgreSQL")
    for command in (["doctor", url.replace("shop", "pgbouncer")], ["tune", url, "--sql", "a.sql"]):
        assert "even with an asyncpg URL" in " ".join(CliRunner().invoke(main, command).output.split())


def test_the_command_exits_with_1_on_a_finding_and_prints_no_control_character(pg, monkeypatch):
    def doctor(*options):
        return CliRunner().invoke(main, ["doctor", pg.url("shop", "postgres"), "--seconds", "0.01", *options])

    assert doctor("--json").exit_code == 0
    monkeypatch.setattr(sessions, "LONG_IDLE", 0)
    pg.connect().execute('begin; select 1 as "\x1b[2J"')
    result = doctor()
    assert (result.exit_code, "[2J" in result.output, "\x1b" in result.output) == (1, True, False)


@either
def test_a_wrong_password_is_an_error_that_does_not_hold_it(pg):
    with pytest.raises(forebay.Error, match="authentication failed") as raised:
        examine(pg.url("shop").replace(testbed.PASSWORD, "wr0ng"))
    assert "wr0ng" not in str(raised.value)
    assert not isinstance(raised.value.__cause__, psycopg.Error)

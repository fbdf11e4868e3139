import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import psycopg
import pytest
from click.testing import CliRunner

import forebay
import testbed
from forebay._cli.tune import tune as command
from forebay._tenancy.urls import parse
from forebay._tune import sweep
from forebay._tune.clients import CLIENTS
from forebay._tune.script import Script, Statement, parse_script
from testbed import eventually

SETUP = "create table tuned (id int); insert into tuned values (1);"
POSTGRES_SETUP = """
    create function wipe() returns int language sql as 'delete from tuned returning id';
    create procedure escape() language plpgsql
        as 'begin commit; set transaction read write; delete from tuned; commit; end';
"""
MYSQL_SETUP = """
    create function wipe() returns int deterministic begin delete from tuned; return 1; end;
    create function unlock_() returns int deterministic
        begin set session transaction read write; return 1; end
"""


@pytest.fixture(scope="module")
def prepared():
    return set()


@pytest.fixture(params=["postgres", "mysql", "mariadb"])
def server(request, prepared):
    server = request.getfixturevalue(request.param)
    server.is_postgres = request.param == "postgres"
    if request.param not in prepared:
        prepared.add(request.param)
        server.create_role("tuner")
        server.create_role("tuner_capped", connection_limit=6)
        if server.is_postgres:
            server.create_databases(["tuned"], SETUP + POSTGRES_SETUP, owner="tuner")
        else:
            server.create_databases(["tuned"], SETUP + MYSQL_SETUP)
    yield server
    eventually(lambda: server.sessions("tuner") + server.sessions("tuner_capped") == 0)


only_postgres = pytest.mark.parametrize("server", ["postgres"], indirect=True)


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "load.sql").write_text(text)
        return tmp_path / "load.sql"

    return write


def ask(server, sql):
    if not server.is_postgres:
        return server.query(sql, database="tuned")[0][0]
    with server.admin("tuned") as admin:
        return admin.execute(sql).fetchone()[0]


def sleep(server, seconds):
    return f"select {'pg_' * server.is_postgres}sleep({seconds})"


def sleepers(server):
    if server.is_postgres:
        return ask(
            server, "select count(*) from pg_stat_activity where datname = 'tuned' and wait_event = 'PgSleep'"
        )
    return ask(server, "select count(*) from information_schema.processlist where state = 'User sleep'")


def client(server, script):
    address = parse(server.url("tuned", "tuner"))
    return CLIENTS[address.login.family](address, script, 10)


@only_postgres
def test_the_knee_of_a_load_that_two_can_run_at_once(server, file):
    # A session's rank by process number picks one of two locks, so both are always wanted.
    load = file("""
        select pg_advisory_xact_lock(7341, count(*)::int % 2) from pg_stat_activity
        where usename = 'tuner' and pid <= pg_backend_pid();
        select pg_sleep(0.06);
    """)
    options = ["--sql", load, "--seconds", "0.6", "--max-connections", "6", "--json"]
    result = CliRunner().invoke(command, [server.url("tuned", "tuner"), *map(str, options)])
    curve = json.loads(result.stdout)
    assert [point["connections"] for point in curve["points"]] == [1, 2, 3, 4, 6]
    assert all(point["generator_cores"] > 0 for point in curve["points"])
    assert (result.exit_code, curve["setting"]) == (0, {"max_connections": 2})


def test_it_stays_inside_the_limit_of_its_role_and_says_that_it_met_no_knee(server, file):
    with testbed.Relay(server.port, record=False) as relay:
        url = server.url("tuned", "tuner_capped", port=relay.port)
        options = ["--sql", str(file(sleep(server, 0.01))), "--seconds", "0.06"]
        result = CliRunner().invoke(command, [url, *options])
        assert relay.peak == 5
    assert [line.split()[0] for line in result.stdout.splitlines()[:5]] == ["conns", "1", "2", "3", "4"]
    assert "tuner_capped" in result.stdout or "knee is at" in result.stdout
    assert result.exit_code == ("No knee" in result.stdout)


@only_postgres
def test_it_gives_way_to_others_in_the_middle_of_a_step(server, file):
    url = server.url("tuned", "tuner_capped")
    others = []

    def progress(status):
        if not others and sleepers(server):
            others.extend(stack.enter_context(psycopg.connect(url)) for _ in range(4))

    # The rehearsal, which is the session's first run, passes at once.
    load = file("select pg_sleep(case when pg_try_advisory_lock(7342) and count(*) > 0 then 50 else 0 end)"
                " from pg_locks where objid = 7342")  # fmt: skip
    with ExitStack() as stack:
        with pytest.raises(forebay.Error, match="no slot to spare.* others held 4"):
            sweep.tune(url, load, sweep.Options(timeout=55), progress)
        assert sleepers(server) == 0


@pytest.mark.parametrize(
    ("server", "number"),
    [("postgres", signal.SIGINT), ("mysql", signal.SIGINT), ("mariadb", signal.SIGTERM)],
    indirect=["server"],
)
def test_a_signal_leaves_nothing_running(server, file, number):
    program = [sys.executable, "-c", "from forebay._cli.tune import tune; tune()"]
    arguments = [server.url("tuned", "tuner"), "--sql", file(sleep(server, 50)), "--timeout", "55"]
    with subprocess.Popen([*program, *arguments], stderr=subprocess.PIPE, start_new_session=True) as process:
        eventually(lambda: sleepers(server), timeout=40)
        os.killpg(process.pid, number)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)
    assert sleepers(server) == 0


@only_postgres
def test_a_statement_that_runs_too_long_ends_the_sweep(server, file):
    options = ["--sql", str(file("select 1;\nselect pg_sleep(50)")), "--timeout", "0.5"]
    result = CliRunner().invoke(command, [server.url("tuned", "tuner"), *options])
    assert (result.exit_code, "line 2" in result.stderr, "timeout" in result.stderr) == (2, True, True)


def test_the_server_refuses_what_the_files_check_would_let_through(server):
    attempts = [["select wipe()"], ["select 1; commit; delete from tuned"], ["delete from tuned"]]
    if server.is_postgres:
        attempts += [
            ["with gone as (delete from tuned returning id) select * from gone"],
            ["explain analyze delete from tuned"],
            ["select 1 into copied"],
            ["call escape()"],
            ["do 'begin commit; delete from tuned; end'"],
            ["set transaction read write", "select wipe()"],
            ["select set_config('transaction_read_only', 'off', true)", "select wipe()"],
            ["select set_config('default_transaction_read_only', 'off', false)", "select wipe()"],
            ["select set_config('transaction_read_only', null, true)", "select wipe()"],
        ]
    else:
        attempts += [["select unlock_()", "select wipe()"]]
    for texts in attempts:
        made = client(server, Script(tuple(Statement(1, text, ()) for text in texts), False, False))
        with closing(made.visit), pytest.raises(forebay.Error, match="line 1"):
            made.run(checked=True)
    assert ask(server, "select count(*) from tuned where id = 1") == 1


@pytest.mark.parametrize(("ending", "kept"), [("rollback", 0), ("", 1)])
def test_writes_when_allowed(server, ending, kept):
    family = "postgresql" if server.is_postgres else "mysql"
    made = client(server, parse_script(f"insert into tuned values (2); {ending}", family, writes=True))
    with closing(made.visit):
        assert made.run()
    assert ask(server, "select count(*) from tuned where id = 2") == kept


@only_postgres
def test_a_lost_conflict_is_counted_and_not_fatal(server):
    text = "do 'begin raise serialization_failure; end'"
    made = client(server, parse_script(text, "postgresql", writes=True))
    with closing(made.visit):
        assert [made.run(), made.run()] == [False, False]


@only_postgres
def test_a_pooler_is_refused(server, file):
    with testbed.PgBouncer(server, "transaction") as bouncer, pytest.raises(forebay.Error, match="pooler"):
        sweep.tune(bouncer.url("tuned", "tuner"), file("select 1"), sweep.Options(), print)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mongodb://a:hunter2@127.0.0.1:1/app"], "PostgreSQL, MySQL"),
        (["mongodb://a:hunter2@127.0.0.1:1"], "PostgreSQL, MySQL"),
        (["mysql://a:hunter2@127.0.0.1:1/t_{tenant}"], "tenant's name"),
        (["mysql://a:hunter2@127.0.0.1:1/app", "--seconds", "nan"], "above 0"),
        (["load.sql", "mysql://a:hunter2@127.0.0.1:1/app"], "one URL"),
    ],
)
def test_bad_arguments(file, arguments, message):
    result = CliRunner().invoke(command, [*arguments, "--sql", str(file("select 1"))])
    assert (result.exit_code, message in result.output, "hunter2" in result.output) == (2, True, False)

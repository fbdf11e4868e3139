"""The console, and what a reload does to those who are connected."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from forebay._proxy import wire
from testbed.postgres import PgBouncer
from testbed.server import PASSWORD
from testbed.waiting import eventually
from tests.proxy.operating import Running, entry, sqlstate, write_files

USER, FIRST, SECOND = "console_user", "console_first", "console_second"
TABLES = "pools stats stats_totals stats_averages totals clients servers databases lists config version users"


@pytest.fixture(scope="module")
def server(postgres):
    postgres.create_role(USER)
    postgres.create_databases([FIRST, SECOND])
    yield postgres
    postgres.drop_databases([FIRST, SECOND])


def files(directory, server, dbname=FIRST, users=("app", "postgres", USER), **settings):
    databases = {"main": entry(server, f"dbname={dbname}"), "*": entry(server)}
    return write_files(
        directory, databases, dict.fromkeys(users, PASSWORD), **{"stats_users": USER, **settings}
    )


@pytest.fixture(scope="module")
def running(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("console")
    with Running(directory, files(directory, server)) as running:
        yield running


@pytest.fixture
def proxy(server, running):
    def reload(**changes):
        files(running.directory, server, **changes)
        running.command("RELOAD")

    running.reload = reload
    reload()
    return running


@pytest.fixture
def background():
    executor = ThreadPoolExecutor()
    yield executor.submit
    executor.shutdown(wait=False)


def test_columns_and_types_begin_with_pgbouncers(proxy, server):
    def columns(console, table):
        return [(column.name, column.type_code) for column in console.execute(f"show {table};").description]

    with (
        PgBouncer(server, "session") as peer,
        peer.admin() as theirs,
        proxy.connect("pgbouncer", USER) as ours,
    ):
        for table in [*TABLES.split(), "mem", "dns_hosts", "dns_zones"]:
            expected = columns(theirs, table)
            assert columns(ours, table)[: len(expected)] == expected, table
        for table in ("lists", "totals"):
            names = [[row[0] for row in console.execute(f"show {table}")] for console in (ours, theirs)]
            assert names[0] == names[1]


def test_the_tables_show_who_holds_who_waits_and_who_is_pinned(proxy, background):
    proxy.reload(default_pool_size=1)
    with proxy.connect("main") as waiter, proxy.connect("main", application_name="holder") as holder:
        holder.execute("listen news")
        answer = background(waiter.execute, "select 1")
        pool = eventually(lambda: proxy.row("POOLS", database="main", user="app", cl_waiting=1))
        assert (pool["cl_active"], pool["sv_active"], pool["cl_pinned"]) == (1, 1, 1)
        assert pool["maxwait"] or pool["maxwait_us"]
        client = proxy.row("CLIENTS", application_name="holder")
        assert "listen" in client["pinned"]
        linked = proxy.row("SERVERS", ptr=client["link"], link=client["ptr"], state="active")
        assert holder.execute("select pg_backend_pid()").fetchone() == (linked["remote_pid"],)
        assert proxy.row("CLIENTS", state="waiting", database="main")
        assert proxy.row("DATABASES", name="main", database=FIRST, pool_size=1, current_connections=1)
        holder.close()
        assert answer.result(30).fetchone() == (1,)


def test_statistics_count_and_average(proxy):
    proxy.reload(stats_period=0.1)
    with proxy.connect(SECOND) as client:
        client.execute("select 1")
        before = proxy.row("STATS", database=SECOND)
        with client.transaction():
            client.execute("select pg_sleep(0.02)")
        after = proxy.row("STATS", database=SECOND)
        assert after["total_xact_count"] - before["total_xact_count"] == 1
        assert after["total_query_count"] - before["total_query_count"] == 3
        assert after["total_query_time"] - before["total_query_time"] >= 20_000
        eventually(
            lambda: client.execute("select 1") and proxy.row("STATS", database=SECOND)["avg_query_time"]
        )


def test_no_table_holds_a_password(proxy):
    proxy.value("select 1", "main")
    for row in proxy.command("SHOW HELP"):
        if row["command"].startswith("SHOW"):
            assert PASSWORD not in str(proxy.command(row["command"]))


def test_who_may_do_what(proxy):
    with pytest.raises(psycopg.OperationalError, match="admin_users and stats_users"):
        proxy.command("SHOW POOLS", "app")
    for command in ("PAUSE", "RELOAD", "SHUTDOWN", "KILL main"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            proxy.command(command, USER)


def test_a_bad_command_leaves_the_session_usable(proxy):
    with proxy.connect("pgbouncer", "postgres") as console:
        for command in (
            "select 1",
            "show",
            "show nothing",
            "resume",
            "kill",
            "set pool_mode=session",
            'pause "',
        ):
            with pytest.raises(psycopg.errors.ProtocolViolation):
                console.execute(command)
        for command in (";", "-- ping", "SET extra_float_digits = 3", "/* x */ Show Version ; show lists"):
            console.execute(command)


@pytest.mark.parametrize("name", ["", '"main"'])
def test_pause_waits_for_transactions_and_holds_new_ones(proxy, server, background, name):
    with proxy.connect("main") as first, proxy.connect("main") as second:
        with first.transaction():
            pausing = background(proxy.command, f"PAUSE {name}")
            eventually(lambda: proxy.row("DATABASES", name="main", paused=1))
            held = background(second.execute, "select 2")
            eventually(lambda: proxy.row("POOLS", database="main", cl_waiting=1))
            assert not pausing.done()
        pausing.result(30)
        eventually(lambda: server.sessions(database=FIRST) == 0)
        if name:
            assert proxy.value("select 1", SECOND) == 1
        assert not held.done()
        proxy.command(f"RESUME {name}")
        assert held.result(30).fetchone() == (2,)


def test_disable_kill_and_reconnect(proxy):
    with proxy.connect("main") as client:
        pid = client.execute("select pg_backend_pid()").fetchone()
        proxy.command("DISABLE main; RECONNECT main; WAIT_CLOSE main")
        with pytest.raises(psycopg.OperationalError, match="is disabled"):
            proxy.connect("main")
        assert client.execute("select pg_backend_pid()").fetchone() != pid
        proxy.command("KILL main; ENABLE main; RESUME main")
        with pytest.raises(psycopg.OperationalError):
            client.execute("select 1")
    assert proxy.value("select 1", "main") == 1


def test_sighup_moves_clients_to_a_changed_target_between_transactions(proxy, server):
    with proxy.connect("main") as client:
        with client.transaction():
            files(proxy.directory, server, dbname=SECOND)
            proxy.process.send_signal(signal.SIGHUP)
            eventually(lambda: proxy.row("DATABASES", name="main", database=SECOND))
            assert client.execute("select current_database()").fetchone() == (FIRST,)
        assert client.execute("select current_database()").fetchone() == (SECOND,)


def test_a_bad_file_keeps_the_old_configuration(proxy):
    for fault in ({"pool_mode": "sesion"}, {"client_tls_sslmode": "require"}, {"logfile": "no/such/place"}):
        with pytest.raises(
            psycopg.errors.ConfigFileError, match=r"configuration stays: .*pgbouncer.ini:\d+: "
        ):
            proxy.reload(dbname=SECOND, **fault)
        assert proxy.value("select current_database()", "main") == FIRST


def test_a_removed_user_is_disconnected_everywhere(proxy):
    with proxy.connect("main", USER) as client, proxy.connect("pgbouncer", USER) as console:
        with proxy.connect("main") as other:
            proxy.reload(users=("app", "postgres"))
            assert other.execute("select 1").fetchone() == (1,)
        for connection in (client, console):
            with pytest.raises(psycopg.OperationalError):
                connection.execute("show timezone")
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        proxy.connect("main", USER)


def test_a_user_removed_during_its_login_does_not_get_in(proxy):
    proxy.reload(auth_type="plain")
    with proxy.raw() as client:
        client.start(USER, "main")
        proxy.reload(auth_type="plain", users=("app", "postgres"))
        assert sqlstate(client.ask(wire.message(b"p", PASSWORD.encode() + b"\0"))) == "28P01"


def test_a_reload_changes_the_pools_times_and_names_what_it_cannot_change(proxy, server):
    proxy.reload(server_idle_timeout=0.1, listen_backlog=7)
    assert "listen_backlog changes only at a restart" in proxy.log
    proxy.value("select 1", "main")
    eventually(lambda: server.sessions(database=FIRST) == 0)

import os
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

import testbed
from forebay._cli import main

COMMAND = [sys.executable, "-m", "forebay", "demo"]
PASSWORD = "s3cret/{p@ss}"
SCHEMES = ["postgresql", "postgresql+asyncpg"]


@pytest.fixture(scope="module")
def server():
    """Its own server, since the tests compare the whole list of databases."""
    with testbed.Postgres(max_connections=100) as server:
        server.create_role("maker", password=PASSWORD, createdb=True)
        server.create_role("plain", password=PASSWORD)
        server.create_role("limited", password=PASSWORD, createdb=True, connection_limit=12)
        server.create_databases(["forebay_demo_bystander"], "create table kept as select 7", owner="maker")
        yield server


@pytest.fixture
def postgres(server):
    """Fails the test unless it leaves the server as it found it."""
    before = databases(server)
    yield server
    assert databases(server) == before
    with server.admin("forebay_demo_bystander") as admin:
        tables = admin.execute("select tablename from pg_tables where schemaname = 'public'").fetchall()
        assert tables == [("kept",)]
        assert admin.execute("table kept").fetchall() == [(7,)]


def databases(server):
    with server.admin() as admin:
        return {name for (name,) in admin.execute("select datname from pg_database")}


def demo(*arguments, **environment):
    result = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, check=False, env=os.environ | environment
    )
    assert "s3cret" not in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def figures(output, label):
    """The LRU's figure and forebay's."""
    found = re.search(rf"^{label} +([\d,]+) +([\d,]+)$", output, re.MULTILINE)
    return [int(figure.replace(",", "")) for figure in found.groups()]


def assert_both_served(result):
    assert result.returncode == 0, result.stderr
    assert min(figures(result.stdout, "requests served")) > 0
    assert min(figures(result.stdout, "connects")) > 0
    assert figures(result.stdout, "requests failed")[1] == 0
    assert 0 < figures(result.stdout, "peak connections")[1] <= 30
    assert "another tenant" not in result.stdout


def test_it_runs_on_sqlite_in_a_narrow_pipe_and_leaves_no_file(tmp_path):
    directory = tmp_path / "an odd näme %41"
    directory.mkdir()
    result = demo("--seconds", "1", COLUMNS="40", TMPDIR=str(directory))
    assert_both_served(result)
    assert "163 tenants" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 40
    assert "\x1b" not in result.stdout
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_runs_on_postgresql_in_databases_of_its_own(postgres, scheme):
    url = postgres.url("forebay_demo_bystander", "maker", scheme) + "?dbname=forebay_demo_bystander"
    assert_both_served(demo("--url", url, "--seconds", "1", "--tenants", "5"))


@pytest.mark.parametrize(
    ("ending", "tenants", "stage"),
    [(signal.SIGINT, "163", "Creating tenants"), (signal.SIGTERM, "3", "Load on LRU")],
)
def test_signals_leave_nothing_even_when_repeated(postgres, ending, tenants, stage):
    before = databases(postgres)
    arguments = ["--url", postgres.url("postgres", "maker"), "--seconds", "100", "--tenants", tenants]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert any(stage in line for line in process.stdout)
        testbed.eventually(lambda: len(databases(postgres) - before) > 2)
        process.send_signal(ending)
        assert any("Removing" in line for line in process.stdout)
        process.send_signal(ending)
    assert process.returncode in (128 + ending, -ending)


def test_losing_its_connections_is_an_error_that_leaves_nothing(postgres):
    arguments = ["--url", postgres.url("postgres", "maker"), "--seconds", "100", "--tenants", "3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *arguments], text=True, **pipes) as process:
        assert any("Load on LRU" in line for line in process.stdout)
        postgres.kill_sessions("maker")
        _, errors = process.communicate()
    assert process.returncode == 1
    assert errors.startswith("Error: ")


def test_a_closed_pipe_leaves_nothing(postgres):
    arguments = ["--url", postgres.url("postgres", "maker"), "--seconds", "0.2", "--tenants", "3"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert any("Creating tenants" in line for line in process.stdout)
        process.stdout.close()
    assert process.returncode == 1


def refusal(*arguments):
    result = CliRunner().invoke(main, ["demo", *arguments])
    assert isinstance(result.exception, SystemExit)
    assert result.exit_code != 0
    assert "s3cret" not in result.output
    return result.output


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("user", "advice"), [("plain", "ALTER ROLE plain CREATEDB"), ("limited", "needs 35 free connections")]
)
def test_a_role_that_cannot_run_it_is_told_why(postgres, scheme, user, advice):
    assert advice in refusal("--url", postgres.url("postgres", user, scheme))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_wrong_password_is_named_but_not_shown(postgres, scheme):
    url = postgres.url("postgres", "maker", scheme).replace("s3cret", "s3cret-wrong")
    assert "password authentication failed" in refusal("--url", url)


def test_a_name_that_exists_already_is_never_dropped(postgres, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "taken")
    postgres.create_databases(["forebay_demo_taken_t0000"], owner="maker")
    assert "exist" in refusal("--url", postgres.url("postgres", "maker"))
    assert "forebay_demo_taken_t0000" in databases(postgres)
    postgres.drop_databases(["forebay_demo_taken_t0000"])


@pytest.mark.parametrize(("scheme", "driver"), [(SCHEMES[0], "psycopg"), (SCHEMES[1], "asyncpg")])
def test_a_missing_driver_names_its_extra(postgres, monkeypatch, scheme, driver):
    url = postgres.url("postgres", "maker", scheme)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, driver, None)
        assert f"pip install '{driver}" in refusal("--url", url)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--url", "mysql://app:s3cret@{server}/app"], "must start with"),
        (["--url", "password=s3cret"], "must start with"),
        (["--url", "postgresql://app:x@s3cret@{server}/app"], "Percent-encode"),
        (["--url", "postgresql://app:s3cret/x@{server}/app"], "Percent-encode"),
        (["--url", "postgresql://app:s3cret%zz@{server}/app"], "cannot connect"),
        (["postgresql://app:s3cret@{server}/app"], "with --url"),
        (["--seconds", "nan"], "above 0"),
    ],
)
def test_bad_input_is_refused_without_its_password(server, arguments, advice):
    assert advice in refusal(*(word.format(server=f"{server.host}:{server.port}") for word in arguments))


def test_help_loads_neither_the_demo_nor_a_driver():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--url" in result.stdout
    assert not re.search(
        r"\| +(forebay\._cli\.demo\.\w+|forebay\._pool|psycopg|asyncpg|rich)$", result.stderr, re.MULTILINE
    )

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forebay
import testbed
from forebay._examine import examine
from forebay._examine.redaction import shape_of, without_secrets
from forebay._sql import MYSQL, POSTGRESQL
from forebay._tenancy.urls import parse


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sqlite:///app.db", "no server"),
        ("redis://:hunter2@127.0.0.1", "starts with one of"),
        ("postgresql://u_{tenant}:hunter2@127.0.0.1/app", "one tenant's name"),
        ("postgresql://app:hunter2@127.0.0.1/t_{name}", "unknown placeholder"),
        ("postgresql://app:hunter2/x@127.0.0.1/app", "percent-encode"),
        ("postgresql://app:hunter2@127.0.0.1:PORT/app", "refused"),
        ("postgresql://app:hunter2@127.0.0.1:PORT/app?colour=red", "colour"),
        ("mysql://app:hunter2@127.0.0.1:PORT/app", "refused"),
        ("mysql://app:hunter2@127.0.0.1:PORT/app?ssl-ca=missing.pem", "No such file"),
        ("mongodb://app:hunter2@127.0.0.1:PORT/app", "refused"),
    ],
)
def test_what_cannot_be_examined(url, message):
    with pytest.raises(forebay.Error, match=message) as raised:
        examine(url.replace("PORT", str(testbed.free_port())))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("seconds", [0, -1, 61, float("nan")])
def test_the_watch_is_bounded(seconds):
    with pytest.raises(forebay.ConfigError, match="at most 60"):
        examine("postgresql://127.0.0.1:1/app", seconds)


def test_a_missing_driver_names_its_extra():
    program = """
import sys
sys.modules.update(psycopg=None, asyncpg=None, pymysql=None, pymongo=None)
import forebay._examine
for scheme in ("postgresql+asyncpg", "mysql+asyncmy", "mongodb"):
    try:
        forebay._examine.examine(f"{scheme}://127.0.0.1:1/app")
    except forebay.ConfigError as error:
        print(str(error).partition('pip install ')[2][1:8])
"""
    extras = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert extras == ["psycopg", "asyncmy", "pymongo"]


@given(st.text("'\"\\$/*-#; \nZ"), st.integers(0, 80), st.sampled_from([POSTGRESQL, MYSQL]))
def test_no_value_shows_wherever_the_server_cuts_a_statement(value, length, dialect):
    literal = dialect.literal(f"Z{value}Z")
    statement = f"alter role app password {literal} /* Z */ valid until {literal}"
    assert "Z" not in shape_of(statement[:length], dialect.name)


def test_the_shape_of_a_statement():
    statement = "SELECT \"é\", $1, 4111, e'x', $a$x$a$\n  FROM t -- x"
    assert shape_of(statement, "postgresql") == 'SELECT "é", $1, ?, ?, ? FROM t'


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("job p@ss p%40ss", "job *** ***"),
        ("etl postgres://bob:a@b@db/x", "etl postgres://bob:***@db/x"),
        ("etl postgres://bob:cut-sho", "etl postgres://bob:***"),
        ("etl PGPASSWORD='a b' run", "etl PGPASSWORD=***"),
        ("sidekiq 7.1 [0 of 5 busy]", "sidekiq 7.1 [0 of 5 busy]"),
    ],
)
def test_credentials_in_a_name(text, shown):
    assert without_secrets(text, parse("postgresql://app:p%40ss@db/app").login) == shown

"""These tests count every session on a server and fill it, so they start servers of their own."""

import contextlib
import json
import threading
import time
from types import SimpleNamespace

import psycopg
import pytest

import testbed
from forebay import _examine
from forebay._examine import examine, sessions

PAUSE = 0.002
SLOTS = 23  # 20 of them usable


def look(url, seconds=PAUSE):
    found = examine(url, seconds)
    assert testbed.PASSWORD not in text_of(found)
    return found


def text_of(found):
    return json.dumps(found.as_json(), ensure_ascii=False)


def codes(found):
    return [finding.code for finding in found.findings]


def table(found, title):
    [chosen] = [each for each in found.tables if each.title == title]
    return [dict(zip(chosen.columns, row, strict=True)) for row in chosen.rows]


def statements(notes):
    return [line for note in notes for line in note.statements]


@pytest.fixture
def impatient(monkeypatch):
    """Any block counts at once, so that no test has to wait for one to age."""
    monkeypatch.setattr(sessions, "LONG_BLOCK", 0)


@pytest.fixture
def meanwhile(monkeypatch):
    """Run a function in place of the pause between the two readings, which then lasts a second."""

    def arrange(work):
        now = [time.monotonic()]

        def sleep(seconds):
            if seconds != PAUSE:
                return time.sleep(seconds)
            now[0] += 1
            return work()

        for module in (_examine.postgres, _examine.mysql, _examine.mongodb, _examine.pgbouncer):
            monkeypatch.setattr(module, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: now[0]))

    return arrange


@pytest.fixture
def background():
    """Start calls that block until the test's clean-up makes them fail."""
    threads = []

    def start(call, *args):
        def run():
            with contextlib.suppress(Exception):
                call(*args)

        threads.append(threading.Thread(target=run, daemon=True))
        threads[-1].start()

    yield start
    for thread in threads:
        thread.join(30)


@pytest.fixture(scope="package")
def small_postgres():
    with testbed.Postgres(max_connections=SLOTS) as server:
        server.create_role("other")
        server.create_databases(
            ["shop"], "create table stock (id int, note text); insert into stock values (1)"
        )
        yield server


@pytest.fixture
def pg(small_postgres, background):
    """`connect` opens a session that lasts to the end of the test."""
    server, opened = small_postgres, []

    def connect(user="app", database="shop", port=None, **options):
        url = server.url(database, user, port=port)
        opened.append(psycopg.connect(url, autocommit=True, prepare_threshold=None, **options))
        return opened[-1]

    server.connect = connect
    server.sessions()  # opens the observer
    yield server
    server.kill_sessions(None)
    with server.admin() as admin:
        admin.execute("delete from pg_db_role_setting")
    for connection in opened:
        with connection.lock:
            connection.close()

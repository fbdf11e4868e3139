"""Each test has a namespace of its own, so it sees only the processes that it starts."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest
from click.testing import CliRunner

from forebay._cli import main
from forebay._observe import channel

HERE = Path(__file__).parent
TENANTS = ("acme", "globex")
QUERY = "pool.execute('select 1', tenant='acme')"
POOL = f"import forebay; pool = forebay.Pool(URL, max_connections=5, name='db'); {QUERY}"
LEAK = """
import gc
for _ in range(4):
    pool.connection("acme").__enter__()
    gc.collect()
"""
HOSTILE = "\x1b[2J\x1b]0;title\x07[bold]:smile:\u202e\r\n[/]x"


@pytest.fixture(autouse=True)
def namespace(monkeypatch, tmp_path):
    channel.start()  # or this process might open its channel in the test's namespace
    monkeypatch.setenv("FOREBAY_CHANNEL", name := uuid.uuid4().hex)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return name


@pytest.fixture
def url(tmp_path):
    for tenant in TENANTS:
        with contextlib.closing(sqlite3.connect(tmp_path / f"{tenant}.db")) as conn:
            conn.execute("create table orders (id)")
    return f"sqlite:///{tmp_path}/{{tenant}}.db"


@pytest.fixture
def launch(url):
    """Start Python with arguments. Whatever it has started is killed with it at the end of the test."""

    def launch(*arguments, env=(), **options):
        environment = {**os.environ, "URL": url, **dict(env)}
        process = subprocess.Popen([sys.executable, *arguments], env=environment, process_group=0, **options)
        stack.enter_context(process)
        stack.callback(kill, process)
        return process

    def kill(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with contextlib.ExitStack() as stack:
        yield launch


class Puppet:
    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def send(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)

    def __call__(self, code):
        self.send(code)
        return json.loads(self.process.stdout.readline())

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)


@pytest.fixture
def puppet(launch, url):
    def start(code=POOL, *arguments, flags=(), **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started = Puppet(launch(*flags, HERE / "puppet.py", *arguments, **pipes, **options))
        started(f"URL = {url!r}")
        started(code)
        return started

    return start


def forebay(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)

"""The proxy as a process: starting, stopping, being watched, and sharing a budget."""

import os
import resource
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import psycopg
import pytest

from forebay import ConfigError
from forebay._proxy.config import ProxyConfig
from forebay._proxy.listeners import Listeners
from testbed.server import HOST, PASSWORD, free_port
from testbed.waiting import eventually
from tests.proxy.operating import Running


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def test_a_url_alone_asks_for_its_password_and_sigterm_lets_transactions_finish(postgres, tmp_path):
    url = f"postgresql://app@{HOST}:{postgres.port}"
    files = ["--set", "pidfile=proxy.pid", "--set", "logfile=proxy.log"]
    with Running(tmp_path, "--url", url, "--max-connections", 2, *files, PGPASSWORD=PASSWORD) as proxy:
        assert (tmp_path / "proxy.pid").read_text() == f"{proxy.process.pid}\n"
        for login in (("app", "wrong"), ("postgres", PASSWORD)):
            with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
                proxy.connect("postgres", *login)
        with proxy.connect("postgres") as busy, proxy.connect("postgres") as idle:
            with busy.transaction():
                proxy.process.terminate()
                eventually(lambda: not is_listening(proxy.port))
                with pytest.raises(psycopg.OperationalError):
                    idle.execute("select 1")
                assert busy.execute("select 1").fetchone() == (1,)
            assert proxy.process.wait(30) == 0
    assert not (tmp_path / "proxy.pid").exists()
    assert "stopped" in (tmp_path / "proxy.log").read_text()


def test_the_process_list_shows_no_password(postgres, tmp_path):
    with Running(tmp_path, f"--url={postgres.url('postgres')}", "--max-connections", 30) as proxy:
        title = Path(f"/proc/{proxy.process.pid}/cmdline").read_text()
        assert "--url=postgresql://... --max-connections 30" in title
        assert PASSWORD not in title


def test_a_second_signal_ends_open_transactions(postgres, tmp_path):
    with Running(tmp_path, "--url", postgres.url("postgres"), "--set", "shutdown_timeout=600") as proxy:
        with proxy.connect("postgres") as client:
            client.execute("begin")
            proxy.process.send_signal(signal.SIGINT)
            eventually(lambda: "shutting down" in proxy.log)
            proxy.process.terminate()
            assert proxy.process.wait(30) == 0
            with pytest.raises(psycopg.OperationalError):
                client.execute("commit")


def test_silent_connections_beyond_the_file_limit_do_not_lock_clients_out(postgres, tmp_path):
    with Running(tmp_path, "--url", postgres.url("postgres"), "--max-connections", 2) as proxy:
        soft, hard = resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE)
        assert soft >= min(hard, 10_000)
        resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, (64, 128))
        proxy.command("RELOAD", "app")
        assert "the limit of 128 open files leaves room for" in proxy.log
        with ExitStack() as stack:
            for _ in range(200):
                stack.enter_context(proxy.raw())
            assert proxy.value("select 1", "postgres") == 1


async def test_a_socket_file_is_replaced_only_if_its_owner_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = ProxyConfig(unix_socket_dir=".", unix_socket_mode=0o700)
    with socket.socket(socket.AF_UNIX) as owner:
        owner.bind(".s.PGSQL.6432")
        owner.listen()
        with pytest.raises(ConfigError, match="already in use; change unix_socket_dir"):
            Listeners(config)
    listeners = Listeners(config)
    assert (tmp_path / ".s.PGSQL.6432").stat().st_mode & 0o777 == 0o700
    listeners.close()
    assert not list(tmp_path.iterdir())


def test_metrics_doctor_and_top_see_the_proxy(postgres, tmp_path):
    port, channel = free_port(), {"FOREBAY_CHANNEL": uuid.uuid4().hex[:12]}

    def run(*arguments):
        command = [sys.executable, "-m", "forebay", *arguments]
        return subprocess.run(command, env=os.environ | channel, capture_output=True, text=True, check=False)

    arguments = ["--url", postgres.url("postgres"), "--max-connections", 7, "--metrics-port", port]
    with Running(tmp_path, *arguments, "--set", "pool_name=gateway", **channel) as proxy:
        with proxy.connect("postgres") as client, client.transaction():
            with urlopen(f"http://{HOST}:{port}/metrics") as response:
                metrics = response.read().decode()
            assert 'forebay_max_connections{pool="gateway"} 7.0' in metrics
            assert 'forebay_connections{pool="gateway",state="in_use"} 1.0' in metrics
            report = run("doctor", "--json").stdout
            assert "gateway" in report
            assert PASSWORD not in report
            assert "gateway" in run("top", "--once").stdout
            console = run("doctor", postgres.url("pgbouncer", port=proxy.port), "--seconds", "0.1")
            assert console.returncode == 0, console
            assert "postgres" in console.stdout


def test_two_proxies_share_one_budget(postgres, valkey, tmp_path):
    user = "proxy_fleet"
    postgres.create_role(user)
    arguments = ["--url", postgres.url("postgres", user), "--max-connections", 4, "--fleet-url", valkey.url()]
    arguments += ["--fleet-max-connections", 4, "--set", f"fleet_name={uuid.uuid4().hex}"]
    count = "select count(*), pg_sleep(0.02) from pg_stat_activity where usename = current_user"

    def work(proxy):
        with proxy.connect("postgres", user) as client:
            return max(client.execute(count).fetchone()[0] for _ in range(10))

    with Running(tmp_path, *arguments) as first, Running(tmp_path, *arguments) as second:
        with ThreadPoolExecutor(12) as executor:
            assert 2 <= max(executor.map(work, [first, second] * 6)) <= 4

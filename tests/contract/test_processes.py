"""Forks, gevent and exits. The assertions that need a process of their own are in `programs`."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(program, backend, *arguments, flags=()):
    kind = "async" if backend.asynchronous else "threads"
    command = [sys.executable, *flags, "-m", f"tests.contract.programs.{program}"]
    command += [backend.url("{tenant}"), kind, *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, process_group=0
    ) as process:
        try:
            output, errors = process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, errors
    return output, errors


async def test_a_forked_child_leaves_its_parents_connections_alone(backend, fresh_id):
    _, errors = run("forking", backend, "hooks", fresh_id)
    assert "Traceback" not in errors


async def test_a_fork_that_runs_no_hooks_is_noticed(thread_backend, fresh_id):
    _, errors = run("forking", thread_backend, "no-hooks", fresh_id)
    assert "Traceback" not in errors


async def test_an_exit_without_close_is_prompt_and_silent(backend):
    last_line_at, errors = run("exiting", backend, flags=["-W", "error", "-X", "dev"])
    assert all(line.startswith("Executing <") for line in errors.splitlines()), (
        errors
    )  # a slow step, to asyncio
    assert time.time() - float(last_line_at) < 2  # the shortest time for which the pool's threads linger


@pytest.mark.parametrize("patched", ["first", "late"])
async def test_greenlets_share_the_budget_and_can_be_killed(thread_backend, patched):
    _, errors = run("green", thread_backend, patched, thread_backend.slow_query)
    assert "Traceback" not in errors


async def test_gunicorn_workers_connect_once_after_preloading(thread_backend):
    def get(tenant):
        client = http.client.HTTPConnection(*listener.getsockname(), timeout=20)
        client.request("GET", f"/{tenant}")
        with client.getresponse() as response:
            answer = response.read().decode().split()
        client.close()
        return answer

    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--no-control-socket"]
        command += [f"--bind=fd://{listener.fileno()}", "tests.contract.programs.preloaded"]
        environment = {**os.environ, "TENANT_URL": thread_backend.url("{tenant}")}
        with subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[listener.fileno()]) as server:
            try:
                with ThreadPoolExecutor(4) as clients:
                    answers = list(clients.map(get, "ab" * 50))
            finally:
                server.terminate()
    assert [name for name, _ in answers] == list("ab" * 50)
    assert {connects for _, connects in answers} <= {"1", "2"}

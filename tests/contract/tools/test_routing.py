import contextlib
import http.client
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import forebay
from testbed.programs import find_program
from testbed.server import HOST, Server

PAGE = (Path(__file__).parents[3] / "docs/routing.md").read_text()


def test_the_choice_never_changes():
    assert "".join(forebay.replica_for(n, list("abcd")) for n in range(24)) == "daccbdbccdcbadaababbacad"


def test_a_new_replica_takes_its_share_and_nothing_else_moves():
    replicas = [f"r{n}" for n in range(5)]
    pairs = [
        (forebay.replica_for(n, replicas[:4]), forebay.replica_for(n, replicas[::-1])) for n in range(3000)
    ]
    assert {after for before, after in pairs if before != after} == {"r4"}
    assert all(520 < share < 680 for share in Counter(after for _, after in pairs).values())


def test_shares_follow_weights():
    assert 1420 < sum(forebay.replica_for(n, {"a": 1, "b": 3}) == "b" for n in range(2000)) < 1580


@pytest.mark.parametrize("replicas", [[], "ab", 3, [1], {"a": 0}, {"a": float("nan")}])
def test_bad_replicas_are_refused(replicas):
    with pytest.raises(forebay.ConfigError):
        forebay.replica_for("acme", replicas)


class Replica(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.send_header("Replica", self.server.name)
        self.end_headers()

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a health check hangs up
            super().handle()

    def log_message(self, *_):
        pass


@pytest.fixture
def replicas():
    servers = {f"app{n}": ThreadingHTTPServer((HOST, 0), Replica) for n in (1, 2, 3)}
    for name, server in servers.items():
        server.name = name
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield servers
    for server in servers.values():
        server.shutdown()
        server.server_close()


class Proxy(Server):
    """Runs the page's recipe, with only the addresses changed and the lines of absent replicas removed."""

    def __init__(self, kind, replicas):
        super().__init__()
        self._kind, self._program = kind, find_program(kind)
        recipe = re.search(f"```{kind}\n(.*?)```", PAGE, re.DOTALL)[1]
        for name, server in replicas.items():
            recipe = recipe.replace(f"{name}:8000", f"{HOST}:{server.server_port}")
        recipe = re.sub(r".*app\d:8000.*\n", "", recipe)
        self._recipe = re.sub(r"(listen|bind) :?80\b", rf"\1 {HOST}:{self.port}", recipe)

    def _command(self):
        if self._kind == "haproxy":
            return [self._program, "-db", "-n", 100, "-f", self._write("proxy.conf", self._recipe)]
        paths = "".join(
            f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        text = "daemon off; master_process off; pid pid; events {}"
        text += f"http {{access_log off; {paths}{self._recipe}}}"
        return [self._program, "-e", "stderr", "-p", self.directory, "-c", self._write("proxy.conf", text)]

    def route(self, tenants):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=10)) as client:
            chosen = []
            for tenant in tenants:
                client.request("GET", "/", headers={"X-Tenant": tenant} if tenant else {})
                with client.getresponse() as response:
                    chosen.append(response.headers["Replica"])
            return chosen


@pytest.mark.parametrize("kind", ["nginx", "haproxy"])
def test_the_recipes_are_sticky_and_move_only_a_leavers_tenants(kind, replicas):
    tenants = [f"tenant-{n}" for n in range(150)]
    with Proxy(kind, replicas) as proxy:
        before = proxy.route(tenants)
        assert proxy.route(tenants[:30]) == before[:30]
        assert len(set(proxy.route([None] * 20))) > 1
    assert all(before.count(name) > 20 for name in replicas)
    with Proxy(kind, {name: server for name, server in replicas.items() if name != "app1"}) as proxy:
        after = proxy.route(tenants)
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {"app1"}

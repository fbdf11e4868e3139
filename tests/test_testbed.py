"""The relay does what the fault tests take it to do."""

import contextlib
import select
import socket
import subprocess
import sys
import time

import pytest

from testbed import Relay, eventually


class Listener:
    """A server whose end of each connection the test drives by hand."""

    def __init__(self, stack):
        self.stack = stack
        self.socket = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = self.socket.getsockname()[1]

    def dial(self, port):
        return self.stack.enter_context(socket.create_connection(("127.0.0.1", port)))

    def answer(self):
        return self.stack.enter_context(self.socket.accept()[0])

    def pair(self, port):
        return self.dial(port), self.answer()


@pytest.fixture
def listener():
    with contextlib.ExitStack() as stack:
        yield Listener(stack)


@pytest.fixture
def relay(listener):
    with Relay(listener.port) as relay:
        yield relay


def read(sock, size):
    return sock.recv(size, socket.MSG_WAITALL)


def are_silent(*sockets):
    return not select.select(sockets, [], [], 0.05)[0]


def test_a_half_close_is_passed_on_and_the_flow_counts_until_both_ends_close(listener, relay):
    client, server = listener.pair(relay.port)
    client.sendall(b"question")
    client.shutdown(socket.SHUT_WR)
    assert read(server, 100) == b"question"
    assert relay.open == 1
    server.sendall(b"answer")
    server.close()
    assert read(client, 100) == b"answer"
    assert (relay.open, relay.peak, relay.total, relay.sent) == (0, 1, 1, b"question")


def test_latency_delays_and_keeps_order_when_it_is_lowered(listener, relay):
    client, server = listener.pair(relay.port)
    relay.latency = 0.2
    started = time.monotonic()
    client.sendall(b"1")
    eventually(lambda: relay.sent)
    relay.hold("new")  # Returns only after the relay has queued what it recorded.
    relay.latency = 0
    client.sendall(b"2")
    assert read(server, 2) == b"12"
    assert time.monotonic() - started >= 0.1


def test_a_hold_keeps_data_and_closes_until_resumed(listener, relay):
    client, server = listener.pair(relay.port)
    relay.hold()
    client.sendall(b"late")
    server.shutdown(socket.SHUT_WR)
    assert are_silent(client, server)
    relay.resume()
    assert (read(server, 4), read(client, 1)) == (b"late", b"")


def test_holding_replies_lets_requests_through(listener, relay):
    client, server = listener.pair(relay.port)
    relay.hold("replies")
    client.sendall(b"?")
    server.sendall(read(server, 1))
    assert are_silent(client)
    relay.resume()
    assert read(client, 1) == b"?"


def test_holding_new_flows_spares_old_ones_and_drops_those_given_up(listener, relay):
    client, server = listener.pair(relay.port)
    relay.hold("new")
    listener.dial(relay.port).close()
    listener.dial(relay.port).sendall(b"new")
    client.sendall(b"old")
    assert read(server, 3) == b"old"
    eventually(lambda: (relay.total, relay.open) == (3, 2))
    assert are_silent(listener.socket)
    relay.resume()
    assert read(listener.answer(), 3) == b"new"


def test_refusing_then_accepting_for_another_target(listener, relay):
    relay.refuse()
    with pytest.raises(ConnectionRefusedError):
        listener.dial(relay.port)
    other = Listener(listener.stack)
    relay.retarget(other.port)
    relay.accept()
    client, server = other.pair(relay.port)
    server.sendall(b"other")
    assert read(client, 5) == b"other"


def test_forgetting_resets_the_client(listener, relay):
    client, _ = listener.pair(relay.port)
    relay.forget()
    with pytest.raises(ConnectionResetError):
        client.recv(1)
    assert relay.open == 0


def test_forgetting_silently_tells_neither_end(listener, relay):
    client, server = listener.pair(relay.port)
    server.sendall(b"up")
    assert read(client, 2) == b"up"
    relay.forget(silently=True)
    client.sendall(b"lost")
    relay.resume()
    assert are_silent(client, server)
    assert relay.open == 0


def test_the_relay_runs_as_its_own_process(listener, pytestconfig):
    command = [sys.executable, "-m", "testbed.relay", str(listener.port), "--latency", "0.005"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as process:
        try:
            client, server = listener.pair(int(process.stdout.readline()))
            client.sendall(b"hello")
            assert read(server, 5) == b"hello"
        finally:
            process.terminate()

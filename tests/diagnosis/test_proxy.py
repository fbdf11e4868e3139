"""The proxy has caps of its own, and a diagnosis must name the one that is full."""

import contextlib
import json
import subprocess
import sys
import threading
import uuid

import psycopg
import pytest

from testbed.proxy import Proxy
from testbed.waiting import eventually


@pytest.fixture(scope="module")
def server(postgres):
    postgres.create_databases(["diagnosed_proxy"])
    return postgres


def connect(proxy):
    return contextlib.closing(psycopg.connect(proxy.url("diagnosed_proxy"), autocommit=True))


def test_the_remedy_is_a_larger_pool_size(server, monkeypatch):
    def client():
        with connect(proxy) as conn:
            while not stop.is_set():
                conn.execute("select pg_sleep(0.01)")

    def advice():
        command = [sys.executable, "-m", "forebay", "doctor", "--json"]
        output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return "Raise pool_size from 2 to" in output and json.loads(output)

    monkeypatch.setenv("FOREBAY_CHANNEL", uuid.uuid4().hex[:8])
    stop, clients = threading.Event(), [threading.Thread(target=client) for _ in range(8)]
    with Proxy(server, "transaction", default_pool_size=2) as proxy:
        for thread in clients:
            thread.start()
        try:
            eventually(advice)
        finally:
            stop.set()
            for thread in clients:
                thread.join()


def test_a_timeout_names_the_cap(server):
    with Proxy(server, "transaction", max_db_connections=1, query_wait_timeout=1) as proxy:
        with connect(proxy) as holder, connect(proxy) as waiter, holder.transaction():
            with pytest.raises(psycopg.Error, match="all 1 that max_db_connections allows are in use"):
                waiter.execute("select 1")

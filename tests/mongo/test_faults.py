"""Closing, outages, forks, event loops and secrets."""

import asyncio
import logging
import subprocess
import sys
import traceback

import pymongo.errors
import pytest

import forebay
import testbed
from tests.harness import TENANTS, release, until
from tests.mongo.conftest import backend_on, observed, owner, visit

FORKING = """
import asyncio, gc, os, sys, forebay

async def owner(pool, tenant):
    if isinstance(pool, forebay.Pool):
        with pool.connection(tenant) as db:
            return db.owner.find_one()["name"]
    async with pool.connection(tenant) as db:
        return (await db.owner.find_one())["name"]

pool = getattr(forebay, sys.argv[1])(sys.argv[2])
loop = asyncio.new_event_loop()
assert loop.run_until_complete(owner(pool, "a")) == "a"
if (child := os.fork()) == 0:
    gc.collect()
    assert asyncio.run(owner(pool, "b")) == "b"
    sys.exit(pool.stats().connects != 1)
assert os.waitpid(child, 0)[1] == 0
assert loop.run_until_complete(owner(pool, "a")) == "a"
assert pool.stats().connects == 1
if closing := pool.close():
    loop.run_until_complete(closing)
"""


@pytest.fixture(scope="module")
def restartable():
    with testbed.Mongo() as server, observed(server) as observers:
        yield server, observers


async def test_close_stops_a_read_and_leaves_no_socket(backend):
    subject = backend.pool()
    lease = await subject.connection("a")
    read = asyncio.create_task(lease.call(lease.conn.owner.find_one, {"$where": "sleep(10000)"}))
    await backend.running("find")
    await subject.call(subject.pool.close, 0)
    assert backend.sockets() == 0
    with pytest.raises(forebay.PoolClosed):
        await read
    await lease.release()


async def test_an_idle_client_closes_with_its_last_seat(backend):
    subject = backend.pool(idle_timeout=0.05)
    await visit(subject, TENANTS)
    await until(lambda: backend.sockets() == 0)
    await visit(subject, TENANTS)


async def test_a_dead_server_is_unavailable_and_a_restarted_one_serves_again(restartable, asynchronous):
    async with backend_on(*restartable, asynchronous) as backend:
        subject = backend.pool(max_connections=4)
        await release(await subject.fill("abc"))
        await asyncio.to_thread(backend.server.stop)
        with pytest.raises(forebay.Unavailable) as caught:
            await owner(subject, "a", timeout=1)
        assert "127.0.0.1" not in str(caught.value)
        await asyncio.to_thread(backend.server.start)
        await release(await subject.fill("abc", timeout=20))
        await visit(subject, TENANTS)
        await until(lambda: backend.sockets() == 4)  # the observer's monitor has to come back too


@pytest.mark.parametrize("verb", ["insert_one", "find_one"])
async def test_the_driver_gives_up_on_a_silent_server(backend, verb):
    with testbed.Relay(backend.server.port) as relay:
        url = backend.server.url("tenant_{tenant}", port=relay.port)
        subject = backend.pool(url, max_connections=2, statement_timeout=0.1)
        async with subject.connection("a") as lease:
            relay.hold("replies")
            with pytest.raises(pymongo.errors.NetworkTimeout):  # a retry would wait for a new socket
                await asyncio.wait_for(lease.call(getattr(lease.conn.item, verb), {"_id": 1}), 10)
            relay.resume()
        assert await owner(subject, "b") == "b"
        await subject.call(subject.pool.close)


async def test_a_child_neither_uses_nor_closes_its_parents_sockets(backend):
    kind = "AsyncPool" if backend.asynchronous else "Pool"
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", FORKING, kind, backend.url()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("asynchronous", [True])
@pytest.mark.parametrize("orderly", [True, False])
async def test_a_pool_follows_the_application_to_another_event_loop(backend, orderly):
    subject, stopped = backend.pool(max_connections=2), asyncio.new_event_loop()
    run = asyncio.run if orderly else stopped.run_until_complete
    assert await asyncio.to_thread(run, owner(subject, "a")) == "a"
    assert backend.sockets() == (0 if orderly else 2)
    assert await owner(subject, "b") == "b"
    assert backend.sockets() == 2
    for task in asyncio.all_tasks(stopped):
        task.cancel()
    await asyncio.to_thread(stopped.run_until_complete, asyncio.sleep(0.01))
    stopped.close()


async def test_a_wrong_password_is_refused_and_never_shown(backend, caplog):
    caplog.set_level(logging.DEBUG, "forebay")
    secret = "not-the-right-one"
    subject = backend.pool(password=secret)
    with pytest.raises(forebay.Unavailable) as caught:
        await owner(subject, "a")
    assert caught.value.__cause__.code == 18
    await subject.at_rest()
    assert backend.sockets() == 0
    async with backend.pool().connection("a") as lease:
        shown = "".join([*traceback.format_exception(caught.value), caplog.text, repr(lease.conn.item)])
    assert secret not in shown
    assert backend.server.passwords["app"] not in shown


async def test_a_rotated_password_serves_new_seats_of_the_same_client(backend):
    admin, password = backend.root.admin, "first"
    admin.command("createUser", "rotated", pwd=password, roles=["readAnyDatabase"])
    try:
        subject = backend.pool(backend.url(user="rotated"), password=lambda: password)
        async with subject.connection("a"):
            admin.command("updateUser", "rotated", pwd=(password := "second"))
            assert await owner(subject, "b") == "b"
            assert backend.sockets() == 3
    finally:
        admin.command("dropUser", "rotated")

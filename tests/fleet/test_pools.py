"""Every kind of pool in a fleet. Two pools of one process are two members, as two processes are."""

import asyncio
import contextlib
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import forebay
import forebay.sqlalchemy
from forebay._fleet import survey
from testbed import eventually
from tests.contract.conftest import backend, tenant_postgres  # noqa: F401
from tests.fleet.conftest import hasty
from tests.harness import logged, release, until

SOON = 30


def shares(fleet):
    return sorted(member.share for member in survey(fleet).members)


async def test_a_slot_moves_only_once_its_lease_has_ended(backend, local):  # noqa: F811
    fleet = hasty(local, 2)
    first, second = (backend.pool(fleet=fleet, acquire_timeout=SOON) for _ in range(2))
    leases = await first.fill("ab")
    waiter = asyncio.ensure_future(second.owner("c"))
    await until(lambda: len(now := shares(fleet)) == 2 and sum(now) < 2)
    with pytest.raises(forebay.AcquireTimeout, match="has 0 of the fleet's 2 connections, other") as timeout:
        await second.connection("c", timeout=0.02)
    assert timeout.value.limit == "fleet"
    assert [await lease.value("SELECT name FROM owner") for lease in leases] == ["a", "b"]
    await release(leases)
    assert await waiter == "c"
    assert first.stats().open + first.stats().closing <= 1
    await first.call(first.pool.close)
    await until(lambda: shares(fleet) == [2])


@pytest.mark.parametrize("kind", [forebay.Pool, forebay.AsyncPool])
async def test_mongodb_monitors_are_within_the_budget(mongo, local, kind):
    fleet = hasty(local, 3)
    pools = [kind(mongo.url("fleet"), fleet=fleet, acquire_timeout=SOON) for _ in range(2)]

    def ping(pool):
        with pool.connection() as database:
            database.command("ping")

    async def visit(pool):
        if kind is forebay.Pool:
            return await asyncio.to_thread(ping, pool)
        async with pool.connection() as database:
            return await database.command("ping")

    login = {"username": "root", "password": mongo.passwords["app"]}
    with mongo.members[0].client(**login, maxPoolSize=1) as root:

        def connections():
            return root.admin.command("serverStatus")["connections"]["current"]

        others, seen = connections(), []
        for pool in pools * 2:
            await asyncio.gather(*(visit(pool) for _ in range(4)))
            seen.append(connections() - others)
    for pool in pools:
        await pool.close() if kind is forebay.AsyncPool else pool.close()
    assert max(seen) <= 3
    assert all(pool.stats().connects >= 2 for pool in pools)


def in_turns(pools, work, callers, rounds):
    def call(pool):
        for _ in range(rounds):
            work(pool)

    with ThreadPoolExecutor(len(pools) * callers) as threads:
        list(threads.map(call, pools * callers))


def test_a_lease_can_always_reach_the_central_database_while_pools_take_turns(database, local, stack):
    db, fleet = database(2), hasty(local, 2)
    arguments = {"settings": {"app.tenant": "{tenant}"}, "central": db.url, "acquire_timeout": SOON}
    pools = [stack.enter_context(forebay.Pool(db.url, fleet=fleet, **arguments)) for _ in range(3)]

    def work(pool):
        with pool.connection("a") as conn:
            conn.execute("select pg_sleep(0.02)")
            with pool.central() as central:
                central.execute("select 1")

    in_turns(pools, work, callers=2, rounds=5)
    assert db.refusals() == 0


def test_a_nested_lease_is_served_while_pools_take_turns(database, local, stack):
    db, fleet = database(2), hasty(local, 2)
    pools = [stack.enter_context(forebay.Pool(db.url, fleet=fleet, acquire_timeout=SOON)) for _ in range(3)]

    def work(pool):
        with pool.connection() as conn:
            conn.execute("select pg_sleep(0.02)")
            pool.execute("select 1")

    for pool in pools:
        work(pool)
    in_turns(pools, work, callers=1, rounds=8)
    assert db.refusals() == 0


def test_a_pool_asks_for_no_slots_that_its_own_caps_would_leave_unused(database, local, stack):
    db, fleet = database(4), hasty(local, 4)
    capped = stack.enter_context(forebay.Pool(db.url, fleet=fleet, max_per_server=1, acquire_timeout=SOON))
    other = stack.enter_context(forebay.Pool(db.url, fleet=fleet, acquire_timeout=SOON))
    with ThreadPoolExecutor(5) as threads, capped.connection():
        waiters = [threads.submit(capped.execute, "select 1") for _ in range(4)]
        eventually(lambda: capped.stats().waiting == 4, SOON)
        with other.connection(), other.connection(), other.connection():
            late = threads.submit(capped.execute, "select 1", timeout=0.02)
            assert late.exception().limit == "max_per_server"
    assert not any(waiter.exception() for waiter in waiters)


def test_a_warm_checkout_tells_nobody(database, local, monkeypatch):
    with forebay.Pool(database(2).url, fleet=hasty(local, 2), acquire_timeout=SOON) as pool:
        pool.execute("select 1")
        calls, caller = [], threading.get_ident()
        monkeypatch.setattr(pool._engine.seat, "notice", lambda *_: calls.append(threading.get_ident()))
        for _ in range(100):
            with pool.connection():
                pass
        assert caller not in calls


def test_a_pool_whose_event_loop_has_ended_gives_way_and_one_that_is_dropped_leaves(database, local):
    db, fleet = database(2), hasty(local, 2)
    resting = forebay.AsyncPool(db.url, fleet=fleet, acquire_timeout=SOON)
    asyncio.run(resting.execute("select 1"))
    with (
        forebay.Pool(db.url, fleet=fleet, acquire_timeout=SOON) as busy,
        busy.connection(),
        busy.connection(),
    ):
        pass
    asyncio.run(resting.execute("select 1"))
    del resting
    eventually(lambda: gc.collect() is None or not shares(fleet), SOON)
    assert db.refusals() == 0


def test_the_smallest_budget_holds_and_both_sides_log_it(database, fleet_of, stack, caplog):
    db = database(2)
    for limit in (2, 5):
        stack.enter_context(forebay.Pool(db.url, fleet=fleet_of(limit))).execute("select 1", timeout=SOON)
    eventually(lambda: len(logged(caplog, "disagree on max_connections, from 2 to 5")) == 2, SOON)
    view = survey(fleet_of(1), reports=True, wait=SOON)
    assert (view.limit, sorted(member.max_connections for member in view.members)) == (2, [2, 5])
    assert view.held <= 2
    assert all(member.report["pools"] for member in view.members)


def test_sqlalchemy_takes_a_fleet(database, local):
    engine = forebay.sqlalchemy.create_engine(database(1).url, fleet=(fleet := hasty(local, 1)), name="shop")
    with contextlib.closing(forebay.sqlalchemy.pool_of(engine)), engine.connect() as conn:
        assert conn.exec_driver_sql("select 1").scalar() == 1
        assert [member.share for member in survey(fleet).members] == [1]


_DJANGO_UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, django, forebay, gevent
from django.conf import settings
from django.db import connection
from forebay._fleet import survey

user, password, port, directory = sys.argv[1:]
fleet = forebay.Fleet(directory, max_connections=1)
login = {"NAME": "postgres", "USER": user, "PASSWORD": password, "HOST": "127.0.0.1", "PORT": port}
options = {"pool": {"fleet": fleet, "acquire_timeout": 30}}
settings.configure(DATABASES={"default": {"ENGINE": "forebay.django", **login, "OPTIONS": options}})
django.setup()

def query():
    with connection.cursor() as cursor:
        cursor.execute("select pg_sleep(0.01)")

gevent.joinall([gevent.spawn(query) for _ in range(3)], raise_error=True)
print([member.share for member in survey(fleet).members])
"""


def test_django_takes_a_fleet_and_so_does_gevent(database, postgres, local):
    db = database(1)
    arguments = db.role, postgres.passwords[db.role], str(postgres.port), local
    done = subprocess.run(
        [sys.executable, "-c", _DJANGO_UNDER_GEVENT, *arguments], capture_output=True, text=True, check=False
    )
    assert (done.stdout, done.stderr, db.refusals()) == ("[1]\n", "", 0)

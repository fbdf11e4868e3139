"""Greenlets. Then come "first" or "late", for when gevent patches, and a statement that does not end."""

import sys

pool = None
if sys.argv[3] == "late":
    import forebay

    if "psycopg" not in sys.argv[1]:  # which chooses how to wait as it is imported
        pool = forebay.Pool(sys.argv[1], max_connections=2, max_per_tenant=2)

from gevent import monkey  # noqa: E402

monkey.patch_all()

import contextlib  # noqa: E402
import os  # noqa: E402

import gevent  # noqa: E402
import gevent.event  # noqa: E402

import forebay  # noqa: E402

URL, _, _, SLOW = sys.argv[1:]
pool = pool or forebay.Pool(URL, max_connections=2, max_per_tenant=2)


def owner(tenant):
    with pool.connection(tenant) as conn:
        cursor = conn.cursor()
        cursor.execute("SELECT name FROM owner")
        gevent.sleep(0.001)
        return cursor.fetchone()[0]


def hold(tenant):
    with pool.connection(tenant):
        gevent.event.Event().wait()


def until(condition):
    with gevent.Timeout(10):
        while not condition():
            gevent.sleep(0.002)


def assert_whole():
    until(lambda: pool.stats().in_use == pool.stats().waiting == pool.stats().closing == 0)
    with pool.connection("a"), pool.connection("b"):
        pass


assert [each.get() for each in [gevent.spawn(owner, name) for name in "abc" * 10]] == list("abc" * 10)

holders = [gevent.spawn(hold, name) for name in "ab"]
until(lambda: len(pool.stats().leases) == 2)
with gevent.Timeout(0.02, False):
    owner("a")
    raise AssertionError("the budget was exceeded")
try:
    pool.fetchone("SELECT 1", tenant="a", timeout=0.02)
except forebay.AcquireTimeout as timeout:
    assert not timeout.nested, "another greenlet's lease was taken for this one's"
waiter = gevent.spawn(owner, "c")
until(lambda: pool.stats().waiting == 1)
gevent.killall([waiter, *holders])
assert_whole()

if not URL.startswith("sqlite"):  # which never yields inside a statement
    pool.fetchone("SELECT 1", tenant="a")
    slow = gevent.spawn(pool.execute, SLOW, tenant="a")
    gevent.sleep(0.05)
    assert owner("b") == "b"
    assert not slow.dead, "a statement blocked every other greenlet"
    slow.kill()
    assert_whole()
    with gevent.Timeout(0.05, False):
        pool.execute(SLOW, tenant="a")
    assert_whole()

# The pool's greenlets live on in a child, and must leave the parent's connections alone.
owner("a")
connects = pool.stats().connects
pool.invalidate("b")
if not (pid := os.fork()):
    with contextlib.closing(pool):
        os._exit(owner("a") != "a")
assert os.waitpid(pid, 0)[1] == 0
assert owner("a") == "a"
assert URL.startswith("sqlite") or pool.stats().connects == connects

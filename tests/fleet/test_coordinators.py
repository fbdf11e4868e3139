"""Valkey that stops, forgets, fails over and moves its keys, under pools that the server holds to account."""

import shutil
import threading
from contextlib import contextmanager

import pytest

import forebay
import testbed
from forebay._fleet import survey
from forebay._fleet.records import Post, Timing, Usage
from testbed import eventually
from testbed.valkey import ValkeyCluster, ValkeySentinel
from tests.fleet.conftest import HASTY, hasty

SOON = 30
CAREFUL = Timing(heartbeat=0.3, grace=1.0, turn=0.05)


@pytest.fixture
def pool_of(stack):
    return lambda db, fleet: stack.enter_context(forebay.Pool(db.url, fleet=fleet, acquire_timeout=SOON))


@contextmanager
def holding(pool, count):
    if count:
        with pool.connection(), holding(pool, count - 1):
            yield
    else:
        yield


def registered(fleet, members):
    def has_them():
        try:
            return len(survey(fleet).members) == members
        except forebay.Unavailable:
            return False

    return eventually(has_them, SOON)


def gets_nothing(pool, seconds=0.3):
    with pytest.raises(forebay.AcquireTimeout) as timeout, pool.connection(timeout=seconds):
        pass
    return str(timeout.value)


def test_in_an_outage_holders_serve_nobody_grows_and_an_empty_restart_grants_nothing_twice(
    database, pool_of, caplog
):
    db = database(3)
    with testbed.Valkey() as valkey:
        holder, newcomer = (pool_of(db, hasty(valkey.url(), 3, CAREFUL)) for _ in range(2))
        holder.execute("select 1")
        valkey.stop(crash=True)
        eventually(lambda: "this pool keeps to 1 connections" in caplog.text, SOON)
        with holding(holder, 1):
            assert "coordinator is out of reach" in gets_nothing(holder)
        assert "has 0 of the fleet's 3" in gets_nothing(newcomer)
        valkey.start()
        registered(holder.fleet, 2)
        with holding(holder, 3):
            valkey.restart(crash=True)
            gets_nothing(newcomer, 1.3)
        newcomer.execute("select 1")
    assert db.refusals() == 0


def test_a_process_that_is_cut_off_keeps_its_share(database, pool_of, valkey, caplog):
    db = database(2)
    with testbed.Relay(valkey.port) as relay:
        far = pool_of(db, hasty(valkey.url(port=relay.port), 2, name="partition"))
        near = pool_of(db, hasty(valkey.url(), 2, name="partition"))
        with holding(far, 2):
            relay.hold()
            gets_nothing(near, 2 * HASTY.gone + 0.5)
        far.execute("select 1")
        relay.resume()
        near.execute("select 1")
    assert db.refusals() == 0


def test_sentinel_fails_over_to_a_stale_replica(database, pool_of):
    db = database(3)
    with ValkeySentinel() as group:
        fleet = hasty(group.url(), 3, CAREFUL)
        holder, newcomer = pool_of(db, fleet), pool_of(db, fleet)
        with holding(holder, 1):
            key = group.primary.call("KEYS", "*")[0]
            stale = group.primary.call("DUMP", key)
        with holding(holder, 3):
            group.fail_over()
            group.replica.call("RESTORE", key, 0, stale, "REPLACE")  # as if it had heard nothing since
            gets_nothing(newcomer, 1.5)
            registered(fleet, 2)
        newcomer.execute("select 1")
    assert db.refusals() == 0


def test_a_cluster_is_followed_to_the_node_that_has_the_key(database, pool_of):
    db = database(2)
    with ValkeyCluster() as cluster:
        fleet = hasty(cluster.url(), 2, CAREFUL)
        holder, newcomer = pool_of(db, fleet), pool_of(db, fleet)
        with holding(holder, 2):
            cluster.move(*cluster.nodes[1].call("KEYS", "*"))
            gets_nothing(newcomer)
        newcomer.execute("select 1")
        assert all(member.report for member in survey(fleet, reports=True, wait=SOON).members)
        assert cluster.nodes[0].call("DBSIZE") >= 1
    assert db.refusals() == 0


def test_a_deal_is_void_once_another_has_begun(valkey, stack):
    fleet = hasty(valkey.url(), 4, name="races")
    slow, quick = (fleet._connect(name) for name in "ab")
    stack.callback(slow.close), stack.callback(quick.close)
    post = Post("host", 1, 4, 1.0, 60.0, Usage(0, 1, 4, 4, 4), 0, 0, "", 0, 0)
    has_table, go_on, replies = threading.Event(), threading.Event(), []
    deal = slow._deal
    slow._deal = lambda *table: has_table.set() or (go_on.wait() and deal(*table))
    thread = threading.Thread(target=lambda: replies.append(slow.exchange(post)))
    thread.start()
    has_table.wait()
    assert eventually(lambda: quick.exchange(post).share, SOON) == 2
    go_on.set()
    thread.join()
    assert replies[0].share == 0


def test_a_login_works_and_its_password_shows_nowhere(database, pool_of, caplog):
    db = database(2)
    caplog.set_level("DEBUG")
    with testbed.Valkey("--requirepass", "s3cr@t") as valkey:
        fleet = hasty(f"redis://:s3cr%40t@127.0.0.1:{valkey.port}/2", 2)
        pool_of(db, fleet).execute("select 1")
        wrong = pool_of(db, hasty(f"redis://:s3crxt@127.0.0.1:{valkey.port}", 2))
        shown = [gets_nothing(wrong), survey(fleet, reports=True, wait=SOON), fleet, vars(fleet._place)]
        eventually(lambda: "AuthenticationError" in caplog.text, SOON)
        with testbed.valkey.redis.Redis(port=valkey.port, host="127.0.0.1", db=2, password="s3cr@t") as admin:
            stored = {key: admin.hgetall(key) for key in admin.scan_iter()}
    assert all(key.startswith(b"{forebay:fleet:1:default:") for key in stored)
    assert "s3cr" not in repr([shown, stored, caplog.text])
    assert testbed.PASSWORD not in repr([shown, stored])


def test_the_local_directory_is_private(database, pool_of, local, tmp_path, caplog):
    db = database(2)
    pool_of(db, hasty(local, 2)).execute("select 1")
    (directory,) = tmp_path.iterdir()
    assert directory.stat().st_mode & 0o777 == 0o700
    directory.chmod(0o777)
    gets_nothing(pool_of(db, hasty(local, 2)))
    eventually(lambda: "not a directory of this user's alone" in caplog.text, SOON)


def test_members_come_back_when_the_local_directory_is_removed(database, pool_of, local, tmp_path):
    db, fleet = database(2), hasty(local, 2)
    with holding(pool_of(db, fleet), 2):
        shutil.rmtree(tmp_path / next(tmp_path.iterdir()).name, ignore_errors=True)
        registered(fleet, 1)
        gets_nothing(pool_of(db, fleet))
    assert db.refusals() == 0

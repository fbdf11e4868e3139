"""Valkey that stops, forgets, fails over and moves its keys, under pools that the server holds to account."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from uuid import uuid4

import pytest
import redis
from click.testing import CliRunner

import forebay
import testbed
from forebay._cli import main
from forebay._fleet import survey
from forebay._fleet.records import Post, Timing, Usage
from testbed import eventually
from testbed.valkey import ValkeyCluster, ValkeySentinel
from tests.fleet.conftest import HASTY, hasty, needs_neighbours

SOON = 30
CAREFUL = Timing(heartbeat=0.3, grace=1.0, turn=0.05)


@pytest.fixture
def pool_of(stack):
    return lambda db, fleet: stack.enter_context(forebay.Pool(db.url, fleet=fleet, acquire_timeout=SOON))


@pytest.fixture(scope="module", autouse=True)
def started():
    """These take seconds to form, so they do it while other tests run. Each serves one test."""
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        yield {kind: threads.submit(stack.enter_context, kind()) for kind in (ValkeySentinel, ValkeyCluster)}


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
        eventually(lambda: "this pool keeps to a share of 1" in caplog.text, SOON)
        with holding(holder, 1):
            assert "out of reach (Redis failed with ConnectionError)" in gets_nothing(holder, 0.05)
        assert "has 0 of the fleet's 3" in gets_nothing(newcomer, 0.05)
        valkey.start()
        registered(holder.fleet, 2)
        with holding(holder, 3):
            valkey.restart(crash=True)
            gets_nothing(newcomer, 1.3)
        newcomer.execute("select 1")
    assert db.refusals() == 0


@pytest.mark.parametrize("fault", ["dropped", pytest.param("reset", marks=needs_neighbours)])
def test_a_process_that_is_cut_off_keeps_its_share(database, pool_of, valkey, fault):
    db, timing = database(2), HASTY._replace(heartbeat=0.2, gone=0.3, gone_when_needed=0.3)
    with testbed.Relay(valkey.port) as relay:
        far = pool_of(db, hasty(valkey.url(port=relay.port), 2, timing, name=fault))
        near = pool_of(db, hasty(valkey.url(), 2, timing, name=fault))
        with holding(far, 2):
            relay.hold()
            if fault == "reset":
                relay.forget()
            gets_nothing(near, 1.0)
        far.execute("select 1")
        relay.resume()
        near.execute("select 1")
    assert db.refusals() == 0


def test_a_new_fleet_says_why_it_waits(database, pool_of, valkey):
    pool = pool_of(database(1), hasty(valkey.url(), 1, Timing(grace=60, recovery=90), name=uuid4().hex))
    eventually(lambda: "new or has restarted and gives holders 60 to 90 s" in gets_nothing(pool, 0.02), SOON)


def test_a_full_redis_still_deals_and_a_flushed_one_grants_nothing_twice(database, pool_of):
    db = database(2)
    with testbed.Valkey("--maxmemory", 1) as valkey:
        fleet = hasty(valkey.url(), 2)
        holder, newcomer = pool_of(db, fleet), pool_of(db, hasty(valkey.url(), 2, CAREFUL))
        with holding(holder, 2):
            valkey.call("FLUSHALL")
            gets_nothing(newcomer)
            registered(fleet, 2)
        newcomer.execute("select 1")
    assert db.refusals() == 0


def test_tls_works_and_a_certificate_that_is_not_trusted_is_named(database, pool_of, caplog):
    db = database(1)
    with testbed.Valkey(tls=True) as valkey:
        fleet = hasty(valkey.tls_url(), 1)
        for pool in [pool_of(db, fleet), pool_of(db, fleet)] * 2:
            pool.execute("select 1")
        gets_nothing(pool_of(db, hasty(valkey.tls_url().partition("?")[0], 1)), 0.02)
        eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text, SOON)
    assert db.refusals() == 0


def test_sentinel_fails_over_to_a_stale_replica(database, pool_of, started):
    db, group = database(3), started[ValkeySentinel].result()
    with testbed.Relay(group.sentinel.port) as down:
        down.refuse()
        fleet = hasty(group.url().replace("://", f"://127.0.0.1:{down.port},"), 3, CAREFUL)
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


def test_a_cluster_is_followed_to_the_node_that_has_the_key(database, pool_of, started):
    db, cluster = database(2), started[ValkeyCluster].result()
    fleet = hasty(cluster.url(), 2, CAREFUL)
    holder, newcomer = pool_of(db, fleet), pool_of(db, fleet)
    with holding(holder, 2):
        cluster.move(*cluster.nodes[1].call("KEYS", "*"))
        gets_nothing(newcomer)
    newcomer.execute("select 1")
    assert all(member.report for member in survey(fleet, reports=True, wait=SOON).members)
    assert cluster.nodes[0].call("DBSIZE") >= 1
    assert db.refusals() == 0


POST = Post("host", 1, 4, 1.0, 60.0, Usage(0, 1, 4, 4, 4), 0, 0, "", 0, 0)


@pytest.fixture
def lines(valkey, stack):
    """Two members' lines to one fleet, without their threads."""
    fleet = hasty(valkey.url(), 4, HASTY._replace(heartbeat=SOON), name=uuid4().hex)
    return [stack.enter_context(closing(fleet._connect(name))) for name in "ab"]


def deal_interrupted(dealer, meanwhile):
    """Have something happen between the dealer's reading of the table and its commit."""
    deal, replies = dealer._deal, []
    dealer._deal = lambda *table: (meanwhile(), replies.append(deal(*table)))
    eventually(lambda: dealer.exchange(POST) and replies, SOON)
    return replies[0]


def test_a_deal_is_void_once_another_has_begun(lines):
    slow, quick = lines
    reply = deal_interrupted(slow, lambda: eventually(lambda: quick.exchange(POST).share == 2, SOON))
    assert reply.share == 0


def test_a_deal_is_void_if_a_member_that_it_drops_has_just_been_heard(lines):
    dealer, late = lines
    brief = POST._replace(lease=0.0)
    assert late.exchange(brief).share == 4
    assert deal_interrupted(dealer, lambda: late.exchange(brief)).share == 0
    assert "b" in dealer.table().members


def test_a_login_works_and_its_password_shows_nowhere(database, pool_of, caplog):
    db = database(2)
    caplog.set_level("DEBUG")
    rights = "+@scripting +@hash +@pubsub +@connection +info +time +del +expire"
    login = ["--user", "shop", "on", ">s3cr@t", "~{forebay:fleet:1:*", "&{forebay:fleet:1:*", *rights.split()]
    with testbed.Valkey(*login) as valkey:
        fleet = hasty(f"redis://shop:s3cr%40t@127.0.0.1:{valkey.port}/2", 2)
        pool_of(db, fleet).execute("select 1")
        wrong = pool_of(db, hasty(f"redis://shop:s3crxt@127.0.0.1:{valkey.port}", 2))
        shown = [gets_nothing(wrong, 0.02), survey(fleet, reports=True, wait=SOON), fleet, vars(fleet._place)]
        eventually(lambda: "AuthenticationError" in caplog.text, SOON)
        shown.append(gets_nothing(wrong, 0.02))
        assert "AuthenticationError" in shown[-1]
        with redis.from_url(valkey.url(2)) as admin:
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
    gets_nothing(pool_of(db, hasty(local, 2)), 0.02)
    eventually(lambda: "not a directory of this user's alone" in caplog.text, SOON)


DAMAGE = {
    "empty": lambda table: b"",
    "other json": lambda table: b"{}",
    "cut short": lambda table: table[:-9],
    "a figure changed": lambda table: table.replace(b'"host",1,4', b'"host",1,"4"'),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_local_table_is_named_and_replaced_and_grants_nothing_twice(
    damage, local, tmp_path, stack, caplog
):
    fleet = hasty(local, 4, HASTY._replace(grace=3600))
    holder, newcomer = (stack.enter_context(closing(fleet._connect(name))) for name in "ab")
    grant = holder.exchange(POST)
    assert grant.share == 4
    (table,) = tmp_path.glob("*/*/table")
    table.write_bytes(damage(table.read_bytes()))

    result = CliRunner().invoke(main, ["doctor", "--fleet", local], catch_exceptions=False)
    assert result.exit_code == 2
    assert f"the fleet's table is damaged: {table}" in result.stderr

    reply = newcomer.exchange(POST)
    assert (reply.share, reply.summary.recovering) == (0, True)
    assert f"{table} was damaged, and has been replaced" in caplog.text
    holding_all = POST._replace(share=4, held=4, epoch=grant.epoch, serial=grant.serial, fleet_held=4)
    assert not holder.exchange(holding_all).summary.recovering
    assert newcomer.exchange(POST).share == 0
    assert survey(fleet).held == 4


def test_a_local_fleet_starts_after_a_power_cut(database, pool_of, local, tmp_path):
    fleet = hasty(local, 1, HASTY._replace(grace=0.1))
    with closing(fleet._connect("a")) as before:
        before.exchange(POST)
    next(tmp_path.glob("*/*/table")).write_bytes(bytes(512))
    assert pool_of(database(1), fleet).fetchone("select 1") == (1,)


def test_members_come_back_when_the_local_directory_is_removed(database, pool_of, local, tmp_path):
    db, fleet = database(2), hasty(local, 2)
    with holding(pool_of(db, fleet), 2):
        next(tmp_path.iterdir()).rename(tmp_path / "removed")
        registered(fleet, 1)
        gets_nothing(pool_of(db, fleet))
    assert db.refusals() == 0

"""The ledger and the stakes, in virtual time."""

import pytest

from forebay._fleet.ledger import Ledger
from forebay._fleet.records import Post, Seen, Usage
from tests.fleet.world import LEASE, TIMING, World, storm


def settled(limit, *demands, **options):
    world = World(1, limit)
    processes = [world.spawn(demand, **options) for demand in demands]
    world.run(TIMING.grace + 1)
    return world, *processes


@pytest.mark.parametrize("seed", range(12))
def test_no_storm_of_faults_passes_the_limit_or_loses_a_slot(seed):
    world = storm(seed)
    assert world.peak <= world.limit
    summary = world.store.summary
    assert summary.limit == min(process.limit for process in world.processes.values())
    assert world.store.ledger.accounts.keys() == world.processes.keys()
    assert all(world.now - process.served_at < 3 for process in world.processes.values())


def test_capacity_follows_the_load():
    world, first, second = settled(20, 30, 0)
    assert (first.sockets, second.sockets) == (20, 0)
    first.demand, second.demand = 1, 30
    world.run(1)
    assert (first.sockets, second.sockets) == (1, 19)


def test_idle_sockets_stay_while_nobody_needs_their_slots():
    world, first, second = settled(10, 9, 0)
    first.demand, second.demand = 0, 1
    world.run(30)
    assert (first.sockets, second.sockets) == (9, 1)


@pytest.mark.parametrize("least", [1, 2])
def test_more_processes_than_slots_take_turns_by_weight(least):
    world, *light = settled(4, *[5] * 10)
    heavy = world.spawn(5, weight=3, least=least)
    for process in light:
        process.served = process.longest_wait = 0
    world.run(20)
    assert max(process.longest_wait for process in (heavy, *light)) < 2
    times = [process.served for process in light]
    assert max(times) < 1.3 * min(times)
    assert heavy.served > 1.5 * max(times)


def test_a_long_lease_holds_up_nobody_but_its_own_process():
    world, hog = settled(4, 3)
    hog.leased_until = 100
    others = [world.spawn(1) for _ in range(5)]
    world.run(10)
    assert max(process.longest_wait for process in others) < 2.5
    assert world.peak == 4


def test_a_killed_process_gives_way_sooner_when_others_have_nothing():
    world, first = settled(10, 30)
    world.kill(first)
    second = world.spawn(30)
    world.run(TIMING.gone_when_needed + 0.6)
    assert second.sockets == 10


@pytest.mark.parametrize("demand", [0, 30])
def test_a_process_whose_connections_are_reset_keeps_its_share_while_a_neighbour_finds_it_alive(demand):
    world, cut_off, _ = settled(10, 30, 0, machine="a")
    world.reset(cut_off, LEASE - 2)
    world.run(0.1)
    far = world.spawn(demand)
    world.run(LEASE - 3)
    assert (cut_off.sockets, far.sockets, world.peak) == (10, 0, 10)
    assert cut_off.name in world.store.ledger.accounts
    world.kill(cut_off)
    far.demand = 30
    world.run(2)
    assert far.sockets == 10


def test_a_death_that_a_neighbour_confirms_frees_the_share_before_the_usual_wait():
    world, killed, survivor = settled(10, 30, 30, machine="a")
    world.kill(killed)
    world.run(TIMING.gone_when_needed - 1.2)
    assert survivor.sockets == 5
    world.run(2)
    assert survivor.sockets == 10


def test_a_frozen_process_keeps_its_share_for_its_lease_and_makes_amends_when_it_thaws():
    world, frozen, other = settled(10, 30, 30)
    frozen.frozen_until = world.now + LEASE + 4
    world.run(LEASE - 2)
    assert (world.peak, other.sockets) == (10, 5)
    world.run(5)
    assert (frozen.sockets, other.sockets) == (5, 10)
    world.run(3)
    assert (frozen.sockets, other.sockets) == (5, 5)


def test_a_process_that_has_just_frozen_is_not_given_everything():
    world, frozen, other = settled(40, 40, 40)
    frozen.weight = 0.1
    world.run(2)
    frozen.frozen_until, other.demand, other.sockets = world.now + LEASE, 0, 0
    world.run(5)
    assert world.store.ledger.accounts[frozen.name].claim <= 2 * frozen.sockets


def refused_beside(lost_claims, usage):
    """The share of a member that the server refuses, after others have outstayed their leases."""
    ledger, now = Ledger("epoch"), LEASE + 1

    def post(usage, share):
        return Post("host", 1, 10, 1.0, LEASE, usage, share, share, "", 0, 0)

    lost = {f"lost {number}": Seen(post(Usage(), claim), 0) for number, claim in enumerate(lost_claims)}
    ledger.deal(lost | {"refused": Seen(post(usage, 10), now)}, now, TIMING)
    return ledger.accounts["refused"].share


def test_a_refusal_is_heeded_though_the_frozen_process_had_yet_to_post_its_sockets():
    assert refused_beside([4], Usage(6, 1, 10, 10, 10, refused=True)) == 6


def test_a_refusal_after_many_deaths_leaves_the_fleet_what_the_server_has_admitted():
    assert refused_beside([3] * 20, Usage(9, 1, 10, 10, 10, refused=True, opening=1)) == 8


def test_a_refusal_is_heeded_if_the_frozen_process_missed_a_restart():
    ledger = Ledger("new")
    post = Post("host", 1, 10, 1.0, LEASE, Usage(6, 1, 10, 10, 10), 6, 6, "old", 1, 10)
    refused = post._replace(usage=post.usage._replace(refused=True))
    for now, last in ((0, post), (TIMING.recovery, post), (TIMING.recovery + 1, refused)):
        ledger.deal({"survivor": Seen(last, now)}, now, TIMING)
    assert ledger.accounts["survivor"].share == 6


def test_an_outage_counts_against_no_lease_and_nobody_grows_in_it():
    world, first, second = settled(10, 7, 1)
    store, world.store = world.store, None
    store.subscribed.clear()
    world.run(1.5)
    second.demand, newcomer = 30, world.spawn(30)
    world.run(3 * LEASE)
    assert (first.sockets, second.sockets, newcomer.sockets) == (7, 1, 0)
    world.store, first.cut_until = store, world.now + 1.5
    world.run(4)
    assert sorted(each.sockets for each in (first, second, newcomer)) == [3, 3, 4]
    assert world.peak == 10


def test_after_a_restart_a_survivor_vouches_for_a_holder_that_is_slow_to_return():
    world, slow, quick = settled(10, 30, 30)
    slow.cut_until = world.now + TIMING.recovery - 2
    world.start_store()
    newcomer = world.spawn(30)
    world.run(TIMING.recovery - 3)
    assert quick.sockets + newcomer.sockets == 5
    assert newcomer.sockets >= 2
    world.run(4)
    assert world.peak == world.sockets() == 10


def test_the_smallest_limit_holds_for_as_long_as_its_process_lives():
    world, old = settled(20, 30)
    new = world.spawn(30, limit=8)
    world.run(2)
    assert (old.sockets, new.sockets) == (4, 4)
    world.kill(new)
    world.run(TIMING.gone + 2)
    assert old.sockets == 20

"""Fairness, eviction and connects, in virtual time."""

from dataclasses import replace
from random import Random

import pytest

from forebay._core import BACKGROUND, Failure, Outcome, Reason, State
from tests.core.world import World

either_layout = pytest.mark.parametrize("shared", [False, True], ids=["own databases", "one database"])


def spread(world):
    return max(world.held.values()) / min(world.held.values())


@either_layout
@pytest.mark.parametrize(("budget", "tenants"), [(12, 3), (2, 10), (1, 2)])
def test_shares_are_equal_in_time_held_whatever_the_hold_and_the_backlog(shared, budget, tenants):
    world = World(budget, shared=shared)
    for index in range(tenants):
        world.saturate(f"t{index}", callers=40 if index == 0 else 13, hold=[0.1, 0.002, 0.02][index % 3])
    world.run(2)
    world.held.clear()
    world.run(15)
    assert len(world.held) == tenants
    assert spread(world) < 1.35


@either_layout
def test_a_quiet_tenant_does_not_wait_behind_floods(shared):
    world = World(6, shared=shared)
    for tenant in "abc":
        world.saturate(tenant, callers=200, hold=0.01)
    for _ in range(10):
        world.run(0.2)
        assert world.visit("quiet") < 0.06


@either_layout
def test_a_tenant_with_a_long_lease_still_gets_its_other_requests_served(shared):
    world = World(2, shared=shared)
    world.ask("slow")
    world.saturate("busy", callers=10, hold=0.005)
    world.run(3)
    assert world.visit("slow") < 1.2


@either_layout
def test_background_is_served_last_but_never_starved(shared):
    world = World(2, shared=shared, lanes={BACKGROUND: 1})
    world.saturate("web", callers=20, hold=0.01)
    world.saturate("job", callers=20, hold=0.01, lane=BACKGROUND)
    world.run(10)
    assert 0.1 < world.held["job"] < world.held["web"] / 6


def test_a_tenants_background_work_passes_its_own_flood_at_its_cap():
    world = World(4, tenant_caps=(2,), lanes={BACKGROUND: 1})
    world.saturate("a", callers=10, hold=0.01)
    world.run(1)
    assert world.visit("a", lane=BACKGROUND) < 1


def test_a_full_lane_opens_no_socket_and_holds_up_no_other():
    world = World(10, lanes={"reports": 2})
    for index in range(20):
        world.ask(f"t{index}", lane="reports")
    world.run(1)
    assert world.connects.total() == 2
    assert world.visit("web") < 0.02


def test_the_cap_follows_the_number_of_live_tenants():
    world = World(10, tenant_caps=(6, 3), idle_timeout=0.1)
    other = world.ask("other")
    tickets = [world.ask("a") for _ in range(8)]
    world.run(1)
    assert sum(ticket.outcome is Outcome.GRANTED for ticket in tickets) == 3
    world.release(other)
    world.scheduler.sweep(world.now + 1)
    world.run(1)
    assert sum(ticket.outcome is Outcome.GRANTED for ticket in tickets) == 6


@pytest.mark.parametrize("statements", [1, 5])
@pytest.mark.parametrize("lane", [None, BACKGROUND])
def test_hot_tenants_stay_warm_through_sweeps(statements, lane):
    world, hot = World(8, lanes={BACKGROUND: 2}), [f"hot{index}" for index in range(6)]
    for _ in range(10):
        for tenant in hot:
            world.visit(tenant)
        world.run(0.1)
    for _ in range(2):
        for index in range(300):
            for _ in range(statements):
                world.visit(f"cold{index}", lane=lane)
        for tenant in hot:
            world.visit(tenant)
    assert [world.connects[tenant] for tenant in hot] == [1] * 6


def test_a_new_hot_set_displaces_the_old_one():
    world = World(5)
    for generation in "ab":
        for _ in range(100):
            for index in range(4):
                world.visit(f"{generation}{index}")
            world.run(0.05)
    assert sum(world.connects[f"b{index}"] for index in range(4)) < 50
    assert sum(slot.endpoint.route.tenant[0] == "b" for slot in world.scheduler.slots) == 4


def test_waiters_of_one_endpoint_share_one_connect():
    world = World(2)
    world.visit("x"), world.visit("y")
    tickets = [world.ask("a", hold=0.0) for _ in range(10)]
    world.run(1)
    assert {ticket.outcome for ticket in tickets} == {Outcome.GRANTED}
    assert world.connects["a"] == 1


@pytest.mark.parametrize(("hold", "sockets"), [(0.002, 1), (0.2, 2)])
def test_a_second_socket_evicts_only_when_waiting_costs_more(hold, sockets):
    world = World(2)
    world.visit("a"), world.visit("b")
    world.ask("a", hold), world.ask("a", hold)
    world.run(1)
    assert world.connects["a"] == sockets


@pytest.mark.parametrize(("connect", "fewest", "most"), [(0.004, 7, 7), (0.1, 8, 16)])
def test_few_connects_run_at_once_and_more_over_a_long_line(connect, fewest, most):
    world = World(50, connect=connect)
    tickets = [world.ask(f"t{index}", hold=0.001) for index in range(500)]
    world.run(5)
    assert {ticket.outcome for ticket in tickets} == {Outcome.GRANTED}
    assert fewest <= world.most_connecting <= most
    assert world.most_sockets == 50


def test_a_full_queue_sheds_the_newest_of_the_longest_backlog():
    world = World(1, max_waiting=5)
    world.ask("holder")
    world.run(1)
    flood = [world.ask("flood") for _ in range(6)]
    quiet = [world.ask("quiet") for _ in range(3)]
    assert [ticket.outcome for ticket in flood] == [None] * 3 + [Outcome.SHED] * 3
    assert [ticket.outcome for ticket in quiet] == [None, None, Outcome.SHED]


def test_lifetimes_are_jittered_below_the_limit():
    world = World(50, connect=0.0001, max_lifetime=10)
    for index in range(50):
        world.visit(f"t{index}")
    for _ in range(120):
        world.run(0.1)
        world.scheduler.sweep(world.now)
    times = [when for _, reason, when in world.closed if reason is Reason.LIFETIME]
    assert len(times) == 50
    assert min(times) > 8 and max(times) < 10.3 and len({round(when, 1) for when in times}) > 10


def test_idle_sockets_are_reaped_down_to_min_idle_and_warming_never_evicts():
    world = World(4, min_idle=3, idle_timeout=10)
    world.visit("a")
    for _ in range(30):
        world.scheduler.sweep(world.now)
        world.run(1)
    assert (world.count(State.IDLE), world.connects.total(), world.closed) == (3, 3, [])
    world.ask("a"), world.ask("a")
    for _ in range(3):
        world.scheduler.sweep(world.now)
        world.run(1)
    assert (world.count(State.IDLE), world.closed) == (2, [])


def test_shrinking_closes_idle_sockets_now_and_others_at_release():
    world = World(4)
    tickets = [world.ask("a") for _ in range(4)]
    world.run(1)
    world.release(tickets.pop())
    world.scheduler.resize(replace(world.scheduler.limits, budget=1), world.now)
    world.run(1)
    assert world.count(State.LENT) == len(world.scheduler.slots) == 3
    for ticket in tickets:
        world.release(ticket)
    world.run(1)
    assert world.count(State.IDLE) == len(world.scheduler.slots) == 1


def test_unknown_names_evict_nobody_and_leave_nothing():
    world = World(2)
    world.visit("a"), world.visit("b")
    world.missing = {f"no{index}" for index in range(500)}
    for name in world.missing:
        world.route(name, vouched=False)
    tickets = [world.ask(name) for name in sorted(world.missing)]
    world.run(2)
    assert {ticket.outcome for ticket in tickets} == {Outcome.UNKNOWN}
    registry = world.scheduler.registry
    assert (world.closed, len(registry.tenants), len(registry.endpoints), len(registry.histories)) == (
        [],
        2,
        2,
        0,
    )


def test_a_short_outage_is_ridden_out_and_a_long_one_fails_fast():
    world = World(4, connect=0.001)
    world.route("a", server="down")
    world.fails["down"] = Failure.SERVER_DOWN
    world.after(1, world.fails.clear)
    assert 1 < world.visit("a") < 1.5

    world.scheduler.expel("a", world.now)
    world.fails["down"] = Failure.SERVER_DOWN
    first = world.ask("a")
    world.run(3)
    assert first.outcome is Outcome.UNREACHABLE
    attempts = world.connects["a"]
    for _ in range(100):
        ticket = world.ask("a")
        world.run(0.01)
        assert ticket.outcome is Outcome.UNREACHABLE
    assert world.connects["a"] - attempts < 10
    assert world.visit("b") < 0.01

    world.fails.clear()
    world.run(0.25)
    assert world.visit("a") < 0.01


def test_a_full_server_is_back_pressure():
    world = World(10)
    world.visit("a"), world.visit("b")
    world.fails[None] = Failure.SERVER_FULL
    ticket = world.ask("c", hold=0.001)
    world.run(0.012)
    world.fails.clear()
    world.run(0.5)
    assert ticket.outcome is Outcome.GRANTED
    assert len(world.scheduler.slots) == 2


def test_quiet_tenants_leave_a_bounded_history():
    world = World(4, connect=0.0001)
    for index in range(9000):
        world.ask(f"t{index}", hold=0.0)
        world.run(0.001)
    registry = world.scheduler.registry
    assert (len(registry.tenants), len(registry.endpoints), len(registry.histories)) == (4, 4, 8192)


def test_a_socket_that_is_vetting_does_not_send_its_tenant_after_another():
    world = World(2, connect=0.0001)
    world.visit("a"), world.visit("b")
    world.connect, world.missing = 1.0, {"nobody"}
    world.route("nobody", vouched=False)
    world.ask("nobody")
    [witness] = [slot for slot in world.scheduler.slots if slot.state is State.VETTING]
    world.visit(witness.endpoint.route.tenant)
    assert world.closed == []


def test_busy_tenants_that_all_fit_do_not_trade_sockets_for_ever():
    world, rng = World(30), Random(0)

    def again():
        [rank] = rng.choices(range(10), [1 / (rank + 1) for rank in range(10)])
        world.ask(f"t{rank}", hold=rng.expovariate(1 / 0.03), then=again)

    for _ in range(50):
        again()
    world.run(3)
    settled = world.connects.total()
    world.run(10)
    assert world.connects.total() - settled < 400  # unchecked, there are 1,700
    assert world.held.total() > 0.8 * 30 * 13


def test_schemas_keep_to_the_sockets_that_have_cached_them():
    world, rng = World(10, shared=True), Random(0)
    tenants = [world.route(f"t{index}", leaves_caches=True).tenant for index in range(300)]
    waits = []

    def again():
        asked_at = world.now
        world.ask(rng.choice(tenants), 0.001, then=lambda: (waits.append(world.now - asked_at), again()))

    for _ in range(100):
        again()
    world.run(1.5)
    assert max(len(slot.served) for slot in world.scheduler.slots) < 150
    assert max(waits[2000:]) < 0.1


def test_a_full_group_holds_up_nobody_outside_it():
    world = World(4)
    for number in range(60):
        world.route(f"capped{number}", caps=(("login", 1),))
    for tenant in "abc":
        world.saturate(tenant, 3, 0.01)
    for number in range(60):
        world.ask(f"capped{number}", timeout=60)
    world.run(1)
    assert sum(bool(slot.endpoint.groups) for slot in world.scheduler.slots) == 1
    assert world.visit("outsider") < 0.2


def test_the_members_of_a_full_group_take_turns():
    world = World(10)
    for tenant in "abcdef":
        world.route(tenant, caps=(("login", 2),))
        world.saturate(tenant, 4, 0.005)
    world.run(10)
    assert world.most_sockets == 2
    assert min(world.held.values()) > 0.7 * max(world.held.values())
    assert len(world.held) == 6


def test_a_later_route_moves_its_groups_cap():
    world = World(10)
    for cap in (2, 5, 1):
        world.routes.clear()
        world.route("a", caps=(("pool", cap),))
        tickets = [world.ask("a", 0.1) for _ in range(10)]
        world.run(0.05)
        assert world.scheduler.sockets == cap
        world.run(2)
        assert all(ticket.outcome is Outcome.GRANTED for ticket in tickets)


def test_a_lowered_allowance_closes_sockets_only_once_they_are_free():
    world = World(5, allowance=0)
    tickets = [world.ask("a") for _ in range(3)]
    world.run(0.1)
    assert (world.scheduler.sockets, world.scheduler.wanted) == (0, 3)
    world.scheduler.allow(3, world.now)
    world.run(0.1)
    world.release(tickets[0])
    world.scheduler.allow(1, world.now)
    world.run(0.1)
    assert (world.scheduler.sockets, world.scheduler.wanted) == (2, 2)
    world.release(tickets[1])
    world.run(0.1)
    assert world.scheduler.sockets == 1


def test_a_socket_that_was_opening_when_the_allowance_fell_serves_its_waiter():
    world = World(5)
    ticket = world.ask("a", 0.001)
    world.scheduler.allow(0, world.now)
    world.run(0.1)
    assert (ticket.outcome, world.scheduler.sockets) == (Outcome.GRANTED, 0)


def test_tenants_cannot_take_the_kept_part_of_an_allowance():
    world = World(10, central=2)
    world.route("/central", central=True)
    world.scheduler.allow(2, world.now, kept=1)
    tickets = [world.ask(tenant) for tenant in "ab"]
    world.run(0.1)
    assert [ticket.outcome for ticket in tickets] == [Outcome.GRANTED, None]
    assert world.scheduler.wanted == 3
    assert world.visit("/central") < 0.05


@pytest.mark.parametrize(("callers", "most_connects"), [(1, 7), (3, 2)])
def test_extra_connects_give_way_to_a_capped_tenant_that_queues(callers, most_connects):
    world = World(30, connect=0.008)
    world.route("hot", caps=(("pool", 1),))
    world.saturate("hot", callers, 0.001)
    world.visit("warm")
    world.run(0.5)
    for number in range(100):
        world.ask(f"cold{number}", 0.001)
    world.run(1)
    assert world.most_connecting == most_connects

"""Real processes against a role whose CONNECTION LIMIT is the fleet's budget."""

import subprocess
import sys
from copy import copy
from uuid import uuid4

import pytest

from forebay._fleet import Fleet, survey
from testbed import eventually
from tests.fleet.conftest import HASTY, hasty, needs_neighbours

SOON = 30


def all_are_served(workers):
    before = [worker.state()["served"] for worker in workers]
    for worker, served in zip(workers, before, strict=True):
        eventually(lambda worker=worker, served=served: worker.state()["served"] > served + 1, SOON)
    return not any(worker.state()["errors"] for worker in workers)


def hold(workers, sockets):
    return eventually(lambda: [worker.state()["open"] for worker in workers] == sockets, SOON)


def test_growth_a_rolling_deploy_and_a_kill_with_more_processes_than_slots(database, fleet_of):
    db = database(3)
    with db.workers(fleet=fleet_of(3)) as fleet:
        workers = [fleet.start(3)]
        hold(workers, [3])
        workers += [fleet.start(3) for _ in range(4)]
        assert all_are_served(workers)
        for _ in range(2):
            workers.append(fleet.start(3))
            assert workers.pop(0).stop()["errors"] == []
        assert all_are_served(workers)
        for worker in workers[1:]:
            worker.kill()
        hold(workers[:1], [3])
        assert all_are_served(workers[:1])
    assert db.refusals() == 0


def test_shares_follow_weights_and_then_the_load(database, fleet_of):
    db = database(8)
    with db.workers() as fleet:
        api, jobs = fleet.start(10, fleet=fleet_of(8, weight=3)), fleet.start(10, fleet=fleet_of(8))
        hold([api, jobs], [6, 2])
        api.load(0)
        hold([api, jobs], [0, 8])
    assert db.refusals() == 0


def test_a_frozen_process_outstays_its_lease_and_the_servers_refusals_fail_no_request(database, valkey):
    db, budget = database(4), hasty(valkey.url(), 4, name=uuid4().hex)
    with db.workers(fleet=budget) as fleet:
        brief = copy(budget)
        brief.lease = 1.0  # below what a user may set
        frozen, other = fleet.start(4, fleet=brief), fleet.start(4)
        hold([frozen, other], [2, 2])
        frozen.freeze()
        eventually(db.refusals, SOON)
        assert [member.pid for member in survey(budget).members] == [other.pid]
        newcomer = fleet.start(4)  # the server has room for it only if the other gives way
        assert all_are_served([other, newcomer])
        assert newcomer.stop()["errors"] == []
        frozen.thaw()
        eventually(lambda: [member.held for member in survey(budget).members] == [2, 2], SOON)
        assert all_are_served([frozen, other])


@needs_neighbours
def test_a_neighbour_reports_a_killed_process(database, valkey):
    db, patient = database(2), HASTY._replace(gone=600, gone_when_needed=600)
    with db.workers(fleet=hasty(valkey.url(), 2, patient, name=uuid4().hex, lease=600)) as fleet:
        hold([killed := fleet.start(2)], [2])
        killed.kill()
        hold([fleet.start(2)], [2])
    assert db.refusals() == 0


_FORKS = """
import os, sys, forebay
from forebay._fleet.records import Timing

url, coordinator, name, *timing = sys.argv[1:]
fleet = forebay.Fleet(coordinator, max_connections=2, name=name)
fleet._timing = Timing(*map(float, timing))
pool = forebay.Pool(url, fleet=fleet, acquire_timeout=30)
pool.execute("select 1")
if os.fork() == 0:
    if sys.stdin.readline():
        pool.execute("select 1")
        print("child served", flush=True)
    sys.stdin.read()
    os._exit(0)
print("forked", flush=True)
os.wait()
"""


@pytest.mark.parametrize("coordinator", ["local", "valkey"])
def test_a_forked_child_keeps_nothing_of_its_dead_parent_alive(database, coordinator, local, valkey):
    db, name, url = database(2), uuid4().hex, local if coordinator == "local" else valkey.url()
    command = [sys.executable, "-c", _FORKS, db.url, url, name, *map(str, HASTY)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as parent:
        assert parent.stdout.readline() == "forked\n"
        parent.kill()
        with db.workers(fleet=hasty(url, 2, name=name)) as fleet:
            hold([fleet.start(2)], [2])
            print(file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "child served\n"
    assert db.refusals() == 0


def test_a_process_that_exits_without_closing_is_not_waited_for(database, valkey):
    db, name = database(1), uuid4().hex
    program = (
        "import sys, forebay._fleet as f, forebay; f.Fleet._timing = f.Fleet._timing._replace(grace=0);"
        "pool = forebay.Pool(sys.argv[1], fleet=f.Fleet(sys.argv[2], max_connections=1, name=sys.argv[3]));"
        "pool.execute('select 1', timeout=30)"
    )
    subprocess.run([sys.executable, "-c", program, db.url, valkey.url(), name], check=True)
    patient = HASTY._replace(gone=600, gone_when_needed=600)
    with db.workers(fleet=hasty(valkey.url(), 1, patient, name=name)) as fleet:
        assert all_are_served([worker := fleet.start(1)])
        assert [member.pid for member in survey(Fleet.named(valkey.url(), name)).members] == [worker.pid]
    assert db.refusals() == 0

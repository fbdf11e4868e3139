"""Each fault, caused on a real server, comes first and with its line. `bench.diagnosis` runs more seeds."""

import asyncio
import time

import pytest

import testbed
from bench.faults.rig import Rig, prepare
from bench.faults.scenarios import FAULTS, HEALTHY, at_rest_after_a_burst, light


@pytest.fixture(scope="module")
def server():
    with testbed.Postgres(max_connections=40) as server:  # its own, since one fault fills it
        prepare(server)
        yield server


def cases(scenarios):
    """Threads and asyncio take turns."""
    return [
        pytest.param(
            scenario, bool(number % 2), id=f"{scenario.__name__}-{('threads', 'asyncio')[number % 2]}"
        )
        for number, scenario in enumerate(scenarios)
    ]


@pytest.mark.parametrize(("fault", "asynchronous"), cases(FAULTS))
async def test_a_fault_is_the_first_finding(server, fault, asynchronous):
    async with Rig(server, "test", asynchronous) as rig:
        expected, deadline = await fault(rig), time.monotonic() + 25
        while not rig.is_right(findings := rig.diagnose(), expected):
            assert time.monotonic() < deadline, "\n".join(map(str, findings))
            await asyncio.sleep(0.1)
    assert findings[0].figures and findings[0].remedy and findings[0].price


# Random arrivals do queue on a machine that stalls, so `light` is left to the benchmark.
@pytest.mark.parametrize(("load", "asynchronous"), cases([load for load in HEALTHY if load is not light]))
async def test_a_healthy_load_has_no_finding(server, load, asynchronous):
    async with Rig(server, "test", asynchronous) as rig:
        await load(rig)
        while True:
            assert rig.diagnose() == []
            recent = rig.pool.report().recent
            if load is at_rest_after_a_burst or (recent.seconds > 0.6 and recent.hold.count > 10):
                break
            await asyncio.sleep(0.1)

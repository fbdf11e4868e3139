"""The benchmarks' harness gives right verdicts. Nothing here asserts a speed."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from bench.churn import skewed
from bench.contestants import forebay_pool, lru_of_pools
from bench.drivers import Asyncpg, Psycopg, WrongTenant
from bench.lab import Lab
from bench.open_loop import PRECISION, highest_rate, run_trial
from bench.report import at_least, at_most, compare

TENANTS = ["t0", "t1", "t2", "t3"]


@pytest.fixture(scope="module")
def lab():
    with Lab() as lab:
        lab.databases(TENANTS)
        yield lab


def short_trial(lab, request, driver):
    traffic = partial(skewed, TENANTS)
    return run_trial(request, lab.postgres, traffic, 100, 0.2, warm_up=0, threads=driver.threads, abort=False)


@pytest.mark.parametrize("driver", [Asyncpg(), Psycopg()], ids=["asyncio", "threads"])
@pytest.mark.parametrize(
    "contestant",
    [partial(forebay_pool, budget=2), partial(lru_of_pools, window=2, size=1)],
    ids=["forebay", "lru"],
)
async def test_a_trial_serves_every_request_and_sees_the_sockets(lab, contestant, driver):
    async with contestant(driver, lab.postgres.plain_url("{tenant}")) as request:
        trial = await short_trial(lab, request, driver)
    assert trial.errors == []
    assert len(trial.latencies) > 10
    assert all(0 < latency < float("inf") for latency in trial.latencies)
    assert trial.peak_sockets > 0


async def test_an_answer_from_another_tenant_ends_the_trial(lab):
    async with lru_of_pools(Asyncpg(), lab.postgres.plain_url("t0"), 2, 1) as request:
        with pytest.raises(WrongTenant):
            await short_trial(lab, request, Asyncpg())


@pytest.mark.parametrize("limit", [40, 300, 350, 9000])
def test_the_search_brackets_the_highest_rate(limit):
    async def attempt(rate):
        return SimpleNamespace(rate=rate, held=rate <= limit, is_near_miss=limit < rate < 1.1 * limit)

    assert limit / PRECISION <= asyncio.run(highest_rate(attempt, 300)).rate <= limit


def test_a_target_is_judged_against_the_best_peer():
    figures = {"forebay": 10, "low": 4, "high": 40}
    assert compare("rate", figures, "", at_least(2)).met is False
    assert compare("time", figures, "", at_most(0.5)).met is False
    assert compare("rate", figures, "", at_least(2), against="low").met is True

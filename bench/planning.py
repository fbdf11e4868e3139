"""The planner's simulator against the real pool, and the planner on a trace of a million requests."""

import asyncio
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

import asyncpg

import forebay
from bench.open_loop import arrivals
from bench.report import Line, note, number
from forebay._cli.traffic import percentile, tenant_names, zipf

MAX_WAIT = 1.0  # the planner's default
STEADY_SLOPE = 0.08  # twice the planner's, since a real trial is short and noisy
TRIAL_SECONDS = 4.0
REPLAY_SECONDS = 5.0
PRECISION = 1.08
# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:]);"
    " print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
)


@dataclass(frozen=True)
class Workload:
    title: str
    tenants: int
    skew: float
    budget: int
    sleep: float  # on the server, in each request
    rate: float  # of the replay whose connects are counted
    replicas: int = 1  # pools in this process, with sticky routing

    @property
    def sql(self):
        return f"select name{f', pg_sleep({self.sleep})' * bool(self.sleep)} from items where id = 1"

    def traffic(self, rng):
        picks = zipf(tenant_names(self.tenants), rng, self.skew)
        return lambda due: next(picks)


WORKLOADS = [
    Workload("60 databases, 12 sockets, Zipf 1.2, 10 ms queries", 60, 1.2, 12, 0.01, 150),
    Workload("40 databases, 2 sticky replicas of 8, even, 30 ms queries", 40, 0, 8, 0.03, 70, replicas=2),
    Workload("90 databases, 20 sockets, Zipf 0.9, point reads", 90, 0.9, 20, 0, 120),
]


@dataclass
class Served:
    waits: list[float]
    holds: list[float]
    failures: int = 0


@asynccontextmanager
async def _pools(lab, workload):
    url = lab.postgres.plain_url("{tenant}").replace("postgresql", "postgresql+asyncpg", 1)
    async with AsyncExitStack() as stack:
        yield {
            f"replica-{index + 1}": await stack.enter_async_context(
                forebay.AsyncPool(url, max_connections=workload.budget)
            )
            for index in range(workload.replicas)
        }


async def _offer(pools, workload, schedule):
    served = Served([math.inf] * len(schedule), [workload.sleep] * len(schedule))
    homes = {name: pools[forebay.replica_for(name, pools.keys())] for name in tenant_names(workload.tenants)}
    clock, sql = time.perf_counter, workload.sql

    async def request(index, due, tenant):
        try:
            async with homes[tenant].connection(tenant) as conn:
                granted = clock()
                await conn.fetchrow(sql)
            served.waits[index], served.holds[index] = granted - start - due, clock() - granted
        except forebay.Error:
            served.failures += 1

    async with asyncio.TaskGroup() as group:
        start = clock()
        for index, (due, tenant) in enumerate(schedule):
            if (early := start + due - clock()) > 0:
                await asyncio.sleep(early)
            group.create_task(request(index, due, tenant))
    return served


async def _closed_loop(action, callers, seconds):
    """Completions a second."""
    start = time.perf_counter()

    async def caller(index):
        done = 0
        while time.perf_counter() < start + seconds:
            await action(index, done)
            done += 1
        return done

    return sum(await asyncio.gather(*map(caller, range(callers)))) / (time.perf_counter() - start)


async def _calibrate(lab, workload):
    """The [database] table, measured without the workload: as pgbench -C and forebay tune would."""
    names = tenant_names(workload.tenants)

    async def connect(caller, turn):
        conn = await asyncpg.connect(lab.postgres.plain_url(names[(caller * 7 + turn) % len(names)]))
        await conn.fetchrow("select name from items where id = 1")
        await conn.close()

    alone, together = [await _closed_loop(connect, callers, 0.8) for callers in (1, 6)]
    # A load test of one warm tenant, through the same generator, since it shares the server's cores.
    one = replace(workload, tenants=1, replicas=1, sleep=0)
    async with _pools(lab, one) as pools:
        for requests in (500, 5000):
            start = time.perf_counter()
            await _offer(pools, one, [(0, names[0])] * requests)
    reads = requests / (time.perf_counter() - start)
    return {
        "cores": os.cpu_count(),
        "connect_time": 1 / alone,
        "connects_per_second": together,
        "requests_per_second": reads,
    }


def _plan(*arguments):
    """The command's JSON, its seconds, and its peak memory in MB."""
    start = time.monotonic()
    command = [sys.executable, "-m", "forebay", "plan", "--json", *map(str, arguments)]
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED, *command], capture_output=True, text=True, check=True
    )
    *errors, peak = done.stderr.splitlines()
    assert not errors, errors
    megabytes = int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6
    return json.loads(done.stdout), time.monotonic() - start, megabytes


def _predict(directory, workload, database, schedule, holds):
    trace, plan = directory / "trace.csv", directory / "plan.toml"
    rows = (f"{due:.6f},{tenant},{hold:.6f}\n" for (due, tenant), hold in zip(schedule, holds, strict=True))
    trace.write_text("time,tenant,duration_s\n" + "".join(rows))
    plan.write_text(
        "[database]\n"
        + "".join(f"{key} = {value}\n" for key, value in database.items())
        + f'[[service]]\npool = "forebay"\nsize = {workload.budget}\nreplicas = {workload.replicas}\n'
        + f"[traffic]\nmax_wait = {MAX_WAIT}\n"
    )
    return _plan(plan, "--trace", trace)[0]["simulations"][0]["sticky"]


async def _real_breaking_rate(pools, workload, start):
    """Steps from `start` until one rate holds and one fails, then bisects. `start` only saves trials."""
    held, failed, rate, step = 0.0, math.inf, start, PRECISION**2 * 0.999
    while failed > held * PRECISION and rate > 10:
        schedule = arrivals(rate, TRIAL_SECONDS, workload.traffic)
        served = await _offer(pools, workload, schedule)
        quarter = len(schedule) // 4
        p99 = percentile(served.waits[quarter:], 0.99)
        early, late = (percentile(served.waits[at * quarter :][:quarter], 0.95) for at in (1, 3))
        slope = (late - early) / (TRIAL_SECONDS / 2)
        note(f"   {rate:6.0f}/s: p99 {p99:.3f} s, growing {slope:.2f} s/s, {served.failures} failed")
        holds = p99 <= MAX_WAIT and slope <= STEADY_SLOPE and not served.failures
        held, failed = (rate, failed) if holds else (held, rate)
        step = step if rate == start else min(2, step**2)
        rate = held * step if failed == math.inf else math.sqrt(held * failed) if held else failed / step
    return held


def _against(title, simulated, real, tolerance):
    ratio = simulated / real if real else math.nan
    figures = {"simulated": number(simulated), "real": number(real)}
    return Line(title, figures, ratio, f"within {tolerance:.0%}", abs(ratio - 1) <= tolerance)


async def simulator(lab):
    lines = []
    for workload in WORKLOADS if lab.chosen({"forebay": None}) else ():
        lab.databases(tenant_names(workload.tenants))
        database = await _calibrate(lab, workload)
        schedule = arrivals(workload.rate, REPLAY_SECONDS, workload.traffic)
        async with _pools(lab, workload) as pools:
            served = await _offer(pools, workload, schedule)
            connects = sum(pool.stats().connects for pool in pools.values())
            note(f"   {workload.title}: {database}, mean hold {fmean(served.holds) * 1000:.1f} ms")
            with tempfile.TemporaryDirectory() as directory:
                predicted = _predict(Path(directory), workload, database, schedule, served.holds)
            real = await _real_breaking_rate(pools, workload, predicted["breaking_rate"] or workload.rate)
        lines += [
            _against(f"Cold connects: {workload.title}", predicted["cold_connects"], connects, 0.1),
            _against(f"Breaking rate: {workload.title}", predicted["breaking_rate"], real, 0.25),
        ]
    return lines


def _write_million(path, row):
    """An hour of 2,000 tenants. Times are drawn one by one, so the rows are in no order."""
    rng = random.Random(0)
    picks = zipf(tenant_names(2000), rng)
    with path.open("w") as file:
        file.write("time,tenant,duration_ms\n" * (path.suffix == ".csv"))
        for _ in range(1_000_000):
            moment = datetime.fromtimestamp(1.8e9 + rng.random() * 3600, UTC).isoformat()
            file.write(row.format(moment, next(picks), rng.lognormvariate(1.5, 0.7)))


async def million(lab):
    formats = {
        "csv": "{},{},{:.2f}\n",
        "jsonl": '{{"time": "{}", "tenant": "{}", "duration_ms": {:.2f}}}\n',
    }
    lines = []
    for suffix, row in formats.items() if lab.chosen({"forebay": None}) else ():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / f"trace.{suffix}"
            _write_million(path, row)
            report, seconds, megabytes = _plan("--trace", path, "--size", 30, "--replicas", 3, "--cores", 4)
        assert report["trace"]["requests"] == 1_000_000
        lines.append(
            Line(
                f"forebay plan on a million unsorted requests in .{suffix}, both routings, 2,000 tenants",
                {"forebay": f"{seconds:.1f} s, {megabytes:.0f} MB"},
                target="under 30 s and 300 MB",
                met=seconds < 30 and megabytes < 300,
            )
        )
    return lines


BENCHMARKS = {"plan-simulator": simulator, "plan-trace": million}

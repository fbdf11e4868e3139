import asyncio
import contextlib
import gc
import itertools
import sqlite3
import sys

import pytest

import forebay
from tests.harness import TENANTS, release, until


def owner_of(subject):
    return lambda tenant: subject.pool.fetchone("SELECT name FROM owner")


def sweep(subject, function=None, tenants=TENANTS, **options):
    return subject.call(subject.pool.each_tenant, function or owner_of(subject), tenants, **options)


async def test_each_tenant_has_a_result_or_an_error(backend):
    subject, steps = backend.pool(), []
    done = await sweep(subject, tenants=[*TENANTS, "a", "nobody", "../a"], progress=steps.append)
    assert done.results == {tenant: (tenant,) for tenant in TENANTS}
    assert [type(done[name]) for name in ("nobody", "../a")] == [forebay.UnknownTenant] * 2
    assert (len(done), done.succeeded, done.failed, done.skipped, done.stopped) == (8, 6, 2, 1, False)
    assert [(step.succeeded + step.failed, step.total) for step in steps] == [(n, 9) for n in range(1, 9)]
    with pytest.raises(ExceptionGroup, match="2 tenants"):
        done.raise_errors()


@pytest.mark.parametrize("shed", [False, True])
async def test_leases_wait_patiently_in_the_background_lane(backend, shed):
    subject = backend.pool(max_connections=8, acquire_timeout=0.2, max_waiting=0 if shed else 100)
    held, started = await subject.fill("ab", lane="background"), []

    def visit(tenant):
        started.append(forebay.current_tenant())
        return subject.pool.fetchone("SELECT name FROM owner", tenant=tenant)

    running = asyncio.create_task(sweep(subject, visit))
    await until(lambda: subject.stats().shed > 3 if shed else subject.stats().timeouts)
    assert sorted(started) == ["a", "b"]
    assert await subject.owner("f") == "f"
    await release(held)
    assert (await running).succeeded == 6


async def test_patience_ends(backend):
    subject = backend.pool(max_connections=4)
    async with subject.connection("f", lane="background"):
        assert (await sweep(subject, tenants=["a"], patience=0.05))["a"].limit == "lanes"


@pytest.mark.parametrize(
    ("function", "tenants", "options", "message"),
    [
        (lambda conn: None, TENANTS, {}, "not a connection"),
        (lambda c: c.execute("SELECT 1"), TENANTS, {}, "not a connection"),
        (lambda tenant, conn: None, TENANTS, {}, "called as fn"),
        (lambda tenant: (yield), TENANTS, {}, "generator"),
        (str, "acme", {}, "iterable of names"),
        (str, TENANTS, {"concurrency": 0}, "concurrency"),
        (str, TENANTS, {"patience": -1}, "patience"),
        (str, TENANTS, {"progres": print}, "did you mean progress"),
    ],
)
async def test_mistakes_are_named(backend, function, tenants, options, message):
    with pytest.raises(forebay.ConfigError, match=message):
        await sweep(backend.pool(), function, tenants, **options)


async def test_a_stopped_sweep_is_resumed(backend):
    subject = backend.pool()
    first = await sweep(subject, concurrency=1, stop_when=lambda step: step.tenant == "b")
    assert (list(first), first.stopped) == (["a", "b"], True)
    second = await sweep(subject, resume=first)
    assert (sorted(second), second.skipped, second.succeeded) == (list(TENANTS), 2, 4)


async def test_a_crashed_sweep_is_resumed_by_name(backend, program, tmp_path):
    assert program("crash_in_a_sweep", tmp_path).wait() == -9
    subject, job = backend.pool(), tmp_path / "job"
    assert sorted(await sweep(subject, tenants=["new", *TENANTS[::-1]], checkpoint=job)) == [*"def", "new"]
    assert list(await sweep(subject, tenants=["new", *TENANTS], checkpoint=job)) == ["new"]  # it had failed
    with contextlib.closing(sqlite3.connect(job)) as conn:
        conn.execute("PRAGMA user_version = 2")
    with pytest.raises(forebay.ConfigError, match="format 2"):
        await sweep(subject, checkpoint=job)
    with pytest.raises(forebay.ConfigError, match="another program's"):
        await sweep(subject, checkpoint=tmp_path / "a.db")


async def test_a_checkpoint_serves_one_sweep_at_a_time(backend, tmp_path):
    subject, job = backend.pool(), tmp_path / "job"
    done = await sweep(
        subject, lambda _: subject.pool.each_tenant(str, ["b"], checkpoint=job), ["a"], checkpoint=job
    )
    assert "another sweep" in str(done["a"])


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
async def test_ctrl_c_lets_running_calls_finish_and_starts_no_more(backend, program, tmp_path):
    assert program("interrupt_a_sweep", tmp_path).communicate()[0] == "finished a\ninterrupted 0\n"
    assert sorted(await sweep(backend.pool(), checkpoint=tmp_path / "job")) == list("bcdef")


@pytest.mark.parametrize("backend", ["sqlite-async"], indirect=True)
async def test_cancellation_ends_every_call(backend):
    subject, inside = backend.pool(), set()

    async def tenants():
        for tenant in TENANTS:
            yield tenant

    async def visit(tenant):
        try:
            async with subject.pool.connection():
                inside.add(tenant)
                await asyncio.Event().wait()
        finally:
            inside.remove(tenant)

    running = asyncio.create_task(sweep(subject, visit, tenants()))
    await until(lambda: len(inside) == 2)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not inside
    await subject.assert_whole(TENANTS)


async def test_an_endless_iterable_takes_bounded_memory(backend):
    blocks = {}

    def measure(step):
        if step.succeeded in (500, 3000):
            gc.collect()
            blocks[step.succeeded] = sys.getallocatedblocks()
        return step.succeeded >= 3000

    done = await sweep(backend.pool(), str, itertools.count(), stop_when=measure, keep_results=False)
    assert not done.results
    assert blocks[3000] - blocks[500] < 1000


async def test_tenants_that_share_an_endpoint_follow_each_other(backend):
    subject = backend.pool(lambda tenant: backend.url("abc"[int(tenant) % 3]), max_connections=1)
    assert (await sweep(subject, tenants=range(30))).succeeded == 30
    assert subject.stats().connects == 3


async def test_a_long_sweep_leaves_the_regulars_lookups_cached(backend):
    asked = []
    subject = backend.pool(lambda tenant: asked.append(tenant) or backend.url("a"), max_cached_tenants=20)
    await subject.owner("regular")
    await sweep(subject, tenants=range(100))
    await subject.owner("regular")
    assert len(asked) == len(set(asked)) == 101


@pytest.mark.parametrize("postgres_backend", ["psycopg", "asyncpg"], indirect=True)
async def test_hot_tenants_keep_their_sockets(postgres_backend):
    subject = postgres_backend.pool(max_connections=3)

    async def sessions():
        pid = "SELECT pg_backend_pid()"
        return [(await subject.call(subject.pool.fetchone, pid, tenant=tenant))[0] for tenant in "ab"]

    for _ in range(4):
        before = await sessions()
        await asyncio.sleep(0.06)  # statements in quicker succession count as one visit
    assert (await sweep(subject)).succeeded == 6
    assert await sessions() == before

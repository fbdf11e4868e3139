"""Reports, the window behind them, and their bounds. The ledger runs on a clock of the test's own."""

import json
import logging
import threading
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forebay
from forebay._core import Route
from forebay._observe import live
from forebay._observe.diagnosis import diagnose
from forebay._observe.distinct import Distinct
from forebay._observe.finding import Finding
from forebay._observe.histogram import Histogram
from forebay._observe.ledger import Ledger
from forebay._observe.regime import regime
from forebay._observe.report import Counts, Gauges, Limits, Report, ServerUse, merge
from forebay._observe.sites import Site
from forebay._observe.stats import Counters
from forebay._observe.ticks import Wait
from tests.harness import logged, until


class World:
    def __init__(self, size=4, cause="max_connections"):
        self.now, self.size, self.cause = 1000.0, size, cause
        self.ledger = Ledger("db", Counters(), self.now)
        self.site = Site("shop/checkout.py:41")

    def lease(self, held, in_database, waited=0.0, tenant=""):
        route = Route(tenant, tenant)
        tally = self.ledger.tally(self.site, route, False)
        tally.longer, tally.had_waited, tally.longest = 1, bool(waited), held
        tally.held, tally.in_database = held, in_database
        self.ledger.tick.holds.append(held)
        if waited:
            self.ledger.end_wait(Wait(self.site, 1, self.now, tenant, self.cause, waited))

    def run(self, seconds, held, in_database, waited=0.0):
        """Every connection is busy."""
        for _ in range(round(seconds / held)):
            for _ in range(self.size):
                self.lease(held, in_database, waited)
            self.advance(held)

    def advance(self, seconds):
        self.now += seconds
        if self.now >= self.ledger.cut_at:
            self.ledger.cut(self.now)

    def report(self, **more):
        total, recent, strained, tenants, endpoints = self.ledger.read(30, self.now)
        gauges = Gauges(active_tenants=tenants, active_endpoints=endpoints)
        limits = Limits(self.size, self.size, tenant_cap=self.size, acquire_timeout=5)
        return Report(
            "db", (1,), limits=limits, budget=self.size, gauges=gauges, total=total, recent=recent,
            strained=strained, **more,
        )  # fmt: skip


def codes(report):
    return [finding.code for finding in diagnose(report)]


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/app.db"


def test_the_ceiling_is_the_pools_size_over_its_hold():
    world = World(size=20)
    world.run(9, held=0.45, in_database=0.05, waited=1)
    [finding] = diagnose(world.report())
    assert round(finding.figures["ceiling"]) == 44
    assert "serve 44 a second" in finding.summary and "up to 400 a second" in finding.remedy


def test_a_fault_is_not_diluted_by_earlier_health_and_ends_with_the_window():
    world = World()
    world.run(25, held=0.005, in_database=0.005)
    assert codes(world.report()) == []
    world.run(2, held=0.2, in_database=0.2, waited=0.5)
    assert codes(world.report()) == ["slow-queries"]
    world.run(35, held=0.01, in_database=0.01)
    assert codes(world.report()) == []
    assert world.report().total.hold.count == 4 * (5000 + 10 + 3500)


@pytest.mark.parametrize(("in_database", "code"), [(2, "slow-queries"), (0.001, "held-outside-database")])
def test_holders_that_release_after_the_last_waiter_has_left_are_still_blamed(in_database, code):
    world = World()
    world.advance(0.5)
    world.ledger.end_wait(Wait(Site("bystander.py:1"), 1, world.now, None, "max_connections", 0.3, "timeout"))
    world.advance(0.1)
    world.advance(1.4)
    for _ in range(world.size):
        world.lease(2, in_database)
    for _ in range(2):  # as it is recorded, and once it is folded
        [finding] = diagnose(Report.from_json(world.report().to_json()))
        assert (finding.code, finding.site, finding.figures["hold"]) == (code, world.site.name, 2)
        world.advance(1)
        world.ledger.fold(world.now)


def test_leases_taken_after_the_last_waiter_has_left_are_not_blamed():
    world = World()
    world.run(2, held=0.01, in_database=0.01, waited=0.05)
    world.advance(1)
    world.run(10, held=0.5, in_database=0.5)
    assert codes(world.report()) == ["undersized"]


@pytest.mark.parametrize("cause", ["fleet", "max_connections"])
def test_a_pool_that_its_fleet_holds_back_is_told_to_enlarge_the_fleet(cause):
    world = World(cause=cause)
    world.run(2, held=0.01, in_database=0.01, waited=0.02)
    report = world.report()
    [finding] = diagnose(replace(report, limits=replace(report.limits, fleet=6)))
    more = finding.figures["wanted"] - 4
    assert finding.code == "undersized" and 8 <= more <= 9
    assert finding.remedy.startswith(f"Raise the fleet's max_connections from 6 to {6 + more}")


def test_a_pool_shared_evenly_is_not_held_back_by_the_cap_on_each_tenant():
    world = World(cause="max_per_tenant")
    for _ in range(200):
        for tenant in "abcd":
            world.lease(0.01, 0.01, waited=0.05, tenant=tenant)
        world.advance(0.01)
    report = world.report()
    [finding] = diagnose(replace(report, limits=replace(report.limits, tenant_cap=3)))
    assert finding.remedy.startswith("Raise max_connections from 4 ")


def test_churn_is_not_told_to_outgrow_the_server():
    world = World()
    for number in range(400):
        world.lease(0.01, 0.01, tenant=f"t{number % 100}")
        world.advance(0.01)
    report = world.report()
    report = replace(report, recent=replace(report.recent, counts=Counts(connects=400, evictions=396)))

    def remedy(limit):
        return diagnose(replace(report, servers=(ServerUse("postgresql://db:5432", limit, 5),)))[0].remedy

    assert remedy(500).startswith("Raise max_connections to 100,")
    assert remedy(97).startswith("The server has no room for 100 connections. Route")


def test_many_tiny_waits_do_not_make_a_few_short_ones_long():
    world = World()
    for number in range(10_000):
        world.lease(0.0004, 0.0004, waited=0.0005 if number % 80 else 0.006)
        world.advance(0.0001)
    assert codes(world.report()) == []


def test_a_small_pool_is_told_to_grow_only_as_far_as_the_server_has_room():
    world = World()
    world.run(2, held=0.01, in_database=0.01, waited=0.05)

    def first(used):
        return diagnose(world.report(servers=(ServerUse("postgresql://db:5432", 97, used),)))[0]

    assert [(first(used).code, first(used).figures.get("wanted")) for used in (10, 84, 95)] == [
        ("undersized", 16),
        ("undersized", 7),
        ("server-limit", None),
    ]


def test_one_sick_worker_shows_in_the_merged_report():
    sick, well = World(), World()
    sick.run(2, held=0.2, in_database=0.002, waited=0.5)
    well.run(20, held=0.01, in_database=0.01)
    reports = [sick.report(), *(replace(well.report(), pids=(pid,), rebuilds=2) for pid in range(2, 9))]
    merged, other = merge([*reports, replace(well.report(), name="other")])
    assert (merged.pids, merged.budget, merged.limits.max_connections) == (tuple(range(1, 9)), 32, 4)
    assert merged.recent.hold.count == sum(report.recent.hold.count for report in reports)
    assert (codes(merged), codes(other)) == (["held-outside-database"], [])


def test_memory_does_not_grow_with_tenants():
    world, sizes = World(), []
    for number in range(100_000):
        if number in (80_000, 99_999):
            sizes.append(tracemalloc.get_traced_memory()[0])
        elif number == 60_000:
            tracemalloc.start()
        world.lease(0.001, 0.001, tenant=f"t{number}")
        world.advance(0.002)
    tracemalloc.stop()
    assert max(sizes) < 3_000_000
    assert world.report().gauges.active_tenants == pytest.approx(100_000, rel=0.1)


def test_distinct_names_are_exact_while_few_and_are_forgotten():
    names = Distinct(100)
    for number in range(300):
        names.add(f"t{number % 100}", number)
    assert (names.count(0), names.count(250), names.count(250, ["t0", "t99"])) == (100, 50, 51)
    names.forget(290)
    assert names.count(0) == 10


@given(st.lists(st.floats(0.0002, 700), min_size=1), st.lists(st.floats(0, 2000)))
def test_histograms_add_up_and_their_percentiles_are_close(some, more):
    both = Histogram.merge([Histogram.of(some), Histogram.of(more)])
    assert both.counts == Histogram.of(some + more).counts
    assert both.up_to(0.25) == sum(value <= 0.25 for value in some + more)
    median = sorted(some)[(len(some) - 1) // 2]
    assert median / 1.34 <= Histogram.of(some).quantile(0.5) <= median * 1.34


def test_regimes():
    assert [regime(active, 30) for active in (30, 31, 163)] == ["resident", "cold starts", "thrashing"]


def test_a_report_survives_json_and_a_wrong_one_is_refused(url):
    with forebay.Pool(url, name="shop") as pool, pool.connection():
        pool.execute("select 1")
        report = pool.report()
    data = json.loads(json.dumps(report.to_json()))
    assert Report.from_json(data) == report
    assert (report.name, len(report.holders), report.total.hold.count) == ("shop", 1, 1)
    for wrong, why in [
        ({**data, "version": 2}, "version is 2"),
        ({**data, "pids": "x"}, "report.pids"),
        ([], "None"),
    ]:
        with pytest.raises(ValueError, match=why):
            Report.from_json(wrong)


def test_a_finding_survives_json_and_cannot_steer_a_terminal():
    finding = Finding("leak", "at \x1b[2J\nx", "Fix it.", "None.", {"leaked": 2}, route="/a")
    assert Finding(**json.loads(json.dumps(finding.to_json()))) == finding
    assert str(finding) == "leak: at \\x1b[2J\\nx\n  Remedy: Fix it.\n  Price: None."


def test_the_default_name_holds_no_login_and_no_tenant():
    pool = forebay.Pool("postgresql://app:hunter2@db/tenant_{tenant}?sslpassword=hunter2")
    assert pool.name == "db:5432/tenant_{tenant}"
    assert "hunter2" not in json.dumps(pool.report().to_json())
    with pytest.raises(forebay.ConfigError, match="name="):
        forebay.Pool("postgresql://db/app", name="a\nb")
    with pytest.raises(forebay.ConfigError, match="window is 61"):
        pool.diagnose(61)


def test_reports_need_no_lock_and_totals_outlive_their_pool(url):
    found = []
    with forebay.Pool(url, name=url) as pool:
        pool.execute("select 1")
        with pool._running().lock:
            reader = threading.Thread(target=lambda: found.extend(live.reports()))
            reader.start()
            reader.join()
    assert [report.total.hold.count for report in found if report.name == url] == [1]
    with forebay.Pool(url, name=url) as pool:
        pool.execute("select 1")
    assert url not in [report.name for report in live.reports()]
    assert (live.totals()[url].hold.count, live.totals()[url].counts.connects) == (2, 2)


async def test_stats_has_percentiles_the_ceiling_and_the_regime(tmp_path):
    for tenant in "abcde":
        (tmp_path / tenant).touch()
    with forebay.Pool(f"sqlite:///{tmp_path}/{{tenant}}", max_connections=2) as pool:
        assert (pool.stats().ceiling, pool.stats().wait.p99) == (None, 0)
        regimes = []
        for tenant in "abcde":
            pool.execute("select 1", tenant=tenant)
            regimes.append((pool.stats().active_tenants, pool.stats().regime))
        with pool.connection("a"):
            await until(lambda: pool.stats().longest_hold > 0.05)
        stats = pool.stats()
    assert regimes == [
        (1, "resident"),
        (2, "resident"),
        (3, "cold starts"),
        (4, "cold starts"),
        (5, "thrashing"),
    ]
    assert stats.hold.p50 <= stats.hold.p95 <= stats.hold.p99 <= stats.hold.max == stats.longest_hold > 0.05
    assert stats.ceiling == pytest.approx(2 / (sum(site.held for site in stats.sites) / 6))
    assert stats.wait.p50 > 0


async def test_a_pool_that_starts_timing_out_logs_its_diagnosis_once(url, caplog):
    def time_out():
        with pytest.raises(forebay.AcquireTimeout):
            pool.execute("select 1", timeout=0.05)

    with forebay.Pool(url, max_connections=1) as pool, pool.connection():
        time_out()
        await until(lambda: logged(caplog, "turning requests away"))
        for _ in range(10):
            time_out()
    [record] = [record for record in caplog.records if "turning requests away" in record.message]
    assert record.levelno == logging.WARNING and "\nnested-acquire: " in record.message

"""The simulator against queueing theory, an independent LRU, and the real pool."""

import sqlite3
from functools import lru_cache
from random import Random

import pytest

import forebay
from forebay._cli.traffic import tenant_names, zipf
from forebay._plan import simulate, workload
from forebay._plan.virtual import Costs, World

pytestmark = pytest.mark.usefixtures("short_simulations")


def simulated(planner, flags, toml=None):
    return planner.json(flags, toml)["simulations"][0]


def write_trace(planner, tenants, gap):
    rows = (f"{index * gap:.4f},{tenant},1\n" for index, tenant in enumerate(tenants))
    planner.write("trace.csv", "time,tenant,duration_ms\n" + "".join(rows))


def picks(tenants, count):
    draws = zipf(tenant_names(tenants), Random(5))
    return [next(draws) for _ in range(count)]


@pytest.mark.parametrize("pool", ["forebay", "hikaricp"])
def test_waits_match_erlangs_formula(planner, pool):
    # M/M/4 at a load of 2: 17% wait, and the 95th percentile is ln(0.174 / 0.05) / 200 = 6.2 ms.
    toml = f'[[service]]\npool = "{pool}"\nsize = 4\n[traffic]\nrate = 200\nhold = "10ms"\nhold_spread = 1'
    outcome = simulated(planner, "", toml)["random"]
    assert outcome["wait"]["p50"] == 0
    assert outcome["wait"]["p95"] == pytest.approx(0.0062, rel=0.25)
    assert outcome["cold_connects_per_second"] == 0
    assert 340 < outcome["breaking_rate"] <= 400


def test_overload_times_out_the_excess(planner):
    report = planner.json("--size 2 --rate 40 --hold 100ms")
    assert report["simulations"][0]["random"]["failed_share"] == pytest.approx(0.5, abs=0.05)
    assert "cannot keep up" in report["remarks"][0]


def test_a_trial_too_short_to_tell_does_not_pass_for_a_rate_that_holds(planner):
    # A round of 150 tenants takes 0.75 s of the server's connects, which leaves it a quarter for requests.
    toml = "[database]\nconnects_per_second = 200\nrequests_per_second = 30000\n"
    flags = "--size 10 --tenants 160 --skew 0 --rate 100 --hold 0.5ms --cores 2 --connect-time 8ms"
    assert (
        200
        < simulated(planner, flags, toml + '[[service]]\npool = "forebay"')["random"]["breaking_rate"]
        < 9000
    )


def test_a_large_pool_is_judged_warm(planner):
    assert (
        simulated(planner, "--size 200 --rate 100 --hold 5ms")["random"]["breaking_rate"] > 0.85 * 200 / 0.005
    )


def test_jobs_share_the_servers_cores():
    world, ended = World(Costs(0, cores=2)), []
    for _ in range(4):
        world.work(1.5, 1.0, 1, lambda _: ended.append(world.now), None)
    world.run_until(10)
    assert ended == [2.5] * 4


def test_a_connect_for_each_request_breaks_at_the_servers_rate_of_connects(planner):
    toml = '[database]\ncores = 2\nconnects_per_second = 100\n[[service]]\npool = "php-fpm"\nchildren = 40'
    outcome = simulated(planner, "--rate 20 --hold 5ms", toml)["random"]
    assert outcome["cold_connects_per_request"] == 1
    assert outcome["breaking_rate"] == pytest.approx(100, rel=0.12)


@pytest.mark.parametrize(("tenants", "regime"), [(10, "resident"), (15, "cold starts"), (60, "thrashing")])
def test_the_regime_follows_active_tenants(planner, tenants, regime):
    outcome = simulated(planner, f"--size 10 --tenants {tenants} --skew 0 --rate 5 --hold 1ms")["random"]
    assert (outcome["active_tenants"], outcome["regime"]) == (tenants, regime)
    assert outcome["cold_connects_per_request"] == pytest.approx(1 - 10 / tenants, abs=0.04)


@pytest.mark.parametrize("flags", ["--layout schema", "--engine mysql", "--engine mongodb"])
def test_tenants_that_share_sockets_stay_resident(planner, flags):
    outcome = simulated(planner, f"--tenants 500 --rate 200 --hold 5ms {flags}")["random"]
    assert outcome["regime"] == "resident"
    assert outcome["cold_connects_per_request"] < 0.002


def test_sticky_routing_divides_active_tenants(planner):
    requests = picks(40, 4000)
    write_trace(planner, requests, 0.05)
    found = simulated(planner, "--trace trace.csv --size 20 --replicas 4")
    homes = [forebay.replica_for(name, [f"replica-{n}" for n in range(1, 5)]) for name in set(requests)]
    assert found["sticky"]["active_tenants"] == max(map(homes.count, homes))
    assert (found["sticky"]["regime"], found["sticky"]["cold_connects"]) == ("resident", 40)
    assert found["random"]["active_tenants"] == 40
    assert found["random"]["cold_connects"] > 400


def test_a_sweep_makes_every_tenant_active(planner):
    toml = '[[service]]\npool = "forebay"\n[traffic]\nrate = 0.02\nhold = 0.01\n[tenants]\ncount = 20\n'
    assert simulated(planner, "", toml)["random"]["regime"] == "resident"
    assert simulated(planner, "", toml + "sweep_every = 900")["random"]["active_tenants"] == 20


@pytest.mark.parametrize("pool", ["forebay", "tenant-window"])
def test_idle_tenants_go(planner, pool):
    write_trace(planner, ["a", "b"] * 3, 200)
    outcome = simulated(planner, f"--trace trace.csv --pool {pool}")["random"]
    assert (outcome["cold_connects"], outcome["active_tenants"]) == (6, 2)


def test_a_tenant_window_misses_as_an_lru_does(planner):
    requests = picks(100, 3000)
    write_trace(planner, requests, 0.02)
    reference = lru_cache(30)(str)
    for tenant in requests:
        reference(tenant)
    outcome = simulated(planner, "--trace trace.csv --pool tenant-window")["random"]
    assert outcome["cold_connects"] == reference.cache_info().misses


@pytest.mark.parametrize("cap", ["--fleet 8", "--proxy 8"])
def test_a_cap_bounds_the_breaking_rate(planner, cap):
    outcome = simulated(planner, f"--size 30 --replicas 2 --rate 20 --hold 100ms {cap}")["random"]
    assert 60 < outcome["breaking_rate"] <= 80


def test_a_fleets_shares_follow_its_weights(planner):
    service = '[[service]]\nname = "{}"\npool = "forebay"\nfleet = "fleet"\nweight = {}\n'
    found = simulated(
        planner, "--fleet 12 --rate 9 --hold 1ms", service.format("api", 3) + service.format("jobs", 1)
    )
    assert found["resident_tenants"] == 9


def test_a_sampled_trace_agrees_with_the_whole_and_says_so(planner, monkeypatch):
    write_trace(planner, picks(8, 8000) + picks(80, 8000), 0.02)
    whole = simulated(planner, "--trace trace.csv")
    monkeypatch.setattr(simulate, "ALWAYS_WHOLE", 1000)
    monkeypatch.setattr(simulate, "_EFFORT", 30_000)
    sampled = simulated(planner, "--trace trace.csv")
    assert sampled["random"]["simulated_requests"] < 0.7 * whole["random"]["simulated_requests"]
    assert sampled["random"]["cold_connects"] == pytest.approx(whole["random"]["cold_connects"], rel=0.05)
    assert [any("Sampled" in note for note in each["notes"]) for each in (whole, sampled)] == [False, True]


def test_sampled_processes_agree_with_all(planner, monkeypatch):
    write_trace(planner, picks(300, 12_000), 0.01)
    flags = "--trace trace.csv --pool tenant-window --window 10 --replicas 4 --processes 4"
    whole = simulated(planner, flags)
    monkeypatch.setattr(workload, "MOST_PROCESSES", 7)
    sampled = simulated(planner, flags)
    for routing in ("random", "sticky"):
        assert sampled[routing]["simulated_requests"] < 7000
        assert sampled[routing]["cold_connects"] == pytest.approx(whole[routing]["cold_connects"], rel=0.1)


def test_cold_connects_match_the_real_pool(planner):
    """One request at a time over more tenants than sockets, evenly, so that no clock decides the count."""
    names = tenant_names(24)
    for name in names:
        sqlite3.connect(f"{name}.db").execute("create table t (n)").connection.close()
    requests = Random(0).choices(names, k=1500)
    with forebay.Pool(f"sqlite:///{planner.directory}/{{tenant}}.db", max_connections=8) as pool:
        for tenant in requests:
            pool.fetchone("select 1", tenant=tenant)
        real = pool.stats().connects
    write_trace(planner, requests, 0.02)
    assert simulated(planner, "--trace trace.csv --size 8")["random"]["cold_connects"] == pytest.approx(
        real, rel=0.1
    )


@pytest.mark.usefixtures("short_simulations")
def test_no_service_grows_for_its_tenants_while_another_must_shrink(planner):
    services = '[[service]]\npool = "forebay"\nsize = 10\n[[service]]\nname = "old"\npool = "tenant-window"'
    report = planner.json("--tenants 500 --rate 50 --hold 5ms", services)
    new, old = report["sizes"]
    assert new["needed"] <= new["recommended"] <= 10
    assert 90 <= 2 * (new["recommended"] + old["recommended"]) <= report["usable"]
    assert "wait for a connect" in report["proxy"]["reason"]

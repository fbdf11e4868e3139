"""Worked values, through the command."""

from dataclasses import fields

import pytest

from forebay._plan.model import Proxy
from forebay._proxy.config import ProxyConfig

DATABASE = '[database]\nengine = "postgresql"\ncores = 4\nmax_connections = 100\n'
WINDOW = "--pool tenant-window --central 5 --window 30 --base 3 --floor 2"


def service(name="api", **keys):
    return f'[[service]]\nname = "{name}"\n' + "".join(f"{key} = {value!r}\n" for key, value in keys.items())


def window(central, size, base, floor, name="api"):
    return service(
        name,
        replicas=1,
        processes=1,
        pool="tenant-window",
        central=central,
        window=size,
        base=base,
        floor=floor,
    )


@pytest.mark.parametrize(("outside", "capacity"), [("0", 400), ("400ms", 44)])
def test_a_pool_serves_at_most_n_over_t(planner, outside, capacity):
    flags = f"--size 20 --hold 50ms --outside {outside}"
    assert planner.json(flags)["load"][0]["capacity"] == capacity
    assert f"at most {capacity} requests a second" in planner.run(flags).stdout


def test_busy_connections_follow_littles_law(planner):
    assert planner.json("--rate 500 --hold 4ms --no-simulation")["load"][0]["busy"] == 2


@pytest.mark.parametrize(("cores", "size"), [(2, 5), (4, 9)])
def test_the_starting_size(planner, cores, size):
    assert planner.json(f"--cores {cores}")["starting_size"] == size


def test_the_worst_wait_on_a_dead_database(planner):
    assert planner.json("--attempts 6 --timeout 5 --gap 5")["worst_wait"] == 55


@pytest.mark.parametrize(
    ("row", "sockets"),
    [
        ((5, 30, 3, 2), 67),
        ((2, 30, 2, 1), 34),
        ((5, 30, 2, 2), 65),
        ((5, 30, 3, 1), 39),
        ((5, 100, 3, 2), 207),
    ],
)
def test_the_tenant_window(planner, row, sockets):
    report = planner.json(toml=DATABASE + window(*row))
    [api] = report["services"]
    assert (api["name"], api["per_process"], api["total"]) == ("api", sockets, sockets)
    assert (report["total"], report["peak"], report["usable"]) == (sockets, 2 * sockets, 97)
    assert report["fits"] == (2 * sockets <= 97)


def test_two_windows_pass_the_limit_without_any_deploy(planner):
    report = planner.json("--surge 0", DATABASE + window(5, 30, 3, 2) + window(2, 30, 2, 1, "worker"))
    assert (report["total"], report["peak"], report["fits"]) == (101, 101, False)
    assert report["breaks"][0]["at"] == 29  # each tenant under the window costs 2 + 1


@pytest.mark.parametrize(
    ("keys", "ceiling", "acquire", "idle"),
    [
        ({"pool": "forebay"}, 10, 5, 300),
        ({"pool": "forebay", "profile": "worker"}, 4, 30, 300),
        ({"pool": "SQLAlchemy"}, 15, 30, None),
        ({"pool": "sqlalchemy", "pool_size": 5, "max_overflow": 3}, 8, 30, None),
        ({"pool": "sqlalchemy", "max_overflow": -1}, None, 30, None),
        ({"pool": "django", "threads": 8}, 8, None, None),
        ({"pool": "psycopg_pool"}, 4, 30, 600),
        ({"pool": "django-pool"}, 4, 30, 600),
        ({"pool": "asyncpg"}, 10, None, 300),
        ({"pool": "node-postgres"}, 10, None, 10),
        ({"pool": "prisma"}, 10, None, 10),
        ({"pool": "HikariCP"}, 10, 30, 600),
        ({"pool": "database/sql"}, None, None, None),
        ({"pool": "go", "MaxOpenConns": 25}, 25, None, None),
        ({"pool": "pgxpool", "cpus": 2}, 4, None, 1800),
        ({"pool": "pgxpool", "cpus": 16}, 16, None, 1800),
        ({"pool": "rails"}, 5, 5, 300),
        ({"pool": "php-fpm", "children": 40}, 40, None, None),
    ],
)
def test_library_defaults(planner, keys, ceiling, acquire, idle):
    report = planner.json(toml=service(**keys))
    [api] = report["services"]
    assert (api["per_process"], api["acquire_timeout"], api["idle_timeout"]) == (ceiling, acquire, idle)
    assert report["fits"] == (ceiling is not None)


@pytest.mark.parametrize(
    ("flags", "primary", "cluster"),
    [
        (WINDOW, 129, None),
        (f"{WINDOW} --members 3", 129, {"primary_reads": 253, "ceiling": 387}),
        ("--pool pymongo --members 3", 102, {"primary_reads": 106, "ceiling": 306}),
        ("--pool node-mongodb --members 3 --monitoring poll", 101, {"primary_reads": 103, "ceiling": 303}),
        ("--size 30", 30, None),
    ],
)
def test_mongodb_monitors(planner, flags, primary, cluster):
    [app] = planner.json(f"--engine mongodb {flags}")["services"]
    assert (app["per_process"], app.get("cluster")) == (primary, cluster)


@pytest.mark.parametrize(
    ("together", "peak"), [("true", 15 * 4 * 13 + 10 * 4 + 7), ("false", 15 * 4 * 13 + 10 * 2 + 7)]
)
def test_the_peak_has_autoscaling_deploys_and_fixed_uses(planner, together, peak):
    report = planner.json(
        toml=service(pool="sqlalchemy", processes=4, replicas=3, max_replicas=10)
        + service("jobs", pool="asyncpg", replicas=2, surge="100%")
        + f"[[other]]\nconnections = 7\n[deploy]\ntogether = {together}\n"
    )
    assert (report["total"], report["peak"]) == (15 * 4 * 3 + 20 + 7, peak)


@pytest.mark.parametrize(("other", "fits"), [(77, True), (78, False)])
def test_a_peak_equal_to_the_usable_slots_fits(planner, other, fits):
    assert planner.json(f"--other {other}")["fits"] is fits


def test_a_fleet_budget_caps_any_number_of_replicas(planner):
    report = planner.json("--size 30 --replicas 2 --max-replicas 50 --fleet 90")
    assert (report["total"], report["peak"]) == (60, 90)
    assert [each["at"] for each in report["breaks"]] == [None, None]
    assert planner.json("--fleet 90")["total"] == 90
    assert "cannot join" in planner.error("--pool rails --fleet 90")


@pytest.mark.parametrize(
    ("proxy", "tenants", "peak"),
    [
        ("max_connections = 40", "count = 163", 40),
        ("max_connections = 40\nreplicas = 2\nsurge = 1", "count = 163", 120),
        ('kind = "pgbouncer"', "count = 163", 163 * 20),
        ('kind = "pgbouncer"', 'count = 163\nlayout = "schema"', 20),
        ('kind = "pgbouncer"\nmax_user_connections = 50', "count = 163", 50),
        ('kind = "pgbouncer"\nmax_user_connections = 5', 'count = 163\nlayout = "login"', 163 * 5),
    ],
)
def test_a_proxy_caps_even_an_unlimited_pool(planner, proxy, tenants, peak):
    report = planner.json(
        toml=service(pool="go", proxy="proxy") + f"[[proxy]]\n{proxy}\n[tenants]\n{tenants}"
    )
    assert report["peak"] == peak
    assert any("max_client_conn" in remark for remark in report["remarks"])


def test_the_proxys_defaults_are_the_real_ones():
    real = {field.name: field.default for field in fields(ProxyConfig)}
    assert (Proxy().budget, Proxy().max_clients) == (real["max_connections"], real["max_client_conn"])


def test_breaking_points_and_their_settings_are_exact(planner):
    flags = "--pool asyncpg --per-tenant --max-connections 500"

    def fits(tenants=10, replicas=2, size=10):
        return planner.json(f"{flags} --tenants {tenants} --replicas {replicas} --size {size}")["fits"]

    report = planner.json(f"{flags} --tenants 10 --replicas 2")
    for found in report["breaks"]:
        for at, size in (found["at"], 10), (found["moved_by"]["breaks_at"], found["moved_by"]["to"]):
            assert fits(**{found["of"]: at - 1}, size=size)
            assert not fits(**{found["of"]: at}, size=size)
    most = report["settings"][0]["fits_up_to"]
    assert (fits(size=most), fits(size=most + 1)) == (True, False)


@pytest.mark.parametrize(
    ("flags", "needed", "reason"),
    [
        ("--pool rails --processes 4", False, "fits"),
        ("--pool hikaricp --replicas 16", False, "Smaller pools"),
        ("--processes 8 --replicas 20", False, "forebay.Fleet(max_connections=97)"),
        ("--pool rails --processes 8 --replicas 20", True, "budget of 97"),
        ("--pool rails --processes 8 --replicas 20 --engine mysql", True, "only PostgreSQL"),
        ("--pool rails --per-tenant --tenants 163", True, "budget of 97"),
        ("--pool php-fpm --size 200 --proxy 50", True, "Keep it"),
        ("--pool rails --proxy 50", False, "which fits"),
    ],
)
def test_proxy_advice(planner, flags, needed, reason):
    advice = planner.json(flags)["proxy"]
    assert advice["needed"] is needed
    assert reason in advice["reason"]


def test_the_recommended_sizes_fit_together(planner):
    def plan(api, jobs):
        return service(pool="hikaricp", replicas=8, size=api) + service(
            "jobs", pool="rails", processes=3, size=jobs
        )

    report = planner.json(toml=plan(30, 5))
    assert not report["fits"]
    assert 80 < planner.json(toml=plan(*(each["recommended"] for each in report["sizes"])))["peak"] <= 97


@pytest.mark.parametrize(
    ("written", "kind"),
    [
        ("SQLAlchemy 2.1", "sqlalchemy"),
        ("Django, no pool", "django"),
        ("Django's pool", "psycopg_pool"),
        ("psycopg_pool 3.3", "psycopg_pool"),
        ("psycopg3", "psycopg_pool"),
        ("PyMongo 4", "pymongo"),
        ("Node.js MongoDB driver 7", "node-mongodb"),
        ("Prisma ORM v7", "prisma"),
        ("HikariCP 6.x", "hikaricp"),
        ("Golang database/sql", "database/sql"),
        ("pgx/v5", "pgxpool"),
        ("Ruby on Rails 8", "rails"),
    ],
)
def test_a_library_is_known_as_people_write_it(planner, written, kind):
    report = planner.json(toml=f'[[service]]\npool = "{written}"')
    assert report["services"][0]["pool"] == kind
    assert report["engine"] == ("mongodb" if "mongo" in kind else "postgresql")


@pytest.mark.parametrize(
    ("flags", "sockets", "said"),
    [
        ("--pool sqlalchemy", 15, "without its base, central, floor, window"),
        ("--pool forebay", 67, "that window's 67"),
        ("--pool forebay --size 20", 20, "without its window"),
    ],
)
def test_another_pool_can_be_tried_in_a_windows_place(planner, flags, sockets, said):
    report = planner.json(flags, service(pool="tenant-window", central=5, window=30, base=3, floor=2))
    assert report["total"] == sockets
    assert said in report["remarks"][0]


def test_the_setting_that_ends_a_break_is_preferred(planner):
    tenants = planner.json(f"{WINDOW} --replicas 2 --tenants 163")["breaks"][0]
    move = tenants["moved_by"]
    assert (tenants["at"], move["setting"], move["to"], move["breaks_at"]) == (13, "window", 12, None)


def test_a_fleets_members_are_sized_as_real_ones(planner):
    fleet = '[[fleet]]\nname = "main"\nmax_connections = 30\n'
    assert planner.json(toml=fleet + service(pool="forebay", fleet="main", profile="worker"))["total"] == 4
    [room] = planner.json("--fleet 30")["settings"]
    assert room["fits_up_to"] == 97  # the pools grow with the budget
    assert planner.json("--fleet 90 --size 200 --hold 50ms")["load"][0]["capacity_per_process"] == 1800
    assert "needs 4 sockets" in planner.error("--engine mongodb --fleet 3 --size 10 --central 2")
    assert "take turns" in planner.json("--fleet 30 --processes 8 --max-replicas 4")["remarks"][0]


def test_one_tenant_behind_a_proxy_is_bounded_by_its_clients(planner):
    assert planner.json("--pool rails --proxy 50 --tenants 1")["peak"] == 10


def test_a_trace_raises_the_tenant_count(planner):
    planner.write("trace.csv", "time,tenant\n1,a\n2,b\n3,c")
    assert (
        planner.json("--pool rails --per-tenant --tenants 1 --trace trace.csv --no-simulation")["total"] == 15
    )

"""Naming a fleet, in arguments and in the environment."""

import copy
import pickle
import threading

import pytest

import forebay
from forebay import ConfigError, Fleet

URL = "postgresql://app@db/tenant_{tenant}"


def test_building_opens_nothing_and_the_budget_is_the_pools_default(tmp_path):
    threads = set(threading.enumerate())
    pool = forebay.Pool(URL, fleet=Fleet(tmp_path.as_uri(), max_connections=90))
    assert (pool.stats().max_connections, pool.settings.sources["max_connections"]) == (90, "fleet")
    assert forebay.Pool(URL, fleet=pool.fleet, max_connections=5).settings.max_connections == 5
    assert forebay.Pool(URL, fleet=pool.fleet, profile="worker").settings.max_connections == 4
    pool.close()
    assert set(threading.enumerate()) <= threads
    assert not list(tmp_path.iterdir())


def test_the_environment_names_a_fleet_unless_an_argument_does(monkeypatch):
    variables = {"URL": "redis://:Secret@cache", "MAX_CONNECTIONS": " 30 ", "NAME": "Shop", "WEIGHT": "2.5"}
    for name, value in variables.items():
        monkeypatch.setenv(f"FOREBAY_FLEET_{name}", value)
    fleet = forebay.AsyncPool(URL).fleet
    assert (repr(fleet), fleet.weight) == ("<forebay.Fleet 'Shop' on Redis, max_connections=30>", 2.5)
    assert forebay.Pool(URL, fleet=False).fleet is None
    assert forebay.Pool(URL, fleet=Fleet(max_connections=3)).fleet.max_connections == 3
    assert Fleet.named().name == "Shop"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"URL": "redis://cache"}, "FOREBAY_FLEET_URL needs FOREBAY_FLEET_MAX_CONNECTIONS"),
        ({"MAX_CONNECTIONS": "many"}, r"FOREBAY_FLEET_\* variables, the fleet's max_connections is 'many'"),
        ({"MAX_CONNECTION": "5"}, "did you mean FOREBAY_FLEET_MAX_CONNECTIONS"),
    ],
)
def test_a_variable_that_cannot_work_is_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"FOREBAY_FLEET_{name}", value)
    with pytest.raises(ConfigError, match=message):
        forebay.Pool(URL)


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_connections": 0},
        {"max_connections": True},
        {"weight": 0},
        {"weight": float("nan")},
        {"lease": 1},
        {"name": ""},
        {"name": "a:b"},
        {"name": "x" * 201},
    ],
    ids=lambda arguments: str(arguments)[:30],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        Fleet(**{"max_connections": 5, **arguments})


@pytest.mark.parametrize(
    "url",
    [
        "",
        "http://:secret@cache",
        "redis://:secret@cache:port",
        "redis://:sec/secret@cache",
        "redis://:1#secret@cache",
        "redis://:1?secret@cache",
        "redis://:secret@cache?colour=red",
        "redis+sentinel://:secret@one,two",
        "rediss://:secret@cache?ssl_cert_reqs=perhaps",
        "file://[secret",
        "file://relative",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError) as refusal:
        Fleet(url, max_connections=5)
    assert "secret" not in repr([refusal.value, refusal.value.__context__])


def test_a_sentinel_url_has_its_own_login_and_survives_copying():
    url = "rediss+sentinel://app:p%40ss@one,[::1]:5000/main/3?sentinel_password=other"
    place = pickle.loads(pickle.dumps(copy.deepcopy(Fleet(url, max_connections=5))))._place
    assert (place.nodes, place.service) == ([("one", 26379), ("::1", 5000)], "main")
    primary, sentinel = place.connection(("h", 1)), place.connection(place.nodes[0], sentinel=True)
    assert (type(primary).__name__, primary.username, primary.password, primary.db) == (
        "SSLConnection",
        "app",
        "p@ss",
        3,
    )
    assert (sentinel.username, sentinel.password, sentinel.db) == (None, "other", 0)


@pytest.mark.parametrize(
    ("url", "central", "size"), [(URL, "postgresql://app@db/app", 1), ("mongodb://db/t_{tenant}", None, 1)]
)
def test_a_budget_too_small_for_one_request_is_refused(url, central, size):
    with pytest.raises(ConfigError, match="fleet's max_connections=1 is too small"):
        forebay.Pool(url, central=central, fleet=Fleet(max_connections=size))

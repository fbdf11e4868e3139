"""Where settings come from, and what is said about wrong ones."""

import dataclasses
import logging
import subprocess
import sys
from pathlib import Path

import pytest

import forebay
from forebay._extras import how_to_install

URL = "postgresql://app@db/tenant_{tenant}"  # never connected to


def settings(url=URL, **arguments):
    return forebay.Pool(url, **arguments).settings


def test_the_defaults():
    expected = {
        "max_connections": 10,
        "max_per_tenant": 8,
        "max_per_server": None,
        "min_idle": 0,
        "lanes": {"background": 2},
        "acquire_timeout": 5,
        "max_waiting": 10_000,
        "idle_timeout": 300,
        "max_lifetime": 1800,
        "statement_timeout": 15,
        "idle_in_transaction_timeout": 30,
        "lock_timeout": 3,
        "hold_warning": 10,
        "lookup_ttl": 300,
        "profile": "api",
    }
    assert {name: getattr(settings(), name) for name in expected} == expected


@pytest.mark.parametrize(("budget", "cap", "background"), [(1, 1, 1), (3, 3, 1), (11, 9, 2), (30, 24, 7)])
def test_caps_follow_the_budget(budget, cap, background):
    derived = settings(max_connections=budget)
    assert (derived.max_per_tenant, derived.lanes["background"]) == (cap, background)


def test_an_argument_beats_a_variable_which_beats_the_profile(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "forebay")
    for name, value in {"PROFILE": "worker", "MAX_CONNECTIONS": "7", "LOCK_TIMEOUT": "1.5"}.items():
        monkeypatch.setenv(f"FOREBAY_{name}", value)
    settings(max_connections=6)
    (line,) = caplog.messages
    for part in (
        "max_connections=6 (argument)",
        "lock_timeout=1.5 (FOREBAY_LOCK_TIMEOUT)",
        "acquire_timeout=30 (worker profile)",
        "idle_timeout=300 (default)",
    ):
        assert part in line


def test_every_setting_is_logged_and_documented():
    names = {field.name for field in dataclasses.fields(forebay.Settings)} - {"sources"}
    manual = (Path(__file__).parent.parent / "docs/settings.md").read_text()
    assert set(settings().sources) == names
    assert [name for name in names if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("lanes", "reports=2, background=1", {"reports": 2, "background": 1}),
        ("idle_timeout", "none", None),
        ("statement_timeout", "OFF", None),
        ("max_connections", " 12 ", 12),
        ("max_connections", "", 10),
    ],
)
def test_variables_are_parsed(monkeypatch, name, text, value):
    monkeypatch.setenv(f"FOREBAY_{name.upper()}", text)
    assert getattr(settings(), name) == value


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("MAX_CONECTIONS", "5", "did you mean FOREBAY_MAX_CONNECTIONS"),
        ("MAX_CONNECTIONS", "ten", "FOREBAY_MAX_CONNECTIONS is 'ten'; set it to a whole number"),
        ("ACQUIRE_TIMEOUT", "5s", "number of seconds"),
        ("ACQUIRE_TIMEOUT", "nan", "number of seconds"),
        ("LANES", "reports", "reports=2"),
        ("LANES", "reports=2,mail", "reports=2"),
    ],
)
def test_a_wrong_variable_says_how_to_mend_it(monkeypatch, name, text, advice):
    monkeypatch.setenv(f"FOREBAY_{name}", text)
    with pytest.raises(forebay.ConfigError, match=advice):
        settings()


def test_the_variables_that_kubernetes_adds_are_ignored(monkeypatch):
    for name in ("SERVICE_HOST", "PORT", "PORT_5432_TCP_ADDR", "PROXY_SERVICE_PORT"):
        monkeypatch.setenv(f"FOREBAY_{name}", "x")
    assert settings().max_connections == 10


async def _async_hook(conn):
    pass


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"max_conections": 5}, "did you mean max_connections"),
        ({"timeout": 2}, "did you mean acquire_timeout"),
        ({"max_size": 5}, "did you mean max_connections"),
        ({"configure": print}, "did you mean on_connect"),
        ({"size": 5}, "the choices are"),
        ({"max_connections": 0}, "whole number from 1"),
        ({"max_connections": True}, "whole number"),
        ({"max_connections": "5"}, "whole number"),
        ({"acquire_timeout": None}, "number of seconds"),
        ({"idle_timeout": -1}, "or None for no limit"),
        ({"min_idle": 11}, "lower it or raise max_connections"),
        ({"lanes": {"reports": 0}}, "caps of at least 1"),
        ({"profile": "web"}, "'api' or 'worker'"),
        ({"max_per_tenant": lambda: 1}, "must return a number"),
        ({"central": "postgresql://app@db/app", "max_connections": 1}, "raise max_connections"),
        ({"central": URL}, "remove {tenant}"),
        ({"options": {"dbname": "x"}}, "put it in the URL"),
        ({"options": ["x"]}, "maps the driver's arguments"),
        ({"on_connect": 1}, "must be a function"),
        ({"on_connect": _async_hook}, "AsyncPool"),
        ({"url": "postgresql+asyncpg://app@db/app"}, "AsyncPool"),
        ({"url": "postgresql://app@db/{tenant_id}"}, "the only one is {tenant}"),
        ({"url": "postgresql://app@{tenant}.db/app"}, "lookup function"),
        ({"url": "sqlite:///:memory:"}, "give the pool a file"),
        ({"url": None}, "must be a str"),
    ],
)
def test_a_wrong_argument_says_how_to_mend_it(arguments, advice):
    with pytest.raises(forebay.ConfigError, match=advice):
        settings(**arguments)


def test_resize_keeps_what_was_chosen_and_derives_the_rest(tmp_path):
    pool = forebay.Pool(f"sqlite:///{tmp_path}/{{tenant}}.db", lanes={"reports": 2})
    pool.resize(lanes={"mail": 1})
    pool.resize(40)
    assert pool.settings.lanes == {"background": 10, "reports": 2, "mail": 1}
    assert pool.settings.max_per_tenant == pool.stats().tenant_cap == 32
    for wrong in ({"max_connections": 0}, {"min_idle": 41}, {"acquire_timeout": 1}):
        with pytest.raises(forebay.ConfigError):
            pool.resize(**wrong)
    assert pool.settings.max_connections == pool.stats().max_connections == 40


@pytest.mark.parametrize(
    ("base", "floor", "tenants", "sockets"),
    [(3, 2, 30, 62), (2, 1, 30, 32), (2, 2, 30, 60), (3, 1, 30, 34), (3, 2, 100, 202)],
)
def test_the_logarithmic_rule_as_tenants_arrive_one_by_one(base, floor, tenants, sockets):
    assert sum(map(forebay.logarithmic(base, floor), range(1, tenants + 1))) == sockets


def test_a_rule_sees_more_live_tenants_than_the_budget():
    caps = settings(max_per_tenant=forebay.logarithmic(10)).tenant_caps()
    assert [caps[live - 1] for live in (1, 2, 3, 4, 8, 32, 163)] == [10, 10, 6, 5, 3, 2, 1]


@pytest.mark.parametrize("arguments", [(0,), (2, 3), (2.5,), (3, 0)])
def test_an_impossible_rule_is_refused(arguments):
    with pytest.raises(forebay.ConfigError, match="floor <= base"):
        forebay.logarithmic(*arguments)


def output_of(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def test_importing_loads_only_the_standard_library_and_building_starts_no_thread():
    output = output_of(f"""if True:
        import sys, threading
        before = set(sys.modules)
        import forebay
        loaded = {{name.partition(".")[0] for name in set(sys.modules) - before}}
        pools = forebay.Pool({URL!r}), forebay.AsyncPool({URL!r})
        print(loaded - (sys.stdlib_module_names - {{"sqlite3", "argparse"}}), threading.active_count())
    """)
    assert output == "{'forebay'} 1\n"


@pytest.mark.parametrize(
    ("module", "url", "extra"),
    [
        ("psycopg", URL, "psycopg"),
        ("asyncpg", "postgresql+asyncpg://db/app", "asyncpg"),
        ("aiosqlite", "sqlite:///app.db", "sqlite"),
    ],
)
def test_a_missing_driver_names_its_extra(module, url, extra):
    output = output_of(f"""if True:
        import sys, forebay
        sys.modules[{module!r}] = None
        try:
            forebay.AsyncPool({url!r})
        except forebay.ConfigError as error:
            print(error)
    """)
    assert how_to_install(extra) in output

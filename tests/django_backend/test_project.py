"""The backend, the test runner, the commands and the checks, through `manage.py`."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import testbed

pytest.importorskip("django")

ROOT = Path(__file__).parents[2]
PROJECT = "tests.django_backend.project"
LAYOUTS = pytest.mark.parametrize("layout", ["databases", "schemas"])


@pytest.fixture
def name(postgres):
    """Of a role and of the central database."""
    name = f"dj{uuid.uuid4().hex[:8]}"
    postgres.create_role(name, createdb=True)
    postgres.create_databases([name], owner=name)
    yield name
    postgres.drop_databases(databases(postgres, name))


@pytest.fixture
def manage(postgres, name):
    def run(*arguments, layout="databases", database=(), settings=(), status=0, answer="", url=None):
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings",
            "PROJECT_URL": url or postgres.url(name, name),
            "PROJECT_LAYOUT": layout,
            "PROJECT_DATABASE": json.dumps(dict(database)),
            "PROJECT_SETTINGS": json.dumps(dict(settings)),
        }
        done = subprocess.run(
            [sys.executable, "-m", "django", *arguments],
            env=environment, cwd=ROOT, input=answer, text=True, timeout=50, check=False,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        if done.returncode != status:
            pytest.fail(done.stdout, pytrace=False)
        return done.stdout

    return run


def databases(postgres, name):
    with postgres.admin() as admin:
        return [row[0] for row in admin.execute("select datname from pg_database where datname ~ %s", [name])]


@LAYOUTS
def test_the_cases_pass_under_djangos_runner(manage, layout, postgres, name):
    assert "\nOK\n" in manage("test", f"{PROJECT}.cases", "--noinput", layout=layout)
    assert databases(postgres, name) == [name]


def test_parallel_workers_have_their_own_tenants(manage, postgres, name):
    cases = [f"{PROJECT}.cases.{each}" for each in ("RollingBack", "Flushing")]
    assert "\nOK\n" in manage("test", *cases, "--noinput", "--parallel=2")
    assert databases(postgres, name) == [name]


@LAYOUTS
def test_a_tenants_life(manage, layout):
    assert manage("shell", "-c", f"import {PROJECT}.life", layout=layout).endswith("lived\n")


def test_commands_without_a_tenant(manage):
    assert "No changes" in manage("makemigrations", "--check")
    (refusal,) = manage("migrate", status=1).splitlines()
    assert "migrate_tenants" in refusal
    assert "create_tenant NAME" in manage("migrate_tenants")


def test_checks_refuse_what_is_unsafe(manage):
    unsafe = {
        "MIDDLEWARE": ["django_tenants.middleware.main.TenantMainMiddleware"],
        "FOREBAY_SHARED_APPS": ["sessions", "store", "typo"],
    }
    report = manage("check", database={"CONN_MAX_AGE": 60}, settings=unsafe, status=1)
    assert all(f"forebay.E00{number}" in report for number in (1, 3, 6, 7, 8)), report
    misspelt = {"OPTIONS": {"pool": {"max_size": 4}}}
    assert "max_size" in manage("check", database=misspelt, status=1)


def test_a_server_that_runs_no_checks_refuses_django_tenants_too(manage):
    query = "from django.db import connections; connections['central'].cursor().execute('select 1')"
    unsafe = {"MIDDLEWARE": ["django_tenants.middleware.main.TenantMainMiddleware"]}
    assert "forebay.E001" in manage("shell", "-c", query, settings=unsafe, status=1)


def test_the_app_keeps_cache_keys_apart_before_any_model_loads_the_backend(manage):
    script = (
        "import forebay; from django.core.cache import cache\n"
        "with forebay.tenant('a'): cache.set('key', 1)\n"
        "with forebay.tenant('b'): print(cache.get('key'))"
    )
    settings = {"INSTALLED_APPS": ["forebay.django"], "FOREBAY_SHARED_APPS": []}
    assert manage("shell", "-c", script, settings=settings).endswith("None\n")


@pytest.mark.parametrize("apps", [[], ["forebay.django"]])
def test_a_server_is_told_if_the_app_is_missing(manage, apps):
    script = "from forebay.django import get_pool; get_pool()"
    output = manage("shell", "-c", script, settings={"INSTALLED_APPS": apps, "FOREBAY_SHARED_APPS": []})
    assert output.count('add "forebay.django" to INSTALLED_APPS') == (0 if apps else 1)


def test_behind_pgbouncer(manage, postgres, name):
    script = (
        "import forebay; from forebay.django import create_tenant; create_tenant('a'); create_tenant('b')\n"
        "with forebay.tenant('a'): Order.objects.create(); print(len(list(Order.objects.iterator())))\n"
        "with forebay.tenant('b'): print(Order.objects.count())"
    )
    with testbed.PgBouncer(postgres, "transaction") as pooler:
        options = {"database": {"DISABLE_SERVER_SIDE_CURSORS": True}, "url": pooler.url(name, name)}
        assert manage("shell", "-c", script, layout="schemas", **options).endswith("1\n0\n")


def test_a_pool_without_tenants_keeps_djangos_options(manage, name):
    script = (
        "from django.db import connection, transaction\n"
        "with transaction.atomic(), connection.cursor() as cursor:\n"
        "    names = 'transaction_isolation', 'role', 'TimeZone', 'application_name'\n"
        "    print([cursor.execute('select current_setting(%s)', [n]).fetchone()[0] for n in names])"
    )
    options = {
        "isolation_level": 4,
        "assume_role": name,
        "application_name": "a b",
        "server_side_binding": True,
    }
    database = {"NAME": name, "TIME_ZONE": "Asia/Tokyo", "OPTIONS": options}
    project = {"database": database, "settings": {"FOREBAY_SHARED_APPS": [], "DEBUG_PROPAGATE_EXCEPTIONS": 1}}
    output = manage("shell", "-c", script, **project)
    assert output.endswith(f"{['serializable', name, 'Asia/Tokyo', 'a b']}\n")
    request = (
        "from examples.django_shop.wsgi import application; from wsgiref.util import setup_testing_defaults\n"
        "setup_testing_defaults(environ := {'PATH_INFO': '/notes', 'HTTP_X_TENANT': 'acme'})\n"
        "application(environ, print)"
    )
    assert "all would share" in manage("shell", "-c", request, status=1, **project)

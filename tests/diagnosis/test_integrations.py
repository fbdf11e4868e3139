"""Diagnosis through the frameworks, the admission gate and other databases."""

import asyncio
import contextlib
import json
import subprocess
import sys

import httpx
import pytest
from fastapi import FastAPI
from sqlalchemy import text
from sqlalchemy.orm import Session

import forebay
from forebay.asgi import TenantMiddleware
from forebay.sqlalchemy import create_engine, pool_of
from testbed import PgBouncer
from tests.harness import until


def line_after(lines=1):
    return f"diagnosis/test_integrations.py:{sys._getframe(1).f_lineno + lines}"


async def first_finding(pool, code):
    [finding] = await until(lambda: [finding for finding in pool.diagnose()[:1] if finding.code == code])
    return finding


@contextlib.asynccontextmanager
async def callers(count, request):
    async def caller():
        while not stopping:
            await request()
            await asyncio.sleep(0.005)

    stopping = False
    async with asyncio.TaskGroup() as group:
        for _ in range(count):
            group.create_task(caller())
        try:
            yield
        finally:
            stopping = True


def client(app, pool, **gate):
    transport = httpx.ASGITransport(TenantMiddleware(app, pool=pool, tenant=None, **gate))
    return httpx.AsyncClient(transport=transport, base_url="http://shop")


@pytest.mark.parametrize("gate", [{}, {"concurrency": 2}], ids=["at the pool", "at the gate"])
async def test_the_route_is_named_wherever_requests_wait(tmp_path, gate):
    app, lines = FastAPI(), line_after(4)

    @app.get("/orders/{number}")
    async def order(number: int):
        async with pool.connection():
            await asyncio.sleep(0.1)

    async with forebay.AsyncPool(f"sqlite:///{tmp_path}/app.db", max_connections=2) as pool:
        async with client(app, pool, **gate) as http, callers(6, lambda: http.get("/orders/7")):
            await until(lambda: pool.report().recent.routes)
            finding = await first_finding(pool, "held-outside-database")
    assert (finding.site, finding.route) == (lines, "/orders/{number}")


async def test_requests_shed_at_the_gate_are_overload(tmp_path):
    app = FastAPI()

    @app.get("/")
    async def home():
        await pool.execute("select 1")
        await asyncio.sleep(0.1)

    async with forebay.AsyncPool(f"sqlite:///{tmp_path}/app.db") as pool:
        async with client(app, pool, concurrency=2, max_waiting=1) as http, callers(8, lambda: http.get("/")):
            finding = await first_finding(pool, "overload")
        assert finding.figures["shed"] > 0 and "concurrency=" in finding.remedy
        assert (pool.stats().gate_shed > 0, pool.stats().shed) == (True, 0)


async def test_one_request_that_visits_every_tenant_is_a_sweep_unless_it_uses_each_tenant(tmp_path):
    app, tenants = FastAPI(), [f"t{number}" for number in range(12)]
    for tenant in tenants:
        (tmp_path / tenant).touch()

    @app.get("/find")
    async def find():
        for tenant in tenants:
            await pool.execute("select 1", tenant=tenant)

    @app.get("/bounded")
    async def bounded():
        await pool.each_tenant(lambda tenant: pool.execute("select 1"), tenants)

    async with forebay.AsyncPool(f"sqlite:///{tmp_path}/{{tenant}}", max_connections=4) as pool:
        async with client(app, pool) as http:
            await http.get("/bounded")
            assert pool.diagnose() == []
            await http.get("/find")
        [finding] = pool.diagnose()
    assert (finding.code, finding.route, finding.figures["visited"]) == ("tenant-sweep", "/find", 12)


async def test_sqlalchemy_sessions_that_are_never_closed(tmp_path):
    def handle():
        sessions.append(session := Session(engine))
        lines.append(line_after())
        session.execute(text("select 1"))

    engine, sessions, lines = create_engine(f"sqlite:///{tmp_path}/app.db", max_connections=2), [], []
    pool = pool_of(engine)
    handle(), handle()
    with pytest.raises(forebay.AcquireTimeout):
        pool.execute("select 1", timeout=0.1)
    assert (await first_finding(pool, "leak")).site == lines[0]
    for session in sessions:
        session.close()
    assert "leak" not in [finding.code for finding in pool.diagnose()]
    pool.close()


DJANGO = """
import json, sys, threading, time
from urllib.parse import urlsplit
from wsgiref.util import setup_testing_defaults
from django.conf import settings

url = urlsplit(sys.argv[1])
login = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
database = {"ENGINE": "forebay.django", "NAME": url.path[1:], "OPTIONS": {"pool": {"max_connections": 2}}}
settings.configure(DATABASES={"default": database | login}, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path
from forebay.django import get_pool
from forebay.wsgi import TenantMiddleware

def pay(request, number):
    with transaction.atomic():
        connection.cursor().execute("select 1")
        time.sleep(0.1)
    return HttpResponse()

def caller():
    while True:
        setup_testing_defaults(environ := {"PATH_INFO": "/pay/7"})
        response = app(environ, lambda *_: None)
        list(response), response.close()

urlpatterns = [path("pay/<int:number>", pay)]
app = TenantMiddleware(get_wsgi_application(), pool=get_pool(), tenant=None)
for _ in range(6):
    threading.Thread(target=caller, daemon=True).start()
while not (found := [f for f in get_pool().diagnose()[:1] if f.line and f.route]):
    time.sleep(0.05)
print(json.dumps(found[0].to_json()), flush=True)
os._exit(0)
"""


def test_a_django_view_is_named_with_its_route(postgres, tmp_path):
    postgres.create_databases(["diagnosed_django"])
    source = "import os" + DJANGO
    (tmp_path / "views.py").write_text(source)
    command = [sys.executable, tmp_path / "views.py", postgres.url("diagnosed_django")]
    finding = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=50).stdout)
    line = source.splitlines().index("        time.sleep(0.1)") + 1
    assert (finding["code"], finding["route"]) == ("held-outside-database", "pay/<int:number>")
    assert finding["line"].endswith(f"/views.py:{line}")
    assert finding["site"].rpartition("/")[2] in (f"views.py:{line - 2}", f"views.py:{line - 1}")


GEVENT = """
from gevent import monkey
monkey.patch_all()
import os, sys, time
import gevent, forebay

def leak():
    kept.append(lease := pool.connection())
    lease.__enter__()

def pause(seconds):
    with pool.connection():
        time.sleep(seconds)

pool, kept = forebay.Pool(sys.argv[1], max_connections=2, acquire_timeout=60), []
for _ in range(5):
    pause(0)
if sys.argv[2] == "leak":
    gevent.spawn(lambda: [leak() for _ in range(3)])
else:
    for _ in range(3):
        gevent.spawn(pause, 60)
while pool.stats().longest_hold < 1.2 or not (found := pool.diagnose()):
    time.sleep(0.05)
print(found[0].code, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("code", ["leak", "held-outside-database"])
def test_under_gevent_a_leak_is_told_from_a_block_that_pauses(tmp_path, code):
    command = [sys.executable, "-c", GEVENT, f"sqlite:///{tmp_path}/app.db", code]
    assert subprocess.check_output(command, text=True, timeout=50).strip() == code


async def test_mongodb_holds_are_judged_against_the_budget_less_its_monitors(mongo):
    async def pay():
        async with pool.connection() as database:
            await database.command("ping")
            await asyncio.sleep(0.1)

    line = line_after(-4)
    async with forebay.AsyncPool(mongo.url("diagnosed", "root"), max_connections=4) as pool, callers(8, pay):
        finding = await first_finding(pool, "held-outside-database")
        report = pool.report()
    assert finding.site == line
    assert report.limits.capacity < 4
    assert 0 < report.servers[0].used < report.servers[0].limit


def test_postgresql_and_mysql_say_how_full_they_are(postgres, mariadb):
    postgres.create_databases(["diagnosed_use"])
    mariadb.create_databases(["diagnosed_use"])
    for server, limit in ((postgres, 197), (mariadb, mariadb.query("select @@max_connections")[0][0])):
        with forebay.Pool(server.url("diagnosed_use")) as pool:
            pool.execute("select 1")
            [use] = pool.report().servers
        assert 0 < use.used < use.limit == limit


async def test_a_fleet_without_its_coordinator_is_not_told_to_grow(tmp_path):
    (tmp_path / "file").touch()
    fleet = forebay.Fleet(f"file://{tmp_path}/file/fleet", max_connections=4)
    with forebay.Pool(f"sqlite:///{tmp_path}/app.db", fleet=fleet) as pool:
        with pytest.raises(forebay.AcquireTimeout):
            pool.execute("select 1", timeout=0.1)
        finding = await first_finding(pool, "unreachable")
        assert "coordinator is out of reach" in finding.summary and pool.diagnose() == [finding]


def test_nothing_is_asked_through_a_pooler(postgres):
    postgres.create_databases(["diagnosed_pooler"])
    with PgBouncer(postgres, "transaction") as pooler, forebay.Pool(pooler.url("diagnosed_pooler")) as pool:
        pool.execute("select 1")
        assert pool.report().servers == ()


def test_a_server_that_refuses_to_say_how_full_it_is_costs_no_connection(postgres):
    postgres.create_databases(["diagnosed_refusal"])
    with postgres.admin("diagnosed_refusal") as admin:
        admin.execute("revoke execute on function pg_stat_get_activity from public")
    with forebay.Pool(postgres.url("diagnosed_refusal")) as pool:
        assert pool.fetchone("select 1") == (1,)
        assert (pool.report().servers, pool.stats().connects, pool.stats().connect_failures) == ((), 1, 0)

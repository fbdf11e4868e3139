"""The gate, scopes and sources, without a web server."""

import asyncio
import contextvars
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from werkzeug.test import Client

import forebay
import testbed
from forebay import asgi, wsgi
from forebay._core import Outcome
from forebay._web import gate as gates
from forebay._web.gate import Gate
from tests.harness import until

SOURCE = asgi.from_path()


@pytest.fixture
def pool(url):
    with forebay.Pool(url) as pool:
        yield pool


@pytest.fixture
def clock(monkeypatch):
    clock = [1.0]
    monkeypatch.setattr(gates, "monotonic", lambda: clock[0])
    return clock


def client_of(handler, **options):
    async def app(scope, receive, send):
        body = str(await handler()).encode()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": body})

    middleware = asgi.TenantMiddleware(app, **{"tenant": SOURCE, **options})
    return httpx.AsyncClient(transport=httpx.ASGITransport(middleware), base_url="http://test")


def granted(tickets):
    return [ticket for ticket in tickets if ticket.outcome is Outcome.GRANTED]


def test_a_quiet_tenant_passes_a_flood_and_the_flood_is_shed(clock):
    gate = Gate(2, 2, 20, 5)
    flood = [gate.ask("loud", lambda: None) for _ in range(30)]
    quiet = gate.ask("quiet", lambda: None)
    assert [ticket.outcome for ticket in flood].count(Outcome.SHED) == 9
    for ticket in flood[:3]:
        clock[0] += 0.05
        gate.leave(ticket)
    assert quiet.outcome is Outcome.GRANTED


def test_a_steady_flood_is_refused_on_arrival_rather_than_after_a_wait(clock):
    gate, tickets, chance = Gate(4, 4, 40, 50), [], random.Random(1)
    for step in range(4000):
        clock[0] += 0.002
        if (ticket := gate.ask(chance.choice("abcd"), lambda: None)).outcome is not Outcome.SHED:
            tickets.append(ticket)
        if step % 4 == 3:
            gate.leave(first := granted(tickets)[0])
            tickets.remove(first)
    assert gate.waiting > 30
    assert Outcome.SHED not in [ticket.outcome for ticket in tickets]


def test_a_gate_grows_and_shrinks(clock):
    gate = Gate(2, 2, 20, 5)
    tickets = [gate.ask("a", lambda: None) for _ in range(10)]
    gate.resize(5, 5, 20, 5)
    assert len(granted(tickets)) == 5
    gate.resize(1, 1, 20, 5)
    for ticket in tickets[:5]:
        gate.leave(ticket)
    assert len(granted(tickets[5:])) == 1


@pytest.mark.parametrize(("method", "leaves"), [("GET", True), ("GET", False), ("DELETE", True)])
async def test_only_a_read_whose_client_has_left_the_queue_is_dropped(pool, method, leaves):
    heard, leave, messages = [], asyncio.Event(), asyncio.Queue()

    async def app(scope, receive, send):
        heard.append(await receive())
        await leave.wait()

    async def request(method, messages):
        messages.put_nowait({"type": "http.request"})
        scope = {"type": "http", "method": method, "path": "/acme"}
        await middleware(scope, messages.get, asyncio.Queue().put)

    middleware = asgi.TenantMiddleware(app, pool=pool, tenant=SOURCE, concurrency=1, max_wait=60)
    requests = [
        asyncio.create_task(each) for each in (request("GET", asyncio.Queue()), request(method, messages))
    ]
    await until(lambda: middleware._gate.waiting)
    if leaves:
        messages.put_nowait({"type": "http.disconnect"})
    if dropped := leaves and method == "GET":
        await until(lambda: not middleware._gate.waiting)
    leave.set()
    await asyncio.gather(*requests)
    assert heard == [{"type": "http.request"}] * (1 if dropped else 2)


def test_a_wsgi_read_whose_client_has_left_the_queue_is_dropped(pool):
    def app(environ, start_response):
        ours, theirs = socket.socketpair()
        theirs.close()
        with ours:
            second = Client(middleware).get("/acme", environ_overrides={"gunicorn.socket": ours})
        start_response(second.status, [])
        return []

    middleware = wsgi.TenantMiddleware(app, pool=pool, tenant=SOURCE, concurrency=1, max_wait=3600)
    assert Client(middleware).get("/acme").status_code == 503


def test_the_queue_shrinks_to_what_can_be_served_in_time(clock):
    gate = Gate(4, 4, 10_000, 1)
    for _ in range(500):
        ticket = gate.ask("a", lambda: None)
        clock[0] += 0.1
        gate.leave(ticket)
    assert [gate.ask("a", lambda: None).outcome for _ in range(100)].count(None) == 20


def test_no_permit_is_lost_exceeded_or_left_idle(clock):
    gate, tickets, chance = Gate(8, 8, 30, 5), [], random.Random(1)
    for _ in range(5000):
        clock[0] += chance.choice([0, 0.001, 0.3])
        if tickets and chance.random() < 0.5:
            gate.leave(tickets.pop(chance.randrange(len(tickets))))
        else:
            tickets.append(gate.ask(f"t{chance.randrange(12)}", lambda: None))
        tickets = [ticket for ticket in tickets if ticket.outcome is not Outcome.SHED]
        assert len(granted(tickets)) == min(8, len(tickets))


async def test_a_full_gate_refuses_and_a_cancelled_request_frees_its_permit(pool):
    entered, leave = asyncio.Event(), asyncio.Event()

    async def handler():
        entered.set()
        await leave.wait()

    client = client_of(handler, pool=pool, concurrency=1, max_wait=0.01)
    first = asyncio.create_task(client.get("/acme"))
    await entered.wait()
    assert (await client.get("/globex")).status_code == 503
    first.cancel()
    await asyncio.wait([first])
    leave.set()
    assert (await client.get("/globex")).status_code == 200


async def test_a_task_that_outlives_its_request_has_no_tenant_unless_carried(pool):
    ended, tasks = asyncio.Event(), []

    async def later():
        await ended.wait()
        return pool.fetchone("select current_database()")

    async def handler():
        tasks.extend([asyncio.create_task(later()), asyncio.create_task(forebay.carry(later)())])

    await client_of(handler, pool=pool).get("/acme")
    ended.set()
    stray, carried = await asyncio.gather(*tasks, return_exceptions=True)
    assert isinstance(stray, forebay.NoTenant)
    assert carried == ("web_acme",)


async def test_the_record_counts_every_tenant_of_an_async_pool(url):
    async def source(request):
        return request.headers["user"]

    async def handler():
        await pool.execute("select pg_sleep(0.02)")
        await pool.each_tenant(lambda _: pool.execute("select 1"), ["globex"])

    records = []
    async with forebay.AsyncPool(url) as pool:
        await client_of(handler, pool=pool, tenant=source, on_request=records.append).get(
            "/", headers={"user": "acme"}
        )
    (record,) = records
    assert (record.tenant, record.tenants, record.leases) == ("acme", {"acme", "globex"}, 2)
    assert record.waited > 0
    assert record.held >= record.in_database >= 0.02


async def test_the_end_of_the_lifespan_closes_the_connections(pool, postgres):
    async def app(scope, receive, send):
        pool.execute("select 1", tenant="acme")
        await send({"type": "lifespan.shutdown.complete"})

    async def send(message):
        testbed.eventually(lambda: postgres.sessions(database="web_acme") == 0)
        sent.append(message)

    sent = []
    await asgi.TenantMiddleware(app, pool=pool, tenant=SOURCE)({"type": "lifespan"}, None, send)
    assert sent


def test_a_wsgi_stream_keeps_its_own_tenant_block_and_leaves_none_on_the_thread(pool):
    def app(environ, start_response):
        pool.execute("select 1")
        start_response("200 OK", [])
        with forebay.tenant("globex"):
            yield forebay.current_tenant().encode()
            yield forebay.current_tenant().encode()
        yield forebay.current_tenant().encode()

    middleware = wsgi.TenantMiddleware(app, pool=pool, tenant=SOURCE, ready_path="/ready")
    client = Client(middleware)
    chunks = [(chunk, forebay.current_tenant()) for chunk in client.get("/acme").iter_encoded()]
    assert chunks == [(b"globex", None), (b"globex", None), (b"acme", None)]
    assert [client.get(path).status_code for path in ("/initech", "/ready")] == [404, 200]
    middleware.shutdown()
    assert [client.get(path).status_code for path in ("/acme", "/ready")] == [503, 503]
    assert pool.stats().open == 0


def test_a_carried_function_leaves_nothing_on_its_thread():
    with ThreadPoolExecutor(1) as thread, forebay.tenant("acme"):
        assert thread.submit(forebay.carry(forebay.current_tenant)).result() == "acme"
        assert thread.submit(forebay.current_tenant).result() is None
        assert contextvars.Context().run(forebay.carry, forebay.current_tenant)() is None


@pytest.mark.parametrize(
    ("host", "tenant"),
    [
        ("Acme.example.com:8000", "acme"),
        ("acme.example.com.", "acme"),
        ("example.com", None),
        ("a.b.example.com", None),
        ("acmeexample.com", None),
        ("acme.example.com.example.org", None),
        ("acme.example.com:80@globex.example.com", None),
        ("\N{KELVIN SIGN}iwi.example.com", None),
    ],
)
def test_only_a_direct_subdomain_names_a_tenant(host, tenant):
    assert asgi.from_subdomain("example.com")(asgi.Request("GET", "/", {"host": host}, None)) == tenant


def test_two_hosts_name_no_tenant():
    request = asgi.Request("GET", "/", {"host": "acme.example.com:80,globex.example.com"}, None)
    with pytest.raises(forebay.UnknownTenant):
        asgi.from_subdomain("example.com")(request)


def test_a_source_that_could_never_match_is_refused():
    for source, argument in [(asgi.from_header, "HTTP_X_TENANT"), (asgi.from_subdomain, "bücher.de")]:
        with pytest.raises(forebay.ConfigError, match=argument):
            source(argument)


def test_the_mount_point_is_no_tenant_and_split_cookies_are_joined():
    request = asgi._request(
        {"path": "/api", "root_path": "/api", "headers": [(b"cookie", b"a=1"), (b"cookie", b"b=2")]}
    )
    assert (SOURCE(request), request.headers["cookie"]) == (None, "a=1; b=2")


async def test_a_carried_function_that_returns_a_coroutine_keeps_its_tenant():
    async def who(_):
        return forebay.current_tenant()

    with forebay.tenant("acme"):
        carried = forebay.carry(lambda: who(1))
    with forebay.tenant("globex"):
        assert await carried() == "acme"


@pytest.mark.parametrize(("path", "tenant"), [("/t/acme/x", "acme"), ("/t/", None), ("/things/a", None)])
def test_a_path_names_a_tenant_after_its_prefix(path, tenant):
    assert asgi.from_path("/t")(asgi.Request("GET", path, {}, None)) == tenant


@pytest.mark.parametrize("bad", [{"tenant": "x-tenant"}, {"pool": "x"}, {"concurrency": 0}, {"max_wait": -1}])
def test_bad_arguments_are_named(pool, bad):
    with pytest.raises(forebay.ConfigError, match=next(iter(bad))):
        asgi.TenantMiddleware(None, **{"pool": pool, "tenant": SOURCE, **bad})

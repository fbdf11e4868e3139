"""The default gate holds back what would wait for the pool, and nothing else."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import httpx
import pytest
from fastapi import Depends, FastAPI, Request
from werkzeug.test import Client

import forebay
from forebay import asgi, wsgi


def client_of(app, pool, **options):
    middleware = asgi.TenantMiddleware(app, pool=pool, tenant=lambda _: "acme", **options)
    transport = httpx.ASGITransport(middleware, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://test")


async def statuses(client, count):
    responses = await asyncio.gather(*(client.get("/") for _ in range(count)))
    return {response.status_code for response in responses}


@pytest.mark.parametrize(("kind", "count"), [(forebay.AsyncPool, 400), (forebay.Pool, 100)])
async def test_long_polls_keep_nobody_out(url, kind, count):
    app, everyone = FastAPI(), asyncio.Barrier(count)

    @app.get("/")
    async def poll():
        await asyncio.wait_for(everyone.wait(), 10)

    assert await statuses(client_of(app, kind(url)), count) == {200}


def test_threads_that_wait_on_another_service_keep_nobody_out(url):
    everyone = threading.Barrier(60, timeout=10)

    def app(environ, start_response):
        pool.execute("select 1")
        everyone.wait()
        start_response("200 OK", [])
        return []

    with forebay.Pool(url) as pool, ThreadPoolExecutor(60) as threads:
        middleware = wsgi.TenantMiddleware(app, pool=pool, tenant=lambda _: "acme")
        assert set(threads.map(lambda _: Client(middleware).get().status_code, range(60))) == {200}


@pytest.mark.parametrize(
    ("budget", "options", "admitted"), [(2, {}, 28), (5, {}, 64), (2, {"concurrency": 5}, 4)]
)
async def test_users_of_the_pool_and_a_stated_bound_keep_their_permits(url, budget, options, admitted):
    app, entered, leave = FastAPI(), [], asyncio.Event()

    @app.get("/")
    async def hold():
        entered.append(None)
        if options:
            await leave.wait()
        async with pool.connection():
            await leave.wait()

    async with forebay.AsyncPool(url, max_connections=budget, acquire_timeout=30) as pool:
        client = client_of(app, pool, max_wait=0.2, **options)
        requests = [asyncio.create_task(client.get("/")) for _ in range(admitted + 1)]
        assert (await requests[-1]).status_code == 503
        leave.set()
        await asyncio.wait(requests)
    assert len(entered) == admitted


async def test_the_gate_follows_a_resize_of_the_pool(url):
    app, everyone = FastAPI(), asyncio.Barrier(100)

    @app.get("/")
    async def meet():
        await asyncio.wait_for(everyone.wait(), 10)

    pool = forebay.AsyncPool(url, max_connections=1)
    client = client_of(app, pool, max_per_tenant=1000)
    pool.resize(max_connections=10)
    assert await statuses(client, 100) == {200}


async def test_requests_on_worker_threads_keep_their_permits(url):
    app, leave = FastAPI(), threading.Event()
    app.get("/")(lambda: leave.wait(10))
    client = client_of(app, forebay.Pool(url), max_wait=0.6)
    requests = [asyncio.create_task(client.get("/")) for _ in range(33)]
    assert (await requests[-1]).status_code == 503
    leave.set()
    await asyncio.wait(requests)


async def test_an_upload_that_holds_a_connection_does_not_queue_behind_its_waiters(url):
    app, holding, waiting = FastAPI(), asyncio.Event(), asyncio.Event()

    async def connection():
        if holding.is_set():
            waiting.set()
        async with pool.connection() as conn:
            holding.set()
            yield conn

    @app.post("/")
    async def upload(request: Request, _: Annotated[object, Depends(connection)]):
        await request.body()

    async def body():
        yield b"a"
        await waiting.wait()
        yield b"b"

    async with forebay.AsyncPool(url, max_connections=1) as pool:
        client = client_of(app, pool, concurrency=1, max_wait=1)
        first = asyncio.create_task(client.post("/", content=body()))
        await holding.wait()
        assert [(await each).status_code for each in (client.post("/"), first)] == [200, 200]


async def test_a_bug_after_a_handled_refusal_stays_a_500(url):
    app = FastAPI()

    @app.get("/")
    def bug():
        with pytest.raises(forebay.UnknownTenant):
            pool.execute("select 1", tenant="initech")
        raise ZeroDivisionError

    with forebay.Pool(url) as pool:
        assert await statuses(client_of(app, pool), 1) == {500}

"""FastAPI under uvicorn, and Flask under gunicorn."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import testbed

GUNICORN = "gunicorn tests.web.programs.on_flask:app --threads 8 --bind 127.0.0.1:{}"
COMMANDS = {
    "uvicorn": "uvicorn tests.web.programs.on_fastapi:app --loop asyncio --no-access-log --port {}",
    "gunicorn": GUNICORN,
    "preload": GUNICORN + " --preload",
}
ACME = {"x-tenant": "acme"}


@contextlib.contextmanager
def serve(launch, name):
    port = testbed.free_port()
    with (
        launch(COMMANDS[name].format(port)) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
    ):

        def is_ready():
            with contextlib.suppress(httpx.TransportError):
                return client.get("/ready").status_code == 200

        testbed.eventually(is_ready, 30)
        client.process = process
        yield client


@pytest.fixture(scope="module", params=COMMANDS)
def client(request, launch):
    with serve(launch, request.param) as client:
        yield client


@pytest.fixture(scope="module")
def uvicorn(launch):
    with serve(launch, "uvicorn") as client:
        yield client


def test_two_hundred_requests_on_two_connections_each_reach_their_tenant(client):
    names = ["acme", "acme", "acme", "globex"] * 50
    with ThreadPoolExecutor(100) as threads:
        responses = threads.map(lambda name: client.get("/dependency", headers={"x-tenant": name}), names)
    assert [response.text for response in responses] == [f"web_{name}" for name in names]


@pytest.mark.parametrize(
    ("path", "tenants", "status"),
    [
        ("/exhaust", ["acme"], 503),
        ("/where", ["initech"], 404),
        ("/where", ["../acme"], 404),
        ("/where", [b"\xff"], 404),
        ("/where", ["acme", "globex"], 404),
        ("/where", [], 400),
    ],
)
def test_the_pools_errors_become_statuses_that_reveal_nothing(client, path, tenants, status):
    response = client.get(path, headers=[("x-tenant", name) for name in tenants])
    assert response.status_code == status
    assert response.json() == {"detail": httpx.codes.get_reason_phrase(status)}
    assert ("retry-after" in response.headers) == (status == 503)


def test_other_errors_stay_500(client):
    assert client.get("/bug", headers={**ACME, "connection": "close"}).status_code == 500


def test_the_tenant_and_the_record_cover_a_streamed_body(client):
    assert client.get("/stream/3", headers=ACME).text == "web_acme\n" * 3
    record = testbed.eventually(lambda: client.get("/record?path=/stream/3").text.strip("[]"))
    assert record.replace("<count>", "{count}") == "'/stream/{count}', ['acme'], 3, True"


def test_a_client_that_leaves_midway_ends_its_request(client):
    with client.stream("GET", "/stream/1000000", headers=ACME) as response:
        assert next(response.iter_lines()) == "web_acme"
    testbed.eventually(lambda: client.get("/record?path=/stream/1000000").text != "[]")
    assert client.get("/where").status_code == 400


def test_a_big_upload_leaves_no_tenant_on_its_http_connection(client):
    with httpx.Client(base_url=client.base_url, trust_env=False) as one:
        assert one.post("/upload", content=b"x" * 3_000_000, headers=ACME).text == "3000000"
        assert one.get("/where").status_code == 400


def test_stalled_uploads_hold_no_permits(uvicorn):
    with contextlib.ExitStack() as stack:
        for _ in range(50):
            stalled = stack.enter_context(socket.create_connection(("127.0.0.1", uvicorn.base_url.port)))
            stalled.sendall(
                b"POST /upload HTTP/1.1\r\nhost: x\r\nx-tenant: acme\r\ncontent-length: 9\r\n\r\nx"
            )
        assert uvicorn.get("/where", headers=ACME).text == "web_acme"


def test_a_background_task_has_the_tenant(uvicorn):
    uvicorn.post("/later", headers=ACME)
    assert testbed.eventually(lambda: uvicorn.get("/later").text) == "web_acme"


def test_websockets_have_the_tenant_and_hold_no_permits(uvicorn):
    url = f"ws://127.0.0.1:{uvicorn.base_url.port}/socket"
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            websocket = stack.enter_context(connect(url, additional_headers=ACME, proxy=None))
            websocket.send("")
            assert websocket.recv() == "web_acme"
    with (
        pytest.raises(InvalidStatus, match="404"),
        connect(url, additional_headers={"x-tenant": "no"}, proxy=None),
    ):
        pass


def test_a_request_in_flight_survives_the_shutdown(client, postgres):
    """The last test for each server, since it stops it."""
    sleeping = "select 1 from pg_stat_activity where wait_event = 'PgSleep'"
    with ThreadPoolExecutor(1) as thread, postgres.admin() as admin:
        response = thread.submit(client.get, "/slow", headers={**ACME, "connection": "close"})
        testbed.eventually(lambda: admin.execute(sleeping).fetchone())
        client.process.terminate()
        assert response.result().text == "web_acme"

"""Four times the load that FastAPI can serve, over HTTP, with the admission gate and without."""

import asyncio
import gc
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import forebay
import testbed
from bench.open_loop import DEADLINE, arrivals
from bench.report import Line, note
from forebay._cli.traffic import percentile
from forebay.asgi import TenantMiddleware, from_path

CONNECTIONS, QUERY_SECONDS = 4, 0.025
TENANTS = [f"busy{n}" for n in range(4)]
WARM_UP = 2.0


def application():
    """Runs in the server's process."""
    from fastapi import FastAPI

    limits = {"max_connections": CONNECTIONS, "acquire_timeout": DEADLINE}
    pool = forebay.Pool(os.environ["BENCH_URL"], schema="{tenant}", **limits)
    app = FastAPI()

    @app.get("/{tenant}")
    def item(tenant: str):
        query = f"select name from items, pg_sleep({QUERY_SECONDS}) where id = 1"
        return pool.fetchone(query, tenant=tenant)[0]

    if os.environ["BENCH_CONTESTANT"] == "forebay":
        app.add_middleware(TenantMiddleware, pool=pool, tenant=from_path())
    gc.freeze()  # a full collection of FastAPI's modules stops every request for up to 100 ms
    return app


@contextmanager
def _server(url, contestant):
    port = testbed.free_port()
    options = f"--factory --port {port} --log-level critical --timeout-keep-alive 60"
    command = [sys.executable, "-m", "uvicorn", "bench.overload:application", *options.split()]
    environment = {**os.environ, "BENCH_URL": url, "BENCH_CONTESTANT": contestant}
    with subprocess.Popen(command, env=environment, cwd=Path(__file__).parent.parent) as process:
        try:
            yield port
        finally:
            process.kill()  # it may have many seconds of requests that nobody waits for


class _Client:
    """Far cheaper than an HTTP library, which would be the bottleneck. Gives up at the deadline."""

    def __init__(self, port):
        self._port, self._idle = port, []

    async def status(self, tenant, seconds=DEADLINE):
        writer = None
        try:
            async with asyncio.timeout(seconds):
                idle = self._idle
                reader, writer = (
                    idle.pop() if idle else await asyncio.open_connection("127.0.0.1", self._port)
                )
                writer.write(f"GET /{tenant} HTTP/1.1\r\nhost: bench\r\n\r\n".encode())
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        except (OSError, asyncio.IncompleteReadError):
            if writer is not None:
                writer.close()
            return None
        self._idle.append((reader, writer))
        if head[9:12] == b"200" and body != f'"{tenant}"'.encode():
            raise AssertionError(f"{tenant} was answered with {body!r}")
        return int(head[9:12])

    def close(self):
        for _, writer in self._idle:
            writer.close()


async def _peak(client, seconds):
    """Requests a second from just enough callers to keep every connection busy."""
    async with asyncio.timeout(20):
        while await client.status(TENANTS[0]) != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    start = time.perf_counter() + 0.5

    async def caller(tenant):
        served = 0
        while time.perf_counter() < start + seconds:
            served += await client.status(tenant) == 200 and 0 <= time.perf_counter() - start < seconds
        return served

    return sum(await asyncio.gather(*map(caller, TENANTS * 3))) / seconds


async def _flood(client, rate, seconds):
    """Answers a second that came within the deadline, and how long each refusal took."""
    start, served, refusals = time.perf_counter(), [], []

    async def one(due, tenant):
        status = await client.status(tenant, start + due + DEADLINE - time.perf_counter())
        ended = time.perf_counter() - start
        if status == 200 and WARM_UP <= ended < WARM_UP + seconds:
            served.append(tenant)
        elif status == 503 and due >= WARM_UP:
            refusals.append(ended - due)

    def traffic(rng: random.Random):
        return lambda _: rng.choice(TENANTS)

    gc.freeze()  # a pause here would count as the server's
    async with asyncio.TaskGroup() as group:
        for due, tenant in arrivals(rate, WARM_UP + seconds, traffic):
            await asyncio.sleep(max(0, start + due - time.perf_counter()))
            group.create_task(one(due, tenant))
    gc.unfreeze()
    return len(served) / seconds, refusals


async def overload(lab):
    url, seconds, peak = lab.shared_url(TENANTS), lab.seconds or 8, 0.0
    goodput, figures, met = {}, {}, None
    for name in lab.chosen({"no gate": None, "forebay": None}):
        with _server(url, name) as port:
            client = _Client(port)
            peak = max(peak, await _peak(client, min(seconds, 3)))
            goodput[name], refusals = await _flood(client, 4 * peak, seconds)
            client.close()
        figures[name] = f"{goodput[name] / peak:.0%} of {peak:.0f}/s"
        if refusals:
            slowest = percentile(refusals, 0.99)
            figures[name] += f", p99 of refusals {slowest * 1000:.0f} ms"
            met = goodput[name] >= 0.9 * peak and slowest < 0.05
        elif name == "forebay":
            met = False
        note(f"   {name}: {figures[name]}")
    title = "FastAPI at four times its peak load: answers within 1 s"
    return [Line(title, figures, None, "90% of peak, refusals in 50 ms", met)]


BENCHMARKS = {"overload": overload}

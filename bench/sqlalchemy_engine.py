"""SQLAlchemy on forebay, beside its own pool and beside an LRU of engines."""

import asyncio
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import sqlalchemy
import sqlalchemy.ext.asyncio

import forebay.sqlalchemy
from bench.checkout import ROUNDS, time_checkouts
from bench.report import at_least, at_most, compare, note
from forebay._cli.traffic import tenant_names, zipf
from testbed.server import free_port

CLIENTS = 200
WARM_UP = 3


async def connect(lab):
    lab.versions[f"SQLAlchemy {sqlalchemy.__version__}"] = None
    url, lines = lab.shared_url().replace("postgresql:", "postgresql+psycopg:"), []
    for title, ours, theirs in [
        ("threads", forebay.sqlalchemy.create_engine, sqlalchemy.create_engine),
        ("asyncio", forebay.sqlalchemy.create_async_engine, sqlalchemy.ext.asyncio.create_async_engine),
    ]:
        engines, threads = {"forebay": ours(url), "QueuePool": theirs(url)}, title == "threads"
        times = {name: [] for name in lab.chosen(engines)}
        for _ in range(ROUNDS):
            for name, samples in times.items():
                samples.append(await time_checkouts(engines[name].connect, 500, threads=threads))
        for close in (forebay.sqlalchemy.pool_of(engines["forebay"]).close, engines["QueuePool"].dispose):
            close() if threads else await close()
        medians = {name: statistics.median(samples) for name, samples in times.items()}
        lines.append(compare(f"SQLAlchemy `engine.connect()` and close, {title}", medians, " µs", at_most(1)))
    return lines


@asynccontextmanager
async def _serving(url, size):
    port = free_port()
    command = [sys.executable, "-m", "bench.sqlalchemy_app", url, str(port), str(size)]
    server = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
    try:
        await asyncio.wait_for(server.stderr.readuntil(b"Uvicorn running"), 30)
        log = asyncio.create_task(server.stderr.read())
        yield port
    finally:
        server.kill()
        await server.wait()
    await log


async def _load(port, tenants, seconds):
    """Each client sends its next request when the last is answered. Returns successes/s, and errors."""
    picks, counts = zipf(tenants, random.Random(1)), Counter()
    start = time.monotonic() + WARM_UP

    async def client():
        while time.monotonic() < start + seconds:
            async with AsyncExitStack() as stack:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
                stack.callback(writer.close)
                while time.monotonic() < start + seconds:
                    writer.write(f"GET / HTTP/1.1\r\nhost: shop\r\nx-tenant: {next(picks)}\r\n\r\n".encode())
                    if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                        counts["errors"] += 1
                        break
                    await reader.readexactly(len(b"null"))
                    counts["served"] += start <= time.monotonic() < start + seconds

    await asyncio.wait_for(asyncio.gather(*(client() for _ in range(CLIENTS))), WARM_UP + seconds + 30)
    return counts["served"] / seconds, counts["errors"]


async def over_http(lab):
    tenants, rates, errors = tenant_names(163), {}, {}
    lab.databases(tenants)
    url = lab.postgres.url("{tenant}", scheme="postgresql+asyncpg")
    for name, size in lab.chosen({"forebay": 0, "LRU of 30 engines": 1, "LRU of 15 engines": 2}).items():
        async with _serving(url, size) as port:
            rates[name], errors[name] = await _load(port, tenants, lab.seconds or 8)
        note(f"   {name}: {rates[name]:.0f}/s, {errors[name]} errors")
    remarks = {name: f" ({count} errors)" for name, count in errors.items()}
    title = f"FastAPI and SQLAlchemy over HTTP, 163 databases, 30 sockets, Zipf 1.0, {CLIENTS} clients"
    line = compare(title, rates, "/s", at_least(3), remarks=remarks)
    return [replace(line, met=False) if errors.get("forebay") else line]


BENCHMARKS = {"sqlalchemy-connect": connect, "sqlalchemy-http": over_http}

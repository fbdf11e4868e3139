"""What each driver, middleware and command costs, at a usual size and at ten times that."""

import inspect
import itertools
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import aiosqlite
import asyncmy
import asyncpg
import psycopg
import pymysql

import forebay
from bench.report import Line, number
from forebay import asgi, wsgi
from testbed.server import PASSWORD

ROWS = (1, 100, 1000)
_ROUNDS = 15
_DIGITS = " union all ".join(f"select {digit} as n" for digit in range(10))


async def _settled(result):
    return await result if inspect.isawaitable(result) else result


async def _medians(actions, count):
    """Microseconds for each action, over rounds taken in turns."""
    times = {name: [] for name in actions}
    for _ in range(_ROUNDS):
        for name, action in actions.items():
            start = time.perf_counter()
            for _ in range(count):
                await _settled(action())
            times[name].append((time.perf_counter() - start) / count * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


async def _fetch(conn, sql):
    """One statement and its commit, as the driver's users write them."""
    if isinstance(conn, asyncpg.Connection):
        return await conn.fetch(sql)
    cursor = await conn.cursor() if isinstance(conn, aiosqlite.Connection) else conn.cursor()
    await _settled(cursor.execute(sql))
    rows = await _settled(cursor.fetchall())
    await _settled(conn.commit())
    return rows


async def _fetch_lent(pool, sql):
    if isinstance(pool, forebay.Pool):
        with pool.connection() as conn:
            return await _fetch(conn, sql)
    async with pool.connection() as conn:
        return await _fetch(conn, sql)


async def drivers(lab):
    lines = []
    async with AsyncExitStack() as stack:
        postgres = lab.shared_url()
        server, _ = stack.enter_context(lab.mysql(["plain"]))
        mysql = f"{server.url('plain')}?ssl-mode=DISABLED"
        login = {"host": server.host, "port": server.port, "user": "app", "password": PASSWORD}
        file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "plain.db"
        sync, tasks = forebay.Pool, forebay.AsyncPool
        for name, kind, url, connect in [
            ("psycopg", sync, postgres, partial(psycopg.connect, postgres)),
            ("psycopg, asyncio", tasks, postgres, partial(psycopg.AsyncConnection.connect, postgres)),
            ("asyncpg", tasks, postgres.replace(":", "+asyncpg:", 1), partial(asyncpg.connect, postgres)),
            ("PyMySQL", sync, mysql, partial(pymysql.connect, **login, ssl_disabled=True)),
            ("asyncmy", tasks, mysql, partial(asyncmy.connect, **login)),
            ("sqlite3", sync, f"sqlite:///{file}", partial(sqlite3.connect, file)),
            ("aiosqlite", tasks, f"sqlite:///{file}", partial(aiosqlite.connect, file)),
        ]:
            pool, bare, figures = kind(url), await _settled(connect()), {}
            for rows in ROWS:
                tables = ", ".join(f"({_DIGITS}) as t{n}" for n in range(len(str(rows)) - 1))
                sql = f"select t0.n, 'some text' from {tables}" if tables else "select 1, 'some text'"
                actions = {"lent": partial(_fetch_lent, pool, sql), "bare": partial(_fetch, bare, sql)}
                assert len(await actions["lent"]()) == rows
                lent, plain = (await _medians(actions, 10 + 100 // rows)).values()
                figures[f"{rows:,}:"] = f"{number(lent)} µs, {lent / plain:.2f}x"
            for each in (pool, bare):
                await _settled(each.close())
            lines.append(Line(f"A lease and a query against a bare connection, by rows: {name}", figures))
    return lines


async def middleware(lab):
    async def answer(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    def respond(environ, start_response):
        start_response("200 OK", [])
        return [b""]

    async def ignore(*message):
        pass

    def on_asgi(app, names):
        headers = [(b"x-tenant", next(names).encode())]
        return app({"type": "http", "method": "GET", "path": "/", "headers": headers}, ignore, ignore)

    def on_wsgi(app, names):
        body = app({"REQUEST_METHOD": "GET", "PATH_INFO": "/", "HTTP_X_TENANT": next(names)}, lambda *_: None)
        list(body)
        if hasattr(body, "close"):
            body.close()

    lines, url = [], "sqlite:///unused/{tenant}.db"
    for name, module, kind, app, call in [
        ("ASGI", asgi, forebay.AsyncPool, answer, on_asgi),
        ("WSGI", wsgi, forebay.Pool, respond, on_wsgi),
    ]:
        figures = {}
        for tenants in (200, 2000):
            names = itertools.cycle([f"t{n}" for n in range(tenants)])
            wrapped = module.TenantMiddleware(app, pool=kind(url), tenant=module.from_header("x-tenant"))
            actions = {"with": partial(call, wrapped, names), "without": partial(call, app, names)}
            times = await _medians(actions, 2000)
            figures[f"{tenants:,}:"] = f"{number(times['with'] - times['without'])} µs"
        lines.append(Line(f"What the {name} middleware adds to a request, by tenants", figures))
    return lines


def _milliseconds(*arguments, runs=3):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "forebay", *arguments], capture_output=True, check=False)
        times.append((time.perf_counter() - start) * 1000)
        assert done.returncode in (0, 1), done.stderr
    return statistics.median(times)


async def commands(lab):
    helping = _milliseconds("--help", runs=9)
    lines = [Line("forebay --help", {"forebay": f"{helping:.0f} ms"}, None, "under 200 ms", helping < 200)]
    url, simulated = lab.shared_url(), "plan --size 30 --replicas 2 --hold 5ms --cores 4"
    for command in [
        "plan --pool sqlalchemy --processes 4",
        f"{simulated} --tenants 163 --rate 200",
        f"{simulated} --tenants 1630 --rate 2000",
        "doctor URL",
        "proxy --check --url URL",
    ]:
        taken = _milliseconds(*command.replace("URL", url).split())
        lines.append(Line(f"forebay {command}", {"forebay": f"{number(taken)} ms"}))
    return lines


BENCHMARKS = {"drivers": drivers, "middleware": middleware, "commands": commands}

"""`forebay proxy` against PgBouncer, each on the same ini file."""

import asyncio
import re
import resource
import socket
import statistics
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import testbed
from bench import churn
from bench.closed_loop import run_callers
from bench.contestants import pgbouncer
from bench.drivers import Asyncpg
from bench.lab import SHARED
from bench.open_loop import run_trial
from bench.report import Line, at_least, at_most, compare, note, number
from forebay._cli.traffic import percentile, tenant_names
from forebay._proxy import wire
from testbed.proxy import Proxy, cpu_seconds, peak_megabytes

PROGRAMS = {"forebay": Proxy, "PgBouncer": testbed.PgBouncer}
_QUIET = {"log_connections": 0, "log_disconnections": 0, "server_tls_sslmode": "disable"}
_MEGABYTES = 200


class _Caching(Asyncpg):
    """asyncpg with its default statement cache, which PgBouncer before 1.21 cannot serve."""

    def open(self, url, size, statement_cache_size, **options):
        return super().open(url, size, **options)


async def headline(lab):
    """PgBouncer's best pool size is found first, and forebay then gets that file."""
    title = "Through a proxy: 163 databases, 30 sockets, Zipf 1.0, asyncpg without its statement cache"
    workload = replace(churn.BENCHMARKS["headline"], forebay_start=1800, seconds=3)
    tenants, peer_rates = tenant_names(workload.tenants), {}
    lab.databases(tenants)

    async def rate(name, driver, size):
        contestant = partial(pgbouncer, driver, lab, tenants, churn.BUDGET, size, 0, PROGRAMS[name])
        line = await workload._race(lab, lab.postgres, tenants, {name: {f"pool size {size}": contestant}})
        figure = re.match(r"[\d,.]+", line.figures[name])[0]
        return float(figure.replace(",", ""))

    for size in workload.pgbouncer_sizes:
        peer_rates[size] = await rate("PgBouncer", Asyncpg(), size)
    size, lines = max(peer_rates, key=peer_rates.get), []
    # The pool size is a hard cap, so PgBouncer's best one also limits what the hottest tenant can get.
    own_best = "The same, but forebay alone has the statement cache on and a pool size of 4"
    for each, driver, own_size in [(title, Asyncpg(), size), (own_best, _Caching(), 4)]:
        rates = {"forebay": await rate("forebay", driver, own_size), "PgBouncer": peer_rates[size]}
        lines.append(compare(each, rates, "/s", at_least(4), remarks={"PgBouncer": f" (pool size {size})"}))
    return lines


def _pgbench(lab, *arguments):
    command = [lab.postgres.bin / "pgbench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


async def select_only(lab):
    lab.databases(["pgbench"])
    _pgbench(lab, "--initialize", "--quiet", "--scale=2", lab.postgres.plain_url("pgbench"))
    lines = []
    for clients, protocol in [(8, "simple"), (200, "simple"), (8, "extended"), (200, "extended")]:
        # Rounds are taken in turns, and each pool size is judged by its median.
        by_size = [
            _race_pgbench(lab, clients, protocol, size) for size in ((8,) if clients == 8 else (8, 20))
        ]
        rates, costs = max(by_size, key=lambda result: result[0].get("PgBouncer", 0))
        remarks = {name: f" ({cost:.0f} µs of its CPU each)" for name, cost in costs.items()}
        title = f"pgbench select-only, {protocol} protocol, {clients} clients"
        lines.append(compare(title, rates, "/s", at_least(0.8), remarks=remarks))
    return lines


def _race_pgbench(lab, clients, protocol, size):
    """Each program's rate, and its own CPU time for a transaction in µs."""
    with ExitStack() as stack:
        # With no logins to check, the proxy's CPU time is that of the transactions.
        ini = {**_QUIET, "default_pool_size": size, "auth_type": "trust"}
        servers = {
            name: stack.enter_context(program(lab.postgres, "transaction", **ini))
            for name, program in lab.chosen(PROGRAMS).items()
        }
        rates, costs = ({name: [] for name in servers} for _ in range(2))
        for _ in range(3):
            for name, server in servers.items():
                before, url = cpu_seconds(server), lab.postgres.plain_url("pgbench", server.port)
                seconds = max(1, round(lab.seconds or 2))
                report = _pgbench(lab, "-Sn", "-M", protocol, "-c", clients, "-T", seconds, url)
                rates[name].append(float(re.search(r"tps = ([\d.]+)", report)[1]))
                done = int(re.search(r"processed: (\d+)", report)[1])
                costs[name].append((cpu_seconds(server) - before) / done * 1e6)
                note(f"   {name:12}pool size {size:<4}{rates[name][-1]:7.0f}/s, {costs[name][-1]:.1f} µs")
    return [{name: statistics.median(runs) for name, runs in each.items()} for each in (rates, costs)]


class _Flooding(Asyncpg):
    """Each caller has a client connection, so that the flood queues in the proxy and not before it."""

    callers = 10

    def open(self, url, size, **options):
        return super().open(url, self.callers, **options)


async def quiet(lab):
    """The flood is bound by sockets and not by CPU: its queries sleep for 5 ms."""
    *loud, calm = tenants = tenant_names(11)
    lab.databases(tenants)
    driver = _Flooding("select current_database(), pg_sleep(0.005) from items where id = %s")
    seconds, results = lab.seconds or 4, []
    for size in (1, 2, 5):
        p99s, remarks = {}, {}
        for name, program in lab.chosen(PROGRAMS).items():
            async with pgbouncer(driver, lab, tenants, len(loud), size, 0, program) as request:
                trial, *floods = await asyncio.gather(
                    run_trial(request, lab.postgres, partial(churn.skewed, [calm]), 20, seconds, abort=False),
                    *(run_callers(request, [each], driver.callers, seconds, warm_up=1) for each in loud),
                )
            note(f"   {name:12}pool size {size:<4}{trial}")
            p99s[name] = percentile(trial.latencies, 0.99) * 1000
            remarks[name] = f" (pool size {size}, flood served at {sum(rate for rate, _ in floods):,.0f}/s)"
        results.append((p99s, remarks))
    p99s, remarks = min(results, key=lambda result: result[0].get("PgBouncer", 0))
    title = "A quiet database's p99 while ten others, with ten clients each, flood a proxy's 10 sockets"
    return [compare(title, p99s, " ms", at_most(0.1), remarks=remarks)]


def _log_in(server):
    client = socket.create_connection((server.host, server.port), timeout=60)
    client.sendall(wire.startup({b"user": b"app", b"database": SHARED.encode()}))
    _read_answer(client)
    return client


def _read_answer(client, pause=0.0):
    size, tail = 0, b""
    while not tail.endswith(wire.READY):
        data = client.recv(1 << 20)
        if not data:
            raise ConnectionResetError(tail)
        size, tail = size + len(data), tail[-100:] + data[-100:]
        time.sleep(pause * len(data))
    return size


def _idle_clients(server):
    with ExitStack() as stack:
        for _ in range(10_000):
            client = stack.enter_context(_log_in(server))
            client.sendall(wire.query(b"select 1"))
            _read_answer(client)


def _slow_reader(server):
    with _log_in(server) as client:
        client.sendall(wire.query(b"select repeat('x', 1000), generate_series(1, 1000000)"))
        time.sleep(3)
        assert _read_answer(client, pause=1 / 100e6) > 1e9


async def memory(lab):
    lab.databases([SHARED])
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20_000), hard))
    lines = []
    for title, load in [
        ("10,000 idle clients that have each run a query", _idle_clients),
        ("a 1 GB result to a client that waits 3 s, then reads under 100 MB/s", _slow_reader),
    ]:
        peaks = {}
        for name, program in lab.chosen(PROGRAMS).items():
            with program(
                lab.postgres, "transaction", auth_type="trust", max_client_conn=10_100, **_QUIET
            ) as server:
                load(server)
                peaks[name] = peak_megabytes(server)
        figures = {name: f"{number(peak)} MB" for name, peak in peaks.items()}
        met = peaks["forebay"] < _MEGABYTES if "forebay" in peaks else None
        lines.append(Line(f"A proxy's peak memory with {title}", figures, None, f"< {_MEGABYTES} MB", met))
    return lines


BENCHMARKS = {
    "proxy-headline": headline,
    "proxy-pgbench": select_only,
    "proxy-quiet": quiet,
    "proxy-memory": memory,
}

"""MongoDB: 163 tenants, 32 callers and Zipf 1.0, on threads and on asyncio."""

import asyncio
import random
import threading
import time
from collections import OrderedDict
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import pymongo

import forebay
import testbed
from bench.closed_loop import run_callers
from bench.drivers import Asyncpg, Psycopg, WrongTenant
from bench.lru import Lru
from bench.report import Line, at_least, compare, note
from examples.redirector import traffic
from forebay._cli.traffic import tenant_names
from forebay._drivers.mongo_seats import result

TENANTS = tenant_names(163)
BUDGET, CALLERS = 30, 32
SECONDS, WARM_UP = 3, 1
MEAN_PAUSE = 0.1


class Driver:
    """One request, on threads or on asyncio. Also what `Lru` needs of a driver."""

    def __init__(self, threads, pauses=False):
        self.threads, self._pauses = threads, pauses
        self.name = "threads" if threads else "asyncio"
        self.client = pymongo.MongoClient if threads else pymongo.AsyncMongoClient
        self.event = (Psycopg if threads else Asyncpg)().event

    async def serve(self, client, tenant):
        await self.work(client[tenant], tenant)

    async def work(self, db, tenant):
        for is_second in range(1 + self._pauses):
            if is_second:
                await result((time if self.threads else asyncio).sleep(random.expovariate(1 / MEAN_PAUSE)))
            found = db.items.find_one(1)
            if (found if self.threads else await found)["name"] != tenant:
                raise WrongTenant(tenant)

    def lease(self, client):
        return client

    async def open_for_lru(self, url, size):
        return self.client(url, maxPoolSize=size, serverMonitoringMode="poll")

    async def close(self, client):
        await result(client.close())


@asynccontextmanager
async def forebay_pool(driver, url):
    pool = (forebay.Pool if driver.threads else forebay.AsyncPool)(url, max_connections=BUDGET)

    async def request(tenant):
        if driver.threads:
            with pool.connection(tenant) as db:
                return await driver.work(db, tenant)
        async with pool.connection(tenant) as db:
            return await driver.work(db, tenant)

    try:
        yield request
    finally:
        await driver.close(pool)


@asynccontextmanager
async def bare_client(driver, url):
    client = await driver.open_for_lru(url.format(tenant=""), BUDGET - 1)
    try:
        yield partial(driver.serve, client)
    finally:
        await driver.close(client)


@asynccontextmanager
async def usual_lru(driver, url):
    """30 clients with the driver's defaults. It closes the oldest, in use or not."""
    clients, lock = OrderedDict(), threading.Lock()

    async def request(tenant):
        with lock:
            if (client := clients.pop(tenant, None)) is None:
                client = driver.client(url.format(tenant=tenant), serverSelectionTimeoutMS=2000)
            clients[tenant] = client
            evicted = clients.popitem(last=False)[1] if len(clients) > BUDGET else None
        if evicted is not None:
            await driver.close(evicted)
        await driver.serve(client, tenant)

    try:
        yield request
    finally:
        for client in clients.values():
            await driver.close(client)


@asynccontextmanager
async def mended_lru(driver, url):
    """As many clients as the budget holds, at a monitor and a pooled socket each."""
    lru = Lru(driver, url, BUDGET // 2, 1)
    try:
        yield lru.request
    finally:
        await lru.close()


@contextmanager
def filled_server(lab):
    with testbed.Mongo() as server, server.members[0].admin() as admin:
        lab.versions[f"MongoDB {admin.server_info()['version']}, PyMongo {pymongo.version}"] = None
        for tenant in TENANTS:
            admin[tenant].items.insert_one({"_id": 1, "name": tenant})
        yield server, admin


async def race(lab, admin, driver, url, contestants):
    """Each contestant's rate of answered requests, its share of failed ones, and a remark."""
    rates, failed, remarks = {}, {}, {}
    for name, contestant in lab.chosen(contestants).items():
        rates[name], failed[name], sockets = await trial(lab, admin, driver, contestant(driver, url))
        remarks[name] = f" (peak {sockets} sockets, {failed[name]:.1%} failed)"
        note(f"   {driver.name:8}{name:16}{rates[name]:8.0f}/s{remarks[name]}")
    return rates, failed, remarks


async def trial(lab, admin, driver, contestant):
    outcomes, counts, done = [], [], threading.Event()

    def sockets():
        return admin.admin.command("serverStatus")["connections"]["current"] - 2

    def sample():
        while not done.wait(0.1):
            counts.append(sockets())

    async def counted(tenant):
        try:
            await request(tenant)
            outcomes.append(True)
        except (pymongo.errors.PyMongoError, forebay.Error):
            outcomes.append(False)

    for _ in range(100):  # a client that was closed in use can leave a socket behind for good
        if not (before := sockets()):
            break
        await asyncio.sleep(0.02)
    threading.Thread(target=sample, daemon=True).start()
    try:
        async with contestant as request:
            rate, _ = await run_callers(
                counted, TENANTS, CALLERS, lab.seconds or SECONDS, warm_up=WARM_UP, threads=driver.threads
            )
    finally:
        done.set()
    failed = outcomes.count(False) / len(outcomes)
    return rate * (1 - failed), failed, max(counts) - before


async def shared_login(lab):
    lines = []
    with filled_server(lab) as (server, admin):
        url = server.url("{tenant}")
        for threads in (True, False):
            driver, contestants = Driver(threads), {"forebay": forebay_pool, "LRU": usual_lru}
            rates, _, remarks = await race(
                lab, admin, driver, url, {"bare client": bare_client, **contestants}
            )
            for peer, target in (("LRU", at_least(6)), ("bare client", at_least(0.85))):
                figures = {name: rates[name] for name in ("forebay", peer) if name in rates}
                title = f"163 MongoDB databases, one login, one read, {driver.name}, against the {peer}"
                lines.append(compare(title, figures, "/s", target, remarks=remarks))
            _, failed, _ = await race(lab, admin, Driver(threads, pauses=True), url, contestants)
            title = f"MongoDB, two reads with a 100 ms mean pause, {driver.name}"
            figures = {name: f"{share:.1%} failed" for name, share in failed.items()}
            met = failed["forebay"] == 0 if "forebay" in failed else None
            lines.append(Line(title, figures, target="no failure", met=met))
    return lines


async def own_logins(lab):
    lines = []
    with filled_server(lab) as (server, admin):
        for tenant in TENANTS:
            role = {"role": "read", "db": tenant}
            admin.admin.command("createUser", tenant, pwd=server.passwords["app"], roles=[role])
        url = server.url("{tenant}").replace("//app:", "//{tenant}:")
        for driver in (Driver(True), Driver(False)):
            rates, _, remarks = await race(
                lab, admin, driver, url, {"forebay": forebay_pool, "LRU": mended_lru}
            )
            title = f"MongoDB, a login for each tenant, {BUDGET} sockets, {driver.name}"
            lines.append(compare(title, rates, "/s", at_least(2), remarks=remarks))
    return lines


async def redirector(lab):
    with testbed.Mongo() as server:
        outage, cure = traffic.compare(server.url(user="root"), len(TENANTS), BUDGET, clicks=8)
    figures = {
        name: f"{outcome.lookups_a_click:.3g} lookups a click, {outcome.evictions} evictions"
        for name, outcome in (("forebay", cure), ("LRU", outage))
    }
    met = (cure.lookups_a_click, cure.evictions, cure.failed_clicks) == (1, 0, 0)
    return [Line("The link redirector", figures, target="one lookup, no evictions", met=met)]


BENCHMARKS = {"mongo": shared_login, "mongo-logins": own_logins, "redirector": redirector}

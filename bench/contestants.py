"""The ways to serve a request. Each is an async context manager that yields `request(tenant)`."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg

import testbed
from bench.drivers import no_reset
from bench.latency import route
from bench.lru import Lru

# What a pool that shares sockets must clear before it lends one to another tenant.
FULL_RESET = (
    "close all; set session authorization default; reset all; unlisten *;"
    " select pg_advisory_unlock_all(); discard temp; discard sequences; deallocate all"
)


@asynccontextmanager
async def forebay_pool(driver, url, budget, *, tenants=True, **settings):
    pool = driver.forebay(url, max_connections=budget, **settings)
    try:
        yield lambda tenant: driver.serve(pool.connection(tenant if tenants else None), tenant)
    finally:
        await driver.close(pool)


@asynccontextmanager
async def own_pool(driver, url, budget):
    """The driver's own pool, with its defaults."""
    pool = await driver.open(url, budget)
    try:
        yield lambda tenant: driver.serve(driver.lease(pool), tenant)
    finally:
        await driver.close(pool)


@asynccontextmanager
async def bare_connection(driver, url):
    conn = await asyncpg.connect(url)
    try:
        yield lambda tenant: driver.read(conn, tenant)
    finally:
        await conn.close()


@asynccontextmanager
async def safe_asyncpg_pool(driver, url, budget):
    """A first-come pool that resets and binds a schema in one round trip at each checkout.

    It has no statement cache: one kept across schemas corrupts data, and the reset would empty it.
    """
    async with await driver.open(url, budget, reset=no_reset, statement_cache_size=0) as pool:

        async def request(tenant):
            async with pool.acquire() as conn:
                await conn.execute(f"{FULL_RESET}; set search_path = {tenant}")
                await driver.read(conn, tenant)

        yield request


@asynccontextmanager
async def lru_of_pools(driver, url, window, size):
    lru = Lru(driver, url, window, size)
    try:
        yield lru.request
    finally:
        await lru.close()


@asynccontextmanager
async def connect_per_request(driver, url, budget):
    slots = asyncio.Semaphore(budget)

    async def request(tenant):
        async with slots, bare_connection(driver, url.format(tenant=tenant)) as read:
            await read(tenant)

    yield request


@asynccontextmanager
async def pgbouncer(driver, lab, tenants, budget, size, latency, program=testbed.PgBouncer):
    """Transaction mode, with the clients' connections open beforehand.

    It runs beside the server, so `latency` delays its clients and not its reconnects.
    """
    # Given the stored secret in place of the password, it skips the key derivation at each connect.
    secrets = lab.postgres.directory / "pgbouncer-users.txt"
    logins = """select format('"%s" "%s"', rolname, rolpassword) from pg_authid where rolcanlogin"""
    secrets.write_text("\n".join(lab.postgres.values(logins)) + "\n")
    secrets.chmod(0o644)
    server = program(
        lab.postgres,
        "transaction",
        auth_file=secrets,
        max_user_connections=budget,
        default_pool_size=size,
        max_client_conn=4 * len(tenants) + 100,
        server_tls_sslmode="disable",
        log_connections=0,
        log_disconnections=0,
    )
    async with AsyncExitStack() as stack:
        stack.enter_context(server)
        if program is testbed.PgBouncer:
            with server.admin() as console:
                lab.versions[console.execute("show version").fetchone()[0]] = None
        port = stack.enter_context(route(latency, server))
        pools = {}
        opening = asyncio.Semaphore(8)

        async def open_clients(rank, tenant):
            # A busy tenant gets more clients than server connections, to keep those at work.
            clients = 2 * size if rank < 20 else 2 if rank < 200 else 1
            async with opening:
                url = lab.postgres.plain_url(tenant, port)
                pools[tenant] = await driver.open(url, clients, reset=no_reset, statement_cache_size=0)
            stack.callback(pools[tenant].terminate)

        await asyncio.gather(*(open_clients(*ranked) for ranked in enumerate(tenants)))
        yield lambda tenant: driver.serve(pools[tenant].acquire(), tenant)

"""Each starts its load on a rig, at a scale drawn from the rig's seed. A fault returns what to expect."""

import asyncio
import socket

from bench.faults.rig import ROLE, TENANTS, Expected


def _bystanders(rig, tenants=(None,)):
    """Most applications have other traffic, and it is what gets the errors."""
    if rig.random.random() < 0.7:
        rig.arrive(rig.between(20, 100), lambda: (rig.app.browse, rig.random.choice(tenants)))


def _press(rig, size, hold, request):
    """More than the pool can serve, from callers that wait their turn or from arrivals that do not."""
    if rig.random.random() < 0.5:
        rig.loop(round(size * rig.between(2.5, 8)), request)
    else:
        rig.arrive(size / hold * rig.between(1.4, 2.2), request)


def _skewed(rig, tenants):
    weights = [1 / rank ** rig.between(0.5, 1.0) for rank in range(1, len(tenants) + 1)]
    return lambda: rig.random.choices(tenants, weights)[0]


async def held_outside_database(rig):
    size, seconds = rig.size(), rig.between(0.04, 0.4)
    app = rig.open(size)
    _press(rig, size, seconds, lambda: (app.pay, seconds * rig.random.uniform(0.7, 1.3)))
    _bystanders(rig)
    return Expected("held-outside-database", "pay", "outside", after=2)


async def leak(rig):
    size, keeps = rig.size(), rig.random.random() < 0.7
    app, per_second = rig.open(size), rig.between(30, 200)
    chance = min(1, size * rig.between(1.5, 6) / per_second)
    rig.arrive(per_second, lambda: (app.forget, rig.random.random() < chance, keeps))
    _bystanders(rig)
    return Expected("leak", "forget", after=2)


async def slow_queries(rig):
    size, seconds = rig.size(), rig.between(0.1, 0.6)
    app = rig.open(size)
    _press(rig, size, seconds, lambda: (app.report, None, seconds * rig.random.uniform(0.7, 1.3)))
    _bystanders(rig)
    return Expected("slow-queries", "report", after=2)


async def undersized(rig):
    size, seconds = rig.size(2, 6), rig.between(0.008, 0.04)
    app = rig.open(size)
    _press(rig, size, seconds, lambda: (app.browse, None, seconds))
    return Expected("undersized")


async def background_starvation(rig):
    size, seconds = rig.size(), rig.between(0.01, 0.25)
    app = rig.open(size)
    rig.arrive(rig.between(40, 200), lambda: (app.browse,))

    async def worker(turns):
        for _ in range(turns):
            await rig.call(app.job, None, seconds)

    async def schedule():
        while True:
            await asyncio.sleep(rig.between(0.4, 0.6))
            workers = round(size * rig.between(1.5, 3))
            await asyncio.gather(
                *(worker(max(1, round(0.5 * size / workers / seconds))) for _ in range(workers))
            )

    rig.start(schedule())
    return Expected("background-starvation", "job", after=2.5)


async def server_limit(rig):
    size, seconds = rig.size(6, 12), rig.between(0.01, 0.1)
    free = rig.size(1, size // 2)
    if rig.random.random() < 0.5:
        admin = rig.enter_context(rig.server.admin())
        admin.execute(f"alter role {ROLE} connection limit {free}")
        rig.callback(admin.execute, f"alter role {ROLE} connection limit -1")
    else:  # other clients have taken the rest
        admin = rig.enter_context(rig.server.admin())
        usable = int(admin.execute("show max_connections").fetchone()[0]) - 3
        for _ in range(usable - free - 1 - rig.server.sessions()):
            rig.enter_context(rig.server.admin())
    app = rig.open(size)
    rig.loop(size * 2, lambda: (app.browse, None, seconds))
    return Expected("server-limit")


async def overload(rig):
    size, seconds = rig.size(2, 6), rig.between(0.015, 0.06)
    app = rig.open(size, max_waiting=rig.random.choice([20, 100, 10_000]))
    if rig.random.random() < 0.5:
        rig.loop(round(size * rig.between(45, 90)), lambda: (app.browse, None, seconds), pause=0.02)
    else:
        rig.arrive(size / seconds * rig.between(4, 8), lambda: (app.browse, None, seconds))
    return Expected("overload")


async def noisy_tenant(rig):
    size, seconds = rig.size(4, 12), rig.between(0.01, 0.2)
    noisy, *quiet = rig.random.sample(TENANTS, rig.size(3, 6))
    source, binding = rig.random.choice(
        [(rig.url("{tenant}"), {}), (rig.url(), {"settings": {"app.tenant": "{tenant}"}})]
    )
    app = rig.open(size, source, **binding, **rig.random.choice([{}, {"max_per_tenant": size}]))
    rig.loop(round(size * rig.between(2, 6)), lambda: (app.report, noisy, seconds))
    rig.arrive(rig.between(15, 50), lambda: (app.browse, rig.random.choice(quiet), 0.002))
    return Expected("noisy-tenant", tenant=noisy)


async def tenant_churn(rig):
    size = rig.size(2, 10)
    app, tenant = rig.open(size, rig.url("{tenant}")), _skewed(rig, TENANTS[: rig.size(3 * size, 40)])
    if rig.random.random() < 0.5:
        rig.loop(rig.size(1, 16), lambda: (app.browse, tenant()))
    else:
        rig.arrive(rig.between(40, 150), lambda: (app.browse, tenant()))
    return Expected("tenant-churn", after=2)


async def tenant_sweep(rig):
    size = rig.size(4, 10)
    app, hot = rig.open(size, rig.url("{tenant}")), TENANTS[: size // 2]
    tenants = TENANTS[: rig.size(2 * size + 4, 40)]
    rig.arrive(rig.between(30, 150), lambda: (app.browse, rig.random.choice(hot)))
    rig.loop(rig.size(1, 3), lambda: (app.search, tenants), pause=0.2)
    return Expected("tenant-sweep", "search", after=2)


async def unreachable(rig):
    size = rig.size(4, 12)
    dead, *alive = rig.random.sample(TENANTS, size // 2 + 1)
    nobody = rig.enter_context(socket.socket())
    nobody.bind(("127.0.0.1", 0))
    if rig.random.random() < 0.3:
        nobody.listen()  # it accepts, and says nothing
    port = nobody.getsockname()[1]
    app = rig.open(
        size, lambda tenant: rig.url(tenant, port=port if tenant == dead else None), acquire_timeout=0.5
    )
    rig.arrive(rig.between(30, 150), lambda: (app.browse, rig.random.choice([dead, *alive])))
    return Expected("unreachable", tenant=dead, after=2.5)


async def nested_acquire(rig):
    size, seconds = rig.size(), rig.between(0.002, 0.05)
    app = rig.open(size)
    rig.loop(round(size * rig.between(1.2, 4)), lambda: (app.nest, seconds))
    _bystanders(rig)
    return Expected("nested-acquire", "outer", "inner")


async def idle_in_transaction(rig):
    size = rig.size(3, 12)
    app = rig.open(size)
    for _ in range(rig.size(1, size)):
        rig.start(rig.call(app.pay, 60) if rig.asynchronous else rig.call(app.pay, 2.5))
    _bystanders(rig)
    return Expected("idle-in-transaction", "pay", "outside", after=1.8)


async def pool_per_request(rig):
    app = rig.open(1)
    rig.loop(rig.size(1, 4), lambda: (app.rebuild, rig.url()), pause=rig.between(0.001, 0.04))
    return Expected("pool-per-request", "rebuild")


async def light(rig):
    app = rig.open(rig.size(6, 12), acquire_timeout=5)
    rig.arrive(rig.between(20, 300), lambda: (app.browse, None, 0.001))


async def fully_used(rig):
    """Every connection is busy, some for long and some outside the database, and nobody waits."""
    size, seconds = rig.size(), rig.between(0.005, 0.3)
    app = rig.open(size, acquire_timeout=5)
    rig.loop(size, lambda: rig.random.choice([(app.report, None, seconds), (app.pay, seconds)]))


async def at_rest_after_a_burst(rig):
    size = rig.size(5, 12)
    app = rig.open(size, acquire_timeout=5)
    await asyncio.gather(*(rig.call(app.browse, None, 0.002) for _ in range(size * rig.size(1, 4))))


async def many_tenants(rig):
    """More than the budget on one endpoint, or fewer than it on their own."""
    size = rig.size(8, 16)
    if rig.random.random() < 0.5:
        app = rig.open(size, settings={"app.tenant": "{tenant}"}, acquire_timeout=5)
        tenant = _skewed(rig, [f"t{number}" for number in range(round(rig.between(50, 5000)))])
    else:
        app = rig.open(size, rig.url("{tenant}"), acquire_timeout=5)
        tenant = _skewed(rig, TENANTS[: size // 2])
    rig.loop(size // 2, lambda: (app.browse, tenant(), 0.001), pause=0.005)


async def job_in_its_lane(rig):
    size = rig.size(8, 12)
    app = rig.open(size, rig.url("{tenant}"), acquire_timeout=30)
    rig.loop(size * 2, lambda: (app.job, rig.random.choice(TENANTS), rig.between(0.02, 0.2), "background"))
    rig.loop(2, lambda: (app.browse, rig.random.choice(TENANTS[:2]), 0.001), pause=0.005)


FAULTS = [
    held_outside_database, leak, slow_queries, undersized, background_starvation, server_limit, overload,
    noisy_tenant, tenant_churn, tenant_sweep, unreachable, nested_acquire, idle_in_transaction,
    pool_per_request,
]  # fmt: skip
HEALTHY = [light, fully_used, at_rest_after_a_burst, many_tenants, job_in_its_lane]

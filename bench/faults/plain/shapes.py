"""Each shape sets up a trial. `SHAPES` has the code that should come first, or None for a healthy load."""

import itertools

from bench.faults.plain.trial import TENANTS

SHAPES = {}


def shape(code):
    def register(function):
        SHAPES[function.__name__] = code, function
        return function

    return register


@shape("held-outside-database")
def outside_call(t):
    pool, seconds = t.open(), t.random.choice([0.05, 0.1, 0.2, 0.4])
    t.clients(t.size * t.random.choice([2, 3, 5]), lambda: t.app.pay(pool, t.tenant(), seconds))
    t.visitors(t.random.choice([0, 2]))
    t.culprit = t.app.pay


@shape("leak")
def kept_leases(t):
    pool = t.open()
    t.clients(1, lambda: t.app.leak(pool, t.tenant()), pause=0.3 / t.size, times=t.size)
    t.visitors()
    t.culprit = t.app.leak


@shape("leak")
def dropped_leases(t):
    pool = t.open()
    t.clients(1, lambda: t.app.drop(pool, t.tenant()), pause=0.1)
    t.visitors()
    t.culprit = t.app.drop


@shape("slow-queries")
def slow_statement(t):
    pool, seconds = t.open(), t.random.choice([0.2, 0.3, 0.5])
    t.clients(t.size * t.random.choice([2, 3]), lambda: t.app.report(pool, t.tenant(), seconds))
    t.visitors(t.random.choice([0, 2]))
    t.culprit = t.app.report


@shape("undersized")
def small_pool(t):
    pool, seconds = t.open(), t.random.choice([0.005, 0.01, 0.02])
    t.clients(t.size * t.random.choice([3, 4, 6]), lambda: t.app.quick(pool, t.tenant(), seconds))


@shape("background-starvation")
def job_in_bursts(t):
    pool = t.open()
    t.seconds = max(t.seconds, 2.0)
    t.visitors(4, 0.01)
    for start in (0.3, 1.3):
        t.clients(t.size * 2, lambda: t.app.report(pool, t.tenant(), 0.1), after=start, times=2)
    t.culprit = t.app.report


@shape("background-starvation")
def job_that_starts_and_goes_on(t):
    pool, seconds = t.open(), t.random.choice([0.05, 0.15, 0.3])
    t.seconds = max(t.seconds, 2.0)
    t.visitors(4, 0.01)
    t.clients(t.size + t.random.choice([0, 2]), lambda: t.app.report(pool, t.tenant(), seconds), after=0.8)
    t.culprit = t.app.report


@shape("server-limit")
def role_limit(t):
    t.needs_server()
    t.size = max(t.size, 4)
    pool = t.open(t.url(user="limited"))
    t.clients(t.size * 2, lambda: t.app.quick(pool, t.tenant(), 0.02))


@shape("overload")
def flood(t):
    pool = t.open(**t.random.choice([{}, {"max_waiting": 50}]))
    t.clients(t.size * (60 if t.threads else 150), lambda: t.app.quick(pool, t.tenant(), 0.02), pause=0.05)


@shape("noisy-tenant")
def one_greedy_tenant(t):
    t.size = max(t.size, 4)
    t.tenants = TENANTS[1:4]
    pool = t.open(**t.random.choice([{}, {"max_per_tenant": None}]))
    seconds = t.random.choice([0.03, 0.05, 0.2])
    t.clients(t.size * 3, lambda: t.app.quick(pool, TENANTS[0], seconds))
    t.clients(4, lambda: t.app.quick(pool, t.tenant(), 0.01), pause=0.02)
    t.blamed = TENANTS[0]


@shape("tenant-churn")
def more_tenants_than_sockets(t):
    t.tenants = TENANTS
    pool = t.open()
    t.clients(t.random.choice([1, 4, 8]), lambda: t.app.quick(pool, t.tenant()), pause=0.01)


@shape("tenant-sweep")
def search_of_every_tenant(t):
    t.size = max(t.size, 4)
    t.tenants = TENANTS[:2]
    pool = t.open()
    t.visitors()
    t.clients(1, lambda: t.app.search(pool, TENANTS), pause=0.1, after=0.1)
    t.culprit = t.app.search


@shape("unreachable")
def dead_server(t):
    t.needs_server()
    t.open(t.url(port=t.places.dead_port))
    t.visitors()


@shape("unreachable")
def dead_shard(t):
    t.needs_server()
    t.size = max(t.size, 4)
    t.tenants = TENANTS[:3]
    pool = t.open(lambda name: t.url(name, port=t.places.dead_port if name == "lost" else None))
    t.visitors()
    t.clients(1, lambda: t.app.quick(pool, "lost"), pause=0.05)


@shape("nested-acquire")
def second_connection(t):
    pool = t.open()
    t.clients(t.size * t.random.choice([1, 2]), lambda: t.app.nest(pool, t.tenants[0], 0.02))
    t.culprit = t.app.nest


@shape("idle-in-transaction")
def open_transactions(t):
    t.needs_server()
    pool, tenants = t.open(), itertools.cycle(t.tenants)
    t.seconds = max(t.seconds, 2.0)
    t.clients(t.size, lambda: t.app.linger(pool, next(tenants), t.stop), times=1)
    t.visitors()
    t.culprit, t.looks_like_after = t.app.linger, "held-outside-database"


@shape("pool-per-request")
def pool_in_the_handler(t):
    url, close = t.url(), t.random.random() < 0.5
    t.clients(1, lambda: t.app.build(url, t.tenant(), close), pause=0.02)
    t.culprit = t.app.build


def _then_one_request(t):
    """The least that shows a fault: every connection is taken, and one more request times out."""
    t.tenants, t.timeout, t.seconds = [None], 0.3, 0.8
    t.clients(1, lambda: t.app.quick(t.pool, None), after=0.3, times=1)
    return t.open()


@shape("held-outside-database")
def one_round_of_outside_calls(t):
    pool = _then_one_request(t)
    t.clients(t.size, lambda: t.app.pay(pool, None, 0.8), times=1)
    t.culprit = t.app.pay


@shape("held-outside-database")
def outside_call_of_a_second_or_more(t):
    pool, seconds = t.open(), t.random.choice([1.0, 1.2])
    t.seconds = max(t.seconds, 2.0)
    t.clients(t.size * 2, lambda: t.app.pay(pool, t.tenant(), seconds))
    t.culprit = t.app.pay


@shape("slow-queries")
def one_round_of_slow_statements(t):
    pool = _then_one_request(t)
    t.clients(t.size, lambda: t.app.report(pool, None, 1.0), times=1)
    t.culprit = t.app.report


@shape("leak")
def every_connection_leaked(t):
    pool = _then_one_request(t)
    t.clients(1, lambda: t.app.leak(pool, None), times=t.size)
    t.culprit = t.app.leak


@shape("nested-acquire")
def one_deadlock(t):
    t.tenants, t.size, t.timeout = [None], t.random.choice([1, 2]), 0.3
    pool = t.open()
    t.clients(t.size, lambda: t.app.nest(pool, None, 0.1), times=1)
    t.culprit = t.app.nest


@shape("undersized")
def one_batch_of_short_requests(t):
    t.timeout, t.seconds = 5, 1.0
    pool = t.open()
    t.clients(t.size * 8, lambda: t.app.quick(pool, t.tenant(), 0.02), times=6)


@shape("overload")
def one_wave(t):
    t.timeout, t.seconds = t.random.choice([0.3, 0.5]), 1.0
    pool = t.open()
    t.clients(t.size * 50, lambda: t.app.quick(pool, t.tenant(), 0.05), times=1)


@shape("background-starvation")
def job_that_never_pauses(t):
    """A known miss where its statements are slow: that is slow-queries, and its remedy offers the lane."""
    pool, seconds = t.open(), t.random.choice([0.05, 0.15, 0.3])
    t.seconds = max(t.seconds, 2.0)
    t.visitors(4, 0.01)
    t.clients(t.size + t.random.choice([0, 2]), lambda: t.app.report(pool, t.tenant(), seconds))
    t.culprit = t.app.report


@shape("noisy-tenant")
def greedy_tenant_among_schemas(t):
    t.needs_server()
    t.size, t.tenants = max(t.size, 4), TENANTS[1:6]
    pool = t.open(t.url(TENANTS[0]), settings={"app.tenant": "{tenant}"}, max_per_tenant=t.size)
    t.clients(t.size * 2, lambda: t.app.quick(pool, TENANTS[0], 0.05))
    t.clients(t.random.choice([2, 5]), lambda: t.app.quick(pool, t.tenant(), 0.005), pause=0.02)
    t.blamed = TENANTS[0]


@shape("tenant-churn")
def tenants_in_rotation(t):
    t.tenants = TENANTS[: 3 * t.size]
    pool, turns = t.open(), itertools.cycle(t.tenants)
    t.seconds = max(t.seconds, 2.0)
    t.clients(t.random.choice([1, 4]), lambda: t.app.quick(pool, next(turns)), pause=0.002)


@shape("tenant-sweep")
def one_search_of_every_tenant(t):
    t.size, t.tenants = max(t.size, 4), TENANTS[:2]
    pool = t.open()
    t.visitors(t.random.choice([0, 2]))
    t.seconds = 2.0
    t.clients(1, lambda: t.app.search(pool, TENANTS), times=1)
    t.culprit = t.app.search


@shape(None)
def resident_tenants_in_rotation(t):
    t.size, t.tenants = 30, TENANTS[:20]
    pool, turns = t.open(), itertools.cycle(t.tenants)
    t.clients(t.random.choice([1, 4]), lambda: t.app.quick(pool, next(turns)), pause=0.03)


@shape(None)
def sweep_by_each_tenant(t):
    t.size, t.tenants = 8, TENANTS[:2]
    pool = t.open()
    t.visitors()
    t.clients(1, lambda: pool.each_tenant(lambda name: t.app.quick(pool, name), TENANTS), pause=0.2)


@shape(None)
def one_busy_tenant_and_room_to_spare(t):
    t.size, t.tenants = 10, TENANTS[1:3]
    pool = t.open()
    t.visitors()
    t.clients(6, lambda: t.app.quick(pool, TENANTS[0], 0.05))


@shape(None)
def idle(t):
    pool = t.open()
    t.clients(t.size, lambda: t.app.quick(pool, t.tenant(), 0.01), times=1)


@shape(None)
def light(t):
    t.open()
    t.visitors(t.random.choice([1, 2, 4]))


@shape(None)
def fully_used(t):
    pool = t.open(max_per_tenant=None)
    handler, seconds = t.random.choice([t.app.quick, t.app.pay]), t.random.choice([0.005, 0.05, 0.3])
    t.clients(t.size, lambda: handler(pool, t.tenants[0], seconds))


@shape(None)
def cold_burst(t):
    t.timeout = 5
    pool = t.open()
    t.clients(t.size * 5, lambda: t.app.quick(pool, t.tenant(), 0.002), times=1)
    t.visitors()


@shape(None)
def resident_tenants(t):
    t.size, t.tenants = 30, TENANTS[:20]
    t.open()
    t.visitors(4, 0.01)


@shape(None)
def polite_background_lane(t):
    t.size = max(t.size, 5)
    pool = t.open()
    t.visitors()
    t.clients(t.size, lambda: t.app.report(pool, t.tenant(), 0.05, "background"))

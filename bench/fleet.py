"""One budget for many processes: safety in a storm, throughput, speed of adaptation, and overheads."""

import heapq
import random
import resource
import selectors
import statistics
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from uuid import uuid4

import forebay
import testbed
from bench.checkout import time_checkouts
from bench.report import Line, at_least, at_most, compare, number
from forebay._fleet import survey
from forebay._fleet.records import Usage
from forebay._fleet.stake import Stake
from testbed import eventually
from testbed.workers import Workers

BUDGET = 20
HOLD = 0.02
PROCESSES = 8
CALLERS = 24
MEMBERS = 1000


@contextmanager
def _limited(lab):
    """A role that the server holds to the budget, its URL, and a Valkey."""
    role = f"fleet_{uuid4().hex[:8]}"
    lab.postgres.create_role(role, connection_limit=BUDGET)
    with testbed.Valkey() as valkey:
        yield role, lab.postgres.url("postgres", role) + "?sslmode=disable", valkey


def _fleet(url):
    return forebay.Fleet(url, max_connections=BUDGET, name=uuid4().hex)


def _warmed_up(workers):
    for worker in workers:
        eventually(lambda worker=worker: worker.state()["served"], 30)
    return workers


@contextmanager
def _sampled(count):
    counts, done = [], threading.Event()

    def sample():
        while not done.wait(0.01):
            counts.append(count())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield counts
    finally:
        done.set()
        sampler.join()


async def storm(lab):
    with (
        _limited(lab) as (role, url, valkey),
        Workers(url, HOLD, fleet=_fleet(valkey.url())) as fleet,
        _sampled(lambda: lab.postgres.sessions(user=role)) as sessions,
    ):
        ended = _weather(fleet, valkey)
    refusals = lab.postgres.log_text().count(f'too many connections for role "{role}"')
    served, failed = sum(end["served"] for end in ended), sum(len(end["errors"]) for end in ended)
    title = f"2 to 16 processes, a rolling deploy, kill -9 and a Valkey restart, N = {BUDGET}"
    figure = f"{refusals} refusals, {failed} of {served + failed:,} failed, at most {max(sessions)} sessions"
    return [Line(title, {"forebay": figure}, None, "no refusal, no failure", not refusals and not failed)]


def _weather(fleet, valkey):
    """Returns the last state of each process that was not killed."""
    workers, ended = _warmed_up([fleet.start(4), fleet.start(4)]), []
    while len(workers) < 16:
        workers.append(fleet.start(4))
        time.sleep(0.2)
    for replaced in range(16):
        workers += _warmed_up([fleet.start(4)])
        ended.append(workers.pop(0).stop())
        if replaced in (4, 10):
            workers.pop(0).kill()
            workers.append(fleet.start(4))
        if replaced == 5:  # while the killed process still has its share
            valkey.stop(crash=True)
            time.sleep(1)
            valkey.start()
        time.sleep(0.3)
    time.sleep(5)
    return ended + [worker.stop() for worker in workers]


def _rate(workers, seconds):
    def served():
        return sum(worker.state()["served"] for worker in workers)

    before, started = served(), time.perf_counter()
    time.sleep(seconds)
    return (served() - before) / (time.perf_counter() - started)


async def skew(lab):
    """The other processes have each served requests, and keep a warm connection if they may."""
    lines = []
    with _limited(lab) as (role, url, valkey):
        # 20 does not divide by 8, and the busy process gets the larger part.
        even = [{"max_connections": (BUDGET + PROCESSES - 1 - n) // PROCESSES} for n in range(PROCESSES)]
        contestants = {"forebay": [{"fleet": _fleet(valkey.url())}] * PROCESSES, "even split": even}
        rates = {}
        for name, arguments in lab.chosen(contestants).items():
            with Workers(url, HOLD) as fleet:
                workers = _warmed_up([fleet.start(1, **each) for each in arguments])
                for worker in workers:
                    worker.load(CALLERS if worker is workers[0] else 0)
                rates[name] = _rate(workers, lab.seconds or 5)
            eventually(lambda: not lab.postgres.sessions(user=role))
        title = f"{PROCESSES} processes, one busy, {HOLD * 1000:.0f} ms holds, N = {BUDGET}"
        lines.append(compare(title, rates, "/s", at_least(3)))
    return lines


def _seconds_to_move(giver, taker, fair_share, *, giver_stops):
    started = time.perf_counter()
    taker.load(CALLERS)
    if giver_stops:
        giver.load(0)
    while taker.state()["open"] < 0.8 * fair_share and time.perf_counter() < started + 10:
        time.sleep(0.005)
    return time.perf_counter() - started


async def shift(lab):
    lines = []
    with _limited(lab) as (role, url, valkey):
        for where, address in {"Valkey": valkey.url(), "one machine": None}.items():
            times = []
            with Workers(url, HOLD, fleet=_fleet(address)) as fleet:
                workers = _warmed_up([fleet.start(1) for _ in range(PROCESSES)])
                for worker in workers:
                    worker.load(CALLERS if worker is workers[0] else 0)
                for turn in range(PROCESSES - 1):
                    giver, taker = workers[turn : turn + 2]
                    eventually(lambda giver=giver: giver.state()["open"] == BUDGET)
                    stops = turn % 2 == 0
                    fair_share = BUDGET if stops else BUDGET / 2
                    times.append(_seconds_to_move(giver, taker, fair_share, giver_stops=stops))
                    giver.load(0)
            eventually(lambda: not lab.postgres.sessions(user=role))
            title = f"Load moves to another process: 80% of its share is open, {where}, worst of {len(times)}"
            lines.append(Line(title, {"forebay": f"{max(times):.2f} s"}, None, "within 1 s", max(times) <= 1))
    return lines


async def checkout(lab):
    lines = []
    with _limited(lab) as (_, url, valkey):
        for title, kind in {"threads": forebay.Pool, "asyncio": forebay.AsyncPool}.items():
            threads = kind is forebay.Pool
            pools = {"forebay": kind(url, fleet=_fleet(valkey.url())), "no fleet": kind(url)}
            times = {name: [] for name in pools}
            for _ in range(200):  # in turns, so that a busy moment hits both alike
                for name, pool in pools.items():
                    times[name].append(await time_checkouts(pool.connection, 2000, threads=threads))
            for pool in pools.values():
                pool.close() if threads else await pool.close()
            medians = {name: statistics.median(samples) for name, samples in times.items()}
            lines.append(compare(f"Warm checkout in a fleet, {title}", medians, " µs", at_most(1.05)))
    return lines


class _Simulated:
    """A member with real connections and real posts, whose pool is a number."""

    def __init__(self, fleet, index):
        self.coordinator = fleet._connect(f"{index + 1:015x}")
        self.stake = Stake("simulated", index, fleet.max_connections, fleet.lease)
        self.demand = self.sockets = 0
        self.post_at = 0.0

    def act(self, now):
        self.sockets = min(self.stake.allowance, max(self.sockets, self.demand))
        warm = max(self.sockets, self.demand)
        post = self.stake.post(Usage(self.sockets, 1, self.demand, warm, warm + 2), 1.0)
        if now >= self.post_at or self.stake.is_news(post):
            reply = self.coordinator.exchange(post)
            self.stake.accept(post, reply)
            self.post_at = now + min(reply.again_in, random.uniform(0.8, 1.0))


def simulate(valkey, members, seconds, budget):
    """Each second a tenth of the members change their demand. Returns the server's load."""
    fleet = forebay.Fleet(valkey.url(), max_connections=budget, name=uuid4().hex)
    chance, peak, before = random.Random(1), 0, None
    with ExitStack() as stack, valkey.admin() as admin, selectors.DefaultSelector() as news:
        everyone = [_Simulated(fleet, index) for index in range(members)]
        for member in everyone:
            stack.enter_context(closing(member.coordinator))
            member.demand = chance.choice([0, 1, 2, 10])
            member.act(time.monotonic())
            news.register(member.coordinator._news._sock, selectors.EVENT_READ, member)
        timers = [(member.post_at, index) for index, member in enumerate(everyone)]
        heapq.heapify(timers)
        started = change_at = time.monotonic()
        counts_from = started + 3
        while (now := time.monotonic()) < counts_from + seconds:
            if before is None and now >= counts_from:
                before = admin.info("all")
            due = []
            for key, _ in news.select(0.001):
                key.data.coordinator._news.read_response()
                key.data.post_at = 0.0
                due.append(key.data)
            while change_at <= now:
                change_at += 10 / members
                due.append(chance.choice(everyone))
                due[-1].demand = chance.choice([0, 1, 2, 10])
            while timers and timers[0][0] <= now:
                due.append(everyone[heapq.heappop(timers)[1]])
            for member in due:
                post_at = member.post_at
                member.act(time.monotonic())
                member.act(time.monotonic())  # to acknowledge a grant
                if member.post_at != post_at:
                    heapq.heappush(timers, (member.post_at, everyone.index(member)))
            peak = max(peak, sum(member.stake.allowance for member in everyone)) if due else peak
        after, seen = admin.info("all"), len(survey(fleet).members)
        memory = admin.memory_usage(admin.keys(f"*{fleet.name}*")[0], samples=0)

    def rate(*names):
        return sum(after[name] - before[name] for name in names) / seconds

    return {
        "members": seen,
        "peak": peak,
        "scripts": (after["cmdstat_evalsha"]["calls"] - before["cmdstat_evalsha"]["calls"]) / seconds,
        "cpu": rate("used_cpu_sys", "used_cpu_user"),
        "traffic": rate("total_net_input_bytes", "total_net_output_bytes"),
        "memory": memory,
    }


async def coordinator(lab):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    lines = []
    for members in (MEMBERS // 10, MEMBERS):
        with testbed.Valkey() as valkey:
            load = simulate(valkey, members, lab.seconds or 10, budget := 2 * members)
        figure = (
            f"{number(load['scripts'])} scripts/s, {load['cpu']:.0%} of a core, "
            f"{load['traffic'] / 1e6:.2f} MB/s, {load['memory'] / 1e3:.0f} kB stored, peak {load['peak']:,}"
        )
        is_sound = load["members"] == members and load["peak"] <= budget
        title = f"Valkey's load under {members:,} simulated processes, N = {budget:,}"
        lines.append(Line(title, {"forebay": figure}, None, "peak ≤ N", is_sound))
    return lines


async def model(lab):
    from tests.fleet.world import storm as simulated_storm

    seeds = 300
    over = sum(world.peak > world.limit for world in map(simulated_storm, range(seeds)))
    title = f"Random faults in virtual time, {seeds} seeds"
    return [Line(title, {"forebay": f"{over} passed N"}, None, "none", not over)]


BENCHMARKS = {
    "fleet-storm": storm,
    "fleet-skew": skew,
    "fleet-shift": shift,
    "fleet-checkout": checkout,
    "fleet-coordinator": coordinator,
    "fleet-model": model,
}

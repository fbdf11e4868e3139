"""Poisson arrivals that do not wait for answers, and the search for the highest rate held."""

import asyncio
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from bench.drivers import WrongTenant
from forebay._cli.traffic import percentile
from forebay._pool.runtime import drive

DEADLINE = 1.0
LATE_SHARE = 0.01
PRECISION = 1.07
THREADS = 256
_FIRST_STEP = PRECISION**4 * 0.999  # two halvings of this bracket reach the precision
_LOWEST_RATE = 20
_NEAR_MISS = 1.1 * DEADLINE
_DRAIN = 5


@dataclass
class Trial:
    rate: float
    latencies: list[float]  # of counted requests, from their due time; infinite after an error
    errors: list[Exception]
    aborted: bool
    connects_per_second: float
    peak_sockets: int

    @property
    def held(self):
        return not self.aborted and not self.errors and percentile(self.latencies, 1 - LATE_SHARE) <= DEADLINE

    @property
    def is_near_miss(self):
        return not self.held and percentile(self.latencies, 1 - LATE_SHARE) < _NEAR_MISS

    def __str__(self):
        p50, p99 = (percentile(self.latencies, share) * 1000 for share in (0.5, 0.99))
        return (
            f"{self.rate:6.0f}/s {'held' if self.held else 'aborted' if self.aborted else 'failed':7}"
            f" p50 {p50:6.1f} ms, p99 {p99:6.1f} ms, {len(self.errors)} errors,"
            f" {self.connects_per_second:.0f} connects/s, peak {self.peak_sockets} sockets"
            + (f", first error {self.errors[0]!r}" if self.errors else "")
        )


@contextmanager
def sampled(measure):
    """Collect `measure()` twenty times a second, off the event loop."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append(measure())

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampling.result()


def arrivals(rate, seconds, traffic):
    """(due time, tenant) pairs, the same for every contestant. `traffic(rng)` picks by due time."""
    rng = random.Random(0)
    pick, due, schedule = traffic(rng), 0.0, []
    while (due := due + rng.expovariate(rate)) < seconds:
        schedule.append((due, pick(due)))
    return schedule


async def run_trial(request, server, traffic, rate, seconds, *, warm_up=1.0, threads=False, abort=True):
    schedule = arrivals(rate, warm_up + seconds, traffic)
    first = sum(due < warm_up for due, _ in schedule)
    latencies = [math.inf] * len(schedule)
    errors, wrong, tasks = [], [], set()
    loop, clock = asyncio.get_running_loop(), time.perf_counter

    async def serve(index):
        due, tenant = schedule[index]
        try:
            await request(tenant)
        except WrongTenant as error:
            wrong.append(error)
        except Exception as error:
            if index >= first:
                errors.append(error)
        else:
            latencies[index] = clock() - start - due

    connects = connected = None
    sent, judged, late, aborted = 0, first, 0, False
    with ThreadPoolExecutor(THREADS) as workers, sampled(server.sessions) as sockets:
        start = clock()
        while sent < len(schedule) and not aborted:
            await asyncio.sleep(max(0.001, start + schedule[sent][0] - clock()))
            now = clock() - start
            while sent < len(schedule) and schedule[sent][0] <= now:
                if sent == first:
                    connects, connected = server.connects(), clock()
                if threads:
                    workers.submit(drive, serve(sent))
                else:
                    task = loop.create_task(serve(sent))
                    tasks.add(task)
                    task.add_done_callback(tasks.discard)
                sent += 1
            while judged < sent and schedule[judged][0] + DEADLINE < now:
                late += latencies[judged] > DEADLINE
                judged += 1
            aborted = abort and (bool(errors) or late > LATE_SHARE * (len(schedule) - first))
        connect_rate = (server.connects() - connects) / (clock() - connected) if connected else math.nan
        # The backlog must be gone before the next trial.
        if tasks and (await asyncio.wait(tasks, timeout=_DRAIN))[1]:
            backlog = list(tasks)
            for task in backlog:
                task.cancel()
            await asyncio.wait(backlog)
        workers.shutdown()
    if wrong:
        raise wrong[0]
    return Trial(rate, latencies[first:sent], errors, aborted, connect_rate, max(sockets, default=0))


async def highest_rate(attempt, start, *, go_below=True):
    """The best trial that held, within PRECISION of one that did not. None if none held."""
    best, failed, rate, step = None, math.inf, start, _FIRST_STEP
    while True:
        trial = await attempt(rate)
        if trial.is_near_miss:
            trial = await attempt(rate)  # one stall of the machine is enough to fail a trial
        if trial.held:
            best = trial
        else:
            failed = rate
        if best and failed / best.rate <= PRECISION:
            return best
        if best and failed < math.inf:
            rate = math.sqrt(best.rate * failed)
            continue
        is_far = rate != start
        rate = rate * step if best else rate / step
        if not best and (not go_below or rate < _LOWEST_RATE):
            return None
        if is_far:
            step = _FIRST_STEP**2

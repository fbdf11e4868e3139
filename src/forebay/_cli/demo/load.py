"""Clients that each send their next request as soon as the last one is answered."""

import random
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from forebay._cli.demo.lru import LruError
from forebay._cli.demo.site import ORDERS, Contestant, Site
from forebay._cli.traffic import zipf

CLIENTS = 100
_SAMPLE_EVERY = 0.02
_PAUSE_AFTER_FAILURE = 0.05  # without it, instant failures would outnumber everything else


@dataclass
class Outcome:
    latencies: "array[float]" = field(default_factory=lambda: array("d"))
    failures: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    connects: int = 0
    peak: int = 0


def apply_load(
    site: Site,
    contestant: Contestant,
    tenants: Sequence[str],
    seconds: float,
    progress: Callable[[float], None],
) -> Outcome:
    """Run the clients, then close the contestant. `progress` gets the share of time gone."""
    outcome = Outcome()
    go, done, counting = threading.Event(), threading.Event(), threading.Lock()

    def fail(cause: str) -> None:
        with counting:
            outcome.failures[cause] += 1
        done.wait(_PAUSE_AFTER_FAILURE)

    def client(seed: int) -> None:
        rng = random.Random(seed)
        go.wait()
        for tenant in zipf(tenants, rng):
            if done.is_set():
                return
            sent = time.perf_counter()
            try:
                [row] = contestant.fetch(tenant, site.read_order, rng.randrange(ORDERS))
            except Exception as error:
                fail(str(error) if isinstance(error, LruError) else type(error).__name__)
                continue
            if row[0].endswith(tenant):
                outcome.latencies.append(time.perf_counter() - sent)
            else:
                fail("answered with another tenant's row")

    clients = []
    try:
        for seed in range(CLIENTS):
            thread = threading.Thread(target=client, args=(seed,))
            thread.start()
            clients.append(thread)
        start = time.perf_counter()
        go.set()
        while (elapsed := time.perf_counter() - start) < seconds:
            progress(elapsed / seconds)
            time.sleep(_SAMPLE_EVERY)
            outcome.peak = max(outcome.peak, site.open_connections())
    finally:
        done.set()
        go.set()
        for thread in clients:
            thread.join()
        ended = time.perf_counter()
        outcome.connects = contestant.connects()
        contestant.close()
    outcome.seconds = ended - start
    return outcome

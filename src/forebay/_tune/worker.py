"""A process of the load generator, with a thread for each connection. It obeys orders from a pipe."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
from array import array
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from forebay._errors import Error
from forebay._tenancy.urls import Address
from forebay._tune.clients import CLIENTS, Client
from forebay._tune.script import Script


@dataclass(slots=True)
class Tally:
    rate: float = 0.0  # of runs; one that straddles an edge of the window counts for the part inside
    conflicts: int = 0
    latencies: array[float] = field(default_factory=lambda: array("f"))
    cores: float = 0.0  # the CPU that the generator used
    starved: float = 0.0  # how many of its threads, on average, were ready and had no core to run on

    def add(self, other: Tally) -> None:
        self.rate += other.rate
        self.conflicts += other.conflicts
        self.latencies += other.latencies
        self.starved += other.starved


class _Worker:
    def __init__(self, address: Address, script: Script, timeout: float) -> None:
        self._connect = partial(CLIENTS[address.login.family], address, script, timeout)
        self._clients: list[Client] = []

    def open(self) -> int:
        self._clients.append(self._connect())
        return self._clients[-1].session

    def close(self) -> int:
        client = self._clients.pop()
        client.visit.close()
        return client.session

    def rehearse(self) -> None:
        self._clients[0].run(checked=True)

    def load(self, start: float, end: float) -> Tally:
        """Runs from now, and counts from `start`. The monotonic clock is the same in every process."""
        total = Tally()
        began, cpu = time.monotonic(), time.process_time()
        threads = ThreadPoolExecutor(len(self._clients))
        loops = [threads.submit(_repeat, client, start, end) for client in self._clients]
        # A failed transaction may hold locks that the others wait for, so they are not waited for.
        for loop in wait(loops, return_when=FIRST_EXCEPTION).done:
            total.add(loop.result())
        threads.shutdown()
        total.cores = (time.process_time() - cpu) / (time.monotonic() - began)
        return total


def _repeat(client: Client, start: float, end: float) -> Tally:
    tally = Tally()
    began = before = time.monotonic()
    waited = _time_without_core()
    while before < end:
        succeeded = client.run()
        after = time.monotonic()
        if after > start and succeeded:
            tally.rate += (min(after, end) - max(before, start)) / (after - before) / (end - start)
            tally.latencies.append(after - before)
        elif after > start:
            tally.conflicts += 1
        before = after
    tally.starved = (_time_without_core() - waited) / (time.monotonic() - began)
    return tally


def _time_without_core() -> float:
    """For this thread, because of other programs or a container's quota. Only Linux tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:
        return 0.0


def serve(pipe: Connection, address: Address, script: Script, timeout: float) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    worker = _Worker(address, script, timeout)
    try:
        while True:
            order, *arguments = pipe.recv()
            try:
                pipe.send(getattr(worker, order)(*arguments))
            except Error as error:
                pipe.send(error)
    except (EOFError, ConnectionError):
        os._exit(0)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

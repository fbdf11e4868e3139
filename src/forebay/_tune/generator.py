"""The load generator's processes, and their sessions on the server."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from forebay._errors import Error
from forebay._examine.visit import PATIENCE, ServerError, Visit
from forebay._tenancy.urls import Address
from forebay._tune.clients import CLIENTS, NAME
from forebay._tune.script import Script
from forebay._tune.worker import Tally, serve

_MOST_PROCESSES = 16
_TICK = 0.2
_START_TIME = 60  # for a new interpreter on a busy machine, and a login


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(slots=True)
class _Worker:
    process: BaseProcess
    pipe: Connection
    sessions: list[int] = field(default_factory=list)


class Generator:
    """`watch` is called while it waits, and stops the wait by raising. `stop` must follow any error."""

    def __init__(
        self, control: Visit, address: Address, script: Script, timeout: float, watch: Callable[[], None]
    ) -> None:
        self.control = control
        self._address, self._script, self._timeout, self._watch = address, script, timeout, watch
        self._client = CLIENTS[address.login.family]
        self._workers: list[_Worker] = []
        self._leaving: set[int] = set()
        self._run_time = timeout * len(script.statements) + PATIENCE

    @property
    def size(self) -> int:
        return sum(len(worker.sessions) for worker in self._workers)

    def resize(self, count: int) -> None:
        """One login at a time. A closed connection holds its slot until the server has seen it go."""
        while self.size > count:
            worker = max(self._workers, key=lambda each: len(each.sessions))
            self._order([worker], PATIENCE, "close")
            self._leaving.add(worker.sessions.pop())
        self._see_off(kill=False)
        while self.size < count:
            if len(self._workers) < min(cores(), _MOST_PROCESSES, self.size + 1):
                self._spawn()
            worker = min(self._workers, key=lambda each: len(each.sessions))
            worker.sessions += self._order([worker], _START_TIME, "open")

    def rehearse(self) -> None:
        self._order(self._busy()[:1], self._run_time, "rehearse")

    def load(self, warm_up: float, seconds: float, check: Callable[[], None]) -> list[Tally]:
        """`check` is called like `watch`."""
        start, patience = time.monotonic() + warm_up, warm_up + seconds + self._run_time
        return self._order(self._busy(), patience, "load", start, start + seconds, check=check)

    def stop(self) -> None:
        """A server goes on with the statement of a client that has gone, so each session is ended there."""
        while self._workers:
            worker = self._workers.pop()
            self._leaving.update(worker.sessions)
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()
        try:
            self._see_off(kill=True)
        except ServerError:
            self.control.close()
            self.control = self._client.visit_type(self._address, NAME)
            self._see_off(kill=True)

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.sessions]

    def _see_off(self, *, kill: bool) -> None:
        deadline = time.monotonic() + PATIENCE
        while self._leaving and (alive := self._client.alive(self.control, self._leaving)):
            if time.monotonic() > deadline:
                raise Error(f"the server has yet to end tune's sessions {', '.join(map(str, alive))}")
            for session in alive if kill else ():
                self._client.kill(self.control, session)
            time.sleep(0.01)
        self._leaving.clear()

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(
            target=serve, args=(theirs, self._address, self._script, self._timeout), daemon=True
        )
        with theirs, _signals_blocked():
            process.start()
        self._workers.append(_Worker(process, ours))

    def _order(
        self,
        workers: list[_Worker],
        patience: float,
        *order: object,
        check: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        deadline, answers = time.monotonic() + patience, []
        pipes = [worker.pipe for worker in workers]
        try:
            for pipe in pipes:
                pipe.send(order)
            while pipes:
                ready = wait(pipes, _TICK)
                for pipe in [pipe for pipe in pipes if pipe in ready]:
                    pipes.remove(pipe)
                    answers.append(pipe.recv())
                    if isinstance(answers[-1], Error):
                        raise answers[-1]
                if not ready:
                    self._watch()
                    check()
                    if time.monotonic() > deadline:
                        raise ServerError(f"the server gave no answer in {patience:.0f} s; see --timeout")
        except (EOFError, ConnectionError):
            raise Error("a process of the load generator ended unexpectedly") from None
        return answers


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child inherits the block, so Ctrl-C reaches only the process that cleans up."""
    resource_tracker.ensure_running()  # starting it would lift the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

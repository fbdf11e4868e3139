"""Application processes under load, each with a pool, for the tests and benchmarks of fleets."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack

import forebay

# Each worker imports the parent's main module again.
_MAIN_NEEDS = ["pytest"] if "pytest" in sys.modules else []
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "forebay._public", "psycopg", "redis", *_MAIN_NEEDS])


class Worker:
    def __init__(self, url, hold, arguments):
        self._line, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, url, hold, arguments), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def load(self, callers):
        """Have this many threads make one request after another."""
        self._ask("load", callers)

    def state(self):
        """`served`, `errors`, and the pool's `open` sockets."""
        return self._ask("state")

    def stop(self):
        """Finish the requests in flight and close the pool. Returns the last state."""
        state = self._ask("stop")
        self._process.join()
        return state

    def kill(self):
        self._process.kill()
        self._process.join()

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def _ask(self, *command):
        self._line.send(command)
        return self._line.recv()


class Workers(ExitStack):
    """Kills what it has started, at the end of its block."""

    def __init__(self, url, hold=0.02, **arguments):
        super().__init__()
        self._url, self._hold, self._arguments = url, hold, arguments

    def start(self, callers, **arguments):
        worker = Worker(self._url, self._hold, self._arguments | arguments)
        self.callback(worker.kill)
        worker.load(callers)
        return worker


class _Load:
    def __init__(self, pool, hold):
        self._pool, self._hold = pool, hold
        self._callers, self._threads = 0, {}
        self._served, self._errors = [], []

    def load(self, callers):
        self._callers = callers
        for number in range(callers):
            if number not in self._threads or not self._threads[number].is_alive():
                self._threads[number] = threading.Thread(target=self._call, args=(number,), daemon=True)
                self._threads[number].start()

    def state(self):
        return {"served": len(self._served), "errors": self._errors, "open": self._pool.stats().open}

    def stop(self):
        self._callers = 0
        for thread in self._threads.values():
            thread.join()
        self._pool.close()
        return self.state()

    def _call(self, number):
        while number < self._callers:
            try:
                with self._pool.connection() as conn:
                    conn.execute("select pg_sleep(%s)", [self._hold])
                self._served.append(None)
            except Exception as error:
                self._errors.append(repr(error))
                time.sleep(self._hold)


def _serve(line, url, hold, arguments):
    load, command = _Load(forebay.Pool(url, options={"autocommit": True}, **arguments), hold), None
    while command != "stop":
        try:
            command, *values = line.recv()
        except EOFError:
            return
        line.send(getattr(load, command)(*values))

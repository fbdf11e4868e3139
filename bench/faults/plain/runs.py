"""Runs the shapes, each in a process of its own, since some leak connections and one builds many pools."""

import contextlib
import logging
import multiprocessing
import socket
import sqlite3
import tempfile
from dataclasses import dataclass

import testbed
from bench.faults.plain.shapes import SHAPES
from bench.faults.plain.trial import TENANTS, Trial
from testbed.server import HOST, PASSWORD, format_url

_AT_ONCE = 3  # they mostly sleep
_TABLE = "create table notes (n int)"


@dataclass(frozen=True)
class Places:
    port: int
    dead_port: int
    directory: str

    def url(self, driver, database, user="app", port=None):
        if driver == "sqlite":
            return f"sqlite:///{self.directory}/{database}.db"
        url = format_url(f"postgresql+{driver}", user, PASSWORD, [port or self.port], "DATABASE")
        return url.replace("DATABASE", database)


@dataclass(frozen=True)
class Answer:
    shape: str
    is_fault: bool
    is_right: bool
    account: str


def answers(seeds, names=()):
    """Two for each shape and seed: one during the load, and one just after it."""
    names = [name for name in SHAPES if not names or name in names]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "forebay._public", "psycopg", "asyncpg", "aiosqlite"])
    with _places() as places, context.Pool(_AT_ONCE, maxtasksperchild=1) as workers:
        runs = [(places, name, seed) for seed in seeds for name in names]
        return [answer for pair in workers.starmap(_run, runs, chunksize=1) for answer in pair]


@contextlib.contextmanager
def _places():
    with testbed.Postgres() as server, tempfile.TemporaryDirectory() as directory, socket.socket() as nobody:
        nobody.bind((HOST, 0))
        server.create_databases(TENANTS, _TABLE)
        server.create_role("limited", connection_limit=2)
        for tenant in TENANTS:
            with contextlib.closing(sqlite3.connect(f"{directory}/{tenant}.db")) as file:
                file.execute(_TABLE)
        yield Places(server.port, nobody.getsockname()[1], directory)


def _run(places, name, seed):
    logging.getLogger("forebay").setLevel(logging.CRITICAL)
    code, set_up = SHAPES[name]
    set_up(trial := Trial(places, f"{name}{seed}"))
    return [
        Answer(
            name,
            code is not None,
            trial.is_right(found, codes) if code else not found,
            f"{name}, seed {seed}, {trial}, {when}: {[f'{f.code}: {f.summary}' for f in found]}",
        )
        for when, codes, found in zip(
            ("during", "after"), ({code}, {code, trial.looks_like_after}), trial.run(), strict=True
        )
    ]

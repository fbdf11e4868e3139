"""The tables, and a stand-in for a payment service."""

import contextlib
import sqlite3
import time

TENANT_TABLES = """
    create table orders (key text primary key, amount integer not null, status text not null);
    create table outbox (key text primary key references orders)
"""
CENTRAL_TABLES = """
    create table due (
        id bigserial primary key, tenant text not null, key text not null, retry_at timestamptz default now()
    )
"""


class Payments:
    """Like a real service, it is slow, outlives our process, and charges once for each idempotency key."""

    def __init__(self, path, seconds=0.0):
        self._path, self._seconds = path, seconds
        self._run("create table if not exists charges (reference text, amount integer, key text unique)")

    def charge(self, reference, amount, idempotency_key=None):
        self._run("insert or ignore into charges values (?, ?, ?)", reference, amount, idempotency_key)
        time.sleep(self._seconds)

    def count(self, reference):
        return self._run("select count(*) from charges where reference = ?", reference)[0]

    def _run(self, sql, *params):
        with contextlib.closing(sqlite3.connect(self._path, isolation_level=None)) as ledger:
            ledger.execute("pragma synchronous = off")
            return ledger.execute(sql, params).fetchone()

"""Forks around a pool in use. Then come "hooks" or "no-hooks", and a free id for the `item` table."""

import contextlib
import importlib
import multiprocessing
import os
import sqlite3
import sys
import threading
from unittest import mock

HOOKS = sys.argv[3] == "hooks"
for name in ("asyncio", "concurrent.futures.thread", "logging", "random"):
    importlib.import_module(name)
# Python's own hooks still run, or the interpreter itself might hang.
with contextlib.nullcontext() if HOOKS else mock.patch("os.register_at_fork"):
    import forebay._public

from tests.contract.programs import blocking  # noqa: E402
from tests.contract.programs.blocking import IS_SQLITE, URL, enter, execute, leave, value, wait  # noqa: E402

ITEM = int(sys.argv[4])
OWNER = "SELECT name FROM owner"
SESSION = "SELECT connection_id()" if URL.startswith("mysql") else "SELECT pg_backend_pid()"


def fork(child, meanwhile=lambda: None):
    """The child ends as a script does, with its finalizers and exit handlers."""
    pid = os.fork()
    if not pid:
        blocking.new_loop()
        child()
        sys.exit()
    meanwhile()
    assert os.waitpid(pid, 0)[1] == 0


def refusal(pool, tenant):
    try:
        value(pool, OWNER, tenant)
    except forebay.Unavailable as error:
        return str(error.__cause__)
    return ""


def descendants_open_their_own_connections(pool):
    def child(depth, seen):
        assert pool.stats().open == 0
        leases = [pool.connection(tenant) for tenant in "aab"]
        for lease in leases:
            execute(enter(lease), OWNER)
        for lease in leases:
            leave(lease)
        session = None if IS_SQLITE else value(pool, SESSION)
        assert IS_SQLITE or session not in seen
        if depth:
            fork(lambda: child(depth - 1, [*seen, session]))
        wait(pool.close())

    ours = value(pool, OWNER if IS_SQLITE else SESSION)
    fork(lambda: child(1, [ours]))
    assert value(pool, OWNER if IS_SQLITE else SESSION) == ours


def a_transaction_held_across_the_fork_stays_the_parents(pool):
    def child():
        assert value(pool, OWNER, "b") == "b"
        with contextlib.suppress(forebay.ConnectionReleased):
            execute(conn, f"DELETE FROM item WHERE id = {ITEM}")
            raise AssertionError("the child used its parent's connection")
        leave(lease)
        assert not IS_SQLITE or "was open when the process was forked" in refusal(pool, "a")

    lease = pool.transaction("a")
    conn = enter(lease)
    execute(conn, f"INSERT INTO item VALUES ({ITEM})")
    fork(child)
    leave(lease)
    assert value(pool, f"SELECT count(*) FROM item WHERE id = {ITEM}") == 1


def another_thread_holds_the_lock(pool):
    def hold():
        with pool._engine.lock:
            held.set()
            forked.wait(0.2)  # a fork may wait for the lock

    def child():
        assert value(pool, OWNER) == "a"

    value(pool, OWNER)
    held, forked = threading.Event(), threading.Event()
    threading.Thread(target=hold).start()
    held.wait()
    fork(child, forked.set)


def a_drain_blocks_only_the_process_that_made_it(pool):
    def child():
        assert value(pool, OWNER) == "a"
        drain.resume()

    drain = wait(pool.drain("a"))
    fork(child)
    drain.resume()


def multiprocessing_workers_share_the_pool_object(pool):
    def child():
        blocking.new_loop()
        assert [value(pool, OWNER, tenant) for tenant in "ab" * 10] == list("ab" * 10)
        assert pool.stats().connects <= 2

    value(pool, OWNER)
    workers = [multiprocessing.get_context("fork").Process(target=child) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert value(pool, OWNER) == "a"


def a_wal_write_outlives_the_parents_close(pool):
    def child():
        if refusal(pool, "c"):
            assert not HOOKS
            return
        wait(pool.execute("INSERT INTO item VALUES (1)", tenant="c"))
        os.write(wrote[1], b"1")
        os.read(closed[0], 1)
        wait(pool.execute("INSERT INTO item VALUES (2)", tenant="c"))
        os._exit(0)  # no checkpoint: the write must be in the WAL that everyone sees

    def close_meanwhile():
        os.close(wrote[1])
        os.read(wrote[0], 1)
        wait(pool.close())
        os.write(closed[1], b"1")

    assert value(pool, "PRAGMA journal_mode=wal", "c") == "wal"
    assert value(pool, OWNER, "c") == "c"
    wrote, closed = os.pipe(), os.pipe()
    fork(child, close_meanwhile)
    path = URL.removeprefix("sqlite:///").format(tenant="c")
    with contextlib.closing(sqlite3.connect(path)) as conn:
        assert conn.execute("SELECT id FROM item").fetchall() == ([(1,), (2,)] if HOOKS else [])
        assert conn.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def a_child_does_not_finish_its_parents_statement(pool):
    lease = pool.connection("d")
    conn = enter(lease)
    conn.isolation_level = None
    unfinished = conn.execute("INSERT INTO item VALUES (1), (2), (3) RETURNING id")
    fork(lambda: leave(lease))
    with contextlib.closing(sqlite3.connect(URL.removeprefix("sqlite:///").format(tenant="d"))) as other:
        assert other.execute("SELECT id FROM item").fetchall() == []
    assert len(unfinished.fetchall()) == 3
    leave(lease)


def a_fork_waits_for_other_threads_to_leave_their_files(pool):
    def read():
        while not done.is_set():
            assert value(pool, OWNER, "c") == "c"
            reading.set()

    def child():
        assert value(pool, OWNER, "c") == "c"

    reading, done = threading.Event(), threading.Event()
    readers = [threading.Thread(target=read, daemon=True) for _ in range(3)]
    for reader in readers:
        reader.start()
    reading.wait()
    fork(child, done.set)
    for reader in readers:
        reader.join()


scenarios = [
    descendants_open_their_own_connections,
    a_transaction_held_across_the_fork_stays_the_parents,
    another_thread_holds_the_lock,
    a_drain_blocks_only_the_process_that_made_it,
    multiprocessing_workers_share_the_pool_object,
]
if IS_SQLITE:
    scenarios.append(a_wal_write_outlives_the_parents_close)
if IS_SQLITE and HOOKS and not blocking.IS_ASYNC:
    scenarios.append(a_child_does_not_finish_its_parents_statement)
    scenarios.append(a_fork_waits_for_other_threads_to_leave_their_files)
for scenario in scenarios:
    subject = blocking.build(max_connections=3)
    scenario(subject)
    wait(subject.close())

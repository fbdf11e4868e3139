"""Either kind of pool, used from plain code."""

import asyncio
import inspect
import sys

import forebay

URL, KIND, *ARGUMENTS = sys.argv[1:]
IS_ASYNC, IS_SQLITE = KIND == "async", URL.startswith("sqlite")
_loops = []


def new_loop():
    _loops.append(asyncio.new_event_loop())


def wait(result):
    if not inspect.isawaitable(result):
        return result
    if not _loops:
        new_loop()
    return _loops[-1].run_until_complete(result)


def build(**arguments):
    return (forebay.AsyncPool if IS_ASYNC else forebay.Pool)(URL, **arguments)


def value(pool, sql, tenant="a"):
    return wait(pool.fetchone(sql, tenant=tenant))[0]


def enter(lease):
    return wait(lease.__aenter__() if IS_ASYNC else lease.__enter__())


def leave(lease):
    wait((lease.__aexit__ if IS_ASYNC else lease.__exit__)(None, None, None))


def execute(conn, sql):
    if "asyncpg" in URL:
        wait(conn.execute(sql))
    else:
        wait(wait(conn.cursor()).execute(sql))

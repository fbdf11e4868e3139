"""What a type checker sees of the pools. test_typing.py checks this file; nothing runs it."""

import sqlite3
from typing import assert_type

import aiosqlite
import psycopg
from psycopg.rows import TupleRow

import forebay


def lookup(tenant: str) -> forebay.Target | None:
    return None


async def async_lookup(tenant: str) -> str | None:
    return None


def threads(url: str) -> int:
    with forebay.Pool(url, max_per_tenant=forebay.logarithmic(3)) as pool, forebay.tenant(7):
        with pool.connection("acme") as conn, pool.transaction() as other, pool.central() as central:
            assert_type(conn, psycopg.Connection[TupleRow])
            assert_type(other, psycopg.Connection[TupleRow])
            assert_type(central, psycopg.Connection[TupleRow])
        assert_type(pool.execute("SELECT 1"), int)
        assert_type(pool.stats(), forebay.Stats)
    files: forebay.Pool[sqlite3.Connection] = forebay.Pool(lookup)
    with files.connection() as file:
        assert_type(file, sqlite3.Connection)
        return file.total_changes


async def tasks(url: str) -> int:
    async with forebay.AsyncPool(async_lookup) as pool, pool.connection("acme") as conn:
        assert_type(conn, psycopg.AsyncConnection[TupleRow])
        assert_type(await pool.execute("SELECT 1"), int)
    async with forebay.AsyncPool[aiosqlite.Connection](url).transaction() as file:
        assert_type(file, aiosqlite.Connection)
        return file.total_changes


def mistakes(url: str) -> None:
    """Strict mode reports an `ignore` that is not needed, so each of these must be an error."""
    forebay.Pool(url, max_conections=5)  # type: ignore[call-arg]
    forebay.Pool(url, profile="web")  # type: ignore[arg-type]
    forebay.Pool(url).connection(1.5)  # type: ignore[arg-type]
    forebay.Pool(url).resize(acquire_timeout=1)  # type: ignore[call-arg]

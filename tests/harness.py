"""One way to drive every driver, on threads or on asyncio, from an async test.

`Subject` wraps a `Pool` or an `AsyncPool`. With a `Pool`, each lease lives on a thread of its own, as it
would in a threaded server, and the test awaits its steps.
"""

import asyncio
import contextlib
import contextvars
import gc
import inspect
import itertools
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import forebay

TENANTS = ("a", "b", "c", "d", "e", "f")
_serial = itertools.count()


async def until(condition, timeout=10):
    """Wait for something that the pool or a server does in its own time."""
    async with asyncio.timeout(timeout):
        while not (result := condition()):
            await asyncio.sleep(0.002)
    return result


def collect_only_new_objects(request):
    """For the rest of a test, spare `gc.collect()` the walk through all of pytest."""
    gc.freeze()
    request.addfinalizer(gc.unfreeze)


async def release(leases):
    for lease in leases:
        await lease.release()


def logged(caplog, text):
    """The pool's log lines that hold `text`."""
    return [r.getMessage() for r in caplog.records if r.name == "forebay" and text in r.getMessage()]


class Runner:
    """Calls a function where its kind of pool expects it: on one thread, or on the loop."""

    def __init__(self, asynchronous):
        self._thread = None if asynchronous else ThreadPoolExecutor(1)

    async def __call__(self, function, *args, **kwargs):
        if self._thread is None:
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result
        context = contextvars.copy_context()
        return await asyncio.wrap_future(self._thread.submit(context.run, function, *args, **kwargs))

    def close(self):
        if self._thread is not None:
            self._thread.shutdown(wait=False)


class Borrowed:
    """A lease. `conn` is what the pool lent; `call` runs any of its methods in the right place."""

    def __init__(self, subject, lease):
        self.lease = lease
        self.conn = None
        self.call = Runner(subject.asynchronous)
        self._subject = subject

    async def __aenter__(self):
        try:
            self.conn = await self.call(
                self.lease.__aenter__ if self._subject.asynchronous else self.lease.__enter__
            )
        except BaseException:
            self.call.close()
            raise
        return self

    async def __aexit__(self, *details):
        leave = self.lease.__aexit__ if self._subject.asynchronous else self.lease.__exit__
        try:
            return await self.call(leave, *details)
        finally:
            self.call.close()

    def __await__(self):
        return self.__aenter__().__await__()

    async def release(self):
        await self.__aexit__(None, None, None)

    async def rows(self, sql):
        """Run a statement, and return its rows as tuples."""
        if self._subject.driver == "asyncpg":
            return [tuple(row) for row in await self.conn.fetch(sql)]
        cursor = await self.call(self.conn.cursor)
        await self.call(cursor.execute, sql)
        return [tuple(row) for row in await self.call(cursor.fetchall)] if cursor.description else []

    async def value(self, sql):
        return (await self.rows(sql))[0][0]


class Subject:
    def __init__(self, driver, asynchronous, source, **arguments):
        self.driver, self.asynchronous = driver, asynchronous
        self.pool = (forebay.AsyncPool if asynchronous else forebay.Pool)(source, **arguments)

    def connection(self, *args, **kwargs):
        return Borrowed(self, self.pool.connection(*args, **kwargs))

    def transaction(self, *args, **kwargs):
        return Borrowed(self, self.pool.transaction(*args, **kwargs))

    def central(self, **kwargs):
        return Borrowed(self, self.pool.central(**kwargs))

    async def call(self, function, *args, **kwargs):
        """Run any other method of the pool, such as `pool.fetchone` or `pool.close`."""
        with contextlib.closing(Runner(self.asynchronous)) as runner:
            return await runner(function, *args, **kwargs)

    async def owner(self, tenant=None, **kwargs):
        """The name stored in the database that `tenant` is given."""
        return (await self.call(self.pool.fetchone, "SELECT name FROM owner", tenant=tenant, **kwargs))[0]

    def stats(self):
        return self.pool.stats()

    async def waiting(self, count):
        await until(lambda: self.stats().waiting == count)

    async def at_rest(self):
        """Wait until no slot is lent, opening or closing, and nobody waits."""
        await until(lambda: not ((s := self.stats()).in_use or s.opening or s.closing or s.waiting))

    async def fill(self, tenants, **kwargs):
        """Hold a lease for each of `tenants` at once."""
        return [await self.connection(tenant, **kwargs) for tenant in tenants]

    async def assert_whole(self, tenants):
        """No slot has been lost: a lease for each of `tenants` can be held at once, and works."""
        await self.at_rest()
        leases = await self.fill(tenants)
        assert [await lease.value("SELECT name FROM owner") for lease in leases] == list(tenants)
        await release(leases)


class Backend:
    """A database for each of `TENANTS`, with `owner(name)`, holding its name, and an empty `item(id)`."""

    placeholder = "%s"
    server = None

    def __init__(self, driver, asynchronous):
        self.driver, self.asynchronous = driver, asynchronous
        self.subjects = []

    def pool(self, source=None, **arguments):
        subject = Subject(self.driver, self.asynchronous, source or self.url("{tenant}"), **arguments)
        self.subjects.append(subject)
        return subject

    def has_item(self, item, tenant="a"):
        """Whether the row has been committed."""
        return bool(self.admin(tenant, f"SELECT id FROM item WHERE id = {item}"))

    async def close(self):
        for subject in self.subjects:
            await subject.call(subject.pool.close, 0)


class SqliteBackend(Backend):
    placeholder = "?"
    slow_query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"

    def __init__(self, asynchronous, directory):
        super().__init__("sqlite", asynchronous)
        self.directory = directory
        for tenant in TENANTS:
            self.create(tenant)

    def url(self, tenant):
        return f"sqlite:///{self.directory}/{tenant}.db"

    def create(self, tenant):
        self.admin(tenant, "CREATE TABLE item (id integer PRIMARY KEY)")
        self.admin(tenant, f"CREATE TABLE owner AS SELECT '{tenant}' AS name")

    def admin(self, tenant, sql):
        """Run a statement outside the pool."""
        with contextlib.closing(
            sqlite3.connect(self.directory / f"{tenant}.db", isolation_level=None)
        ) as conn:
            conn.execute("PRAGMA synchronous=off")
            return conn.execute(sql).fetchall()


class PostgresBackend(Backend):
    """Each has a login of its own, so that the server can count its sockets."""

    slow_query = "SELECT pg_sleep(30)"
    SETUP = (
        "CREATE TABLE item (id integer PRIMARY KEY);"
        "CREATE VIEW owner AS SELECT substr(current_database(), 8) AS name;"
        "GRANT ALL ON item, owner TO PUBLIC; GRANT ALL ON SCHEMA public TO PUBLIC"
    )

    def __init__(self, driver, asynchronous, server):
        super().__init__(driver, asynchronous)
        self.server = server
        self.placeholder = "$1" if driver == "asyncpg" else "%s"
        self.user = f"login_{next(_serial)}"
        server.create_role(self.user)

    def url(self, tenant, port=None):
        return self.server.url(f"tenant_{tenant}", self.user, f"postgresql+{self.driver}", port)

    def create(self, tenant):
        self.server.create_databases([f"tenant_{tenant}"], self.SETUP)

    def admin(self, tenant, sql):
        """Run a statement outside the pool."""
        with self.server.admin(f"tenant_{tenant}") as conn:
            cursor = conn.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def sockets(self):
        return self.server.sessions(user=self.user)

"""The demo's tenants as databases of its own on the user's PostgreSQL server."""

import secrets
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import click

from forebay._cli.demo.drivers import Asyncpg, Psycopg
from forebay._cli.demo.server_url import ServerUrl
from forebay._cli.demo.site import Connection, Contestant, schema
from forebay._extras import how_to_install

_SPARE = 5  # connections that the demo leaves to the server's other clients
_AT_ONCE = 8  # concurrent DROP DATABASE statements share the checkpoint that each forces
_DUPLICATE_DATABASE = "42P04"

_RIGHTS = """
    select current_setting('server_version'), rolsuper or rolcreatedb, quote_ident(rolname),
        least(
            current_setting('max_connections')::int
                - current_setting('superuser_reserved_connections')::int
                - coalesce(current_setting('reserved_connections', true)::int, 0)
                - (select count(*) from pg_stat_activity where datid is not null),
            case when rolconnlimit >= 0 and not rolsuper then rolconnlimit
                - (select count(*) from pg_stat_activity where usename = rolname) end)
    from pg_roles where rolname = current_user
"""


class PostgresSite:
    counted_by = "on the server"

    def __init__(self, url: str, budget: int) -> None:
        self._url = ServerUrl(url)
        self._prefix = f"forebay_demo_{secrets.token_hex(6)}_"
        self._mine: set[str] = set()
        name = self._url.driver
        try:
            self._driver = Asyncpg() if name == "asyncpg" else Psycopg()
        except ImportError:
            raise click.ClickException(f"this URL needs {name}: {how_to_install(name)}") from None
        self.read_order = (
            f"select current_database(), status, amount from orders where id = {self._driver.placeholder}"
        )
        try:
            self._monitor = self._driver.connect(self._url.given)
        except Exception as error:
            raise click.ClickException(
                f"cannot connect. Check the host, user and password in --url.\n{self._cause(error)}"
            ) from None
        try:
            self._check(budget)
        except BaseException:
            self._monitor.close()
            raise

    def _cause(self, error: BaseException) -> str:
        return self.redact(str(error).strip() or type(error).__name__)

    def _check(self, budget: int) -> None:
        [(version, may_create, role, free)] = self._monitor.fetch(_RIGHTS)
        self.description = f"PostgreSQL {version.split()[0]}, databases {self._prefix}*"
        self.room: int = free - _SPARE
        if not may_create:
            raise click.ClickException(
                "this role may not create databases. Use another, or have an administrator run:"
                f" ALTER ROLE {self.redact(role)} CREATEDB"
            )
        if self.room < budget:
            raise click.ClickException(
                f"the demo needs {budget + _SPARE} free connections and this role has {free}."
                " Raise the server's max_connections or the role's CONNECTION LIMIT."
            )

    def _administer(self, statement: str) -> None:
        # A connection of its own each time: removal must work after others have been lost.
        with closing(self._driver.connect(self._url.given)) as conn:
            conn.fetch("set statement_timeout = '2min'")
            conn.fetch(statement)

    def _create(self, name: str, template: str) -> None:
        database = self._prefix + name
        # Noted first: the server may create it even if its answer never arrives.
        self._mine.add(database)
        try:
            self._administer(f"create database {database} template {template}")
        except Exception as error:
            if getattr(error, "sqlstate", None) == _DUPLICATE_DATABASE:
                self._mine.discard(database)
            raise

    def create(self, tenants: Sequence[str]) -> Generator[object, None, None]:
        if self._monitor.fetch(f"select 1 from pg_database where starts_with(datname, '{self._prefix}')"):
            raise click.ClickException(f"databases named {self._prefix}* exist. Run it again.")
        self._create("template", "template0")
        with closing(self.connect("template")) as conn:
            # A pooler may route every name to one database.
            if conn.fetch("select current_database()")[0][0] not in self._mine:
                raise click.ClickException("--url must lead straight to a PostgreSQL server.")
            for statement in schema():
                conn.fetch(statement)
        with _workers() as workers:
            yield from workers.map(lambda t: self._create(t, f"{self._prefix}template"), tenants)

    def remove(self) -> None:
        self._monitor.close()
        with _workers() as workers:
            drops = [
                workers.submit(self._administer, f"drop database if exists {database} (force)")
                for database in self._mine
            ]
            errors = [error for drop in drops if (error := drop.exception())]
        if errors:
            raise click.ClickException(
                f"could not remove {len(errors)} databases. Drop those named {self._prefix}*"
                f" yourself.\n{self._cause(errors[0])}"
            )

    def connect(self, tenant: str) -> Connection:
        return self._driver.connect(self._url.of(self._prefix + tenant))

    def forebay(self, budget: int) -> Contestant:
        return self._driver.forebay(self._url.of(self._prefix + "{tenant}"), budget)

    def open_connections(self) -> int:
        # Autovacuum workers have a database but no user.
        [(count,)] = self._monitor.fetch(
            "select count(*) from pg_stat_activity"
            f" where starts_with(datname, '{self._prefix}') and usename = session_user"
        )
        return int(count)

    def redact(self, text: str) -> str:
        return self._url.redact(text)


@contextmanager
def _workers() -> Iterator[ThreadPoolExecutor]:
    workers = ThreadPoolExecutor(_AT_ONCE)
    try:
        yield workers
    finally:
        workers.shutdown(cancel_futures=True)

"""One run's options and servers. Servers and data are made when first needed, then shared."""

import functools
import shutil
import threading
from contextlib import ExitStack, contextmanager

import testbed
from bench.report import note
from testbed.programs import IS_ROOT, UNPRIVILEGED

ITEMS = 1000
_TABLE = "create table items (id integer primary key, name varchar(40) not null)"
_ROWS = "insert into items values " + ", ".join(f"({n}, 'item {n}')" for n in range(ITEMS))
SHARED = "shared"


class _Postgres(testbed.Postgres):
    def __init__(self, keep):
        super().__init__()
        self._keep = keep
        self._is_kept = bool(keep) and (keep / "postgres").exists()

    def _create_data(self):
        if not self._is_kept:
            super()._create_data()
        if self._keep:
            data, kept = self.directory / "data", self._keep / "postgres"
            if not self._is_kept:
                self._keep.mkdir(parents=True, exist_ok=True)
                shutil.move(data, kept)
                if IS_ROOT:  # a move between file systems loses the owner
                    for path in [kept, *kept.rglob("*")]:
                        shutil.chown(path, UNPRIVILEGED["user"], UNPRIVILEGED["group"])
            data.symlink_to(kept)

    def _provision(self):
        if self._is_kept:
            self.passwords["app"] = self.passwords["postgres"]
        else:
            super()._provision()

    def values(self, query):
        return [value for (value,) in self._observe(query, None)]

    def connects(self):
        return int(self.values("select sum(sessions) from pg_stat_database")[0])

    def plain_url(self, database, port=None):
        # Otherwise each driver tries TLS first, at a cost that differs between them.
        return self.url(database, port=port) + "?sslmode=disable"


class _MySQLCounts:
    """Asks over one connection, since a new one for each sample would load the server."""

    def __init__(self, admin):
        self._admin = admin
        self._lock = threading.Lock()

    def _status(self, name):
        with self._lock, self._admin.cursor() as cursor:
            cursor.execute("show global status like %s", [name])
            return int(cursor.fetchone()[1])

    def sessions(self):
        return self._status("Threads_connected") - 1

    def connects(self):
        return self._status("Ssl_accepts")


class Lab(ExitStack):
    def __init__(self, *, only=(), rate=None, seconds=None, keep=None):
        super().__init__()
        self.rate = rate
        self.seconds = seconds
        self.versions = {}  # an ordered set
        self._only = tuple(name.lower() for name in only)
        self._keep = keep
        self._visited = set()

    def chosen(self, contestants):
        return {
            name: contestant
            for name, contestant in contestants.items()
            if not self._only or name.lower().startswith(self._only)
        }

    @functools.cached_property
    def postgres(self):
        server = self.enter_context(_Postgres(self._keep))
        self.callback(server.stop)  # in order, so that kept data needs no recovery
        self.versions[f"PostgreSQL {server.values('show server_version')[0].split()[0]}"] = None
        return server

    def databases(self, names):
        """Make sure that each name is a PostgreSQL database with the items table."""
        missing = sorted(set(names) - set(self.postgres.values("select datname from pg_database")))
        if missing:
            note(f"   creating {len(missing)} databases")
            self.postgres.create_databases(missing, f"{_TABLE}; {_ROWS}; analyze items")
        # The first session in a database costs several later ones, and would fall on the first contestant.
        for name in set(names) - self._visited:
            with self.postgres.admin(name) as admin:
                admin.execute("select name from items where id = 1")
        self._visited.update(names)

    def shared_url(self, schemas=()):
        """The URL of one database. Each schema named has an items table whose rows hold its name."""
        self.databases([SHARED])
        with self.postgres.admin(SHARED) as admin:
            admin.execute("set role app")
            existing = {name for (name,) in admin.execute("select nspname from pg_namespace")}
            for schema in set(schemas) - existing:
                admin.execute(
                    f"create schema {schema}; set search_path = {schema}; {_TABLE};"
                    f" insert into items select id, '{schema}' from public.items; analyze items"
                )
        return self.postgres.plain_url(SHARED)

    @contextmanager
    def mysql(self, databases):
        """A MySQL server with these databases, and its counts of sessions and connects."""
        with testbed.MySQL() as server, server.admin() as admin:
            self.versions[f"MySQL {server.query('select version()')[0][0]}"] = None
            server.create_databases(databases, f"{_TABLE}; {_ROWS}")
            yield server, _MySQLCounts(admin)

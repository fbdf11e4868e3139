"""PostgreSQL, its standbys, and PgBouncer in front of it."""

import signal
import threading
import uuid

import psycopg
from psycopg.sql import SQL, Identifier

from testbed.programs import find_program
from testbed.server import HOST, PASSWORD, Server, format_url
from testbed.waiting import eventually

_FAST = {
    "fsync": "off",
    "synchronous_commit": "off",
    "full_page_writes": "off",
    "autovacuum": "off",
    "jit": "off",
    # Shared memory in files goes with the directory, however the server ends.
    "dynamic_shared_memory_type": "mmap",
}
_SESSIONS = """
    from pg_stat_activity
    where backend_type = 'client backend' and pid <> pg_backend_pid()
      and (%(user)s::name is null or usename = %(user)s)
      and (%(database)s::name is null or datname = %(database)s)
"""


class Postgres(Server):
    """SCRAM on TCP, with the superuser `postgres` and the ordinary role `app`."""

    stop_signal = signal.SIGINT
    abort_signal = signal.SIGQUIT

    def __init__(self, max_connections=200, settings=None, tls=False):
        super().__init__()
        self.bin = find_program("initdb").parent
        self.settings = {**_FAST, "max_connections": max_connections, **(settings or {})}
        self.tls = tls
        self.passwords = {"postgres": PASSWORD}
        self._observer = None
        self._observer_lock = threading.Lock()

    def admin(self, database="postgres"):
        """A new autocommit superuser connection, for the caller to close."""
        return psycopg.connect(
            host=str(self.directory), port=self.port, user="postgres", dbname=database, autocommit=True
        )

    def url(self, database, user="app", scheme="postgresql", port=None):
        return format_url(scheme, user, self.passwords.get(user, PASSWORD), [port or self.port], database)

    def create_role(self, name, connection_limit=None, password=PASSWORD, createdb=False):
        limit = -1 if connection_limit is None else connection_limit
        statement = SQL("create role {} login {} password {} connection limit {}")
        with self.admin() as admin:
            admin.execute(
                statement.format(Identifier(name), SQL("createdb" if createdb else ""), password, limit)
            )
        self.passwords[name] = password

    def create_databases(self, names, setup_sql="", owner="app"):
        """Run `setup_sql` once, as `owner`, and copy the result to each name."""
        template = f"template_{uuid.uuid4().hex}"
        with self.admin() as admin:
            strategy = SQL("strategy file_copy" if admin.info.server_version >= 150000 else "")

            def copy(source, name):
                statement = SQL("create database {} template {} owner {} {}")
                admin.execute(statement.format(*map(Identifier, (name, source, owner)), strategy))

            copy("template0", template)
            try:
                if setup_sql:
                    with self.admin(template) as setup:
                        setup.execute(SQL("set role {}").format(Identifier(owner)))
                        setup.execute(setup_sql)
                    eventually(lambda: self.sessions(database=template) == 0)
                for name in names:
                    copy(template, name)
            finally:
                self.drop_databases([template])

    def drop_databases(self, names):
        with self.admin() as admin:
            for name in names:
                admin.execute(SQL("drop database if exists {} with (force)").format(Identifier(name)))

    def sessions(self, user=None, database=None):
        """Count client backends, apart from the one connection that is kept open to count them."""
        return self._observe(f"select count(*) {_SESSIONS}", {"user": user, "database": database})[0][0]

    def kill_sessions(self, user="app"):
        """End the role's present sessions, wait until they are gone, and return how many there were."""
        rows = self._observe(
            f"select pid, pg_terminate_backend(pid) {_SESSIONS}", {"user": user, "database": None}
        )
        pids = [pid for pid, _ in rows]
        eventually(lambda: not self._observe("select from pg_stat_activity where pid = any(%s)", [pids]))
        return len(pids)

    def standby(self):
        """A read-only streaming copy. Like any server here, it runs inside its `with` block."""
        return _Standby(self)

    def stop(self, *, crash=False):
        with self._observer_lock:
            if self._observer is not None:
                self._observer.close()
        super().stop(crash=crash)

    def _observe(self, query, params):
        with self._observer_lock:
            if self._observer is None or self._observer.closed:
                self._observer = self.admin()
            return self._observer.execute(query, params).fetchall()

    def _prepare(self):
        self._create_data()
        if self.tls:
            self._write_certificate()

    def _create_data(self):
        self._run(
            self.bin / "initdb",
            "--pgdata=data",
            "--username=postgres",
            f"--pwfile={self._write('password', PASSWORD)}",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
            "--encoding=UTF8",
            "--no-sync",
        )

    def _command(self):
        settings = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": self.directory}
        if self.tls:
            pem = self.directory / "server.pem"
            settings |= {"ssl": "on", "ssl_cert_file": pem, "ssl_key_file": pem}
        options = [f"--{name}={value}" for name, value in (settings | self.settings).items()]
        return [self.bin / "postgres", "-D", "data", *options]

    def _is_ready(self):
        # Asking by connecting would write refusals to the log that tests search for refusals.
        try:
            status = (self.directory / "data/postmaster.pid").read_text().split()
        except FileNotFoundError:
            return False
        return status[:1] == [str(self._process.pid)] and status[-1] == "ready"

    def _provision(self):
        self.create_role("app")


class _Standby(Postgres):
    def __init__(self, primary):
        super().__init__(settings=primary.settings, tls=primary.tls)
        self.passwords = primary.passwords
        self._primary = primary

    def _create_data(self):
        self._run(
            self.bin / "pg_basebackup",
            "--pgdata=data",
            f"--host={self._primary.directory}",
            f"--port={self._primary.port}",
            "--username=postgres",
            "--write-recovery-conf",
            "--checkpoint=fast",
            "--no-sync",
        )

    def _provision(self):
        """The roles came with the copy."""


class PgBouncer(Server):
    """Every database of `postgres`, for the roles that it has when PgBouncer starts."""

    def __init__(self, postgres, pool_mode, **ini):
        super().__init__()
        self._program = find_program("pgbouncer")
        self.postgres = postgres
        self.ini = {"pool_mode": pool_mode, "max_client_conn": 1000, **ini}

    def url(self, database, user="app", scheme="postgresql", port=None):
        return self.postgres.url(database, user, scheme, port or self.port)

    def admin(self):
        """A connection to the console, for SHOW POOLS and the like."""
        return psycopg.connect(self.url("pgbouncer", "postgres"), autocommit=True, prepare_threshold=None)

    def _command(self):
        logins = self.postgres.passwords.items()
        users = "".join(f"{_quoted(user)} {_quoted(password)}\n" for user, password in logins)
        ini = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": self._write("users.txt", users),
            "admin_users": "postgres",
            **self.ini,
        }
        lines = ["[databases]", f"* = host={HOST} port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in ini.items()]
        return [self._program, self._write("pgbouncer.ini", "\n".join(lines) + "\n")]


def _quoted(text):
    return '"' + text.replace('"', '""') + '"'

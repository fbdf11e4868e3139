"""`forebay proxy` as an operator runs it: a process, its files, its log and its console."""

import os
import re
import signal
import socket
import subprocess
import sys

import psycopg
from psycopg.rows import dict_row

from forebay._proxy import wire
from testbed.server import HOST, PASSWORD
from testbed.waiting import eventually


class Running:
    def __init__(self, directory, *arguments, **environment):
        self.directory = directory
        self._log = directory / f"proxy-{id(self)}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "forebay", "proxy", *map(str, arguments), "--port", "0"],
                cwd=directory,
                stderr=log,
                env={**os.environ, "XDG_STATE_HOME": str(directory), **environment},
            )

    def __enter__(self):
        def port():
            assert self.process.poll() is None, self.log
            return re.search(rf"listening on {HOST}:(\d+)", self.log)

        try:
            self.port = int(eventually(port, timeout=45)[1])
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *exc_info):
        self.process.send_signal(signal.SIGQUIT)
        try:
            status = self.process.wait(30)
        finally:
            self.process.kill()
        print(self.log)
        assert status == 0
        assert "Traceback" not in self.log
        assert PASSWORD not in self.log

    @property
    def log(self):
        return self._log.read_text()

    def connect(self, database, user="app", password=PASSWORD, **options):
        options = {"host": HOST, "port": self.port, "connect_timeout": 30, **options}
        return psycopg.connect(
            dbname=database, user=user, password=password, autocommit=True, prepare_threshold=None, **options
        )

    def value(self, sql, *login, **options):
        with self.connect(*login, **options) as connection:
            return connection.execute(sql).fetchone()[0]

    def command(self, text, user="postgres"):
        """The rows of the console's answer, if it has any."""
        with self.connect("pgbouncer", user, row_factory=dict_row) as console:
            cursor = console.execute(text)
            return cursor.fetchall() if cursor.description else None

    def row(self, table, **wanted):
        rows = [row for row in self.command(f"SHOW {table}") if wanted.items() <= row.items()]
        return rows[0] if rows else {}

    def raw(self):
        return Raw(socket.create_connection((HOST, self.port), timeout=30))


class Raw:
    """A client that is driven message by message."""

    def __init__(self, sock):
        self.socket = sock
        self._buffer = bytearray()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.socket.close()

    def ask(self, data):
        self.socket.sendall(data)
        return self.read()

    def read(self):
        """The next message, or None when the proxy has hung up."""
        while (message := wire.take_message(self._buffer, 2**20)) is None:
            try:
                data = self.socket.recv(65536)
            except ConnectionResetError:
                data = b""
            if not data:
                return None
            self._buffer += data
        return message

    def start(self, user, database):
        return self.ask(wire.startup({b"user": user.encode(), b"database": database.encode()}))


def sqlstate(message):
    assert message[0] == b"E"
    return wire.WireError.parse(message[1]).sqlstate


def write_files(directory, databases, users, sections="", **settings):
    """Returns the ini file. `users` maps names to what userlist.txt stores."""
    (directory / "userlist.txt").write_text(
        "".join(f'"{name}" "{stored}"\n' for name, stored in users.items())
    )
    settings = {
        "listen_addr": HOST,
        "unix_socket_dir": "",
        "auth_type": "scram-sha-256",
        "auth_file": "userlist.txt",
        "admin_users": "postgres",
        "pool_mode": "transaction",
        **settings,
    }
    lines = [
        "[databases]",
        *(f"{name} = {entry}" for name, entry in databases.items()),
        sections,
        "[pgbouncer]",
    ]
    path = directory / "pgbouncer.ini"
    path.write_text("\n".join([*lines, *(f"{name} = {value}" for name, value in settings.items()), ""]))
    return path


def entry(server, extra=""):
    return f"host={HOST} port={server.port} {extra}"

"""A client that sends exactly the bytes that a test gives it."""

import socket

from forebay._proxy import wire
from testbed import Postgres

USER, DATABASE, OTHER_DATABASE = "relay_user", "relay_main", "relay_other"
SYNC, FLUSH = wire.SYNC, wire.FLUSH


def query(sql):
    return wire.query(sql.encode())


def parse(name, sql):
    return wire.parse(name.encode(), sql.encode() + b"\0\0\0")


def run(name, *values):
    """Bind and Execute."""
    arguments = wire.data_row([str(value).encode() for value in values])[5:]
    bind = wire.message(b"B", b"\0" + name.encode() + b"\0\0\0" + arguments + b"\0\0")
    return bind + wire.message(b"E", bytes(5))


def describe(name):
    return wire.describe_statement(name.encode())


def close(name):
    return wire.close_statement(name.encode())


def value(connection, sql, *parameters, **options):
    """With psycopg."""
    return connection.execute(sql, parameters or None, **options).fetchone()[0]


def pins(proxy):
    """Why each pinned client is."""
    with proxy.admin() as console:
        cursor = console.execute("show clients")
        column = [each.name for each in cursor.description].index("pinned")
        return [row[column] for row in cursor if row[column]]


class Raw:
    def __init__(self, server, database=DATABASE, **parameters):
        if isinstance(server, Postgres):  # its Unix socket asks for no password
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.connect(f"{server.directory}/.s.PGSQL.{server.port}")
        else:
            self.socket = socket.create_connection((server.host, server.port))
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.settimeout(30)
        self._server = server
        self._buffer = bytearray()
        self.reported = {}
        parameters = {"user": USER, "database": database, **parameters}
        self.send(wire.startup({name.encode(): text.encode() for name, text in parameters.items()}))
        self.greeting = self.read()
        self.key = dict(self.greeting).get("K")

    def send(self, *messages):
        self.socket.sendall(b"".join(messages))

    def read(self, until="Z", times=1):
        """Up to a message of that type or the end. An error is given as its SQLSTATE."""
        replies = []
        while times:
            while (message := wire.take_message(self._buffer, 2**31)) is None:
                try:
                    data = self.socket.recv(1 << 16)
                except ConnectionResetError:
                    data = b""
                if not data:
                    return replies
                self._buffer += data
            kind, body = message[0].decode(), message[1]
            if kind == "S":
                self.reported.update([wire.parse_parameter_status(body)])
            elif kind in "EN":
                replies.append((kind, wire.WireError.parse(body).sqlstate))
            else:
                replies.append((kind, wire.parse_data_row(body) if kind == "D" else body))
            times -= kind == until
        return replies

    def ask(self, *messages, times=1):
        self.send(*messages)
        return self.read(times=times)

    def rows(self, *messages):
        """The rows and the errors."""
        return [body for kind, body in self.ask(*messages) if kind in "DE"]

    def cancel(self, key=None):
        with socket.create_connection((self._server.host, self._server.port), timeout=30) as channel:
            channel.sendall(wire.packet(wire.CANCEL_REQUEST, key or self.key))
            assert channel.recv(1) == b""

    def close(self):
        self.socket.close()

"""PostgreSQL's messages, version 3: a type byte, a length that counts itself, and a body."""

from collections.abc import Iterable, Mapping
from struct import Struct

HEADER = Struct("!BI")
INT32 = Struct("!I")
_INT16 = Struct("!H")
_COLUMN = Struct("!IhIhih")

PROTOCOL = 3 << 16
CANCEL_REQUEST, SSL_REQUEST, GSS_REQUEST = 80877102, 80877103, 80877104
AUTH_OK, AUTH_CLEARTEXT, AUTH_MD5, AUTH_SASL, AUTH_SASL_CONTINUE, AUTH_SASL_FINAL = 0, 3, 5, 10, 11, 12
TEXT, INT8, INT4, NUMERIC = 25, 20, 23, 1700


class WireError(Exception):
    """An ErrorResponse: one that a server sent, or one for a client."""

    def __init__(self, sqlstate: str, text: str) -> None:
        super().__init__(text)
        self.sqlstate = sqlstate

    @classmethod
    def parse(cls, body: bytes) -> "WireError":
        fields = {field[:1]: field[1:].decode(errors="replace") for field in body.split(b"\0")}
        return cls(fields.get(b"C", "XX000"), fields.get(b"M", ""))

    def response(self, severity: str = "FATAL", *, routine: str = "") -> bytes:
        fields = {"S": severity, "V": severity, "C": self.sqlstate, "M": str(self), "R": routine}
        body = "".join(f"{key}{text.replace(chr(0), '')}\0" for key, text in fields.items() if text)
        return message(b"E", body.encode(errors="replace") + b"\0")


def violation(text: str) -> WireError:
    return WireError("08P01", text)


def message(kind: bytes, body: bytes = b"") -> bytes:
    return kind + INT32.pack(len(body) + 4) + body


def take_message(buffer: bytearray, limit: int) -> tuple[bytes, bytes] | None:
    """Remove the first message and return its type and body, or None if it is not all there."""
    if len(buffer) < HEADER.size:
        return None
    kind, length = HEADER.unpack_from(buffer)
    if not 4 <= length <= limit:
        raise violation(f"invalid message length {length}; the limit is {limit}")
    if len(buffer) <= length:
        return None
    body = bytes(buffer[HEADER.size : length + 1])
    del buffer[: length + 1]
    return bytes([kind]), body


def packet(code: int, body: bytes = b"") -> bytes:
    """A connection's first message, which has a code in place of a type."""
    return INT32.pack(len(body) + 8) + INT32.pack(code) + body


def take_packet(buffer: bytearray, limit: int) -> tuple[int, bytes] | None:
    """As `take_message`, for a connection's first message."""
    if len(buffer) < 4:
        return None
    (length,) = INT32.unpack_from(buffer)
    if not 8 <= length <= limit:
        raise violation("invalid length of startup packet")
    if len(buffer) < length:
        return None
    code, body = INT32.unpack_from(buffer, 4)[0], bytes(buffer[8:length])
    del buffer[:length]
    return code, body


def startup(parameters: Mapping[bytes, bytes]) -> bytes:
    return packet(PROTOCOL, b"".join(b"%b\0%b\0" % pair for pair in parameters.items()) + b"\0")


def parse_startup(body: bytes) -> dict[bytes, bytes]:
    *words, terminator, rest = (b"\0" + body).split(b"\0")
    if terminator or rest or len(words) % 2 == 0 or not all(words[1::2]):
        raise violation("invalid startup packet layout")
    return dict(zip(words[1::2], words[2::2], strict=True))


def authentication(code: int, data: bytes = b"") -> bytes:
    return message(b"R", INT32.pack(code) + data)


def parameter_status(name: bytes, value: bytes) -> bytes:
    return message(b"S", b"%b\0%b\0" % (name, value))


def parse_parameter_status(body: bytes) -> tuple[bytes, bytes]:
    name, _, value = body[:-1].partition(b"\0")
    return name, value


def query(sql: bytes) -> bytes:
    return message(b"Q", sql + b"\0")


def parse(name: bytes, definition: bytes) -> bytes:
    """`definition` is the rest of the message: the text, a NUL, and the parameters' types."""
    return message(b"P", b"%b\0%b" % (name, definition))


def close_statement(name: bytes) -> bytes:
    return message(b"C", b"S%b\0" % name)


def describe_statement(name: bytes) -> bytes:
    return message(b"D", b"S%b\0" % name)


def extended_query(sql: bytes, values: Iterable[bytes | None] = ()) -> bytes:
    """One statement with its parameters as text, up to and including the Sync."""
    bind = message(b"B", b"\0\0\0\0" + _values(values) + b"\0\0")
    return parse(b"", sql + b"\0\0\0") + bind + message(b"E", bytes(5)) + SYNC


def row_description(columns: Iterable[tuple[str, int]]) -> bytes:
    """From each column's name and the OID of its type."""
    fields = [name.encode() + b"\0" + _COLUMN.pack(0, 0, oid, -1, -1, 0) for name, oid in columns]
    return message(b"T", _INT16.pack(len(fields)) + b"".join(fields))


def column_types(description: bytes) -> tuple[tuple[bytes, int, int], ...]:
    """The name, type and type modifier of each column in the body of a RowDescription."""
    columns, start = [], 2
    while start < len(description):
        end = description.index(0, start)
        _, _, oid, _, modifier, _ = _COLUMN.unpack_from(description, end + 1)
        columns.append((description[start:end], oid, modifier))
        start = end + 1 + _COLUMN.size
    return tuple(columns)


def data_row(values: Iterable[bytes | None]) -> bytes:
    return message(b"D", _values(values))


def parse_data_row(body: bytes) -> list[bytes | None]:
    values: list[bytes | None] = []
    start = 2
    while start < len(body):
        size = int.from_bytes(body[start : start + 4], signed=True)
        start += 4
        values.append(None if size < 0 else body[start : start + size])
        start += max(0, size)
    return values


def command_complete(tag: str) -> bytes:
    return message(b"C", tag.encode() + b"\0")


def _values(values: Iterable[bytes | None]) -> bytes:
    fields = [b"\xff\xff\xff\xff" if value is None else INT32.pack(len(value)) + value for value in values]
    return _INT16.pack(len(fields)) + b"".join(fields)


SYNC, FLUSH, TERMINATE = message(b"S"), message(b"H"), message(b"X")
READY = message(b"Z", b"I")

"""A client's messages on their way to its server: what each will be answered by, and what must go instead.

Each function takes the whole message, or the start of one too long to hold. It returns the bytes to send in
its place, or None to send it as it is.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from forebay._proxy import wire
from forebay._proxy.replies import (
    AFTER_CLOSE,
    AFTER_DESCRIBE,
    AFTER_OWN_CLOSE,
    AFTER_OWN_PARSE,
    AFTER_PARSE,
    AFTER_QUERY,
    AFTER_SYNC,
    COPY_END,
)
from forebay._proxy.server import FAILED, IDLE, Server
from forebay._proxy.statements import PREFIX, Copy, Statement
from forebay._proxy.verdicts import Verdict, custom_names, judge

if TYPE_CHECKING:
    from forebay._proxy.client import Client

_ANYTHING = Verdict(leaves_state=True, sets=True, reshapes=True, ends=True)
_OVERLAP = 256  # a name may straddle two reads
_FENCE = wire.close_statement(PREFIX)
_PREPARES_BEGIN = re.compile(rb"P\0\0\0.([^\0]+)\0((?i:begin);?\0\0\0)S\0\0\0\x04", re.DOTALL)
_length = wire.INT32.pack


class NotYet(Exception):
    """The message must wait for replies that are on their way, or that `first` will bring."""

    def __init__(self, first: bytes = b"") -> None:
        self.first = first


def _query(client: Client, server: Server, message: bytes) -> bytes | None:
    verdict = judge(message[5:-1])
    before = b""
    if verdict is not None:  # as it always is for a text too long to hold
        if verdict.deallocates or verdict.wipes:
            _await_statements(server)
        before = _heed(client, server, verdict, b"")
        if message[-1]:
            client.suspect(server).note(_ANYTHING)
            server.scope, client.text_so_far = object(), message[-_OVERLAP:]
    if server.unsynced:
        before += _fence(client, server)
    client.unnamed = server.unnamed = None
    if server.expected:
        server.prepared.end_batch()
    server.expected.append(AFTER_QUERY)
    return before + message if before else None


def read_on(client: Client, server: Server, text: bytes) -> None:
    """More of a Query that is too long to hold."""
    text = client.text_so_far + text
    client.suspect(server).add_names(custom_names(text))
    client.text_so_far = text[-_OVERLAP:] if text[-1] else b""


def _call(client: Client, server: Server, message: bytes) -> bytes | None:
    """The fast path for functions, which libpq uses for large objects. It names them by OID."""
    client.suspect(server)
    before = _fence(client, server) if server.unsynced else b""
    server.expected.append(AFTER_QUERY)
    return before + message


def _fence(client: Client, server: Server) -> bytes:
    """Its reply tells whether an earlier error makes the server skip the simple message that follows."""
    server.unsynced = client.executed = False
    server.expected.append(AFTER_OWN_CLOSE)
    return _FENCE


def _parse(client: Client, server: Server, message: bytes) -> bytes | None:
    if not message[5]:
        client.unnamed_verdict = judge(message[6 : message.index(0, 6)])
        client.unnamed = server.unnamed = message
    elif not client.keeps_server:
        _await_statements(server)
        end = message.index(0, 5)
        verdict = judge(message[end + 1 : message.index(0, end + 1)])
        server.unsynced = True
        return server.prepared.parse(client, message[5:end], message[end + 1 :], verdict)
    server.unsynced = True
    server.expected.append(AFTER_PARSE)
    return None


def prepare_unaided(client: Client, data: bytes) -> bool:
    """End a client's wait if all that it asks is to prepare BEGIN, which cannot fail.

    pgbench blocks on that while its other clients, in the same thread, hold every socket.
    """
    found = _PREPARES_BEGIN.fullmatch(data)
    if found is None or client.wait is None or data != wire.parse(*found.groups()) + wire.SYNC:
        return False
    name, definition = found.groups()
    statement = Statement.of(name, definition, None)
    if name in client.statements or client.keeps_server or not client.statements.has_room(statement):
        return False
    client.statements.put(name, statement)
    client.relay.lender.withdraw(client.wait)
    client.send(wire.message(b"1") + wire.READY)
    return True


def _bind(client: Client, server: Server, message: bytes) -> bytes | None:
    start = message.index(0, 5) + 1
    client.executed = True
    if not message[start]:
        verdict = client.unnamed_verdict
        if verdict is None and server.unnamed is client.unnamed:
            server.unsynced = True
            return None
        if verdict is not None and (verdict.deallocates or verdict.wipes):
            _await_statements(server)
        before = b"" if verdict is None else _heed(client, server, verdict, message)
        return before + _restore_unnamed(client, server) + message
    end = message.index(0, start)
    statement = _statement(client, server, message[start:end])
    if statement is None:
        client.suspect(server).note(_ANYTHING)  # made by PREPARE, or in session mode
        return None
    copy, before = server.prepared.find(statement), b""
    server.unsynced = True
    if copy is None:
        copy, before = _supply(server, statement)
        if copy is None:
            return before + message  # which the server will skip
    if statement.verdict is not None:
        before += _heed(client, server, statement.verdict, message)
    length = _length(int.from_bytes(message[1:5]) + len(copy.name) - end + start)
    return b"".join((before, b"B", length, message[5:start], copy.name, message[end:]))


def _describe(client: Client, server: Server, message: bytes) -> bytes | None:
    if message[5] != 83:  # not "S", so a portal
        server.unsynced = True
        return None
    name, before = message[6:-1], b""
    if not name:
        before = _restore_unnamed(client, server)
    elif (statement := _statement(client, server, name)) is not None:
        server.unsynced = True
        copy = server.prepared.find(statement)
        if copy is None:
            copy, before = _supply(server, statement)
        return before if copy is None else before + server.prepared.describe(statement, copy)
    server.expected.append(AFTER_DESCRIBE)
    return before + message


def _close(client: Client, server: Server, message: bytes) -> None:
    name = message[6:-1]
    if message[5:6] == b"S" and name:
        _statement(client, server, name)
        server.prepared.close(client, name)
    else:
        if message[5:6] == b"S":
            client.unnamed = server.unnamed = None
        server.expected.append(AFTER_CLOSE)
    server.unsynced = True
    if client.pinned:  # this may have been what pinned it
        client.suspect(server)


def _execute(client: Client, server: Server, message: bytes) -> None:
    server.unsynced = True


def _sync(client: Client, server: Server, message: bytes) -> None:
    if server.copying:
        server.copied = True
        return
    server.unsynced = client.skipping = client.executed = False
    if server.expected:
        server.prepared.end_batch()
    server.expected.append(AFTER_SYNC)
    if server.scope is not client.scope and server.status == IDLE:
        server.scope = object()  # this may end the transaction of a local setting


def _end_copy(client: Client, server: Server, message: bytes) -> None:
    if server.copying:
        server.copying = False
    elif server.expected or server.unsynced:  # the client has not waited to be asked for the data
        server.expected.append(COPY_END)


def _pass(client: Client, server: Server, message: bytes) -> None:
    pass


def _statement(client: Client, server: Server, name: bytes) -> Statement | None:
    if server.prepared.barrier or server.prepared.dropping:
        _await_statements(server)
    statement = client.statements.get(name)
    if statement is None:
        if name.startswith(PREFIX):
            raise wire.violation("that name of a prepared statement is reserved for the proxy")
        server.unsynced = True
    return statement


def _await_statements(server: Server) -> None:
    """Wait until it is certain which statements the client has."""
    if server.prepared.barrier:
        raise NotYet
    if server.prepared.dropping:
        raise NotYet(server.prepared.await_drops())


def _supply(server: Server, statement: Statement) -> tuple[Copy | None, bytes]:
    copy, messages = server.prepared.supply(statement)
    if server.prepared.barrier:
        raise NotYet(messages)
    return copy, messages


def _restore_unnamed(client: Client, server: Server) -> bytes:
    """Some drivers parse in one round trip and bind in the next, and none may bind another's statement."""
    server.unsynced = True
    if server.unnamed is client.unnamed:
        return b""
    server.unnamed = client.unnamed
    server.expected.append(AFTER_OWN_PARSE if client.unnamed else AFTER_OWN_CLOSE)
    return client.unnamed or wire.close_statement(b"")


def _heed(client: Client, server: Server, verdict: Verdict, values: bytes) -> bytes:
    """Note what a statement may do, and return what must go before it. `values` may name its settings."""
    if verdict.deallocates in client.statements:
        if server.status == FAILED and not server.busy:
            return b""
        server.unsynced = True
        return server.prepared.stand_in(verdict.deallocates)
    if verdict.reshapes or (verdict.ends and server.scope is not client.scope):
        server.scope = object()
    if verdict.wipes:
        server.prepared.expect_wipe()
    if verdict.closes and client.pinned:
        client.suspect(server)
    if verdict.writes:
        server.dirty = True
    if verdict.indelible:
        server.indelible = True
    if verdict.leaves_state:
        audit = client.suspect(server)
        audit.note(verdict)
        if verdict.sets and values:
            audit.add_names(custom_names(values))
    return b""


Handler = Callable[["Client", Server, bytes], bytes | None]
HANDLERS: dict[int, Handler] = {
    ord(kind): handler
    for kinds, handler in {
        "Q": _query,
        "F": _call,
        "P": _parse,
        "B": _bind,
        "D": _describe,
        "C": _close,
        "E": _execute,
        "S": _sync,
        "cf": _end_copy,
        "dH": _pass,
    }.items()
    for kind in kinds
}

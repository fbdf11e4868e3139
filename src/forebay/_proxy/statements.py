"""Named prepared statements. Each belongs to a client; a server connection holds copies under its own names.

A statement's parameter and result types are fixed when it is parsed, and a wrong one changes data in
silence. So a copy serves a statement only if it was parsed under the client's present settings, no earlier
than the client parsed it, and with the types that the client was told.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from forebay._proxy import wire
from forebay._proxy.replies import (
    AFTER_CLOSE,
    AFTER_DESCRIBE,
    AFTER_OWN_CLOSE,
    AFTER_OWN_PARSE,
    CLOSED,
    COLUMNS,
    ERROR,
    PARAMETERS,
    PARSED,
    Reply,
)
from forebay._proxy.verdicts import Verdict
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.client import Client
    from forebay._proxy.server import Server

Shape = tuple[bytes, tuple[tuple[bytes, int, int], ...]]  # the parameters' types, and the result's columns

PREFIX = b"forebay:"
MOST_BYTES = 32 * 1024 * 1024  # of one client's statements together
_OVERHEAD = 256  # roughly what each takes beside its text
_STALE = WireError("0A000", "cached plan must not change result type").response(
    "ERROR",
    routine="RevalidateCachedQuery",  # by which drivers know to prepare it again
)
_serials = count(1)


@dataclass(eq=False, slots=True)
class Statement:
    definition: bytes  # as in a Parse message, after the name
    verdict: Verdict | None
    serial: int
    size: int
    # Once the client has been told its types:
    shape: Shape | None = None
    typed: bytes = b""  # the definition with the parameters' types spelt out
    scope: object = None  # where that was

    @classmethod
    def of(cls, name: bytes, definition: bytes, verdict: Verdict | None) -> Statement:
        return cls(definition, verdict, next(_serials), len(name) + len(definition) + _OVERHEAD)

    def key(self, scope: object) -> tuple[bytes, object]:
        """Under the same settings it keeps its types. Under others they are inferred again, and compared."""
        return (self.typed if scope is self.scope else self.definition), scope


@dataclass(eq=False, slots=True)
class Copy:
    name: bytes
    key: tuple[bytes, object]  # the definition and the scope
    serial: int
    shape: Shape | None = None


class Statements(dict[bytes, Statement]):
    """One client's, by name."""

    __slots__ = ("size",)

    def __init__(self) -> None:
        self.size = 0

    def has_room(self, statement: Statement) -> bool:
        return self.size + statement.size <= MOST_BYTES

    def put(self, name: bytes, statement: Statement | None) -> None:
        """None removes it."""
        if (old := self.pop(name, None)) is not None:
            self.size -= old.size
        if statement is not None:
            self[name] = statement
            self.size += statement.size


class Prepared:
    """One server connection's copies. Its methods return the messages to send in place of the client's."""

    __slots__ = ("_copies", "_server", "_stand_in", "_unsettled", "_unwanted", "barrier", "dropping")

    def __init__(self, server: Server) -> None:
        self._server = server
        self._copies: OrderedDict[tuple[bytes, object], Copy] = OrderedDict()  # least recently used first
        self._unwanted: list[bytes] = []  # names to close along with the next Parse
        self._unsettled = 0  # changes that an error could still undo
        self.barrier = False  # until they are settled, no message that names a statement may follow
        self.dropping = False  # a command is on its way that may drop some of the client's
        self._stand_in = b""

    def end_batch(self) -> None:
        """An error undoes a batch, but the next would run and find its statements missing."""
        self.barrier = self._unsettled > 0

    def parse(self, client: Client, name: bytes, definition: bytes, verdict: Verdict | None) -> bytes:
        statements = client.statements
        statement = Statement.of(name, definition, verdict)
        if name in statements:  # the server would report any other error first
            text = f'prepared statement "{name.decode(errors="replace")}" already exists'
            return self._prepare(statement, None)[1] + self.refuse(WireError("42P05", text).response("ERROR"))
        if not statements.has_room(statement):
            text = f"a client's prepared statements may take {MOST_BYTES >> 20} MiB; close some"
            return self.refuse(WireError("54000", text).response("ERROR"))
        statements.put(name, statement)
        return self._prepare(statement, partial(statements.put, name, None))[1]

    def close(self, client: Client, name: bytes) -> None:
        """The client's own message will do: closing a name that the server does not know is no error."""
        statement = client.statements.get(name)
        if statement is None:
            self._server.expected.append(AFTER_CLOSE)
        else:
            client.statements.put(name, None)
            self._expect(CLOSED, hidden=False, undo=partial(client.statements.put, name, statement))

    def find(self, statement: Statement) -> Copy | None:
        key = statement.key(self._server.scope)
        copy = self._copies.get(key)
        if copy is None or copy.serial < statement.serial:
            return None
        if statement.shape is not None and copy.shape != statement.shape:
            return None
        self._copies.move_to_end(key)
        return copy

    def supply(self, statement: Statement) -> tuple[Copy | None, bytes]:
        """When `find` has failed. Without a copy, the client's message must wait if `barrier` is set."""
        copy = self._copies.get(statement.key(self._server.scope))
        if copy is not None and copy.serial > statement.serial and copy.shape is not None:
            return None, self.refuse(_STALE)
        copy, messages = self._prepare(statement, None)
        if statement.shape is None:
            return copy, messages
        self._describe(copy, None)
        self.barrier = True
        return None, messages + wire.describe_statement(copy.name) + wire.FLUSH

    def describe(self, statement: Statement, copy: Copy) -> bytes:
        if statement.shape is None:
            self._describe(copy, statement)
        else:
            self._server.expected.append(AFTER_DESCRIBE)
        return wire.describe_statement(copy.name)

    def stand_in(self, name: bytes) -> bytes:
        """Give the client's DEALLOCATE something of that name to drop."""
        self.dropping, self._stand_in = True, name
        self._server.read_all(True)
        self._server.expected += AFTER_OWN_CLOSE, AFTER_OWN_PARSE
        return wire.close_statement(name) + wire.parse(name, b"\0\0\0")

    def refuse(self, error: bytes) -> bytes:
        """Have the server fail at this point, so that it aborts and skips as it would for `error`."""
        self._server.expected.append(Reply(ERROR, instead=error))
        return wire.describe_statement(PREFIX + b"refused")

    def expect_wipe(self) -> None:
        """A command follows that may drop every statement. Its tag will tell."""
        self.dropping = True
        self.distrust()
        self._server.read_all(True)

    def note_tag(self, client: Client, tag: bytes) -> None:
        if self.dropping and tag in (b"DEALLOCATE ALL\0", b"DISCARD ALL\0"):
            client.statements = Statements()
        elif self._stand_in and tag == b"DEALLOCATE\0":
            client.statements.put(self._stand_in, None)
            self._stand_in = b""

    def await_drops(self) -> bytes:
        """Messages whose reply comes after that command's."""
        self._expect(CLOSED, hidden=True, arrived=lambda _: self.end_drops(), undo=self.end_drops)
        self.barrier = self._server.unsynced = True
        return wire.close_statement(PREFIX) + wire.FLUSH

    def end_drops(self) -> None:
        self._server.broken |= bool(self._stand_in)  # it may have stayed, under a name that others use
        self.dropping, self._stand_in = False, b""
        self._server.read_all(self._unsettled > 0)

    def distrust(self) -> None:
        self._unwanted += [copy.name for copy in self._copies.values()]
        self._copies.clear()

    def clear(self) -> None:
        """The server has certainly dropped them all."""
        self._copies.clear()
        self._unwanted.clear()
        self.dropping, self._stand_in = False, b""

    def _prepare(self, statement: Statement, undo: Callable[[], None] | None) -> tuple[Copy, bytes]:
        """With `undo`, this is the client's own Parse."""
        server, serial = self._server, next(_serials)
        copy = Copy(b"%b%d" % (PREFIX, serial), statement.key(server.scope), serial)
        self._file(copy)
        while len(self._copies) > max(1, server.group.relay.rules.max_prepared_statements):
            self._unwanted.append(self._copies.popitem(last=False)[1].name)
        unwanted, self._unwanted = self._unwanted, []
        for name in unwanted:
            self._expect(CLOSED, hidden=True, undo=partial(self._discard, name))

        def forget() -> None:
            if self._copies.get(copy.key) is copy:
                del self._copies[copy.key]
            if undo is not None:
                undo()

        self._expect(PARSED, hidden=undo is None, undo=forget)
        closes = b"".join(map(wire.close_statement, unwanted))
        return copy, closes + wire.parse(copy.name, copy.key[0])

    def _describe(self, copy: Copy, statement: Statement | None) -> None:
        """With `statement`, the client has asked, and what it is told binds every later copy."""
        types: list[bytes] = []

        def described(body: bytes) -> None:
            copy.shape = types[0], wire.column_types(body)
            if statement is not None and statement.shape is None:
                statement.shape, statement.scope = copy.shape, copy.key[1]
                statement.typed = b"%b\0%b" % (statement.definition.partition(b"\0")[0], types[0])
                if self._copies.get(copy.key) is copy:
                    del self._copies[copy.key]
                    copy.key = statement.key(statement.scope)
                    self._file(copy)

        def parameters(body: bytes) -> None:
            types.append(body)
            self._server.read_all(True)

        self._expect(PARAMETERS, hidden=statement is None, arrived=parameters)
        self._expect(COLUMNS, hidden=statement is None, arrived=described)

    def _file(self, copy: Copy) -> None:
        if (old := self._copies.pop(copy.key, None)) is not None:
            self._discard(old.name)
        self._copies[copy.key] = copy

    def _discard(self, name: bytes) -> None:
        self._unwanted.append(name)

    def _expect(
        self,
        kind: int,
        *,
        hidden: bool,
        arrived: Callable[[bytes], None] | None = None,
        undo: Callable[[], None] | None = None,
    ) -> None:
        def settle(step: Callable[..., None] | None, *body: bytes) -> None:
            if step is not None:
                step(*body)
            self._unsettled -= 1
            if not self._unsettled:
                self.barrier = False
                self._server.read_all(self.dropping)

        self._unsettled += 1
        self._server.expected.append(Reply(kind, hidden, partial(settle, arrived), partial(settle, undo)))

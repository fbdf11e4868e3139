"""One server connection: it passes replies to its client, and keeps back those that the proxy asked for."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from forebay._proxy import state, wire
from forebay._proxy.records import Session
from forebay._proxy.replies import (
    AFTER_QUERY,
    AFTER_SYNC,
    CLOSED,
    COLUMNS,
    COPY_END,
    ERROR,
    NO_DATA,
    PARAMETERS,
    PARSED,
    READY,
    Reply,
)
from forebay._proxy.state import Audit, Rows
from forebay._proxy.statements import Prepared
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.client import Client
    from forebay._proxy.group import Group
    from forebay._proxy.link import WireLink

Done = Callable[[Rows, WireError | None], None]

IDLE, FAILED = b"IE"
_ROW, _STATUS, _COPY_IN, _COMPLETE, _NOTIFICATION = b"DSGCA"
_STREAMED = b"DdV"  # of any size, and never looked into
_HELD_WHOLE = 1 << 20  # of a longer notice or error, only this much is held before it is passed on
_MOST_KEPT = 16 << 20  # bytes in reply to an errand
_CANCEL_TIMEOUT = 5.0
_header = wire.HEADER.unpack_from


def _table(kinds: bytes) -> tuple[bool, ...]:
    return tuple(kind in kinds for kind in range(256))


_USUALLY_READ = _table(b"ZE13tSG")
_ALL_READ = _table(b"ZE13tSGTnC")  # while a description or a command's tag is awaited
UNKNOWN_STATEMENT = b"?"


class Server(asyncio.Protocol):
    __slots__ = (
        "group", "transport", "pid", "reported", "link", "slot", "client", "connected_at", "requested_at",
        "began_at", "settings", "dirty", "indelible", "stamp", "audit", "scope", "prepared",
        "unnamed", "status", "expected", "unsynced", "midway", "copying", "copied", "cancels", "congested",
        "shifted", "broken", "lost", "remaining", "errand",
        "_partial", "_needed", "_read", "_rows", "_error", "_tells", "_kept", "_cancel",
    )  # fmt: skip

    link: WireLink

    def __init__(self, group: Group, session: Session) -> None:
        self.group = group
        self.transport = session.transport
        self.pid = session.pid
        self.reported = session.parameters
        self.slot: Any = None  # while lent
        self.client: Client | None = None
        self.connected_at = self.requested_at = self.began_at = monotonic()
        # The session:
        self.settings = state.DEFAULTS
        self.dirty = group.routines.covert  # it may hold state of its last client's that no audit sees
        self.indelible = False  # it holds state that no reset clears
        self.stamp = 0  # equal to a client's if each was the other's last
        self.shifted: dict[bytes, bytes | None] = {}  # earlier values of reported settings that have changed
        self.audit: Audit | None = None
        self.scope: object = None  # prepared statements are shared only within one
        self.prepared = Prepared(self)
        self.unnamed: bytes | None = None  # the Parse message that made the unnamed statement
        # The conversation:
        self.status = IDLE
        self.expected: deque[Reply] = deque()
        self.unsynced = False  # extended messages have been sent since the last Sync
        self.midway = False  # and some of them have been answered
        self.copying = False  # it reads COPY data, and ignores Sync
        self.copied = False  # so a ReadyForQuery that was not counted on may still come
        self.cancels = 0  # requests on their way
        self.congested = False
        self.broken = False  # never to be lent again
        self.lost = False
        self.remaining = 0  # bytes of a message whose start has been passed on
        self.errand: Done | None = None
        self._partial: bytearray | None = None
        self._needed = 0
        self._read = _USUALLY_READ
        self._rows: Rows = []
        self._error: WireError | None = None
        self._tells = False
        self._kept = 0
        self._cancel = session.cancel

    @property
    def state(self) -> str:
        return "tested" if self.errand else "idle" if self.slot is None else "active"

    @property
    def close_needed(self) -> bool:
        return self.broken or (self.slot is not None and self.slot.expires_at <= monotonic())

    @property
    def application_name(self) -> str:
        return self.reported.get(state.APPLICATION, b"").decode(errors="replace")

    @property
    def busy(self) -> bool:
        return bool(self.expected or self.unsynced or self.errand or self.remaining)

    def data_received(self, data: bytes) -> None:
        if self._partial is not None:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data, self._partial = bytes(self._partial), None
        client = self.client
        if client is None or self.errand is not None:
            self._keep(data)
            return
        size, read, expected = len(data), self._read, self.expected
        start = at = 0  # data[start:at] is to be passed on
        pieces: list[bytes] | None = None
        if self.remaining:
            at = self.remaining
        answers = 0
        while at + 5 <= size:
            kind, length = _header(data, at)
            end = at + length + 1
            if end > size and kind not in _STREAMED and size - at < _HELD_WHOLE:
                self._needed = min(length + 1, _HELD_WHOLE)
                break
            if read[kind]:
                if kind == READY:
                    self.status = data[at + 5]
                    answers += 1
                    if expected and expected[0].kind == READY:
                        expected.popleft()
                    else:
                        self._ready_out_of_turn(client)
                    if self.status == IDLE:
                        client.transactions += 1
                        self.group.totals.transactions += 1
                    elif client.single_statements:
                        client.refuse_transaction()
                        return
                else:
                    instead = self._inspect(client, kind, data[at + 5 : end])
                    read = self._read
                    if instead is not None:
                        pieces = pieces or []
                        pieces += data[start:at], instead
                        start = end
            at = end
        else:
            self._needed = 5
        if at < size:
            self._partial, self.remaining = bytearray(data[at:]), 0
        else:
            self.remaining = at - size
        if start or at < size:
            data = b"".join((*(pieces or ()), data[start:at]))
        totals = self.group.totals
        totals.sent += len(data)
        totals.queries += answers
        client.send(data)
        if expected and answers and not self.unsynced and all(reply is COPY_END for reply in expected):
            expected.clear()  # the COPY failed before it asked for data
        if client.blocked:
            client.resume()
        if not (expected or self.remaining) and self.client is client:
            client.answered(self)

    def pause_writing(self) -> None:
        self.congested = True
        if self.client is not None:
            self.client.throttle()

    def resume_writing(self) -> None:
        self.congested = False
        if self.client is not None:
            self.client.throttle()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = self.broken = True
        self.group.servers.pop(self, None)
        error = WireError("08006", "the server closed the connection unexpectedly")
        if self.errand is not None:
            done, self.errand = self.errand, None
            done([], self._error or error)
        elif self.client is not None:
            self.client.disconnect(None if self._error else error)
        elif self.slot is None:
            self.group.relay.lender.discard(self)

    def send(self, data: bytes) -> None:
        try:
            self.transport.write(data)
        except RuntimeError:  # uvloop has closed the socket, and is about to say so
            pass

    def read_all(self, wanted: bool) -> None:
        self._read = _ALL_READ if wanted else _USUALLY_READ

    def run(self, request: bytes, done: Done, *, tell: bool = False) -> None:
        """Send a request of the proxy's own. With `tell`, the client hears of changed settings."""
        self.errand, self._rows, self._error, self._tells = done, [], None, tell
        self.unnamed, self._kept = UNKNOWN_STATEMENT, 0
        self.requested_at = monotonic()
        if self.copied:  # its reply marks where the client's replies end
            request = wire.close_statement(b"") + request
        self.transport.resume_reading()
        self.send(request)

    async def ask(self, request: bytes) -> Rows:
        if self.broken:
            raise WireError("08006", "the server closed the connection unexpectedly")
        answer: asyncio.Future[tuple[Rows, WireError | None]] = asyncio.get_running_loop().create_future()
        self.run(request, lambda *result: None if answer.done() else answer.set_result(result))
        rows, error = await answer
        if error is not None:
            raise error
        return rows

    async def cancel(self) -> None:
        """Stop the statement in progress. Until the server has acted on that, nobody else may get it."""
        self.cancels += 1
        delivered = False
        try:
            async with asyncio.timeout(_CANCEL_TIMEOUT):
                await self._cancel()
            delivered = True
        except (OSError, WireError):
            pass
        finally:
            self.cancels -= 1
            self.broken |= not delivered  # it may yet arrive
            if self.client is not None and not (self.expected or self.remaining or self.errand):
                self.client.answered(self)

    def _inspect(self, client: Client, kind: int, body: bytes) -> bytes | None:
        """What the client gets instead of this message, or None to pass it on."""
        expected = self.expected
        if kind == _STATUS:
            name, value = wire.parse_parameter_status(body)
            if self.shifted.setdefault(name, self.reported.get(name)) == value:
                del self.shifted[name]  # as at the end of a SET LOCAL
            self.reported[name], self.scope = value, object()
        elif kind == _COPY_IN:
            self._begin_copy()
        elif kind == _COMPLETE:
            self.prepared.note_tag(client, body)
        else:
            while expected and expected[0] is COPY_END:
                expected.popleft()
            if kind == ERROR:
                return self._fail(client, body)
            if expected and expected[0].kind == (COLUMNS if kind == NO_DATA else kind):
                reply = expected.popleft()
                if reply.arrived is not None:
                    reply.arrived(body)
                return b"" if reply.hidden else None
            if kind in (PARSED, CLOSED, PARAMETERS):
                self.broken = True
        return None

    def _fail(self, client: Client, body: bytes) -> bytes | None:
        """After an error in an extended message, the server skips everything up to the next Sync."""
        expected, sqlstate = self.expected, WireError.parse(body).sqlstate
        self.copying, self.unnamed = False, UNKNOWN_STATEMENT
        if b"\0VFATAL\0" in body:
            self.broken, self._error = True, WireError.parse(body)
        instead = None
        if sqlstate == "26000":
            instead = expected[0].instead or None if expected else None
            if instead is None:  # a function may have dropped them
                self.prepared.distrust()
        elif sqlstate == "25006" and self.reported.get(b"in_hot_standby") == b"on":
            self.broken = True  # after a failover, a new connection may reach the new primary
        if expected and expected[0] is AFTER_QUERY:
            return None
        skipped = []
        while expected and expected[0] is not AFTER_SYNC:
            skipped.append(expected.popleft())
        for reply in reversed(skipped):
            if reply.skipped is not None:
                reply.skipped()
        if not expected:
            client.skipping = self.unsynced = True
        return instead

    def _begin_copy(self) -> None:
        """The server ignores each Sync until the COPY ends, unless that fails before it has read one."""
        expected = self.expected
        kept = [expected.popleft()] if expected and expected[0] is AFTER_QUERY else []
        while expected and expected[0] is not COPY_END:
            reply = expected.popleft()
            if reply is AFTER_SYNC:
                self.copied = True
            else:
                kept.append(reply)
        if expected:
            expected.popleft()
        else:
            self.copying = True
        expected.extendleft(reversed(kept))
        self.unsynced |= not expected

    def _ready_out_of_turn(self, client: Client) -> None:
        expected = self.expected
        while expected and expected[0] is COPY_END:
            expected.popleft()
        if not expected:
            client.skipping = self.unsynced = False
        elif expected[0].kind == READY:
            expected.popleft()

    def _keep(self, data: bytes) -> None:
        """Read what comes during an errand, or while there is no client."""
        if self.remaining:  # its client left in the middle of a row, so it is being closed
            return
        buffer = bytearray(data)
        while (message := wire.take_message(buffer, 2**31)) is not None:
            kind, body = message[0][0], message[1]
            passed = kind in (_NOTIFICATION, _STATUS)
            if self.copied and self.errand is not None:
                passed = self.copied = kind != CLOSED
            elif kind == _STATUS:
                self.reported.update([wire.parse_parameter_status(body)])
            elif kind == _ROW and self.errand is not None:
                self._rows.append(wire.parse_data_row(body))
                self._kept += len(body)
            elif kind == ERROR:
                self._error = WireError.parse(body)
                if self.errand is None or b"\0VFATAL\0" in body:
                    self.broken = True
                    self.transport.abort()
            elif kind == READY and (done := self.errand) is not None:
                rows, error = self._rows, self._error
                self.status, self.errand, self._rows, self._error = body[0], None, [], None
                if self.client is not None and self.client.stalled_since:
                    self.transport.pause_reading()
                done(rows, error)
                if buffer:
                    self.data_received(bytes(buffer))
                return
            if passed and self._tells and self.client is not None:
                self.client.send(wire.message(*message))
        if buffer:
            self._partial, self._needed = buffer, _header(buffer)[1] + 1 if len(buffer) >= 5 else 5
        if self._kept + (self._needed if buffer else 0) > _MOST_KEPT:
            self._error = WireError("54000", "the session's settings are too large for the proxy to carry")
            self.broken = True
            self.transport.abort()

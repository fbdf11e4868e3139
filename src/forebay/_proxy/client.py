"""One logged-in client: it reads messages, and holds a server connection for as long as they need one."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from forebay._proxy import handover, wire
from forebay._proxy.replies import AFTER_QUERY
from forebay._proxy.requests import HANDLERS, NotYet, prepare_unaided, read_on
from forebay._proxy.server import IDLE, Server
from forebay._proxy.state import Audit, Rows, Settings
from forebay._proxy.statements import MOST_BYTES, Statements
from forebay._proxy.verdicts import Verdict, judge
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.group import Group
    from forebay._proxy.lending import Wait

_HELD_WHOLE = 1 << 20  # of a longer message, only this much is held before it is passed on
_BACKLOG = 1 << 16  # reading stops when this much waits for a server
_TLS_SLICE = 1 << 14  # OpenSSL keeps a buffer as large as the longest write, for as long as the client stays
_LAST_WORDS = 5.0  # how long a client has to read why it is disconnected
_DEPTH = 128  # replies that a server may owe before the next request is held, since none can be taken back
_TURN = 0.05  # how long a pipeline may keep a server from those who wait
_QUERY, _CALL, _PARSE, _SYNC, _CLOSE, _TERMINATE = b"QFPSCX"
_NEED_NO_SERVER = b"SHdcfC"
_STARTS = b"QFPBDEC"
_USUAL_STARTS = frozenset(b"QPB")
_CLOSE_COMPLETE = wire.message(b"3")
_header = wire.HEADER.unpack_from


class Client(asyncio.Protocol):
    __slots__ = (
        "relay", "group", "moving_to", "transport", "user", "key", "site", "server", "wait", "stamp",
        "startup", "settings", "scope", "statements", "unnamed", "unnamed_verdict", "pinned",
        "keeps_server", "single_statements", "greeted", "blocked", "skipping", "executed", "remaining",
        "farewell", "closed", "connected_at", "requested_at", "answered_at", "stalled_since", "transactions",
        "text_so_far", "yielding", "_asks_at", "_held", "_needed", "_dropping", "_refusal", "_reading",
        "_on_close",
    )  # fmt: skip

    def __init__(
        self,
        group: Group,
        transport: asyncio.Transport,
        user: str,
        key: bytes,
        startup: Settings,
        on_close: Callable[[], None],
    ) -> None:
        self.relay = group.relay
        self.group = group
        self.moving_to: Group | None = None
        self.transport = transport
        self.user = user
        self.key = key  # what a request to cancel must quote
        self.site = group.relay.lender.site(startup.application_name or user)
        self.server: Server | None = None
        self.wait: Wait | None = None
        self.stamp = -1
        # Its session:
        self.startup = self.settings = startup
        self.scope: object = startup.scope
        self.statements = Statements()
        self.unnamed: bytes | None = None
        self.unnamed_verdict: Verdict | None = None
        self.pinned = ""  # why it must keep its server connection
        self.keeps_server = group.destination.mode == "session"
        self.single_statements = group.destination.mode == "statement"
        # The conversation:
        self.greeted = False
        self.blocked = True  # its messages are held until `resume`
        self.skipping = False  # after an error, up to the next Sync
        self.executed = False  # it has sent a Bind since the last Sync
        self.yielding = False  # its requests go one by one, until one ends outside a transaction
        self.remaining = 0  # bytes of a message whose start has been dealt with
        self.text_so_far = b""  # the end of it, if it is a Query
        self.farewell: WireError | None = None  # ends it once it is outside a transaction
        self.closed = False
        self.connected_at = self.requested_at = self.answered_at = monotonic()
        self.stalled_since = 0.0  # set while it does not read what it is sent
        self.transactions = 0
        self._held: bytes | bytearray | None = None
        self._asks_at = 0.0
        self._needed = 0
        self._dropping = False
        self._refusal: WireError | None = None
        self._reading = True
        self._on_close = on_close

    @property
    def pid(self) -> int:
        return int.from_bytes(self.key[:4])

    @property
    def application_name(self) -> str:
        return self.settings.application_name

    @property
    def waiting_since(self) -> float:
        return self.wait.started if self.wait else 0.0

    # From the client

    def data_received(self, data: bytes) -> None:
        self.requested_at = now = monotonic()
        self.group.totals.received += len(data)
        held = self._held
        if held is None and not self.blocked:
            if (
                self.server is None
                and data[0] in _USUAL_STARTS
                and len(data) > 4
                and len(data) > _header(data)[1]
                and not (self.skipping or self.remaining or self.stalled_since or self._refusal)
            ):
                server = self.relay.lender.take(self, now)
                if server is None or not handover.attach(self, server):
                    self._held, self.blocked = data, True
                    if server is None and data[0] == _PARSE and prepare_unaided(self, data):
                        self._held, self.blocked = None, False
                    return
            self._feed(data, now)
        elif not self.closed:
            if not isinstance(held, bytearray):
                held = self._held = bytearray(held or b"")
            held += data
            if self.blocked:
                self.throttle()
            elif len(held) >= self._needed:
                self._held = None
                self._feed(bytes(held), now)

    def resume(self) -> None:
        """Go on with the messages that were held, if nothing is in their way any more."""
        server = self.server
        if self.closed or self.wait is not None or not self.greeted:
            return
        if server is not None and (server.errand or server.prepared.barrier or self._waits_for(server)):
            return
        held, self._held, self.blocked = self._held, None, False
        if held:
            self._feed(bytes(held), monotonic())
        if not self._reading:
            self.throttle()

    def _waits_for(self, server: Server) -> bool:
        """Whether a pipeline that was held had better stay so."""
        if server.unsynced or server.copying or self.remaining:
            return False
        if server.expected:
            return len(server.expected) > _DEPTH // 2
        return self.yielding and server.status == IDLE  # `answered` lets go of the server

    def _holds_back(self, kind: int, server: Server, now: float) -> bool:
        """Whether a request must wait for the replies to those before it."""
        if kind not in _STARTS or server.copying:
            return False
        if now >= self._asks_at and not (self.yielding or self.pinned or self.keeps_server):
            self._asks_at = now + _TURN
            self.yielding = self.relay.lender.is_overdue(server, now - _TURN) or bool(
                self.farewell or self.moving_to
            )
        return self.yielding or len(server.expected) >= _DEPTH

    def _feed(self, data: bytes, now: float) -> None:
        size, server, rules = len(data), self.server, self.relay.rules
        if (
            data[0] == _QUERY
            and server is not None
            and 5 < size <= rules.max_packet_size
            and _header(data)[1] == size - 1
            and not (server.expected or server.unsynced or self.remaining or rules.disable_pqexec)
            and not (self.skipping or server.link.running)
            and judge(data[5:-1]) is None
        ):  # the usual case: one harmless Query for a server at rest
            self.unnamed = server.unnamed = None
            server.expected.append(AFTER_QUERY)
            server.send(data)
            if server.status == IDLE:
                server.began_at = now
            link = server.link
            link.running, server.requested_at = 1, now
            link.clocked -= now
            return
        start = at = 0  # data[start:at] goes to the server as it is
        pieces: list[bytes] = []
        self._needed = 5
        try:
            if self.remaining:
                at = self.remaining
                start = at if self._dropping else 0
                if self.text_so_far and server is not None:
                    read_on(self, server, data[:at])
            while at + 5 <= size:
                kind, length = _header(data, at)
                end = at + length + 1
                handler = HANDLERS.get(kind)
                if handler is None or not 4 <= length <= rules.max_packet_size:
                    self._end(kind, length, b"".join((*pieces, data[start:at])))
                    return
                if end > size and not self._may_stream(kind, length, size - at):
                    break
                if kind == _QUERY and rules.disable_pqexec:
                    raise wire.violation("the simple query protocol is not allowed (disable_pqexec)")
                if server is None or self.skipping:
                    if self.skipping and kind != _SYNC:
                        pieces.append(data[start:at])
                        start = at = end
                        self._dropping = True
                        continue
                    if server is None:
                        if self.stalled_since:
                            raise NotYet
                        if kind in _NEED_NO_SERVER or self._refusal:
                            self._answer(kind, data, at, end)
                            start = at = end
                            continue
                        server = self.relay.lender.take(self, now)
                        if server is None or not handover.attach(self, server):
                            raise NotYet
                elif not server.unsynced and server.expected and self._holds_back(kind, server, now):
                    raise NotYet
                instead = handler(self, server, data[at:end])
                if instead is not None:
                    pieces += data[start:at], instead
                    start = end
                at, self._dropping = end, False
        except NotYet as pause:
            pieces += data[start:at], pause.first
            start, self.blocked = at, True
        except (WireError, ValueError, IndexError) as error:
            self.disconnect(
                error if isinstance(error, WireError) else wire.violation("invalid message format")
            )
            return
        if at < size:
            self._held, self.remaining = bytearray(data[at:]), 0
        else:
            self.remaining = at - size
        if server is not None:
            if pieces or start or at < size:
                data = b"".join((*pieces, data[start:at]))
            if data:
                server.send(data)
                link = server.link
                if not link.running and (server.expected or server.unsynced):
                    if server.status == IDLE and not server.midway:
                        server.began_at = now
                    link.running, server.requested_at = 1, now
                    link.clocked -= now
            if not (server.expected or server.unsynced or server.errand or server.remaining):
                self.answered(server)

    def _may_stream(self, kind: int, length: int, present: int) -> bool:
        if kind == _PARSE and length > MOST_BYTES:
            raise WireError("54000", f"a statement to be prepared may take {MOST_BYTES >> 20} MiB")
        self._needed = length + 1 if kind == _PARSE else min(length + 1, _HELD_WHOLE)
        return present >= self._needed

    def _end(self, kind: int, length: int, unsent: bytes) -> None:
        if self.server is not None:
            self.server.send(unsent)
        if kind == _TERMINATE:
            self.disconnect(None)
        elif kind not in HANDLERS:
            self.disconnect(wire.violation(f"invalid frontend message type {kind}"))
        else:
            limit = self.relay.rules.max_packet_size
            self.disconnect(wire.violation(f"invalid message length {length}; max_packet_size is {limit}"))

    def _answer(self, kind: int, data: bytes, at: int, end: int) -> None:
        """Deal with a message that needs no server, or cannot have one."""
        refusal, self._refusal, self._dropping = self._refusal, None, True
        if refusal is not None:
            if _has_second_request(data, at):  # which would run without the first: a BEGIN, perhaps
                raise refusal
            self.skipping = kind not in (_QUERY, _CALL)
            self.send(refusal.response("ERROR") + (b"" if self.skipping else wire.READY))
        elif kind == _SYNC:
            self.skipping = False
            self.send(wire.READY)
        elif kind == _CLOSE:
            if data[at + 5 : at + 6] == b"S":
                self.statements.put(name := data[at + 6 : end - 1], None)
                self.unnamed = self.unnamed if name else None
            self.send(_CLOSE_COMPLETE)

    # From the pool and the server

    def granted(self, server: Server, now: float) -> None:
        if not handover.attach(self, server):
            return
        held = self._held
        if type(held) is bytes and self.greeted and self._reading:
            self._held, self.blocked = None, False
            self._feed(held, now)
        else:
            self.prepared([], None)

    def prepared(self, rows: Rows, error: WireError | None) -> None:
        """An errand on its server has ended."""
        server = self.server
        if error is not None or server is None:
            self.disconnect(error)
            return
        if not self.greeted:
            handover.greet(self, self.group.remember_greeting(self.startup, server))
        self.resume()
        if self.server is server and not server.busy:
            self.answered(server)

    def refused(self, error: WireError) -> None:
        """It gets no server for its next request."""
        if self.greeted:
            self._refusal = error
            self.resume()
        else:
            self.disconnect(error)

    def suspect(self, server: Server) -> Audit:
        server.dirty = True
        if server.audit is None or not server.audit.of_session:
            server.audit = Audit()
        return server.audit

    def answered(self, server: Server) -> None:
        """The server owes no reply that the proxy counts. Let go of it, if nothing more ties the two."""
        link = server.link
        self.answered_at = link.quiet_since = now = monotonic()
        server.midway = server.unsynced
        if server.unsynced and self.executed:  # no count says when an Execute has been answered
            return
        if link.running:
            link.running = 0
            link.clocked += now
            totals = self.group.totals
            totals.query_time += now - server.requested_at
            if server.status == IDLE and not server.unsynced:
                totals.transaction_time += now - server.began_at
        if server.unsynced:
            return
        if (
            server.status != IDLE
            or server.cancels
            or server.errand
            or (self.remaining and not self._dropping)
        ):
            return
        if server.prepared.dropping:
            server.prepared.end_drops()
        if (
            server.audit
            or server.shifted
            or server.copied
            or self.keeps_server
            or self.pinned
            or self.farewell
        ):
            handover.settle(self, server, now)
        elif self.stalled_since or server.congested or self.moving_to or self.yielding:
            handover.detach(self, server, now)
        else:
            self.server = server.client = None
            self.relay.lender.give_back(server, now)

    def refuse_transaction(self) -> None:
        self.disconnect(wire.violation("transaction blocks are not allowed in statement pooling mode"))

    # Flow and the end

    def send(self, data: bytes) -> None:
        try:
            if len(data) <= _TLS_SLICE or not self.transport.get_extra_info("sslcontext"):
                self.transport.write(data)
                return
            for start in range(0, len(data), _TLS_SLICE):
                self.transport.write(data[start : start + _TLS_SLICE])
        except RuntimeError:  # uvloop has closed the socket, and is about to say so
            pass

    def pause_writing(self) -> None:
        self.stalled_since = monotonic()
        if self.server is not None and self.server.errand is None:
            self.server.transport.pause_reading()

    def resume_writing(self) -> None:
        self.stalled_since = 0.0
        if self.server is not None:
            self.server.transport.resume_reading()
        if self.blocked:  # not at once: a write inside `_feed` may be what called this
            self.relay.loop.call_soon(self.resume)

    def throttle(self) -> None:
        full = self.blocked and self._held is not None and len(self._held) > _BACKLOG
        reading = not (full or (self.server is not None and self.server.congested))
        if reading != self._reading and not self.closed:
            self._reading = reading
            (self.transport.resume_reading if reading else self.transport.pause_reading)()

    def disconnect(self, error: WireError | None) -> None:
        if self.closed:
            return
        if error is not None:
            self.relay.note_disconnect(self, error)
            if self.server is None or not self.server.remaining:
                self.send(error.response())
        self._leave()
        self.transport.close()
        if self.transport.get_write_buffer_size() or self.transport.get_extra_info("sslcontext"):
            self.relay.loop.call_later(_LAST_WORDS, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave()
        self._on_close()

    def _leave(self) -> None:
        if self.closed:
            return
        self.closed = self.blocked = True
        self._held = None
        self.relay.forget(self)
        if self.server is not None:
            handover.abandon(self, self.server, cut_short=bool(self.remaining))


def _has_second_request(data: bytes, at: int) -> bool:
    while at + 5 <= len(data):
        kind, length = _header(data, at)
        at += length + 1
        if kind in (_QUERY, _CALL, _SYNC):
            return bool(at < len(data))
    return False

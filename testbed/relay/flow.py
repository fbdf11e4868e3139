"""One client's connection through the relay. Everything here runs on the relay's loop."""

import asyncio
import contextlib
import socket
import struct
from collections import deque

from testbed.server import HOST

# Queued like data, so that they are delayed and held like data.
_EOF = object()
_RESET = object()


class Flow:
    def __init__(self, relay):
        self.relay = relay
        self.loop = asyncio.get_running_loop()
        self.client = _ClientEnd(self)
        self.server = _End(self)
        self.client.peer, self.server.peer = self.server, self.client
        self.is_over = False
        self._dialling = None

    def begin(self):
        self.relay.flows.add(self)
        self.relay.total += 1
        self.relay.peak = max(self.relay.peak, self.relay.open)
        self.advance()

    def advance(self):
        if self._dialling is None and self.relay.holding not in ("all", "new"):
            self._dialling = self.loop.create_task(self._dial(self.relay.target))
        self.client.deliver()
        self.server.deliver()

    def is_held(self, towards):
        return self.relay.holding == "all" or (self.relay.holding == "replies" and towards is self.client)

    def client_finished(self):
        # A connect that was given up while it was held never reaches the server.
        if self._dialling is None:
            self.abandon()
            self.client.transport.close()

    def abandon(self):
        self.is_over = True
        self.relay.flows.discard(self)
        if self._dialling is not None:
            self._dialling.cancel()

    def cut(self):
        self.abandon()
        self.client.reset()
        self.server.reset()

    async def _dial(self, port):
        # A server accepts after one and a half round trips.
        await asyncio.sleep(1.5 * self.relay.latency)
        try:
            await self.loop.create_connection(lambda: self.server, HOST, port)
        except OSError:
            self.client.enqueue(_RESET)


class _End(asyncio.Protocol):
    """One socket, and the queue of what is on its way to it."""

    def __init__(self, flow):
        self.flow = flow
        self.peer = None
        self.transport = None
        self.was_sent_eof = False
        self._queue = deque()
        self._timer = None

    def connection_made(self, transport):
        self.transport = transport
        self.deliver()

    def data_received(self, data):
        self.peer.enqueue(data)

    def eof_received(self):
        self.peer.enqueue(_EOF)
        return True

    def connection_lost(self, error):
        self.peer.enqueue(_RESET)

    def pause_writing(self):
        self.peer.transport.pause_reading()

    def resume_writing(self):
        self.peer.transport.resume_reading()

    def enqueue(self, item):
        if not self.flow.is_over:
            self._queue.append((self.flow.loop.time() + self.flow.relay.latency / 2, item))
            self.deliver()

    def deliver(self):
        flow = self.flow
        while self._queue and self.transport and not (self._timer or flow.is_over or flow.is_held(self)):
            due, item = self._queue[0]
            if due > flow.loop.time():
                self._timer = flow.loop.call_at(due, self._wake)
                return
            self._queue.popleft()
            if item is _RESET:
                flow.cut()
            elif item is _EOF:
                self._send_eof()
            elif not self.transport.is_closing():
                self.transport.write(item)

    def reset(self):
        if self.transport is not None:
            with contextlib.suppress(OSError):
                no_linger = struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, no_linger
                )
            self.transport.abort()

    def _wake(self):
        self._timer = None
        self.deliver()

    def _send_eof(self):
        self.was_sent_eof = True
        if self.peer.was_sent_eof:
            # The count falls first, so a client that waits for EOF never sees its old flow still counted.
            self.flow.abandon()
            self.transport.close()
            self.peer.transport.close()
        else:
            try:
                self.transport.write_eof()
            except OSError:
                self.transport.abort()


class _ClientEnd(_End):
    def connection_made(self, transport):
        super().connection_made(transport)
        self.flow.begin()

    def data_received(self, data):
        if self.flow.relay.record:
            self.flow.relay.sent += data
        super().data_received(data)

    def eof_received(self):
        self.flow.client_finished()
        return super().eof_received()

    def connection_lost(self, error):
        self.flow.client_finished()
        super().connection_lost(error)

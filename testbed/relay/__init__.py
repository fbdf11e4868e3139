"""A loopback TCP relay that stands in for a slow or broken network."""

import asyncio
import select
import selectors
import threading

from testbed.relay.flow import Flow
from testbed.server import HOST, free_port


class Relay:
    """Listens on `.port` and forwards to `port`, from its own thread. A call takes effect before it returns.

    latency  seconds added to each round trip, the TCP handshake's too; may be changed at any time
    open     flows that one end or both have yet to close
    peak     the most that were open at once; may be reset
    total    flows ever accepted
    sent     every byte that clients sent, unless `record` is off; may be cleared
    """

    def __init__(self, port, latency=0.0, record=True):
        self.port = free_port()
        self.target = port
        self.latency = latency
        self.record = record
        self.peak = self.total = 0
        self.sent = bytearray()
        self.holding = None
        self.flows = set()
        self._forgotten = set()
        self._listener = None
        self._loop = None

    @property
    def open(self):
        return len(self.flows)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        self._loop = asyncio.SelectorEventLoop(_PreciseSelector())
        self._thread = threading.Thread(target=self._loop.run_forever, name="testbed-relay", daemon=True)
        self._thread.start()
        self.accept()
        return self

    def stop(self):
        if self._loop is None:
            return
        self.refuse()
        self.forget()
        self._call(self._cut_forgotten())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._loop = None

    def hold(self, what="all"):
        """Deliver nothing until `resume()`, not even a close: of "all" flows, "replies", or "new" flows."""
        if what not in ("all", "replies", "new"):
            raise ValueError(f"can hold 'all', 'replies' or 'new', not {what!r}")
        self._call(self._set_holding(what))

    def resume(self):
        """Deliver what was held, in order."""
        self._call(self._set_holding(None))

    def refuse(self):
        """Stop listening, so that connects are refused. Existing flows go on."""
        self._call(self._stop_listening())

    def accept(self):
        self._call(self._listen())

    def forget(self, silently=False):
        """Reset both ends of every flow; or, `silently`, tell neither end and discard what they send."""
        self._call(self._forget(silently))

    def retarget(self, port):
        """Send new flows to another port."""
        self.target = port

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self):
        if self._listener is None:
            self._listener = await self._loop.create_server(
                lambda: Flow(self).client, HOST, self.port, backlog=1024
            )

    async def _stop_listening(self):
        if self._listener is not None:
            self._loop.remove_reader(self._listener.sockets[0])
            await _settle()
            self._listener.close()
            self._listener = None

    async def _set_holding(self, what):
        await _settle()
        self.holding = what
        for flow in list(self.flows):
            flow.advance()

    async def _forget(self, silently):
        await _settle()
        for flow in list(self.flows):
            if silently:
                flow.abandon()
                self._forgotten.add(flow)
            else:
                flow.cut()
        await _settle()

    async def _cut_forgotten(self):
        while self._forgotten:
            self._forgotten.pop().cut()
        await _settle()


async def _settle():
    """asyncio takes a few turns of the loop to finish accepting or closing a socket."""
    for _ in range(5):
        await asyncio.sleep(0)


class _PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to whole milliseconds, which would turn 5 ms of latency into 6."""

    def select(self, timeout=None):
        if timeout:
            select.select([self], [], [], timeout)
            timeout = 0
        return super().select(timeout)

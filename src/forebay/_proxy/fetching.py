"""A query of the proxy's own, on a server connection borrowed within the budget like any other."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from forebay._proxy import handover, state, wire
from forebay._proxy.server import IDLE, Server
from forebay._proxy.state import Rows
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.group import Group
    from forebay._proxy.lending import Wait

_UTF8 = state.settings_of({b"client_encoding": b"UTF8"})


class Fetch:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.site = group.relay.lender.site("auth_query")
        self.wait: Wait | None = None
        self._server: Server | None = None
        self._refusal: WireError | None = None
        self._answered = asyncio.Event()

    def granted(self, server: Server, now: float) -> None:
        self._server = server
        self._answered.set()

    def refused(self, error: WireError) -> None:
        self._refusal = error
        self._answered.set()

    async def run(self, request: bytes, timeout: float) -> Rows:
        lender = self.group.relay.lender
        self._server = lender.take(self, monotonic())
        try:
            async with asyncio.timeout(timeout or None):
                if self._server is None:
                    await self._answered.wait()
                if self._server is None:
                    raise self._refusal or WireError("08006", "no server connection came")
                await self._prepare(self._server)
                return await self._server.ask(request)
        except TimeoutError:
            raise WireError("57014", "the server did not answer the proxy's query in time") from None
        finally:
            if self.wait is not None:
                lender.withdraw(self.wait)
            if (server := self._server) is not None:
                server.broken |= server.busy or server.status != IDLE
                lender.give_back(server, monotonic())

    async def _prepare(self, server: Server) -> None:
        """No client's search_path or role may bear on the query."""
        server.stamp = 0
        if server.dirty or server.settings is not _UTF8:
            try:
                await server.ask(wire.query(handover.preparation(server, _UTF8)))
            except BaseException:
                server.broken = True
                raise

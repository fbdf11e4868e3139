"""A server connection as the pool's engine sees it: something to open, vet with and close."""

from __future__ import annotations

import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

from forebay._core import Failure
from forebay._drivers.link import Fault, Io
from forebay._drivers.postgres import failure_in
from forebay._drivers.sockets import SocketLink
from forebay._errors import ConfigError
from forebay._proxy import wire
from forebay._proxy.records import Session
from forebay._proxy.server import IDLE, Server
from forebay._proxy.wire import WireError
from forebay._tenancy.urls import Address

if TYPE_CHECKING:
    from forebay._proxy.group import Group

_FIND_DATABASE = b"SELECT FROM pg_catalog.pg_database WHERE datname OPERATOR(pg_catalog.=) $1"


class WireLink(SocketLink):
    def __init__(self, io: Io, group: Group, session: Session) -> None:
        super().__init__(io, session.transport.get_extra_info("socket").fileno())
        self._session = session
        self.server = Server(group, session)
        self.server.link = self
        session.transport.set_protocol(self.server)
        group.note_opened(self.server)

    @classmethod
    async def open(
        cls,
        io: Io,
        address: Address,
        password: str | None,
        options: Mapping[str, Any],
        deadline: float,
        *,
        create: bool,
    ) -> Self:
        group, session = await options["connect"](address)
        try:
            if session.transport.is_closing():
                raise ConnectionResetError("the server closed the connection")
            return cls(io, group, session)
        except BaseException:
            session.transport.abort()
            raise

    async def greet(self, deadline: float) -> None:
        if sql := self.server.group.connect_query:
            await self.server.ask(wire.query(sql))

    @classmethod
    def failure_of(cls, error: Exception) -> Failure:
        if not isinstance(error, WireError):
            down = isinstance(error, OSError | EOFError) and not isinstance(error, ssl.SSLError)
            return Failure.SERVER_DOWN if down else Failure.REFUSED
        if error.sqlstate == "53300":
            return failure_in(str(error)) or Failure.SERVER_FULL
        if error.sqlstate.startswith(("57P", "08006")):
            return Failure.SERVER_DOWN
        return Failure.UNKNOWN if error.sqlstate == "3D000" else Failure.REFUSED

    async def finds(self, address: Address, deadline: float) -> bool:
        name = address.database or ""
        if not name.isascii():  # its bytes would be read in the last client's encoding
            return True
        self.server.stamp = 0
        request = wire.extended_query(_FIND_DATABASE, [name.encode()])
        return bool(await self.io.within(self.server.ask(request), deadline))

    async def close(self) -> None:
        server = self.server
        server.broken = True
        server.group.servers.pop(server, None)
        self.running = 0
        if server.busy and not server.lost:
            self.fault = Fault.INTERRUPTED
            server.transport.pause_reading()
        if server.client is not None:
            server.client.disconnect(
                WireError("57P01", "terminating connection because the pool took it back")
            )
        await super().close()

    def hang_up(self) -> None:
        server = self.server
        if self.fault is None and not server.lost and not server.congested:
            server.send(wire.TERMINATE)
            server.transport.close()
        else:
            server.transport.abort()

    async def cancel(self, deadline: float) -> None:
        await self._session.cancel()

    def at_rest(self) -> bool:
        return not (self.server.busy or self.in_transaction())

    def in_transaction(self) -> bool:
        return self.server.status != IDLE

    def _not_a_driver(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError("the proxy's connections serve only its clients")

    bind = lend = take_back = begin = commit = rollback = run = _not_a_driver

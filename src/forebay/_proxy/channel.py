"""A connection that is read by awaiting, for logins and the console. The data path takes it over after."""

import asyncio
import ssl
from collections.abc import Callable
from typing import TypeVar, cast

from forebay._proxy import wire

T = TypeVar("T")

_LONGEST_PACKET = 10_000  # as in PostgreSQL
_LONGEST_MESSAGE = 65_535


class Channel(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.buffer = bytearray()
        self.lost = False
        self._writable = True
        self._waiter: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        if len(self.buffer) > _LONGEST_MESSAGE:
            self.transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self._wake()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._wake()

    @property
    def tls(self) -> ssl.SSLObject | None:
        session: ssl.SSLObject | None = self.transport.get_extra_info("ssl_object")
        return session

    @property
    def is_open(self) -> bool:
        return hasattr(self, "transport") and not (self.lost or self.transport.is_closing())

    def send(self, data: bytes) -> None:
        if self.is_open:
            self.transport.write(data)

    async def drain(self) -> None:
        await self._until(lambda: self._writable or None)

    async def packet(self) -> tuple[int, bytes]:
        return await self._until(lambda: wire.take_packet(self.buffer, _LONGEST_PACKET))

    async def message(self) -> tuple[bytes, bytes]:
        return await self._until(lambda: wire.take_message(self.buffer, _LONGEST_MESSAGE))

    async def byte(self) -> int:
        return await self._until(lambda: self.buffer.pop(0) if self.buffer else None)

    async def hung_up(self) -> None:
        await self._until(lambda: self.lost or None)

    def refuse_early_data(self) -> None:
        """Bytes that came before the handshake could be anyone's, yet would pass for encrypted ones."""
        if self.buffer:
            raise wire.violation("received unencrypted data after the request for encryption")

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        self.refuse_early_data()
        transport = await asyncio.get_running_loop().start_tls(
            self.transport, self, context, server_side=server_name is None, server_hostname=server_name
        )
        if transport is None:
            raise ConnectionResetError("the connection was closed during the TLS handshake")
        self.transport = transport

    async def _until(self, take: Callable[[], T | None]) -> T:
        while (taken := take()) is None:
            if self.lost:
                raise ConnectionResetError("the connection was closed")
            if len(self.buffer) <= _LONGEST_MESSAGE and self.is_open:
                self.transport.resume_reading()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return taken

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

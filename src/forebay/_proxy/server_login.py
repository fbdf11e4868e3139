"""The proxy's connections to PostgreSQL, from the connect to the first ReadyForQuery."""

import asyncio
import ssl
from functools import partial

from scramp import ScramException

from forebay._proxy import scram, sockets, tls, wire
from forebay._proxy.channel import Channel
from forebay._proxy.config import ProxyConfig
from forebay._proxy.passwords import Password
from forebay._proxy.records import Destination, Session
from forebay._proxy.wire import WireError

_NO_RULE_ALLOWS = "28000"


class Dialer:
    def __init__(self, config: ProxyConfig) -> None:
        self.config = config
        self._context = tls.connecting(config.server_tls)

    async def dial(self, destination: Destination) -> Session:
        """As in libpq, `allow` and `prefer` try the other way once if the server's rules refuse the first."""
        mode = "disable" if sockets.is_unix(destination.host) else self.config.server_tls.sslmode
        asks_for_tls = mode not in ("disable", "allow")
        channel = await self._open(destination.host, destination.port, asks_for_tls)
        may_retry = mode == "allow" or (mode == "prefer" and channel.tls is not None)
        try:
            return await self._log_in(channel, destination)
        except WireError as refusal:
            if not may_retry or refusal.sqlstate != _NO_RULE_ALLOWS:
                raise
        channel = await self._open(destination.host, destination.port, not asks_for_tls)
        return await self._log_in(channel, destination)

    async def _open(self, host: str, port: int, asks_for_tls: bool, name: str | None = None) -> Channel:
        loop = asyncio.get_running_loop()
        if sockets.is_unix(host):
            return (await loop.create_unix_connection(Channel, sockets.unix_path(host, port)))[1]
        transport, channel = await loop.create_connection(Channel, host, port)
        try:
            sockets.keep_alive(transport.get_extra_info("socket"), self.config)
            if asks_for_tls:
                await self._encrypt(channel, name or host)
        except BaseException:
            transport.abort()
            raise
        return channel

    async def _encrypt(self, channel: Channel, name: str) -> None:
        channel.send(wire.packet(wire.SSL_REQUEST))
        answer = await channel.byte()
        if answer == ord("S"):
            try:
                await channel.start_tls(self._context, name)
            except ssl.SSLCertVerificationError as error:
                raise _CannotLogIn("the server's certificate was refused by server_tls_sslmode") from error
        elif answer != ord("N"):  # an error's text is not shown: nothing vouches for its sender
            raise WireError("08006", "the server did not answer the request for TLS")
        elif self.config.server_tls.is_required:
            raise _CannotLogIn("the server does not offer TLS, which server_tls_sslmode requires")

    async def _log_in(self, channel: Channel, destination: Destination) -> Session:
        try:
            names = {b"user": destination.user.encode(), b"database": destination.dbname.encode()}
            channel.send(wire.startup(names))
            await self._authenticate(channel, destination)
            parameters, key = {}, bytes(8)
            while (message := await _next(channel))[0] != b"Z":
                if message[0] == b"S":
                    name, value = wire.parse_parameter_status(message[1])
                    parameters[name] = value
                elif message[0] == b"K":
                    key = message[1]
            if channel.lost or channel.buffer:
                raise WireError("08006", "the server ended the connection as it began")
        except BaseException:
            channel.transport.abort()
            raise
        # A name may lead to several servers, and only this one knows the key.
        peer = channel.transport.get_extra_info("peername")
        host = peer[0] if isinstance(peer, tuple) else destination.host
        cancel = partial(self._cancel, host, destination, channel.tls is not None, key)
        return Session(channel.transport, parameters, int.from_bytes(key[:4]), cancel)

    async def _cancel(self, host: str, destination: Destination, encrypted: bool, key: bytes) -> None:
        channel = await self._open(host, destination.port, encrypted, destination.host)
        try:
            channel.send(wire.packet(wire.CANCEL_REQUEST, key))
            await channel.hung_up()
        finally:
            channel.transport.abort()

    async def _authenticate(self, channel: Channel, destination: Destination) -> None:
        code, data = await _request(channel)
        password = destination.credentials
        if code != wire.AUTH_SASL and self.config.server_channel_binding == "require":
            raise _CannotLogIn(_UNBOUND)
        if code == wire.AUTH_OK:
            return
        if code not in (wire.AUTH_CLEARTEXT, wire.AUTH_MD5, wire.AUTH_SASL):
            raise _CannotLogIn("the server asks for a way of logging in other than a password or SCRAM")
        if not isinstance(password, Password) or not password.stored:
            raise _CannotLogIn("the server asks for a password, and the proxy has none for this user")
        if code == wire.AUTH_SASL:
            try:
                await self._exchange(channel, data.decode(errors="replace").split("\0"), password)
            except ScramException as error:
                raise _CannotLogIn(f"the SCRAM exchange with the server failed: {error}") from None
        elif code == wire.AUTH_MD5 and (response := password.md5_response(destination.user, data)):
            channel.send(wire.message(b"p", response + b"\0"))
        elif code == wire.AUTH_CLEARTEXT and password.is_text:
            channel.send(wire.message(b"p", password.stored.encode() + b"\0"))
        else:
            raise _CannotLogIn(_UNFIT)
        await _expect(channel, wire.AUTH_OK)

    async def _exchange(self, channel: Channel, offered: list[str], password: Password) -> None:
        binding, session = self.config.server_channel_binding, channel.tls
        certificate = session.getpeercert(binary_form=True) if session and binding != "disable" else None
        answer = scram.Answer(offered, certificate and tls.end_point(certificate))
        if binding == "require" and answer.mechanism != scram.BOUND_MECHANISM:
            raise _CannotLogIn(_UNBOUND)
        first = answer.client_first.encode()
        channel.send(
            wire.message(b"p", answer.mechanism.encode() + b"\0" + wire.INT32.pack(len(first)) + first)
        )
        keys = await password.keys(*answer.read_challenge(await _expect(channel, wire.AUTH_SASL_CONTINUE)))
        if keys is None or keys.client is None:
            raise _CannotLogIn(_UNFIT)
        channel.send(wire.message(b"p", answer.prove(keys).encode()))
        answer.verify(await _expect(channel, wire.AUTH_SASL_FINAL))


class _CannotLogIn(WireError):
    def __init__(self, reason: str) -> None:
        super().__init__("08004", f"the proxy cannot log in to the server: {reason}")


_UNBOUND = "channel binding is required, and the server does not offer it"
_UNFIT = (
    "the hash that it holds does not fit the server's; give it the password's text, "
    "or the very verifier that the server has, which works once a client has logged in with it"
)


async def _next(channel: Channel) -> tuple[bytes, bytes]:
    while (message := await channel.message())[0] == b"N":
        pass
    if message[0] == b"E":
        raise WireError.parse(message[1])
    return message


async def _request(channel: Channel) -> tuple[int, bytes]:
    kind, body = await _next(channel)
    if kind != b"R" or len(body) < 4:
        raise wire.violation("the server did not answer as PostgreSQL does")
    return int.from_bytes(body[:4]), body[4:]


async def _expect(channel: Channel, expected: int) -> str:
    """So a server that does not know the password cannot skip its own proof."""
    code, data = await _request(channel)
    if code != expected:
        raise _CannotLogIn("the server left out a step of the exchange")
    return data.decode(errors="replace")

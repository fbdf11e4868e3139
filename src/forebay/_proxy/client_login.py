"""One client, from its first byte until the data path or the console takes it."""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
from contextlib import suppress
from typing import TYPE_CHECKING

from forebay._proxy import sockets, tls, wire
from forebay._proxy.accounts import Accounts
from forebay._proxy.channel import Channel
from forebay._proxy.config import CONSOLE, Database, first_given
from forebay._proxy.hba import BY_PASSWORD
from forebay._proxy.passwords import Password
from forebay._proxy.proofs import Proof
from forebay._proxy.wire import WireError

if TYPE_CHECKING:
    from forebay._proxy.service import Service

_REFUSAL_DELAY = 0.1  # the same whatever work the refusal took
_PARTING_TIME = 1.0
_TLS_HANDSHAKE = b"\x16"
_OUTAGES = ("08", "53", "57")  # SQLSTATE classes: connection, resources, operator intervention
_NOT_FOR_THE_SESSION = (b"user", b"database", b"replication")


class Login:
    user = database = ""
    is_owner = False  # of the process, on its Unix socket

    def __init__(self, service: Service, sock: socket.socket, address: object) -> None:
        self._service = service
        self._socket = sock
        self.channel = Channel()
        self._accepting = service.accepting
        self.host, self.port = sockets.host_and_port(address)
        self._is_local = sock.family == socket.AF_UNIX
        self.parameters: dict[bytes, bytes] = {}

    def __str__(self) -> str:
        return f"user {self.user[:100]!r} of database {self.database[:100]!r} from {self.host}:{self.port}"

    async def run(self) -> None:
        admitted = False
        try:
            admitted = await self._attempt()
            if not admitted and self.channel.is_open:
                self.channel.transport.close()  # over TLS, libpq takes an abrupt end for an error
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.channel.hung_up(), _PARTING_TIME)
        finally:
            if not hasattr(self.channel, "transport"):
                self._socket.close()
            elif not admitted:
                self.channel.transport.abort()

    async def _attempt(self) -> bool:
        try:
            async with asyncio.timeout(self._service.config.client_login_timeout or None):
                await self._open()
                if await self._read_startup():
                    self._admit(await self._authenticate())
                    return True
        except TimeoutError:
            self._refuse(WireError("57014", "the login took longer than client_login_timeout"))
        except WireError as refusal:
            self._refuse(refusal)
        except ssl.SSLError as error:
            self._log("the TLS handshake failed: %s", error.reason)
        except OSError:
            pass  # health checks hang up, and so does psql before it asks for the password
        return False

    async def _open(self) -> None:
        sockets.keep_alive(self._socket, self._service.config)
        loop, context = asyncio.get_running_loop(), None
        if self._accepting and not self._is_local and await _first_byte(self._socket) == _TLS_HANDSHAKE:
            context = self._accepting.context
        await loop.connect_accepted_socket(lambda: self.channel, self._socket, ssl=context)
        if self.channel.tls and self.channel.tls.selected_alpn_protocol() != tls.ALPN:
            raise wire.violation("a connection that starts with TLS must name the protocol by ALPN")

    async def _read_startup(self) -> bool:
        """False if the connection was a cancel request, which has then been served."""
        channel = self.channel
        may_ask = set() if channel.tls else {wire.SSL_REQUEST, wire.GSS_REQUEST}
        while (packet := await channel.packet())[0] in may_ask:
            may_ask.remove(packet[0])
            channel.refuse_early_data()
            if packet[0] == wire.SSL_REQUEST and self._accepting and not self._is_local:
                may_ask.clear()
                channel.send(b"S")
                await channel.start_tls(self._accepting.context)
            else:
                channel.send(b"N")
        version, body = packet
        if version == wire.CANCEL_REQUEST:
            await self._service.relay.cancel(body)
            return False
        if version >> 16 != 3:
            raise WireError("0A000", f"unsupported frontend protocol {version >> 16}.{version & 0xFFFF}")
        self.parameters = wire.parse_startup(body)
        extensions = [name + b"\0" for name in self.parameters if name.startswith(b"_pq_.")]
        if extensions or version != wire.PROTOCOL:
            counted = wire.INT32.pack(len(extensions)) + b"".join(extensions)
            channel.send(wire.message(b"v", wire.INT32.pack(wire.PROTOCOL) + counted))
        try:
            self.user = self.parameters.get(b"user", b"").decode()
            self.database = self.parameters.get(b"database", b"").decode() or self.user
        except UnicodeError:
            raise WireError("22021", "the names of the user and the database must be UTF-8") from None
        self._check_startup()
        return True

    def _check_startup(self) -> None:
        if not self.user:
            raise WireError("28000", "no PostgreSQL user name specified in startup packet")
        if not (self._is_local or tls.suffices(self._service.config.client_tls, self.channel.tls)):
            raise WireError("28000", "SSL required")
        if self.parameters.get(b"replication", b"0").lower() not in (b"0", b"off", b"false", b"no"):
            raise WireError("0A000", "the proxy carries no replication; connect to the server itself")
        if self.database != CONSOLE:
            self._service.census.check_room()

    async def _authenticate(self) -> Password | None:
        service = self._service
        accounts, config = service.accounts, service.config
        proof = Proof(self.channel, accounts, self.user, self._accepting and self._accepting.binding)
        self.is_owner = self.user == self.database == CONSOLE and proof.is_own_unix_user()
        if self.is_owner or config.auth_type == "any":
            return None
        host = None if self._is_local else self.host
        method, feigned = config.login_methods(host, bool(self.channel.tls), self.database, self.user)
        password, cause, cover = None, "no such user", accounts.disguise.cover()
        needs_lookup = method != "reject" and self.user not in accounts.listed
        failure: WireError | None = None
        if method == "reject":
            method, cause = feigned, "auth_hba_file does not allow it"
        elif needs_lookup:
            password, failure = await self._look_up(accounts)
            cause = f"auth_query failed: {str(failure)!r}" if failure else cause
        else:
            password = accounts.listed[self.user]
        if cover is not None:
            await cover
        if await proof.given(method, password):
            if service.accounts is accounts or self._outlasts_reload(accounts):
                return password
            cause = "a reload changed the account meanwhile"
        elif password is not None:
            cause = _why_not(method, password)
        self._log("%s", cause)
        if not needs_lookup:  # in an outage, the names that need none must get the same answer as the rest
            _, failure = await self._look_up(accounts)
        await asyncio.sleep(proof.answered_at + _REFUSAL_DELAY - asyncio.get_running_loop().time())
        if failure and failure.sqlstate.startswith(_OUTAGES):
            raise _Logged("57P03", "the login cannot be checked now, because the server is unavailable")
        if method in BY_PASSWORD:
            raise _Logged("28P01", f'password authentication failed for user "{self.user}"')
        raise _Logged("28000", f'authentication failed for user "{self.user}"')

    async def _look_up(self, accounts: Accounts) -> tuple[Password | None, WireError | None]:
        try:
            return await accounts.look_up(self.user, self.database, self._service.relay.fetch), None
        except WireError as error:
            return None, error

    def _outlasts_reload(self, before: Accounts) -> bool:
        service = self._service
        return (
            service.config.auth_type == before.config.auth_type
            and service.accounts.listed.get(self.user) is before.listed.get(self.user)
            and service.still_admits(self.channel.transport, self.user, self.database, before)
        )

    def _admit(self, password: Password | None) -> None:
        service, config = self._service, self._service.config
        if not self.channel.is_open:
            raise ConnectionResetError("the client left")
        if self.database == CONSOLE:
            service.consoles.admit(self)
            return
        database = config.database(self.database)
        if database is None:
            raise WireError(
                "3D000", f'database "{self.database}" does not exist in the proxy\'s configuration'
            )
        if self.database in service.disabled:
            raise WireError("57P03", f'database "{self.database}" is disabled')
        most = first_given(database.max_db_client_connections, config.max_db_client_connections)
        destination = service.accounts.destination(database, self.user, password)
        parameters = self._session_parameters(database)
        on_close = service.census.enter(self.user, self.database, most, str(self))
        self.channel.send(wire.authentication(wire.AUTH_OK))
        service.relay.adopt(
            self.channel.transport, destination, self.user, parameters, bytes(self.channel.buffer), on_close
        )

    def _session_parameters(self, database: Database) -> dict[bytes, bytes]:
        config = self._service.config
        ignored = {
            *_NOT_FOR_THE_SESSION,
            *(name.lower().encode() for name in config.ignore_startup_parameters),
        }
        parameters = {name.encode(): value.encode() for name, value in database.parameters}
        for name, value in self.parameters.items():
            if name.lower() not in ignored and not name.startswith(b"_pq_."):
                parameters[name.lower()] = value
        if config.application_name_add_host:
            name = parameters.get(b"application_name", b"app")
            parameters[b"application_name"] = name + f" - {self.host}:{self.port}".encode()
        return parameters

    def _refuse(self, refusal: WireError) -> None:
        if not isinstance(refusal, _Logged):
            self._log("%r", str(refusal))
        self.channel.send(refusal.response())

    def _log(self, cause: str, *args: object) -> None:
        if self._service.config.log_pooler_errors:
            self._service.log.write("refused logins", logging.WARNING, f"refused %s: {cause}", self, *args)


class _Logged(WireError):
    """Its true cause is in the log already, and is not for the client."""


def _why_not(method: str, password: Password) -> str:
    if method in BY_PASSWORD and not password.stored:
        return "its password is empty or has expired"
    if method == "scram-sha-256" and password.is_md5:
        return "SCRAM cannot use the stored MD5 hash"
    return f"it failed the check by {method}"


async def _first_byte(sock: socket.socket) -> bytes:
    """It stays unread, so that it can still be part of a TLS handshake."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock.fileno())
    return sock.recv(1, socket.MSG_PEEK)

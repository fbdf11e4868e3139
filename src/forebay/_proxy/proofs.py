"""The ways in which a client proves who it is. A name without an account goes through the same steps."""

import asyncio
import os
import pwd
import secrets
from hmac import compare_digest

from scramp import ScramException

from forebay._proxy import scram, sockets, wire
from forebay._proxy.accounts import Accounts
from forebay._proxy.channel import Channel
from forebay._proxy.passwords import Keys, Password, derive, md5_hex

_LONGEST_PASSWORD = 4096


class Proof:
    def __init__(self, channel: Channel, accounts: Accounts, user: str, binding: bytes | None) -> None:
        self._channel = channel
        self._accounts = accounts
        self._user = user
        self._binding = binding if channel.tls else None
        self.answered_at = asyncio.get_running_loop().time()  # when the client last spoke

    async def given(self, method: str, password: Password | None) -> bool:
        if method in ("trust", "cert", "peer"):
            return password is not None and (method == "trust" or self._user == self._vouched_name(method))
        if password is not None and not password.stored:  # nothing may match it
            password = None
        if method == "plain":
            return await self._by_text(password)
        disguise, asks_servers = self._accounts.disguise, self._accounts.asks_servers
        if method == "md5" and disguise.asks_for_md5(self._user, password, asks_servers=asks_servers):
            return await self._by_md5(password)
        return method != "reject" and await self._by_scram(password)

    def is_own_unix_user(self) -> bool:
        return sockets.peer_uid(self._channel.transport.get_extra_info("socket")) == os.getuid()

    def _vouched_name(self, method: str) -> str | None:
        if method == "cert":
            certificate = self._channel.tls and self._channel.tls.getpeercert()
            subject: tuple[tuple[tuple[str, str], ...], ...] = (certificate or {}).get("subject", ())  # type: ignore[assignment]
            return next((value for part in subject for key, value in part if key == "commonName"), None)
        uid = sockets.peer_uid(self._channel.transport.get_extra_info("socket"))
        try:
            return None if uid is None else pwd.getpwuid(uid).pw_name
        except KeyError:
            return None

    async def _by_text(self, password: Password | None) -> bool:
        text = (await self._ask(wire.AUTH_CLEARTEXT)).removesuffix(b"\0").decode(errors="surrogateescape")
        if password is None or len(text) > _LONGEST_PASSWORD:
            return False
        if password.verifier is None:
            given = "md5" + md5_hex(text + self._user) if password.is_md5 else text
            return compare_digest(given.encode(errors="surrogateescape"), password.stored.encode())
        keys = await asyncio.to_thread(derive, text, password.verifier.salt, password.verifier.iterations)
        if keys.client is None or not compare_digest(keys.stored, password.verifier.stored):
            return False
        password.learn(keys.client)
        return True

    async def _by_md5(self, password: Password | None) -> bool:
        salt = secrets.token_bytes(4)
        response = await self._ask(wire.AUTH_MD5, salt)
        expected = password.md5_response(self._user, salt) if password else None
        return expected is not None and compare_digest(response, expected + b"\0")

    async def _by_scram(self, password: Password | None) -> bool:
        offered = [scram.BOUND_MECHANISM, scram.MECHANISM] if self._binding else [scram.MECHANISM]
        response = await self._ask(wire.AUTH_SASL, "\0".join([*offered, "", ""]).encode())
        name, _, rest = response.partition(b"\0")
        mechanism, first = name.decode(errors="replace"), rest[4:].decode(errors="replace")
        if mechanism not in offered or first.startswith("p=") != (mechanism == scram.BOUND_MECHANISM):
            raise wire.violation("the client chose a SASL mechanism that was not offered")
        salt, iterations = self._accounts.disguise.salt(self._user)
        if password is not None and password.verifier:
            salt, iterations = password.verifier.salt, password.verifier.iterations
        try:
            challenge = scram.Challenge(mechanism, first, salt, iterations, self._binding)
        except ScramException:
            raise wire.violation("malformed SCRAM message") from None
        final = await self._ask(wire.AUTH_SASL_CONTINUE, challenge.server_first.encode())
        # Only now, so that the time to derive keys falls within the fixed delay of a refusal.
        keys = password and await password.keys(salt, iterations)
        decoy = Keys(salt, iterations, secrets.token_bytes(32), secrets.token_bytes(32), None)
        try:
            signature, client_key = challenge.verify(final.decode(errors="replace"), keys or decoy)
        except ScramException:
            return False
        if password is None:
            return False
        password.learn(client_key)
        self._channel.send(wire.authentication(wire.AUTH_SASL_FINAL, signature.encode()))
        return True

    async def _ask(self, code: int, data: bytes = b"") -> bytes:
        self._channel.send(wire.authentication(code, data))
        kind, body = await self._channel.message()
        self.answered_at = asyncio.get_running_loop().time()
        if kind == b"X":
            raise ConnectionResetError("the client left")
        if kind != b"p":
            raise wire.violation("expected a password message")
        return body

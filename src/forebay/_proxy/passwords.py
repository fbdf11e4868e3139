"""What the proxy knows of a password: the text, an MD5 hash, or a SCRAM verifier."""

import asyncio
import hashlib
import hmac
import re
from base64 import b64decode
from typing import NamedTuple

from scramp import ScramException
from scramp.utils import saslprep

from forebay._proxy.files import Line, read_lines
from forebay._tenancy.urls import Secret

_VERIFIER = re.compile(r"SCRAM-SHA-256\$(\d{1,8}):([^$:]+)\$([^$:]+):([^$:]+)")
_MD5 = re.compile(r"md5[0-9a-f]{32}")
_FIELD = r'"((?:[^"]|"")*)"'
_USER_LINE = re.compile(rf"{_FIELD}[ \t]*{_FIELD}(?:[\s;#].*)?")
_SALTS_KEPT = 64
LEAST_ITERATIONS, _LEAST_SALT = 4096, 12  # scramp's


class Keys(NamedTuple):
    salt: bytes
    iterations: int
    stored: bytes
    server: bytes
    client: bytes | None  # known from the password, or from the proof of a client that has it

    def __repr__(self) -> str:
        return "Keys(***)"


class Password:
    def __init__(self, stored: str) -> None:
        literal = isinstance(stored, Secret)  # from a URL, where even text that looks like a hash is none
        self.stored = stored
        self.verifier = None if literal else _verifier(stored)
        self.is_md5 = not literal and bool(_MD5.fullmatch(stored))
        self.is_text = not (self.verifier or self.is_md5)
        self._derived: dict[tuple[bytes, int], asyncio.Future[Keys]] = {}

    def __repr__(self) -> str:
        return "Password(***)"

    def md5_response(self, user: str, salt: bytes) -> bytes | None:
        if self.verifier:
            return None
        inner = self.stored[3:] if self.is_md5 else md5_hex(self.stored + user)
        return b"md5" + hashlib.md5(inner.encode() + salt).hexdigest().encode()

    async def keys(self, salt: bytes, iterations: int) -> Keys | None:
        """Derivation takes milliseconds, so it runs in a thread, once for each salt."""
        if not self.is_text:
            return self.verifier if self.verifier and self.verifier[:2] == (salt, iterations) else None
        future = self._derived.get((salt, iterations))
        if future is None:
            if len(self._derived) >= _SALTS_KEPT:
                del self._derived[next(iter(self._derived))]
            future = asyncio.get_running_loop().run_in_executor(None, derive, self.stored, salt, iterations)
            self._derived[salt, iterations] = future
        return future.result() if future.done() else await asyncio.shield(future)

    def learn(self, client_key: bytes) -> None:
        """Keep the key from a client's valid proof, with which the proxy can log in to the server."""
        if self.verifier:
            self.verifier = self.verifier._replace(client=client_key)


def md5_hex(text: str) -> str:
    return hashlib.md5(text.encode(errors="surrogateescape")).hexdigest()


def derive(text: str, salt: bytes, iterations: int) -> Keys:
    try:
        text = saslprep(text)
    except ScramException:  # PostgreSQL then takes the password as it is
        pass
    salted = hashlib.pbkdf2_hmac("sha256", text.encode(errors="surrogateescape"), salt, iterations)
    client, server = (hmac.digest(salted, name, "sha256") for name in (b"Client Key", b"Server Key"))
    return Keys(salt, iterations, hashlib.sha256(client).digest(), server, client)


def read_auth_file(path: str, named_at: Line | None) -> dict[str, str]:
    passwords: dict[str, str] = {}
    for line in read_lines(path, named_at):
        if not (fields := _USER_LINE.fullmatch(line.text)) or not fields[1]:
            raise line.error('write "user" "password", each in straight double quotes, with a space between')
        user, stored = (field.replace('""', '"') for field in fields.groups())
        try:
            Password(stored)
        except ValueError as problem:
            raise line.error(str(problem)) from None
        passwords[user] = stored
    return passwords


def _verifier(stored: str) -> Keys | None:
    if not stored.upper().startswith("SCRAM-SHA-256$"):
        return None
    try:
        parts = _VERIFIER.fullmatch(stored)
        salt, stored_key, server_key = (b64decode(part, validate=True) for part in parts.groups()[1:])  # type: ignore[union-attr]
    except (AttributeError, ValueError):
        stored_key = server_key = b""
    if not parts or len(stored_key) != 32 or len(server_key) != 32:
        raise ValueError("the SCRAM verifier is damaged; copy it again from pg_authid.rolpassword")
    if int(parts[1]) < LEAST_ITERATIONS or len(salt) < _LEAST_SALT:
        raise ValueError(
            "the SCRAM verifier is too weak; set the password again, with scram_iterations >= 4096"
        )
    return Keys(salt, int(parts[1]), stored_key, server_key, None)

"""scramp, fitted to PostgreSQL's use of SCRAM and to keys that were derived beforehand."""

import secrets
from hashlib import sha256

from scramp import ScramClient, ScramMechanism
from scramp.utils import b64dec, b64enc, hmac, xor

from forebay._proxy.passwords import Keys

MECHANISM = "SCRAM-SHA-256"
BOUND_MECHANISM = "SCRAM-SHA-256-PLUS"
_BINDING = "tls-server-end-point"


def _nonce() -> str:
    """As long as PostgreSQL's. scramp's own are longer, and it checks each character several times."""
    return secrets.token_urlsafe(18)


class Challenge:
    """The proxy's half of a client's login. Raises ScramException."""

    def __init__(
        self, mechanism: str, client_first: str, salt: bytes, iterations: int, binding: bytes | None
    ):
        self._server = ScramMechanism(mechanism).make_server(
            lambda _: (salt, b"", b"", iterations), binding and (_BINDING, binding), _nonce()
        )
        # The user is the one in the startup packet. libpq leaves the name here empty, which scramp refuses.
        header, separator, rest = client_first.partition(",,n=")
        self._server.set_client_first(f"{header}{separator}-,{rest.partition(',')[2]}")
        self._server.client_first_bare = f"n={rest}"
        self.server_first: str = self._server.get_server_first()

    def verify(self, client_final: str, keys: Keys) -> tuple[str, bytes]:
        """The last message, and the client's key."""
        self._server.stored_key, self._server.server_key = keys.stored, keys.server
        self._server.set_client_final(client_final)
        unproven, _, proof = client_final.rpartition(",p=")
        transcript = f"{self._server.client_first_bare},{self.server_first},{unproven}".encode()
        return self._server.get_server_final(), xor(b64dec(proof), hmac(sha256, keys.stored, transcript))


class Answer:
    """The proxy's half of its login to a server. Raises ScramException."""

    def __init__(self, offered: list[str], binding: bytes | None) -> None:
        known = [name for name in offered if name in (MECHANISM, BOUND_MECHANISM)]
        self._client = ScramClient(known, "-", "", binding and (_BINDING, binding), _nonce())
        self.mechanism: str = self._client.mechanism_name
        self.client_first: str = self._client.get_client_first()

    def read_challenge(self, server_first: str) -> tuple[bytes, int]:
        """The salt and the count of iterations."""
        self._client.set_server_first(server_first)
        return bytes(self._client.salt), int(self._client.iterations)

    def prove(self, keys: Keys) -> str:
        """In place of scramp's `get_client_final`, which derives the keys each time and needs the text."""
        client = self._client
        unproven = f"c={b64enc(client.gs2_header.make_cbind_input(client.cb))},r={client.nonce}"
        transcript = f"{client.client_first_bare},{client.server_first},{unproven}".encode()
        client.server_signature = hmac(sha256, keys.server, transcript)
        client.stage += 1
        return f"{unproven},p={b64enc(xor(keys.client, hmac(sha256, keys.stored, transcript)))}"

    def verify(self, server_final: str) -> None:
        self._client.set_server_final(server_final)

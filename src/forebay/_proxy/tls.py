"""TLS contexts for both sides. They are built at start-up and at each reload, which reads the files again."""

import re
import ssl
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from scramp import ScramException
from scramp.core import CBindData

from forebay._errors import ConfigError
from forebay._proxy.config import Tls

_VERSIONS = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}
_CIPHER_SHORTCUTS = {"default", "secure", "fast", "normal", "compat", "legacy", "insecure", "all"}
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)
ALPN = "postgresql"


class Accepting(NamedTuple):
    context: ssl.SSLContext
    binding: bytes | None  # what ties a SCRAM exchange to the proxy's certificate


def accepting(tls: Tls) -> Accepting | None:
    if tls.sslmode == "disable":
        return None
    if not tls.cert_file:
        raise ConfigError(
            f"client_tls_sslmode = {tls.sslmode} needs client_tls_cert_file and its key; add them"
        )
    if tls.sslmode.startswith("verify") and not tls.ca_file:
        # The system's authorities would vouch for anyone who can buy a certificate.
        raise ConfigError(f"client_tls_sslmode = {tls.sslmode} needs client_tls_ca_file; add it")
    context = _configured(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tls, "client_tls")
    context.num_tickets = 0  # no PostgreSQL client resumes a session
    leaf = _CERTIFICATE.search(Path(tls.cert_file).read_text(errors="replace"))
    return Accepting(context, leaf and end_point(ssl.PEM_cert_to_DER_cert(leaf[0])))


def connecting(tls: Tls) -> ssl.SSLContext:
    if tls.sslmode == "verify-ca" and not tls.ca_file:
        # With no name to check, any certificate that the system's authorities sell would pass.
        raise ConfigError(
            "server_tls_sslmode = verify-ca needs server_tls_ca_file (sslrootcert in a URL); "
            "add it, or use verify-full"
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = tls.sslmode == "verify-full"
    return context if tls.sslmode == "disable" else _configured(context, tls, "server_tls")


@lru_cache(maxsize=64)
def end_point(certificate: bytes) -> bytes | None:
    """The data of channel binding by `tls-server-end-point`, which some kinds of certificate lack."""
    try:
        return bytes(CBindData.from_der(certificate))
    except ScramException:
        return None


def suffices(tls: Tls, session: ssl.SSLObject | None) -> bool:
    """Whether a client on TCP meets the mode, which a reload may have raised since its handshake."""
    if session is None:
        return not tls.is_required
    return not tls.sslmode.startswith("verify") or bool(session.getpeercert())


def describe(session: ssl.SSLObject | None) -> str:
    cipher = session and session.cipher()
    return f"{cipher[1]}/{cipher[0]}" if cipher else ""


def _configured(context: ssl.SSLContext, tls: Tls, side: str) -> ssl.SSLContext:
    verifies = tls.sslmode.startswith("verify")
    context.verify_mode = ssl.CERT_REQUIRED if verifies else ssl.CERT_NONE
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols([ALPN])
    versions = _versions(tls.protocols, side)
    context.minimum_version, context.maximum_version = min(versions), max(versions)
    setting = "ciphers"
    try:
        if tls.ciphers.lower() not in _CIPHER_SHORTCUTS:
            context.set_ciphers(tls.ciphers)
        setting = "cert_file or its key"
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file or None, password="")
        setting = "ca_file"
        if verifies and tls.ca_file:
            context.load_verify_locations(tls.ca_file)
        elif verifies:
            context.load_default_certs()
    except OSError as error:
        raise ConfigError(
            f"{side}_{setting} cannot be used: {error.strerror or error}; "
            "files must be readable PEM, and a key must match its certificate and have no passphrase"
        ) from None
    return context


def _versions(protocols: str, side: str) -> list[ssl.TLSVersion]:
    """Versions before 1.2 are never spoken, also where the setting allows them."""
    words = set(re.split(r"[\s,:]+", protocols.lower()))
    everything = words & {"secure", "default", "all", "legacy"}
    versions = [version for name, version in _VERSIONS.items() if everything or name in words]
    if not versions or words - everything - {*_VERSIONS, "tlsv1.0", "tlsv1.1"}:
        raise ConfigError(f"{side}_protocols is {protocols!r}; set it to secure, tlsv1.2 or tlsv1.3")
    return versions

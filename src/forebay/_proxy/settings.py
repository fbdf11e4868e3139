"""PgBouncer's settings: how each value is read, and what becomes of those that the proxy lacks."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any, get_args, get_type_hints

from forebay._proxy.config import AuthType, ChannelBinding, Database, ProxyConfig, SslMode, Tls, User
from forebay._proxy.records import Mode
from forebay._settings import LONGEST_SECONDS

Reader = Callable[[str], Any]  # raises ValueError with what it expects


def _word(text: str) -> str:
    """A number or keyword cannot hold quotes or a comment sign, so those around it are not part of it."""
    return re.split(r"[;#]", text)[0].strip().strip("'\"").lower()


def _whole(least: int = 0, most: int = 2**31 - 1, base: int = 10) -> Reader:
    def read(text: str) -> int:
        word = _word(text)
        if (
            re.fullmatch(r"[0-7]{1,4}" if base == 8 else r"[0-9]{1,10}", word)
            and least <= int(word, base) <= most
        ):
            return int(word, base)
        raise ValueError(
            "an octal mode, such as 0770" if base == 8 else f"a whole number from {least} to {most}"
        )

    return read


def _seconds(text: str) -> float:
    word = _word(text)
    if re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", word) and float(word) <= LONGEST_SECONDS:
        return float(word)
    raise ValueError(f"a number of seconds from 0 to {LONGEST_SECONDS}, without a unit")


def _switch(text: str) -> bool:
    word = _word(text)
    if word not in ("1", "on", "yes", "true", "0", "off", "no", "false"):
        raise ValueError("1 or 0")
    return word in ("1", "on", "yes", "true")


def _choice(choices: Iterable[str]) -> Reader:
    def read(text: str) -> str:
        if _word(text) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return _word(text)

    return read


def _text(text: str) -> str:
    if re.search(r"(^|\s)[;#]", text):
        raise ValueError("its value alone, and put the comment on a line of its own")
    return text[1:-1] if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text) else text


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (_text(name.strip()) for name in _text(text).split(","))))


_BY_TYPE: dict[object, Reader] = {
    int: _whole(),
    int | None: _whole(),
    float: _seconds,
    bool: _switch,
    str: _text,
    str | None: _text,
    tuple[str, ...]: _names,
    Mode: _choice(get_args(Mode)),
    Mode | None: _choice(get_args(Mode)),
    SslMode: _choice(get_args(SslMode)),
    ChannelBinding: _choice(get_args(ChannelBinding)),
    AuthType: _choice(get_args(AuthType)),
}
_BY_NAME: dict[str, Reader] = {
    "port": _whole(1, 65535),
    "listen_port": _whole(0, 65535),
    "metrics_port": _whole(0, 65535),
    "max_connections": _whole(1, 1_000_000),
    "fleet_max_connections": _whole(0, 1_000_000),
    "max_per_tenant": _whole(0, 1_000_000),
    "max_client_conn": _whole(1),
    "tcp_keepcnt": _whole(0, 127),  # Linux refuses more, and would do so for each client
    **dict.fromkeys(("tcp_keepidle", "tcp_keepintvl"), _whole(0, 32767)),
    "unix_socket_mode": _whole(0, 0o7777, base=8),
    **dict.fromkeys(("auth_query", "connect_query", "password", "dbname"), str),
}


def _readers(kind: type, *, but: Iterable[str] = (), prefix: str = "") -> dict[str, Reader]:
    types = get_type_hints(kind)
    return {
        prefix + field.name: _BY_NAME.get(field.name) or _BY_TYPE[types[field.name]]
        for field in fields(kind)
        if types[field.name] in _BY_TYPE and field.name not in but
    }


GENERAL = {
    **_readers(ProxyConfig, but=("conffile", "notes")),
    **_readers(Tls, prefix="client_tls_"),
    **_readers(Tls, prefix="server_tls_"),
}
DATABASE = _readers(Database, but=("name",))
USER = _readers(User)
SERVER_PARAMETERS = ("client_encoding", "datestyle", "timezone", "application_name")
ALIASES = {"reserve_pool": "reserve_pool_size"}

# A reload leaves these as they were at the start.
FIXED = frozenset(
    name
    for name in GENERAL
    if name.startswith(("listen_", "unix_socket_", "fleet_", "metrics_"))
    or name in ("so_reuseport", "pool_name", "user", "pidfile", "auth_salt_file")
)

_IGNORED_BECAUSE = {
    "sockets are opened on demand": "min_pool_size",
    "the reserve counts toward the pool's size, and the scheduler decides on growth": "reserve_pool_timeout",
    "the scheduler chooses the socket": "server_round_robin load_balance_hosts",
    "a socket with a client's state is reset in full": "server_reset_query server_reset_query_always",
    "every parameter follows its client": "track_extra_parameters",
    "a socket that the server closes is noticed at once": "server_check_query server_check_delay",
    "a session keeps its socket until it ends": "server_fast_close",
    "the pool backs off by itself after a failed connect": "server_login_retry",
    "names are resolved by the system at each connect": (
        "dns_max_ttl dns_nxdomain_ttl dns_zone_check_period resolv_conf"
    ),
    "the log goes to standard error and to logfile": "syslog syslog_ident syslog_facility",
    "keys made from auth_file's text stay in memory, and verifiers bring their own count": "scram_iterations",
    "buffers size themselves": "pkt_buf sbuf_loopcnt tcp_socket_buffer tcp_defer_accept",
    "OpenSSL chooses the key exchange": "client_tls_dheparams client_tls_ecdhcurve",
    "the proxy has no such feature": (
        "suspend_timeout service_name job_name conffile peer_id cancel_wait_timeout query_wait_notify "
        "autodb_idle_timeout"
    ),
}
IGNORED = {name: reason for reason, names in _IGNORED_BECAUSE.items() for name in names.split()}

# Later PgBouncers take these in an entry of [databases] or [users] too.
ONLY_GENERAL = frozenset(
    {
        "server_lifetime",
        "query_timeout",
        "idle_transaction_timeout",
        "transaction_timeout",
        "client_idle_timeout",
    }
)

# To ignore one of these would let in someone, or allow something, that the file means to keep out.
GUARDS = frozenset({"auth_ident_file", "auth_ldap_options", "client_tls13_ciphers", "server_tls13_ciphers"})


def suggestion(name: str, known: Mapping[str, object]) -> str:
    close = difflib.get_close_matches(name, [*known, *IGNORED], n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else "remove it or comment it out"

"""Options and addresses of sockets, on either side."""

import socket
from typing import Any

from forebay._observe.channel import places
from forebay._proxy.config import ProxyConfig


def unix_path(directory: str, port: int) -> str:
    """A directory that starts with @ is in Linux's abstract namespace."""
    path = f"{directory}/.s.PGSQL.{port}"
    return "\0" + path[1:] if path.startswith("@") else path


def is_unix(host: str) -> bool:
    return host.startswith(("/", "@"))


def keep_alive(sock: Any, config: ProxyConfig) -> None:
    if sock.family == socket.AF_UNIX:
        return
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, config.tcp_keepalive)
    for name in ("tcp_keepcnt", "tcp_keepidle", "tcp_keepintvl", "tcp_user_timeout"):
        if (value := getattr(config, name)) and hasattr(socket, name.upper()):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name.upper()), value)


def peer_uid(sock: Any) -> int | None:
    """Who is at the other end of a Unix socket, where the system says."""
    if sock.family != socket.AF_UNIX or not hasattr(socket, "SO_PEERCRED"):
        return None
    return places.peer_uid(sock)


def host_and_port(address: object) -> tuple[str, int]:
    return address[:2] if isinstance(address, tuple) else ("unix", 0)

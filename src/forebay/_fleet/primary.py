"""Finding the one Redis server that holds a fleet's key: alone, behind Sentinel, or in a cluster."""

from __future__ import annotations

import re
from collections import deque
from typing import Any
from urllib.parse import unquote, urlsplit

from forebay._errors import ConfigError
from forebay._tenancy.stores import connection_arguments
from forebay._tenancy.urls import Secret

Node = tuple[str, int]

_TIMEOUT = 1.0
_SCHEME = re.compile(r"(?:redis|valkey)(?P<tls>s?)(?:\+(?P<kind>sentinel|cluster))?")
_UNREADABLE = (
    "the fleet's URL cannot be read; write it as redis://host, rediss://host, unix:///path, "
    "redis+sentinel://host1,host2/service or file:///directory, with any password percent-encoded"
)


class RedisPlace:
    def __init__(self, url: str) -> None:
        self.nodes: list[Node] = []
        self.service: str | None = None
        try:
            self._url = Secret(url if url.startswith("unix:") else self._take_apart(url))
            self.connection(self.nodes[0] if self.nodes else None)
        except ConfigError:
            raise
        except Exception:
            pass  # the error may quote the URL, so it must not become our context
        else:
            return
        raise ConfigError(_UNREADABLE)

    def connection(self, node: Node | None, *, sentinel: bool = False) -> Any:
        """One that is not yet open."""
        arguments = connection_arguments(self._url, _TIMEOUT)
        arguments["health_check_interval"] = 0
        arguments.pop("timeout", None)  # a pool's, in a URL that other programs share
        import redis

        login = {name: arguments.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        if sentinel:
            arguments |= {"db": 0, **login}
        if node is not None:
            arguments["host"], arguments["port"] = node
        return redis.ConnectionPool(**arguments).make_connection()

    def _take_apart(self, url: str) -> str:
        """Note the hosts and the service, and return the rest as a URL that the client can read."""
        parts = urlsplit(url)
        scheme = _SCHEME.fullmatch(parts.scheme)
        login, at, hosts = parts.netloc.rpartition("@")
        path = parts.path.strip("/")
        if scheme is None or parts.fragment or "@" in parts.path + parts.query:
            raise ValueError
        if scheme["kind"] == "sentinel":
            service, _, path = path.partition("/")
            self.service = unquote(service)
        if self.service == "" or not (path.isdigit() or not path):
            raise ValueError
        for host in (urlsplit(f"//{text.strip()}") for text in hosts.split(",")):
            self.nodes.append((host.hostname or "localhost", host.port or (26379 if self.service else 6379)))
        return f"redis{scheme['tls']}://{login}{at}localhost/{path}?{parts.query}"


class Finder:
    """Asks one node at a time, and another after a failure."""

    def __init__(self, place: RedisPlace, key: str) -> None:
        self._place, self._key = place, key
        self._nodes: deque[Node | None] = deque(place.nodes) or deque([None])
        self.sentinel: Any = None
        self.in_cluster = False

    def primary(self) -> Node | None:
        return self._ask_sentinel() if self._place.service else self._ask_server()

    def search(self) -> Node | None:
        """As `primary`, going on to the URL's other nodes."""
        for _ in self._place.nodes[1:]:
            try:
                return self.primary()
            except Exception:
                self.pass_on()
        return self.primary()

    def pass_on(self) -> None:
        self._nodes.rotate(-1)
        if self.sentinel is not None:
            self.sentinel.disconnect()
            self.sentinel = None

    def _ask_sentinel(self) -> Node:
        self.sentinel = self.sentinel or self._place.connection(self._nodes[0], sentinel=True)
        address = call(self.sentinel, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._place.service)
        if not address:
            raise ConfigError(f"the Sentinel knows no service {self._place.service!r}")
        return address[0].decode(), int(address[1])

    def _ask_server(self) -> Node | None:
        asked = self._nodes[0]
        connection = self._place.connection(asked)
        try:
            self.in_cluster = b"cluster_enabled:1" in call(connection, "INFO", "cluster")
            if asked is None or not self.in_cluster:
                return asked
            slot, owner = call(connection, "CLUSTER", "KEYSLOT", self._key), asked
            for first, last, *servers in call(connection, "CLUSTER", "SLOTS"):
                nodes = [(host.decode() if host else asked[0], port) for host, port, *_ in servers]
                self._nodes.extend(node for node in nodes if node not in self._nodes)
                if first <= slot <= last:
                    owner = nodes[0]
            return owner
        finally:
            connection.disconnect()


def call(connection: Any, *command: object) -> Any:
    connection.send_command(*command)
    return connection.read_response()

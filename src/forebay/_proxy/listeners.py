"""The sockets that clients connect to."""

import asyncio
import errno
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

from forebay._errors import ConfigError
from forebay._observe.log import logger
from forebay._proxy import sockets
from forebay._proxy.config import ProxyConfig

_ACCEPTS_AT_ONCE = 16  # so that a crowd at the door does not hold up those inside
_REST = 0.1
_NO_SUCH_FAMILY = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


class Listeners:
    def __init__(self, config: ProxyConfig) -> None:
        self.port = config.listen_port
        self.names: list[str] = []
        self._config = config
        self._sockets: list[socket.socket] = []
        self._file: Path | None = None
        try:
            for host in config.listen_addr:
                self._listen_on_tcp(host)
            if config.unix_socket_dir:
                self._listen_on_unix(sockets.unix_path(config.unix_socket_dir, self.port))
        except BaseException:
            self.close()
            raise
        if not self._sockets:
            raise ConfigError("there is nowhere to listen; set listen_addr or unix_socket_dir")

    def start(self, on_client: Callable[[socket.socket, object], None]) -> None:
        for listener in self._sockets:
            listener.setblocking(False)
            self._watch(listener, on_client)

    def close(self) -> None:
        while self._sockets:
            listener = self._sockets.pop()
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()
        if self._file is not None:
            try:
                self._file.unlink()
            except OSError:
                pass  # the next start replaces it
            self._file = None

    def _watch(self, listener: socket.socket, on_client: Callable[[socket.socket, object], None]) -> None:
        if listener in self._sockets:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener, on_client)

    def _accept(self, listener: socket.socket, on_client: Callable[[socket.socket, object], None]) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                client, address = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # out of files or memory: asking again at once would spin
                logger.debug("cannot accept a client: %s", error.strerror)
                loop = asyncio.get_running_loop()
                loop.remove_reader(listener.fileno())
                loop.call_later(_REST, self._watch, listener, on_client)
                return
            client.setblocking(False)
            on_client(client, address)

    def _listen_on_tcp(self, host: str) -> None:
        before, config = len(self._sockets), self._config
        try:
            found = socket.getaddrinfo(
                None if host == "*" else host, self.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )
            for family, address in dict.fromkeys((entry[0], entry[4][0]) for entry in found):
                if any(listener.getsockname()[0] == address for listener in self._sockets):
                    before = -1
                    continue
                try:
                    listener = socket.create_server(
                        (address, self.port),
                        family=family,
                        backlog=config.listen_backlog,
                        reuse_port=config.so_reuseport,
                    )
                except OSError as error:
                    if error.errno not in _NO_SUCH_FAMILY:  # as for ::1 on a host without IPv6
                        raise
                    continue
                self._sockets.append(listener)
                self.port = listener.getsockname()[1]
                self.names.append(
                    f"[{address}]:{self.port}" if ":" in str(address) else f"{address}:{self.port}"
                )
            if len(self._sockets) == before:
                raise OSError(errno.EADDRNOTAVAIL, "this host has no such address")
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "not a host name").partition(" (while")[0]
            raise ConfigError(
                f"cannot listen on {host}:{self.port}: {reason}; change listen_addr or listen_port"
            ) from None

    def _listen_on_unix(self, path: str) -> None:
        config, name = self._config, path.replace("\0", "@")
        file = None if path.startswith("\0") else Path(path)
        listener = socket.socket(socket.AF_UNIX)
        self._sockets.append(listener)
        try:
            if file is not None and file.is_socket():
                with socket.socket(socket.AF_UNIX) as probe:
                    probe.setblocking(False)
                    if probe.connect_ex(path) == errno.ECONNREFUSED:  # its owner died
                        file.unlink()
            listener.bind(path)
            if file is not None:
                self._file = file.absolute()
                if config.unix_socket_group:
                    shutil.chown(file, group=config.unix_socket_group)
                file.chmod(config.unix_socket_mode)
            listener.listen(config.listen_backlog)
        except (OSError, LookupError) as error:
            raise ConfigError(
                f"cannot listen on {name}: {getattr(error, 'strerror', None) or error}; "
                "change unix_socket_dir, or make it empty for no Unix socket"
            ) from None
        self.names.append(name)

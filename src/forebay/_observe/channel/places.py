"""Where processes listen, and how each end knows that the other is the same user's."""

import _socket
import os
import re
import stat
import struct
import sys
from pathlib import Path
from typing import NamedTuple, Protocol

from forebay._observe.channel.processes import Identity, digest, is_alive, user_of

_NAME = r"(?P<namespace>\w{8})\.(?P<service>[\w-]+)\.(?P<pid>\d{1,9})\.\w{12}"


class Address(NamedTuple):
    where: str
    user: int
    service: str
    pid: int


class Place(Protocol):
    def claim(self, identity: Identity) -> str:
        """An address for this process to bind."""

    def release(self, where: str) -> None: ...

    def addresses(self) -> list[Address]: ...

    def trusts(self, connection: _socket.socket) -> bool: ...

    def vouches_for(self, address: Address) -> bool:
        """Whether an address that takes no connection is still worth naming as the user's."""


class AbstractNames:
    """Linux's sockets without a file. They vanish with their process, and the kernel names the peer."""

    def __init__(self, namespace: str) -> None:
        self._namespace = digest(namespace)

    def claim(self, identity: Identity) -> str:
        return f"\0forebay.{os.geteuid()}.{_name(self._namespace, identity)}"

    def release(self, where: str) -> None:
        pass

    def addresses(self) -> list[Address]:
        table = Path("/proc/net/unix").read_text("latin-1")
        found = re.finditer(rf" @(forebay\.(?P<user>\d+)\.{_NAME})$", table, re.MULTILINE | re.ASCII)
        # A name is listed again for each connection to it.
        return sorted(
            {
                Address(f"\0{each[1]}", int(each["user"]), each["service"], int(each["pid"]))
                for each in found
                if each["namespace"] == self._namespace
            }
        )

    def trusts(self, connection: _socket.socket) -> bool:
        return peer_uid(connection) == os.geteuid()

    def vouches_for(self, address: Address) -> bool:
        return user_of(address.pid) == os.geteuid()


class SocketFiles:
    """Sockets in a directory that only the user can enter. Whoever looks there clears those of the dead."""

    def __init__(self, namespace: str, parent: Path = Path("/tmp")) -> None:
        self._namespace, self._parent = digest(namespace), parent

    def claim(self, identity: Identity) -> str:
        self.addresses()
        return str(private_directory(self._parent) / _name(self._namespace, identity))

    def release(self, where: str) -> None:
        Path(where).unlink(missing_ok=True)

    def addresses(self) -> list[Address]:
        addresses = []
        for path in sorted(private_directory(self._parent).iterdir()):
            if found := re.fullmatch(_NAME, path.name):
                if not is_alive(int(found["pid"])):
                    path.unlink(missing_ok=True)
                elif found["namespace"] == self._namespace:
                    addresses.append(Address(str(path), os.geteuid(), found["service"], int(found["pid"])))
        return addresses

    def trusts(self, connection: _socket.socket) -> bool:
        return True  # both ends have checked the directory

    def vouches_for(self, address: Address) -> bool:
        return True


def peer_uid(connection: _socket.socket) -> int:
    """The user at the other end of a Unix socket, on Linux."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, struct.calcsize("iII"))
    user: int = struct.unpack("iII", credentials)[1]
    return user


def private_directory(parent: Path) -> Path:
    directory = parent / f"forebay-{os.geteuid()}"
    directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{directory} is not a directory of this user's alone; remove it")
    return directory


def chosen_place() -> Place | None:
    """None when the channel is switched off."""
    namespace = os.environ.get("FOREBAY_CHANNEL", "").strip()
    if namespace.lower() in ("off", "0", "false", "no", "none"):
        return None
    if namespace.lower() in ("on", "1", "true", "yes"):
        namespace = ""
    has_names = sys.platform == "linux" and os.access("/proc/net/unix", os.R_OK)
    return AbstractNames(namespace) if has_names else SocketFiles(namespace)


def _name(namespace: str, identity: Identity) -> str:
    return f"{namespace}.{identity.service}.{identity.pid}.{identity.token}"

"""Calls on other processes, all at once and within one deadline."""

import json
import selectors
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from forebay._observe.channel.places import Address, Place

_AT_ONCE = 128  # well under the usual limit on open files
_LONGEST_ANSWER = 16 << 20


@dataclass(slots=True)
class Replies:
    """A process that has just ended, or that turns out to be another user's, is in neither."""

    answers: dict[Address, Any] = field(default_factory=dict)
    silent: list[Address] = field(default_factory=list)


def call(place: Place, addresses: Sequence[Address], timeout: float) -> Replies:
    replies = Replies()
    for first in range(0, len(addresses), _AT_ONCE):
        with selectors.DefaultSelector() as selector:
            try:
                for address in addresses[first : first + _AT_ONCE]:
                    _dial(place, address, selector, replies)
                deadline = monotonic() + timeout
                while selector.get_map() and (ready := selector.select(max(0, deadline - monotonic()))):
                    for key, _ in ready:
                        _receive(key, selector, replies)
            finally:
                for key in list(selector.get_map().values()):
                    replies.silent.append(key.data[1])
                    _hang_up(key, selector)
    return replies


def _dial(place: Place, address: Address, selector: selectors.BaseSelector, replies: Replies) -> None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(address.where)
        if place.trusts(connection):
            selector.register(connection, selectors.EVENT_READ, (connection, address, bytearray()))
            return
    except (ConnectionRefusedError, FileNotFoundError):
        pass
    except OSError:  # its backlog is full
        if place.vouches_for(address):
            replies.silent.append(address)
    connection.close()


def _receive(key: selectors.SelectorKey, selector: selectors.BaseSelector, replies: Replies) -> None:
    connection, address, answer = key.data
    try:
        answer += (piece := connection.recv(1 << 18))
        if piece and not piece.endswith(b"\n") and len(answer) <= _LONGEST_ANSWER:
            return
        replies.answers[address] = json.loads(answer)
    except BlockingIOError:
        return
    except ConnectionResetError:  # it ended with our call in its backlog
        pass
    except (OSError, ValueError, RecursionError):
        replies.silent.append(address)
    _hang_up(key, selector)


def _hang_up(key: selectors.SelectorKey, selector: selectors.BaseSelector) -> None:
    selector.unregister(key.fileobj)
    key.data[0].close()

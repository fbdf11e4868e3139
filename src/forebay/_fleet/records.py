"""What members and coordinators exchange. A change to any of it needs a new `FORMAT`."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

FORMAT = 1


class Timing(NamedTuple):
    """In seconds. The members of one fleet must agree on these, so they are no settings."""

    heartbeat: float = 1.0
    grace: float = 2.0  # an empty coordinator waits this long for holders
    recovery: float = 10.0  # and this long, if one of them says that there are more
    gone: float = 8.0  # a member that has hung up, and has no neighbour, is presumed dead after this
    gone_when_needed: float = 3.0  # or after this, if others are left with nothing
    linger: float = 0.2  # for the database to notice a death as well
    turn: float = 0.15


class Usage(NamedTuple):
    """A pool's sockets, and how many it would like, from the most pressing wish to the least."""

    sockets: int = 0
    least: int = 1  # fewer are of no use to it
    demand: int = 0  # for its requests
    warm: int = 0  # with its idle ones
    most: int = 0  # with room for a burst
    stalled: bool = False  # it can give nothing back until it has `least`
    refused: bool = False  # the server has just told it that it is full
    opening: int = 0  # those of its sockets that the server has yet to admit


class Post(NamedTuple):
    host: str
    pid: int
    limit: int
    weight: float
    lease: float
    usage: Usage
    share: int  # what it believes that it has been granted
    held: int  # it will have no more sockets than this until it gets another grant
    epoch: str  # of the ledger that made the grant
    serial: int  # of the grant
    fleet_held: int  # what all members held, when it last heard
    exiting: bool = False  # its process is ending, and its sockets with it
    left: bool = False  # it has closed every socket, and will open no more
    mark: str = ""  # by which its neighbours can look for its process
    dead: Sequence[str] = ()  # the marks of the missing that it has found to be dead

    @classmethod
    def load(cls, fields: list[Any]) -> "Post":
        post = cls(*fields)
        return post._replace(usage=Usage(*post.usage))


class Seen(NamedTuple):
    """A member's last post."""

    post: Post
    at: float  # on the coordinator's clock
    connected: bool = True


class Summary(NamedTuple):
    limit: int = 0  # the smallest that any member was given
    largest_limit: int = 0
    held: int = 0
    contended: bool = False
    recovering: bool = False
    missing: Sequence[str] = ()  # the marks of members that have hung up, for their neighbours to look for


class Reply(NamedTuple):
    epoch: str
    serial: int  # 0 if the ledger has yet to take the member in
    share: int
    summary: Summary
    again_in: float  # the member should post by then, for a deal may be due
    question: str = ""  # set while an onlooker waits for reports


class Table(NamedTuple):
    """A fleet as an onlooker sees it."""

    now: float
    members: dict[str, Seen]
    summary: Summary


class Coordinator(Protocol):
    """One member's or onlooker's line to the fleet. Calls block, and fail with `Unavailable`."""

    def exchange(self, post: Post) -> Reply:
        """Post, and deal if a deal is due."""

    def wait(self, seconds: float, bell: int) -> bool:
        """Until the descriptor `bell` is readable, or there is news. True for news."""

    def answer(self, question: str, report: str) -> None: ...

    def table(self) -> Table: ...

    def ask(self, question: str, members: list[str]) -> None: ...

    def answers(self, question: str) -> dict[str, str]: ...

    def descriptors(self) -> list[int]:
        """Those that a forked child must not keep open."""

    def close(self) -> None: ...


def dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))

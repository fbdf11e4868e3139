"""Looking at a fleet from outside. Members write reports only when they are asked."""

import json
import time
from contextlib import closing
from dataclasses import dataclass
from time import monotonic
from typing import Any

from forebay._fleet.fleet import Fleet
from forebay._fleet.member import new_id


@dataclass(frozen=True, slots=True)
class MemberView:
    """One pool in one process."""

    id: str
    host: str
    pid: int
    weight: float
    max_connections: int  # the fleet's, as this member was told
    share: int
    held: int  # above the share while it is giving sockets back
    sockets: int
    demand: int
    silent_for: float
    connected: bool  # to the coordinator
    report: dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class FleetView:
    name: str
    limit: int
    held: int
    recovering: bool  # slots are held back for members that the coordinator has lost track of
    members: tuple[MemberView, ...]


def survey(fleet: Fleet, *, reports: bool = False, wait: float = 1.0) -> FleetView:
    """Blocks, for at most `wait` seconds beyond the coordinator's own answers. Fails with `Unavailable`."""
    answers: dict[str, str] = {}
    with closing(fleet._connect(new_id())) as coordinator:
        table = coordinator.table()
        if reports and (asked := [name for name, seen in table.members.items() if seen.connected]):
            deadline, pause, question = monotonic() + wait, 0.01, new_id()
            coordinator.ask(question, asked)
            while answers.keys() < {*asked, *answers} and (left := deadline - monotonic()) > 0:
                time.sleep(min(left, pause := pause * 2))
                answers = coordinator.answers(question)
            table = coordinator.table()
    members = [
        MemberView(
            name,
            post.host,
            post.pid,
            post.weight,
            post.limit,
            post.share,
            post.held,
            post.usage.sockets,
            post.usage.demand,
            table.now - at,
            connected,
            json.loads(answers.get(name, "null")),
        )
        for name, (post, at, connected) in table.members.items()
        if not post.left and (connected or not post.exiting)
    ]
    members.sort(key=lambda member: (member.host, member.pid, member.id))
    limit = min((member.max_connections for member in members), default=0)
    held = sum(member.held for member in members)
    return FleetView(fleet.name, limit, held, bool(members) and table.summary.recovering, tuple(members))

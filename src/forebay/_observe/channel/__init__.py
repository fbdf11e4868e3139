"""The private channel on which each process tells the same user's other processes about its pools."""

import atexit
import json
import os
from dataclasses import asdict
from typing import Any

from forebay._observe import live
from forebay._observe.channel.places import chosen_place
from forebay._observe.channel.processes import Identity, identify
from forebay._observe.channel.server import Server
from forebay._observe.channel.totals import counts
from forebay._observe.log import logger
from forebay._observe.report import merge

FORMAT = 1

# By process id, since some servers fork without running Python's hooks. `setdefault` stands in for a lock.
_identities: dict[int, Identity] = {}
_servers: dict[int, Server] = {}
_starters: dict[int, object] = {}


def identity() -> Identity:
    pid = os.getpid()
    return _identities.get(pid) or _identities.setdefault(pid, identify())


def start() -> None:
    """Listen, unless this process does already. The application goes on whatever happens here."""
    pid, claim = os.getpid(), object()
    if _starters.setdefault(pid, claim) is not claim:
        return
    try:
        _disown_inherited()
        if (place := chosen_place()) is not None:
            _servers[pid] = Server(place, place.claim(identity()), _answer)
    except Exception as error:
        logger.warning("`forebay doctor` and the metrics of other workers cannot see this process: %s", error)


def snapshot() -> dict[str, Any]:
    """Who this process is and how its pools are, ready for JSON."""
    pools = [report.to_json() for report in merge(live.reports())]
    return {"format": FORMAT, "process": asdict(identity()), "pools": pools, "counts": counts()}


def _answer() -> bytes:
    return json.dumps(snapshot(), separators=(",", ":")).encode() + b"\n"


def _disown_inherited() -> None:
    for pid in _starters.keys() - {os.getpid()}:
        del _starters[pid]
        _identities.pop(pid, None)
        if server := _servers.pop(pid, None):
            server.disown()


def _withdraw() -> None:
    if server := _servers.get(os.getpid()):
        server.withdraw()


atexit.register(_withdraw)
os.register_at_fork(after_in_child=_disown_inherited)

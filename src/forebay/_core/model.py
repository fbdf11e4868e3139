"""The records that the scheduler works on. Only `_core` changes them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import Any

from forebay._core.ranking import Ranking

BACKGROUND = "background"


class State(Enum):
    PLANNED = auto()  # will connect as soon as a closing socket has gone
    OPENING = auto()
    IDLE = auto()
    LENT = auto()
    VETTING = auto()  # asks its server whether another endpoint exists
    CLOSING = auto()
    GONE = auto()


class Reason(Enum):
    """Why a socket closes."""

    EVICTED = "evicted while idle, to make room"
    YIELDED = "given up at release, for a tenant that had waited its turn"
    IDLE = "idle past idle_timeout"
    LIFETIME = "past max_lifetime"
    BROKEN = "broken or interrupted"
    ABANDONED = "its lease was abandoned"
    RETIRED = "retired by drain, invalidate or failover"
    SHUTDOWN = "the pool is closing"


class Outcome(Enum):
    """How a wait ends."""

    GRANTED = auto()
    SHED = auto()
    UNREACHABLE = auto()
    UNKNOWN = auto()
    MOVED = auto()  # the tenant's route was withdrawn: resolve it and ask again
    WITHDRAWN = auto()


class Failure(Enum):
    """Why a connect failed."""

    UNKNOWN = auto()  # the endpoint does not exist
    REFUSED = auto()  # it will not let us in, and trying again soon will not help
    BUSY = auto()  # it has no connection to spare
    SILENT = auto()  # it did not answer in time
    SERVER_FULL = auto()
    SERVER_DOWN = auto()


@dataclass(frozen=True, slots=True)
class Limits:
    budget: int
    tenant_caps: Sequence[float] = (inf,)  # the cap at 1, 2, 3... live tenants; the last holds beyond
    lanes: Mapping[str, int] = field(default_factory=dict)
    per_server: float = inf
    central: int = 0  # slots of the budget kept for central routes
    central_server: Hashable = None
    max_waiting: int = 10_000
    min_idle: int = 0
    idle_timeout: float = inf
    max_lifetime: float = inf
    allowance: float = inf  # a further cap on all sockets, at the start; `Scheduler.allow` moves it


@dataclass(eq=False, slots=True)
class Route:
    """Where one tenant's requests go."""

    tenant: str
    endpoint: Hashable
    server: Hashable = None
    central: bool = False
    vouched: bool = True  # false while only an untrusted name says that the endpoint exists
    overhead: int = 0  # sockets that the endpoint costs beyond its slots, while it has any
    leaves_caches: bool = False  # a socket serves this tenant faster once it has done so before
    caps: tuple[tuple[Hashable, int], ...] = ()  # the endpoint's groups, each with its most sockets


@dataclass(eq=False, slots=True)
class Lane:
    name: str | None
    cap: float = inf
    background: bool = False
    permits: int = 0  # leases, plus tickets admitted to wait for a slot
    flows: dict[Route, Flow] = field(default_factory=dict)
    gated: Ranking[Flow] = field(default_factory=Ranking)


@dataclass(eq=False, slots=True)
class Tenant:
    """A live tenant: one with a ticket, a lease or an idle connection."""

    name: str
    uncapped: bool
    permits: int = 0  # as in Lane
    flows: list[Flow] = field(default_factory=list)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Room:
    """A limit on sockets: the allowance, the budget, one server's part of it, or a group's cap."""

    limit: float
    sockets: int = 0  # what the server may see now
    planned: int = 0  # what it will see once evictions have closed and planned slots have opened


@dataclass(eq=False, slots=True)
class Line:
    """Endpoints that want a socket at one server. A full group's stand apart, and so hold up nobody else."""

    server: Server
    group: Room | None = None
    homeless: Ranking[Endpoint] = field(default_factory=Ranking)  # want a first socket; by turn
    growing: OrderedDict[Endpoint, float] = field(default_factory=OrderedDict)  # want another; by turn


@dataclass(eq=False, slots=True)
class Outage:
    """A run of failed connects."""

    since: float
    failure: Failure
    cause: BaseException
    attempts: int = 0
    failed_at: float = 0.0
    retry_at: float = 0.0
    probes_spent_until: float = -inf


@dataclass(eq=False, slots=True, weakref_slot=True)
class Server:
    key: Hashable
    central: bool
    room: Room
    rooms: tuple[Room, ...]  # every limit that a socket here counts against
    connecting: list[Slot] = field(default_factory=list)  # planned, opening and vetting slots
    connect_time: float = 0.0  # recent mean
    unloaded_connect_time: float = inf
    trades_at: float = -inf  # when a busy endpoint may next take another busy one's socket
    cramped_at: float = -inf  # when a request last queued at a settled endpoint that can get no more sockets
    outage: Outage | None = None
    last_silent: Hashable = None  # the endpoint that last timed out, if no connect has worked since


@dataclass(eq=False, slots=True)
class History:
    """What is remembered of an endpoint, also after its last socket has closed."""

    server: Server
    seen_at: float
    visits: float = 0.0
    span: float = 0.0  # the time over which `visits` were made
    brief: float = 0.0  # the sum of pauses too short to be visits, not yet counted in the two above
    overstay: float = 0.0  # how long its last turn on a contested socket overran
    exists: bool = False
    outage: Outage | None = None


@dataclass(eq=False, slots=True)
class Endpoint:
    route: Route  # any route that leads here
    server: Server
    history: History
    rooms: tuple[Room, ...]  # its groups', then its server's
    groups: tuple[Room, ...] = ()  # narrowest first
    line: Line | None = None  # where it stands for a socket
    shared: bool = False  # more than one tenant has used it
    flows: int = 0
    slots: list[Slot] = field(default_factory=list)
    idle: dict[Slot, None] = field(default_factory=dict)  # longest idle first
    open: int = 0  # idle, lent and vetting slots
    coming: int = 0  # planned and opening slots, and vets on its behalf
    sockets: int = 0  # as in Room, less the overhead
    planned: int = 0
    demand: int = 0  # admitted tickets
    waiting: dict[Flow, None] = field(default_factory=dict)  # flows with tickets
    turns: Ranking[Flow] = field(default_factory=Ranking)  # flows with admitted tickets; by tag
    clock: float = 0.0  # the time held by a flow that has had exactly its share
    debts: OrderedDict[Route, float] | None = None  # tags of departed flows that were ahead of the clock
    last_hold: float = 0.001
    backlog_since: float = 0.0
    granted_at: float = 0.0


@dataclass(eq=False, slots=True)
class Flow:
    """One tenant's requests to one endpoint in one lane."""

    route: Route
    lane: Lane
    tenant: Tenant
    endpoint: Endpoint
    history: History  # the endpoint's; a throw-away in the background lane, whose visits do not count
    tag: float  # time held, on the endpoint's clock
    last_hold: float
    tickets: OrderedDict[Ticket, None] = field(default_factory=OrderedDict)
    admitted: int = 0  # how many of the first tickets have passed the tenant's and the lane's cap
    idle: list[Slot] = field(default_factory=list)  # the most recently used last
    slots: int = 0  # idle and lent slots that last served this flow
    passed_over: int = 0


@dataclass(eq=False, slots=True)
class Slot:
    endpoint: Endpoint
    since: float  # when it entered its state
    state: State = State.PLANNED
    payload: Any = None
    flow: Flow | None = None
    holder: object = None  # set while lent
    idle_since: float = 0.0
    opened_at: float = 0.0
    bound_at: float = 0.0  # when `flow` got it
    charge: float = 0.0  # time added to the flow's tag in advance
    expires_at: float = inf
    reason: Reason | None = None  # why it closes, or will once released
    served: set[str] = field(default_factory=set)  # tenants whose routes leave caches
    vets: Endpoint | None = None
    job_due: bool = False  # its state calls for I/O that nobody has taken on


@dataclass(eq=False, slots=True)
class Ticket:
    route: Route
    lane: Lane
    holder: object
    arrived_at: float
    timeout: float
    waker: Any = None
    flow: Flow | None = None  # set while it waits
    outcome: Outcome | None = None
    slot: Slot | None = None
    failure: Failure | None = None
    cause: BaseException | None = None

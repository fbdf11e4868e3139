"""Which endpoint gets the next socket, and whose it takes.

Endpoints that want a socket take turns at their server, which runs few connects at once. A turn uses
free room if there is any, else an idle victim, else a socket that its holder has just released.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from math import inf

from forebay._core import outages
from forebay._core.eviction import expected_gap, least_valuable
from forebay._core.fair_queue import BACKGROUND_DELAY
from forebay._core.model import Endpoint, Line, Room, Server, Slot, State
from forebay._core.ranking import Ranking

_FEWEST_CONNECTS, _MOST_CONNECTS = 2, 16
_CONNECT_WORK = 0.004  # roughly the CPU in a connect; the rest is latency, which more connects can hide
_LINE_CLEARS_IN, _EXTRA_CONNECTS = 0.1, 5  # a line that would take longer gets up to this many more
_SHORTEST_TURN, _LONGEST_TURN = 0.005, 0.25
_UNUSED_AFTER = 0.25
_STALLED_AFTER = 1.0
_MOST_HEDGES = 3
_CANDIDATES = 32  # from each end of the idle list: the stalest, and the newest, where a sweep's are


def overdue_after(server: Server) -> float:
    """How long a connect may run before it is presumed stuck and no longer holds up others."""
    return max(0.5, 8 * server.connect_time)


def note_connect(server: Server, seconds: float) -> None:
    seconds = min(seconds, _STALLED_AFTER)  # one stuck connect says little about the next
    server.connect_time += (seconds - server.connect_time) / 8 if server.connect_time else seconds
    if seconds < server.unloaded_connect_time:
        server.unloaded_connect_time = seconds
    elif not server.connecting:
        server.unloaded_connect_time += (seconds - server.unloaded_connect_time) / 32


def lacking(endpoint: Endpoint) -> Room | None:
    """The narrowest limit that leaves no room for one more socket at `endpoint`."""
    cost = 1 if endpoint.planned else 1 + endpoint.route.overhead
    for room in endpoint.rooms:
        if room.planned + cost > room.limit:
            return room
    return None


def _full_group(endpoint: Endpoint) -> Room | None:
    room = lacking(endpoint) if endpoint.groups else None
    return room if room in endpoint.groups else None


def _has_strayed(endpoint: Endpoint, line: Line) -> bool:
    """Whether a group other than its line's has filled since it joined."""
    return _full_group(endpoint) not in (None, line.group)


def at_cap(endpoint: Endpoint, tenant_cap: float) -> bool:
    return len(endpoint.slots) >= tenant_cap and not endpoint.shared and not endpoint.route.central


class Supply:
    def __init__(self, budget: Room, allowance: Room, idle: dict[Slot, None]) -> None:
        self.lines: dict[tuple[Server, Room | None], Line] = {}  # none is empty; longest unserved first
        self.deferred: Ranking[Endpoint] = Ranking()  # to be looked at again at a given time
        self.wake_at = inf
        self._budget = budget
        self._allowance = allowance
        self._idle = idle
        self._has_central = False  # it has room of its own

    def review(self, endpoint: Endpoint, tenant_cap: float, now: float) -> None:
        """Put the endpoint in line for a socket, or take it out."""
        line = endpoint.line
        if not endpoint.demand or not self._wants(endpoint, tenant_cap, now):
            self.withdraw(endpoint)
        elif endpoint.open:
            if line is None or endpoint not in line.growing:
                self.stand(endpoint, now)
        elif line is None or endpoint not in line.homeless.members:
            # Turns are equal in time held: one that overran its last waits the longer for its next.
            line = self.lines.get((endpoint.server, _full_group(endpoint)))
            rivals = (len(line.homeless.members) + 1 if line else 1) / max(1, endpoint.server.room.planned)
            delay = min(_STALLED_AFTER, endpoint.history.overstay * rivals)
            self.stand(endpoint, now + delay + _background_delay(endpoint))

    def stand(self, endpoint: Endpoint, turn: float) -> None:
        self.withdraw(endpoint)
        key = server, _ = endpoint.server, _full_group(endpoint)
        line = endpoint.line = self.lines.get(key) or self.lines.setdefault(key, Line(*key))
        self._has_central |= server.central
        if endpoint.open:
            line.growing[endpoint] = turn
        else:
            line.homeless.put(endpoint, turn)

    def withdraw(self, endpoint: Endpoint) -> None:
        line, endpoint.line = endpoint.line, None
        if line is not None:
            line.homeless.discard(endpoint)
            line.growing.pop(endpoint, None)
            if not line.growing and not line.homeless.members:
                del self.lines[line.server, line.group]

    def homeless_at(self, server: Server) -> list[Endpoint]:
        lines = (line for line in self.lines.values() if line.server is server)
        return [endpoint for line in lines for endpoint in line.homeless.members]

    def defer(self, endpoint: Endpoint, until: float) -> None:
        entry = self.deferred.members.get(endpoint)
        if entry is None or until < entry[0]:
            self.deferred.put(endpoint, until)
            self.wake_by(until)

    def wake_by(self, when: float) -> None:
        if when < self.wake_at:
            self.wake_at = when

    def next_turn(self, now: float) -> tuple[Endpoint, Slot | None] | None:
        """An endpoint that can connect now, and the idle slot that must make room for it, if any."""
        lines: Iterable[Line] = self.lines.values()
        if not self._idle:
            if self._allowance.planned >= self._allowance.limit:
                return None
            if self._budget.planned >= self._budget.limit:
                if not self._has_central:
                    return None
                lines = [line for line in lines if line.server.central]
        for line in lines:
            server = line.server
            if not self.has_place(server, now, line):
                continue
            for endpoint, may_trade in self._in_line(line, now):
                room = lacking(endpoint)
                if room is None:
                    return endpoint, None
                if _has_strayed(endpoint, line):
                    self._move_strays(line)
                    return self.next_turn(now)
                if not self._idle:
                    continue
                if victim := self.victim(room, now, unused_only=not may_trade):
                    if endpoint.open and not _is_unused(victim, now):
                        server.trades_at = now + _turn_length(server)
                    return endpoint, victim
                if not may_trade:
                    self.wake_by(server.trades_at if server.trades_at > now else now + _LONGEST_TURN)
        return None

    def victim(self, room: Room, now: float, *, unused_only: bool = False) -> Slot | None:
        candidates: Iterable[Slot] = self._idle
        if len(self._idle) > 2 * _CANDIDATES:
            ends = (iter(self._idle), reversed(self._idle))
            candidates = chain.from_iterable(islice(_within(room, end), _CANDIDATES) for end in ends)
        candidates = _within(room, candidates)
        if unused_only:
            candidates = (slot for slot in candidates if _is_unused(slot, now))
        return least_valuable(candidates, now)

    def claimant(self, slot: Slot, now: float) -> Endpoint | None:
        """The endpoint for which a released slot should close, though it has waiters of its own."""
        owner = slot.endpoint
        own = owner.line
        other_lines = len(self.lines) - (own is not None)
        if not (other_lines or (own and (own.homeless.members or len(own.growing) > 1))):
            return None  # nobody else wants a socket
        spare = any(idle.endpoint.server is owner.server for idle in self._idle)
        for line in islice(self.lines.values(), _CANDIDATES):
            if any(_within(line.group, self._idle)) if line.group else spare:
                continue  # those go first
            claimant = self._homeless_claimant(line, slot, now) or _poorer_claimant(line, slot, now)
            if claimant is None:
                continue
            if _has_strayed(claimant, line):
                self._move_strays(line)
                return self.claimant(slot, now)
            if lacking(claimant) in owner.rooms and self.has_place(line.server, now, line):
                if not claimant.open and owner.open == 1:
                    turn_ended = max(_turn_ends_at(slot, claimant), line.homeless.first()[0])
                    owner.history.overstay = max(0.0, now - max(turn_ended, slot.since))
                return claimant
        return None

    def took_turn(self, endpoint: Endpoint) -> None:
        line = endpoint.line
        self.withdraw(endpoint)
        endpoint.history.overstay = 0.0
        if line is not None and (key := (line.server, line.group)) in self.lines:
            self.lines[key] = self.lines.pop(key)

    def _move_strays(self, line: Line) -> None:
        turns = {endpoint: entry[0] for endpoint, entry in line.homeless.members.items()} | line.growing
        for endpoint, turn in turns.items():
            if _has_strayed(endpoint, line):
                self.stand(endpoint, turn)

    def _wants(self, endpoint: Endpoint, tenant_cap: float, now: float) -> bool:
        if len(endpoint.slots) > endpoint.open + endpoint.coming and at_cap(endpoint, tenant_cap):
            return False  # until the one that is closing has gone
        if endpoint.groups and len(endpoint.slots) >= min(group.limit for group in endpoint.groups):
            return False  # it fills a group by itself
        vetting = sum(
            slot.vets is not None and slot.endpoint is endpoint for slot in endpoint.server.connecting
        )
        if endpoint.demand <= vetting:
            return False  # its own sockets are back in a moment
        outage = outages.current(endpoint, now)
        if outage is not None and now < outages.may_evict_at(outage) and lacking(endpoint):
            self.defer(endpoint, outages.may_evict_at(outage))
            return False
        if outage is not None and outage is not endpoint.server.outage and now < outage.retry_at:
            self.defer(endpoint, outage.retry_at)
            return False
        if not endpoint.coming:
            return True
        if endpoint.open and outage is None and endpoint.demand > endpoint.coming:
            return True
        # Waiters share one connect, unless it is stuck and another would cost nobody their socket.
        started = [slot.since for slot in endpoint.slots if slot.state is State.OPENING]
        if len(started) < endpoint.coming or len(started) >= _MOST_HEDGES:
            return False
        hedge_at = max(started) + overdue_after(endpoint.server) * len(started)
        if now < hedge_at:
            self.defer(endpoint, hedge_at)
            return False
        return lacking(endpoint) is None

    def has_place(self, server: Server, now: float, line: Line | None = None) -> bool:
        places = _FEWEST_CONNECTS
        if server.outage is not None:
            if now < server.outage.retry_at:
                self.wake_by(server.outage.retry_at)
                return False
            places = 1
        elif len(server.connecting) >= places and server.unloaded_connect_time < inf:
            # Connects that have become slower than the fastest are waiting for a CPU, not for the network.
            fastest = server.unloaded_connect_time
            to_hide_latency = fastest / _CONNECT_WORK * min(1.0, fastest / (server.connect_time or 1.0))
            cramped = now - server.cramped_at < _LINE_CLEARS_IN  # only CPU helps there; connects take it
            if line and not cramped and len(line.homeless.members) * fastest > places * _LINE_CLEARS_IN:
                # Each lasting backlog on open sockets is a sign that connects have the CPU.
                lasting = sum(now - each.backlog_since > fastest for each in line.growing)
                places += max(0, _EXTRA_CONNECTS - lasting)
            places = min(_MOST_CONNECTS, max(places, round(to_hide_latency)))
        if len(server.connecting) < places:
            return True
        # Stuck connects give up their place, but may never fill the budget.
        if len(server.connecting) >= max(places + 1, min(self._budget.limit, self._allowance.limit) // 4):
            return False
        patience = overdue_after(server)
        running = [slot.since + patience for slot in server.connecting if now < slot.since + patience]
        if len(running) < places:
            return True
        self.wake_by(min(running))
        return False

    def _in_line(self, line: Line, now: float) -> Iterator[tuple[Endpoint, bool]]:
        """Whose turn it may be, each with whether it may take a socket that is merely between two uses."""
        server = line.server
        turn, first = line.homeless.first() if line.homeless.members else (inf, None)
        ripe = []
        for endpoint, joined_at in line.growing.items():
            if joined_at > turn:
                break
            # Another socket is worth an eviction once waiting has cost as much as a connect would.
            ripe_at = endpoint.backlog_since + min(server.connect_time, _LONGEST_TURN)
            if now >= ripe_at or lacking(endpoint) is None:
                ripe.append(endpoint)
            else:
                self.wake_by(ripe_at)
        if ripe:
            yield ripe[0], False
            # Busy endpoints could trade sockets at every pause, so trades are few and go to the neediest.
            if now >= server.trades_at:
                yield max(ripe, key=lambda each: each.demand / (each.open + each.coming)), True
        if first is not None:
            yield first, True

    def _homeless_claimant(self, line: Line, slot: Slot, now: float) -> Endpoint | None:
        if not line.homeless.members:
            return None
        turn, endpoint = line.homeless.first()
        owner = slot.endpoint
        if now < turn + line.server.connect_time:
            return None
        turn_is_over = now >= _turn_ends_at(slot, endpoint)
        if turn_is_over or owner.open > len(owner.turns.members) or _background_delay(owner):
            return endpoint
        return None


def _is_unused(idle: Slot, now: float) -> bool:
    if now - idle.idle_since >= _UNUSED_AFTER:
        return True
    return idle.endpoint.open == 1 and expected_gap(idle, now) >= 2 * _UNUSED_AFTER


def _poorer_claimant(line: Line, slot: Slot, now: float) -> Endpoint | None:
    """Look at one growing endpoint a release, in rotation, so that shares even out at constant cost."""
    server, growing = line.server, line.growing
    if not growing:
        return None
    endpoint, owner = next(iter(growing)), slot.endpoint
    if endpoint is not owner and now - endpoint.backlog_since >= _turn_length(server):
        if now - endpoint.granted_at >= _STALLED_AFTER and not endpoint.coming:
            return endpoint
        if not _background_delay(endpoint):
            if _background_delay(owner) and now - slot.opened_at >= _turn_length(server):
                return endpoint
            # Slots per waiting tenant, on each side, after the move.
            theirs = (endpoint.open + endpoint.coming + 1) * len(owner.turns.members)
            if theirs <= (owner.open - 1) * len(endpoint.turns.members):
                return endpoint
    if len(growing) > 1:
        growing.move_to_end(endpoint)
        growing[endpoint] = now
    return None


def _turn_length(server: Server) -> float:
    """How long a contested socket stays with its endpoint: long enough to repay its connect."""
    return min(_LONGEST_TURN, max(_SHORTEST_TURN, 4 * server.connect_time))


def _turn_ends_at(slot: Slot, claimant: Endpoint) -> float:
    return slot.opened_at + _turn_length(claimant.server) + min(_STALLED_AFTER, claimant.history.overstay)


def _background_delay(endpoint: Endpoint) -> float:
    for flow in endpoint.turns.members:
        if not flow.lane.background:
            return 0.0
    return BACKGROUND_DELAY


def _within(room: Room, slots: Iterable[Slot]) -> Iterator[Slot]:
    return (slot for slot in slots if room in slot.endpoint.rooms)

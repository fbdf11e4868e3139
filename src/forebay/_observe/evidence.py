"""The figures that diagnoses share: whether requests suffer, and what the connections did meanwhile.

The time of all connections while requests queued is split by call site and by what was going on. A cause
is as much to blame as its share of that time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from forebay._observe.finding import Finding
from forebay._observe.report import Holder, Report, ServerUse, Usage, Waits, combine
from forebay._observe.ticks import NOT_QUEUEING, NOTICEABLE

IDLE_TRANSACTION = 1.0  # seconds without a statement
MATERIAL = 0.25  # the least share that is worth a finding
MOST = 0.6

_NEARLY_FULL = 0.9
_LEAST_STRAIN, _LEAST_WAITED = 0.3, 0.5  # seconds; less is a passing burst
_LONG_WAIT, _VERY_LONG_WAIT = 0.025, 0.1


class Verdict(NamedTuple):
    weight: float  # about the share of the trouble that it explains; above 1 where it explains other findings
    finding: Finding


@dataclass(slots=True)
class Load:
    """What one site's connections did while requests queued, those still held included."""

    usage: Usage  # over the whole window
    leases: int = 0
    in_database: float = 0.0
    outside: float = 0.0
    nested: float = 0.0

    @property
    def held(self) -> float:
        return self.in_database + self.outside + self.nested


class Evidence:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.strained = strained = combine([report.strained, report.queued])
        self.seconds = max(strained.seconds, NOTICEABLE)
        self._usage = {site.name: site for site in report.recent.sites}

        # A named lane that is full is doing its job, unless that costs requests.
        queues = [w for w in strained.waits if w.name not in NOT_QUEUEING]
        queues = [w for w in queues if w.name != "lanes" or w.timeouts or w.shed]
        self.queues = {waits.name: waits for waits in queues}
        self.queueing = combine([Waits(), *queues])
        self.refused = self.queueing.timeouts + self.queueing.shed
        self.hurts = self._hurts()

        piles = Counter((h.pid, h.owner, h.site) for h in report.holders)
        self.leaked: list[Holder] = []
        self.stalled: list[Holder] = []  # in a transaction that does nothing
        self.working = list(strained.outlasted)
        for holder in report.holders:
            if self._is_leaked(holder, piled=piles[holder.pid, holder.owner, holder.site] > 1):
                self.leaked.append(holder)
            elif self._is_stalled(holder):
                self.stalled.append(holder)
            else:
                self.working.append(holder)
        self.loads = self._loads()
        self.tenant_time = self._tenant_time()
        unnamed = strained.hold.sum - sum(site.held for site in strained.sites)
        self.busy = sum(load.held for load in self.loads.values()) + max(0.0, unnamed)
        self.slot_time = self.busy + self.time_of([*self.leaked, *self.stalled]) + strained.connect.sum

    def usage(self, site: str) -> Usage:
        return self._usage.get(site) or Usage(site)

    def share(self, seconds: float) -> float:
        return min(1.0, seconds / self.slot_time) if self.hurts and self.slot_time else 0.0

    def time_of(self, holders: Iterable[Holder]) -> float:
        return sum(min(holder.held, self.seconds) for holder in holders)

    def worst(self, time: Callable[[Load], float]) -> tuple[Load, float] | None:
        """The site with the most of some time, and the share of all sites together, if that is material."""
        share = self.share(sum(map(time, self.loads.values())))
        return (max(self.loads.values(), key=time), share) if share >= MATERIAL else None

    @property
    def limit(self) -> tuple[str, int]:
        """The setting that requests queued for most, and how many leases it allows."""
        limits = self.report.limits
        measured = round(self.busy / self.seconds) or 1
        sizes = {
            **dict.fromkeys(self.queues.keys() - {"gate"}, measured),
            **{cap.name: cap.size for cap in limits.groups},
            "max_connections": limits.capacity,
            "max_per_tenant": limits.tenant_cap,
            "max_per_server": limits.max_per_server,
            "central_connections": limits.central_connections,
        }
        queues = [waits for name, waits in self.queues.items() if sizes.get(name)]
        name = max(queues, key=lambda waits: waits.seconds).name if queues else "max_connections"
        # A tenant's backlog stands at its cap, also when the others leave it fewer connections than that.
        if name == "max_per_tenant" and (times := self.tenant_time.values()):
            within_reach = max(times) * limits.capacity >= 0.9 * limits.tenant_cap * sum(times)
            name = name if within_reach else "max_connections"
        return name, max(1, sizes[name])

    @property
    def server(self) -> ServerUse | None:
        """The fullest."""
        return max(self.report.servers, key=lambda server: server.used / (server.limit or 1), default=None)

    @property
    def server_is_full(self) -> bool:
        return (server := self.server) is not None and server.used >= _NEARLY_FULL * server.limit

    @property
    def server_room(self) -> int | None:
        """How many more connections each process could open."""
        server = self.server
        return (int(_NEARLY_FULL * server.limit) - server.used) // self.report.pools if server else None

    def lane_advice(self) -> str:
        """A job that never pauses looks like any other heavy line, so the reader must say which it is."""
        load = max(self.loads.values(), key=lambda load: load.held, default=None)
        if load is None or load.usage.requests or load.usage.background or self.share(load.held) < MOST:
            return ""
        others = [site for site in self.strained.sites if site.name != load.usage.name]
        if not (delayed := sum(site.delayed for site in others)):
            return ""
        return (
            f' If {load.usage.name} is a batch job, pass lane="background" there: '
            f"{counted(delayed, 'request')} from other lines waited behind it."
        )

    def suffering(self) -> dict[str, float]:
        waits = self.queueing
        return {
            "delayed": waits.delayed,
            "mean_wait": waits.delay / (waits.delayed or 1),
            "timeouts": waits.timeouts,
            "shed": waits.shed,
        }

    def _hurts(self) -> bool:
        waits, strained = self.queueing, self.strained
        if self.refused:
            return True
        if strained.seconds < _LEAST_STRAIN or waits.delay < _LEAST_WAITED or not waits.delayed:
            return False
        mean = waits.delay / waits.delayed
        if mean >= _VERY_LONG_WAIT:
            return True
        # Shorter waits count if they are common, and long next to the work that they wait for.
        common = waits.delayed >= self.report.recent.wait.count / 100 or waits.delay >= 10 * _LEAST_WAITED
        if common and any(map(is_starved, strained.sites)):
            return True
        if mean >= _LONG_WAIT:
            return common and waits.delay >= MATERIAL * strained.hold.sum
        return common and waits.delay >= 0.75 * strained.hold.sum and 2 * waits.delayed >= strained.wait.count

    def _is_leaked(self, holder: Holder, *, piled: bool) -> bool:
        """No lease can be proved lost. The weaker the sign that its owner has left, the longer we wait."""
        usage, standing = self.usage(holder.site), holder.standing
        if standing in ("block", "request") or holder.quiet < max(0.05, 4 * usage.longest_hold):
            return False
        if holder.waits_at not in (None, holder.site) and standing == "function" and not piled:
            return False
        others_return = usage.leases >= 5 and holder.quiet >= 10 * usage.longest_hold
        if standing == "suspended":
            return self.hurts and holder.quiet >= (1.0 if others_return else 10.0)
        if standing == "ended" or (others_return and (piled or standing == "moved on")):
            return self.hurts or holder.quiet >= 0.5
        piled = piled or holder.waits_at == holder.site
        if self.hurts:
            return (
                piled or others_return or (standing == "moved on" and (self.refused > 0 or holder.quiet >= 1))
            )
        return piled and holder.quiet >= (2.0 if standing == "moved on" else 10.0)

    def _is_stalled(self, holder: Holder) -> bool:
        """A site whose transactions do end, after about as long, is slow and not stalled."""
        least = max(IDLE_TRANSACTION, 2 * self.usage(holder.site).longest_hold)
        return holder.in_transaction and holder.waits_at is None and holder.quiet >= least

    def _tenant_time(self) -> dict[str, float]:
        held = {tenant.name: tenant.held for tenant in self.strained.tenants}
        for holder in self.working:
            if holder.tenant and not holder.waits_at:
                held[holder.tenant] = held.get(holder.tenant, 0.0) + self.time_of([holder])
        return held

    def _loads(self) -> dict[str, Load]:
        loads = {}
        still_held = defaultdict(list)
        for holder in self.working:
            still_held[holder.site].append(holder)
        finished = {site.name: site for site in self.strained.sites}
        for name in {**finished, **still_held}:
            site, holders = finished.get(name) or Usage(name), still_held[name]
            held, in_database, nested = site.held, site.in_database, site.nested
            for holder in holders:
                counted = min(1.0, self.seconds / holder.held) if holder.held else 0.0
                held += holder.held * counted
                in_database += holder.in_database * counted
                nested += holder.waits_for
            nested = min(nested, max(0.0, held - in_database))
            outside = max(0.0, held - in_database - nested)
            loads[name] = Load(self.usage(name), site.leases + len(holders), in_database, outside, nested)
        return loads


def is_starved(site: Usage) -> bool:
    """Most of its requests queue, and for many times as long as they work."""
    return 2 * site.delayed > site.leases and site.waited >= max(2 * _LEAST_WAITED, 10 * site.held)


def at(site: str, route: str | None) -> str:
    return f"{site} (route {route})" if route else site


def counted(count: float, noun: str) -> str:
    ending = "" if round(count) == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,.0f} {noun}{ending}"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f} a second" if per_second >= 10 else f"{per_second:.2g} a second"

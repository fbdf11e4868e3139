"""Causes in getting connections at all, and in there being too few for the traffic."""

from collections.abc import Iterator
from math import ceil

from forebay._observe.causes.crowding import churn_share
from forebay._observe.evidence import MATERIAL, Evidence, Verdict, counted, rate
from forebay._observe.finding import Finding
from forebay._observe.live import MANY_REBUILDS
from forebay._observe.report import Report, Waits
from forebay._observe.stats import duration

_HEADROOM = 1.25
_HOPELESS = 3  # times the ceiling
_DEEP, _FLOOD = 12, 40  # waiters for each connection


def unreachable(evidence: Evidence) -> Iterator[Verdict]:
    report = evidence.report
    waits = {waits.name: waits for waits in (*report.queued.waits, *report.recent.waits)}
    failed = waits.get("outage", Waits()).count + waits.get("connect", Waits()).timeouts
    weight = 0.5 + 2 * failed / (failed + evidence.queueing.delayed or 1)
    if outages := [outage for outage in report.outages if outage.failures != 1 or failed]:
        worst = outages[0]
        more = f" So do connects to {counted(len(outages) - 1, 'other endpoint')}." * (len(outages) > 1)
        yield Verdict(
            weight,
            Finding(
                "unreachable",
                f"Connects to {worst.name} have been failing for {duration(worst.seconds)}: "
                f"{worst.reason}.{more}",
                "Check that server, the way to it, and the login. The log has the driver's own message.",
                "None to tenants on other endpoints, which are served meanwhile.",
                {
                    "failures": worst.failures,
                    "seconds": worst.seconds,
                    "endpoints": len(outages),
                    "failed": failed,
                },
                tenant=worst.tenant,
            ),
        )
    if report.fleet_outage:
        held_up = evidence.queues.get("fleet", Waits()).delayed
        yield Verdict(
            2 * held_up / (evidence.queueing.delayed or 1),
            Finding(
                "unreachable",
                f"The fleet's coordinator is out of reach ({report.fleet_outage}), so this pool can get no "
                f"more connections. {counted(held_up, 'request')} waited for that.",
                "Check the coordinator and the fleet's URL.",
                "None.",
                {"failed": held_up},
            ),
        )
    if timeouts := waits.get("lookup", Waits()).timeouts:
        yield Verdict(
            0.5 + 2 * timeouts / (timeouts + evidence.queueing.delayed),
            Finding(
                "unreachable",
                f"{counted(timeouts, 'request')} timed out while the lookup function was finding the tenant.",
                "Check what the lookup function asks. A longer lookup_ttl asks it less often.",
                "With a longer lookup_ttl, a tenant's move is seen later.",
                {"failed": timeouts},
            ),
        )


def server_limit(evidence: Evidence) -> Iterator[Verdict]:
    report, server, full = evidence.report, evidence.server, evidence.server_is_full
    refusals, own = report.recent.counts.server_refusals, report.gauges.in_use + report.gauges.idle
    if not (refusals or full):
        return
    facts, figures = [], {"refusals": float(refusals), "own": own, "budget": report.budget}
    size = max(1, own // report.pools)
    if refusals:
        facts.append(f"The server refused {counted(refusals, 'connect')} for too many connections.")
    if server is not None:
        figures |= {"used": server.used, "limit": server.limit}
        facts.append(f"{server.name} has {server.used} of its {server.limit} usable connections taken.")
        if refusals and not full:
            facts.append("The limit may be the role's or the database's own.")
        if full:
            size = max(1, int(own * 0.8 * server.limit / max(1, server.used)) // report.pools)
    facts.append(f"This pool has {own}, and may take {report.budget}.")
    cap = f"Lower max_connections to {size} and other clients' pools likewise, or share one fleet budget"
    if report.limits.fleet:
        cap = f"Lower the fleet's max_connections from {report.limits.fleet}, and other clients' pools"
    yield Verdict(
        2.0 if refusals else _ordinary_weight(evidence) if evidence.hurts else 0.01,
        Finding(
            "server-limit",
            " ".join(facts),
            f"{cap}, or put `forebay proxy` in front of the server.",
            "Requests wait in smaller pools; a fleet budget needs Redis; a proxy is one more hop to run.",
            {**figures, **evidence.suffering()},
        ),
    )


def pool_per_request(evidence: Evidence) -> Iterator[Verdict]:
    report = evidence.report
    counts, leases = report.recent.counts, report.recent.hold.count
    if report.rebuilds >= MANY_REBUILDS:
        yield Verdict(
            3.0 if counts.server_refusals else 0.02,  # it can fill the server, but makes no queue here
            Finding(
                "pool-per-request",
                f"{report.built_at} built {report.rebuilds:,} pools for one database in the last "
                f"{report.window:g} s, and hardly used any. Each pays for its own connects "
                "and has its own budget.",
                f"Build the pool at {report.built_at} once, when the module is imported. It "
                "opens nothing until used.",
                "None.",
                {"pools": report.rebuilds},
                site=report.built_at,
            ),
        )
    elif min(counts.discarded, counts.connects) >= max(20, 2 * report.budget, leases / 2):
        site = max(report.recent.sites, key=lambda site: site.leases, default=None)
        yield Verdict(
            churn_share(report),
            Finding(
                "pool-per-request",
                f"{counted(leases, 'lease')} needed {counted(counts.connects, 'connect')}, at "
                f"{duration(report.recent.connect.mean)} each: connections are closed or "
                "broken as fast as they open.",
                "Do not close a lent connection or cancel its statement; leave the block. "
                "Check max_lifetime too.",
                "None.",
                {"connects": counts.connects, "discarded": counts.discarded, "leases": leases},
                site=site.name if site else None,
                route=site.route if site else None,
            ),
        )


def too_much_traffic(evidence: Evidence, explained: bool) -> Iterator[Verdict]:
    """`explained` says that other findings account for most of the connections' time."""
    report, strained, waits = evidence.report, evidence.strained, evidence.queueing
    if not evidence.hurts:
        return
    (setting, size), seconds, served = evidence.limit, evidence.seconds, max(1, strained.hold.count)
    hold = max(evidence.busy / (strained.hold.count or len(evidence.working) or 1), 1e-6)
    arrivals = strained.wait.count + strained.counts.gate_shed + report.gauges.waiting_at_gate
    excess, peak = arrivals / served, strained.peak_waiting
    figures = {"arrivals": arrivals / seconds, "hold": hold, "ceiling": size / hold, "peak_waiting": peak}
    figures |= evidence.suffering()
    ceiling = (
        f"{counted(size, 'connection')}, each held {duration(hold)}, can serve {rate(size / hold)} at most"
    )
    if not evidence.busy:  # as when the rest of a fleet has them all
        ceiling, figures["ceiling"] = "the pool had no connection to lend", 0.0

    # A queue that grows steadily says by how much the pool is short. One that comes at once, or stands,
    # is a crowd of callers, and no pool is large enough for each to have its own.
    steady = excess >= 1.1 and 2 * strained.surge < peak
    crowd = peak >= max(64, _DEEP * size) and not steady
    flood = strained.surge >= max(150, _FLOOD * size)
    gate = evidence.queues.get("gate", Waits())
    at_gate = gate.count > 0 and evidence.busy < 0.5 * size * seconds and 2 * gate.delayed > waits.delayed
    hopeless = excess >= _HOPELESS and (waits.shed > 0 or peak >= _DEEP * size or served > size)
    if flood or (not explained and (crowd or hopeless or at_gate or 4 * waits.shed >= arrivals)):
        bound = max(size, int(size / hold * min(1.0, report.limits.acquire_timeout / 2)))
        if at_gate:
            cause = "the middleware admits too few at once to keep the pool busy"
            remedy = "Raise the middleware's concurrency= if the process has room; otherwise add processes."
        elif waits.shed:
            cause, remedy = ceiling, "Add capacity or slow the callers down; shedding is already at work."
        else:
            cause = ceiling
            remedy = f"Bound inbound work, with the middleware or max_waiting={bound}, and shed the rest."
        yield Verdict(
            1.05 if flood else _ordinary_weight(evidence),
            Finding(
                "overload",
                f"Up to {counted(peak, 'request')} waited at once and "
                f"{rate(arrivals / seconds)} arrived, but "
                f"{cause}. {waits.timeouts:,} timed out, and the queue shed {waits.shed:,}.",
                remedy,
                "Refused requests are visible errors, in place of slow answers for all.",
                {**figures, "max_waiting": bound},
            ),
        )
        return
    server, room = evidence.server, evidence.server_room
    if explained or evidence.server_is_full:
        return
    if not evidence.refused and (waits.seconds < 0.75 * evidence.busy or _is_contained(evidence)):
        return
    wanted = size * excess * _HEADROOM if steady else min(size + waits.seconds / seconds, 4 * size)
    wanted = max(size + 1, ceil(wanted) if room is None else min(ceil(wanted), size + room))
    remedy = _enlarge(report, setting, size, wanted)
    if server is not None:
        figures |= {"server_used": server.used, "server_limit": server.limit}
    yield Verdict(
        _ordinary_weight(evidence),
        Finding(
            "undersized",
            f"{f'Holds are short, but {ceiling}' if evidence.busy else ceiling.capitalize()}. "
            f"{counted(waits.delayed, 'request')} waited, "
            f"{duration(figures['mean_wait'])} on average, and {waits.timeouts:,} timed out. "
            + (
                f"The server uses {server.used} of {server.limit}."
                if server
                else "The server's use is unknown."
            ),
            f"{remedy}. `forebay tune` shows whether the server gains from more.{evidence.lane_advice()}",
            f"{counted((wanted - size) * report.pools, 'more server connection')}.",
            {**figures, "size": size, "wanted": wanted},
        ),
    )


def _enlarge(report: Report, setting: str, size: int, wanted: int) -> str:
    limits, more = report.limits, wanted - size
    fleet = f"the fleet's max_connections from {limits.fleet} to {limits.fleet + more * report.pools}"
    if setting == "fleet":
        return f"Raise {fleet}"
    if setting == "lanes":
        return f"Raise the lane's cap from about {size} to {wanted}"
    if setting != "max_connections":
        also = setting == "max_per_tenant" and wanted > limits.capacity
        return f"Raise {setting} from {size} to {wanted}{', and max_connections with it' * also}"
    if 0 < limits.fleet < report.budget + more * report.pools:
        return f"Raise {fleet}, and the pool's own, if that is set, likewise"
    return f"Raise max_connections from {limits.max_connections} to {limits.max_connections + more}"


def _is_contained(evidence: Evidence) -> bool:
    """One tenant queues at a low cap of its own while others are served, which is what the cap is for."""
    limits, tenants = evidence.report.limits, evidence.strained.tenants
    at_own_cap = evidence.limit[0] == "max_per_tenant" and 2 * limits.tenant_cap <= limits.capacity
    delayed = [tenant.delayed for tenant in tenants]
    return at_own_cap and len(tenants) > 1 and max(delayed) >= 0.9 * sum(delayed)


def _ordinary_weight(evidence: Evidence) -> float:
    """More connections come after any fault that is worth a finding."""
    return MATERIAL * 0.99 * max(0.5, evidence.share(evidence.busy))

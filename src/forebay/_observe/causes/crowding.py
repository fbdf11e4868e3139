"""Causes in who uses the pool: one job, one tenant, or too many tenants."""

from collections.abc import Iterator
from math import ceil

from forebay._observe.causes.holding import SLOW, is_held_outside
from forebay._observe.evidence import MATERIAL, MOST, Evidence, Load, Verdict, at, counted, is_starved, rate
from forebay._observe.finding import Finding
from forebay._observe.report import Report, Usage
from forebay._observe.stats import duration

_MANY_TENANTS, _CROWD = 8, 50
_FEW_PASSES = 3


def background_starvation(evidence: Evidence) -> Iterator[Verdict]:
    report, strained = evidence.report, evidence.strained
    calm_seconds = report.recent.seconds - strained.seconds
    while_strained = {site.name: site for site in strained.sites}
    serves_requests = any(site.requests for site in report.recent.sites)

    def in_calm(usage: Usage) -> tuple[int, float]:
        other = while_strained.get(usage.name) or Usage()
        late = [holder.held for holder in strained.outlasted if holder.site == usage.name]
        return usage.leases - other.leases - len(late), usage.held - other.held - sum(late)

    def is_job(load: Load) -> bool:
        usage = load.usage
        if usage.requests or (usage.route is None and _runs_in_a_request(evidence, usage)):
            return False
        rests = in_calm(usage)[1] * evidence.seconds <= MATERIAL * load.held * calm_seconds
        return bool(usage.background) or (rests and load.held > 0)

    jobs = {name: load for name, load in evidence.loads.items() if is_job(load)}
    share = evidence.share(sum(load.held - load.nested for load in jobs.values()))
    if share < MOST:
        return
    load = max(jobs.values(), key=lambda load: load.held)
    jobs = {name: other for name, other in jobs.items() if other.held >= load.held / 10}
    victims = [site for site in strained.sites if site.name not in jobs]
    delayed = sum(site.delayed for site in victims)
    served_in_calm = sum(in_calm(site)[0] for site in report.recent.sites if site.name not in jobs)
    comes_and_goes = calm_seconds >= 0.3 and served_in_calm >= max(10, sum(s.leases for s in victims) / 4)
    if is_held_outside(load) and strained.spells < 2:  # it may as well be new code in a request
        comes_and_goes = False
    is_certain = comes_and_goes or load.usage.background or serves_requests
    # A job that never pauses: nothing is wrong with its leases, yet it is mostly other lines that wait.
    is_sound = load.in_database < SLOW * load.leases and not is_held_outside(load)
    starves = 2 * sum(site.delayed for site in victims if is_starved(site)) > evidence.queueing.delayed
    if not delayed or not (is_certain or (is_sound and starves)):
        return
    site, route, size = load.usage.name, load.usage.route, evidence.limit[1]
    holding, lane = min(size, share * evidence.slot_time / evidence.seconds), max(1, size // 4)
    remedy = (
        f'Lower its lane, with lanes={{"background": {lane}}}.'
        if load.usage.background
        else f'Pass lane="background" at {site}. That lane takes at most {report.limits.background_lane}.'
    )
    yield Verdict(
        1 + share if is_certain else MATERIAL,
        Finding(
            "background-starvation",
            f"{'Waiting comes and goes with' if comes_and_goes else 'Requests queue behind'} the job at "
            f"{at(site, route)}. While it ran it held {holding:.1f} of {size} connections, "
            f"and {counted(delayed, 'other request')} waited.",
            remedy,
            "The job takes longer, even when the other connections are idle.",
            {"share": share, "holding": holding, "spells": strained.spells, **evidence.suffering()},
            site=site,
            route=route,
        ),
    )


def _runs_in_a_request(evidence: Evidence, usage: Usage) -> bool:
    """For a site none of whose requests has ended yet."""
    return any(holder.site == usage.name and holder.standing == "request" for holder in evidence.working)


def noisy_tenant(evidence: Evidence) -> Iterator[Verdict]:
    tenants, limits = evidence.strained.tenants, evidence.report.limits
    held = evidence.tenant_time
    if len(held) < 2:
        return
    name, runner_up, *_ = sorted(held, key=held.__getitem__, reverse=True)
    share, holding = evidence.share(held[name]), min(limits.tenant_cap, held[name] / evidence.seconds)
    others = [tenant for tenant in tenants if tenant.name != name]
    delayed = sum(tenant.delayed for tenant in others)
    # The more tenants are at work, the less of the whole one needs to stand out.
    # Fair queueing holds it down as well, to not much over half where several others are busy.
    least = 0.8 if not delayed else 0.75 if len(others) == 1 else MOST
    stands_out = share >= least or (delayed and share >= 0.45 and held[name] >= 3 * held[runner_up])
    if not stands_out or 2 * limits.tenant_cap <= limits.capacity:
        return
    if not delayed and 2 * holding < limits.capacity * 0.8:
        return
    cap = max(1, min(limits.tenant_cap - 1, ceil(limits.capacity / (2 if len(others) == 1 else 3))))
    site = max(evidence.loads.values(), key=lambda load: load.held).usage
    harm = f"{counted(delayed, 'request')} of other tenants waited" if delayed else "its own requests queue"
    yield Verdict(
        0.9 + share,
        Finding(
            "noisy-tenant",
            f"Tenant {name!r} has {share:.0%} of the connections' time, about {holding:.1f} "
            f"of {limits.capacity} "
            f"connections, while {harm}.",
            f"Lower max_per_tenant from {limits.tenant_cap} to {cap}.",
            "That tenant waits longer, and no tenant can use the whole pool at quiet times.",
            {
                "share": share,
                "holding": holding,
                "others_delayed": delayed,
                "cap": cap,
                **evidence.suffering(),
            },
            site=site.name,
            route=site.route,
            tenant=name,
        ),
    )


def tenant_sweep(evidence: Evidence) -> Iterator[Verdict]:
    report = evidence.report
    evictions = report.recent.counts.evictions
    sweeps = [site for site in report.recent.sites if _sweeps(evidence, site)]
    if not sweeps:
        return
    site = max(sweeps, key=lambda site: (site.tenants_a_request, site.tenants))
    visited = site.tenants_a_request if site.tenants_a_request > 1 else site.tenants
    active = max(visited, report.gauges.active_tenants)
    who = f"One request at {at(site.name, site.route)}" if site.tenants_a_request > 1 else site.name
    cost = f" The pool evicted {counted(evictions, 'connection')} meanwhile." if evictions else ""
    yield Verdict(
        2.1 if evictions or _is_to_blame(evidence, site) else 0.1,
        Finding(
            "tenant-sweep",
            f"{who} visited {visited:,} of the {active:,} active tenants.{cost}",
            "If it looks for one tenant, ask pool.owner_index(), which visits 1. If it must visit all, use "
            f"pool.each_tenant(), which takes at most {report.limits.background_lane} of the connections.",
            "An index must be kept up to date, and a bounded sweep takes longer.",
            {"visited": visited, "active_tenants": active, "evictions": evictions, **evidence.suffering()},
            site=site.name,
            route=site.route,
        ),
    )


def _is_to_blame(evidence: Evidence, site: Usage) -> bool:
    return site.name in evidence.loads and evidence.share(evidence.loads[site.name].held) >= 0.5


def _sweeps(evidence: Evidence, site: Usage) -> bool:
    """Ordinary traffic reaches most tenants from one line too, so something must set this line apart."""
    report = evidence.report
    recent, many = report.recent, max(_MANY_TENANTS, report.gauges.active_tenants / 2)
    if 2 * site.background > site.leases or not site.tenants:
        return False
    if site.tenants_a_request:
        return site.tenants_a_request >= min(many, _CROWD)
    if site.tenants < many or not (
        recent.counts.evictions >= site.tenants / 4 or _is_to_blame(evidence, site)
    ):
        return False
    passes = ceil(site.leases / site.tenants)
    others = [other for other in recent.sites if other is not site and other.tenants]
    if not others:  # then it must have gone round evenly, and only a few times
        return passes <= _FEW_PASSES and all(tenant.leases <= passes for tenant in recent.tenants)
    reach = max(other.tenants for other in others)
    narrow = reach <= min(site.tenants / 2, max(report.limits.capacity, site.tenants / 4))
    return narrow and (passes <= _FEW_PASSES or sum(other.leases for other in others) >= site.leases / 10)


def churn_share(report: Report) -> float:
    """The part of the connections' time that went on connecting."""
    recent = report.recent
    return recent.connect.sum / (recent.connect.sum + recent.hold.sum or 1)


def tenant_churn(evidence: Evidence) -> Iterator[Verdict]:
    report = evidence.report
    recent, capacity, active = report.recent, report.limits.capacity, report.gauges.active_endpoints
    leases = recent.hold.count - sum(site.background for site in recent.sites)
    # A sweep evicts once for each tenant that it visits, and that is not the traffic's doing.
    swept = sum(site.leases if _sweeps(evidence, site) else site.background for site in recent.sites)
    alone = sum(site.tenants > 0 for site in recent.sites) == 1 and not recent.sites[0].tenants_a_request
    if alone and recent.sites[0].leases > recent.sites[0].tenants:  # going round again, it may be either
        swept = sum(site.background for site in recent.sites)
    evictions = recent.counts.evictions - swept
    cold = min(1.0, evictions / max(1, leases))
    least = {"resident": 2.0, "cold starts": 0.03, "thrashing": 0.01}[report.regime]
    if evictions < max(10, capacity) or cold < least:
        return
    reconnects, p50, p99 = evictions / max(recent.seconds, 0.1), *map(recent.wait.quantile, (0.5, 0.99))
    budget = report.limits.max_connections + ceil(
        (active - capacity) * report.limits.max_connections / capacity
    )
    room = evidence.server_room
    fits = room is None or budget <= report.limits.max_connections + room
    larger = (
        f"Raise max_connections to {budget:,}, or route"
        if fits
        else f"The server has no room for {budget:,} connections. Route"
    )
    yield Verdict(
        churn_share(report),
        Finding(
            "tenant-churn",
            f"{active:,} active tenants take turns on {capacity} connections "
            f"({report.regime}). {cold:.0%} of "
            f"requests need a new connection, {rate(reconnects)}, at {duration(recent.connect.mean)} each. "
            f"The median wait is {duration(p50)} and the 99th percentile {duration(p99)}.",
            f"{larger} each tenant to one of {ceil(active / capacity)} "
            "processes, or let tenants share an endpoint, with a schema or a row policy each.",
            "More server connections; or a sticky load balancer; or a migration and weaker isolation.",
            {
                "active_tenants": active,
                "cold_share": cold,
                "evictions": evictions,
                "connect_time": recent.connect.mean,
                "wait_p50": p50,
                "wait_p99": p99,
                "max_connections": budget,
            },
        ),
    )

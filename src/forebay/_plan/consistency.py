"""Mistakes that show only in several keys of a plan together."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import Any, NoReturn

from forebay._errors import ConfigError
from forebay._plan.libraries import FOREBAY, PARTICULAR_KEYS
from forebay._plan.model import Plan, Service
from forebay._plan.origins import Origins, Place
from forebay._plan.values import quoted


def check(origins: Origins, plan: Plan) -> None:
    database = plan.database
    if database.usable < 1:
        origins.fail(
            ("database", 0, "reserved" if database.reserved else "max_connections"),
            f"{database.kept_back} reserved slots leave none of {database.limit}; raise max_connections",
        )
    if database.engine != "mongodb":
        _only_for(origins, "database", 0, ("members", "monitoring"), 'engine = "mongodb"')
    named: dict[str, Iterable[Any]] = {
        "service": plan.services,
        "fleet": plan.fleets,
        "proxy": plan.proxies,
    }
    names = {table: [entry.name for entry in entries] for table, entries in named.items()}
    for table, listed in names.items():
        for index, name in enumerate(listed):
            if name in listed[:index]:
                origins.fail(
                    (table, index, "name"), f"{quoted(name)} is taken; give each {table} its own name"
                )
    _check_reference(origins, ("traffic", 0, "service"), plan.traffic.service, names)
    for index, service in enumerate(plan.services):
        _check_service(origins, plan, index, service)
        _check_reference(origins, ("service", index, "fleet"), service.fleet, names)
        _check_reference(origins, ("service", index, "proxy"), service.proxy, names)
    for index, proxy in enumerate(plan.proxies):
        _check_reference(origins, ("proxy", index, "fleet"), proxy.fleet, names)
        if database.engine != "postgresql":
            origins.fail(
                ("proxy", index, ""), f"these proxies do not speak {database.engine}; remove the proxy"
            )
        if proxy.kind != FOREBAY:
            _only_for(origins, "proxy", index, ("fleet",), 'kind = "forebay"')
    used = {
        "fleet": {each.fleet for each in plan.services} | {each.fleet for each in plan.proxies},
        "proxy": {each.proxy for each in plan.services},
    }
    for table, users in used.items():
        for index, name in enumerate(names[table]):
            if name not in users:
                mend = f"add {table} = {quoted(name)} to a service, or remove it"
                origins.fail((table, index, "max_connections"), f"no service uses this {table}; {mend}")
    if plan.traffic.rate and plan.traffic.trace:
        origins.fail(("traffic", 0, "rate"), "a trace has its own rate; give a rate or a trace, not both")


def _only_for(origins: Origins, table: str, index: int, keys: Iterable[str], condition: str) -> None:
    for key in keys:
        if (table, index, key) in origins.given:
            origins.fail((table, index, key), f"{key} applies only with {condition}; remove it")


def _check_reference(
    origins: Origins, place: Place, name: str | None, names: Mapping[str, list[str]]
) -> None:
    table = place[2]
    if name is not None and name not in names[table]:
        if not names[table]:
            origins.fail(place, f"there is no {table}; add a [[{table}]] table with name = {quoted(name)}")
        origins.refuse_unknown(place, name, names[table], table)


def _check_service(origins: Origins, plan: Plan, index: int, service: Service) -> None:
    def fail(key: str, problem: str) -> NoReturn:
        origins.fail(("service", index, key), problem)

    library = service.library
    for key in sorted(PARTICULAR_KEYS - set(library.keys)):
        if ("service", index, key) in origins.given:
            fail(key, f"{key} does not apply to {service.pool}, which takes {', '.join(library.keys)}")
    if plan.database.engine not in library.engines:
        engines = " or ".join(library.engines)
        fail("pool", f"{service.pool} does not speak {plan.database.engine}; set engine to {engines}")
    if service.most_replicas < service.replicas:
        fail("max_replicas", f"max_replicas is below replicas; raise it to {service.replicas} or more")
    check_floor(origins, index, service)
    if service.fleet and service.pool != FOREBAY:
        fail("fleet", f"{service.pool} cannot join a fleet budget; use forebay, or a proxy")
    if service.fleet and service.proxy:
        fail("fleet", "behind a proxy it is the proxy that holds the server's sockets; give it the fleet")
    if service.per_tenant and not (plan.tenants.count or plan.traffic.trace):
        fail(
            "per_tenant",
            "a pool for each tenant needs their number; set count under [tenants], or --tenants",
        )
    rate = service.rate or (service is plan.served and plan.traffic.rate)
    if rate and not (service.hold or plan.traffic.hold):
        place = ("service", index, "rate") if service.rate else ("traffic", 0, "rate")
        origins.fail(place, 'a rate needs the time that a request holds its connection, as in hold = "5ms"')
    if service.rate and service is plan.served and (plan.traffic.rate or plan.traffic.trace):
        fail("rate", "this service also gets the traffic of [traffic]; keep one, or set service there")
    if service.pool == FOREBAY:
        if service.base and service.max_per_tenant:
            fail("base", "base and max_per_tenant both set the tenant's cap; keep one")
        if service.floor and not service.base:
            fail("floor", "floor belongs to the logarithmic cap; add base")
        try:
            budget = service.settings().max_connections
        except ConfigError as error:
            fail("central", str(error))
        if plan.database.engine == "mongodb" and budget - service.central < 2:
            fail("size", "a MongoDB client needs a monitor and a socket; leave tenants at least 2")
        if (service.fleet_budget or inf) < (least := plan.least_share(service)):
            origins.fail(
                (
                    "fleet",
                    [each.name for each in plan.fleets].index(service.fleet or ""),
                    "max_connections",
                ),
                f"a process of {service.name} needs {least} sockets to serve; raise the fleet's budget",
            )


def check_floor(origins: Origins, index: int, service: Service) -> None:
    if service.base and (service.floor or 0) > service.base:
        origins.fail(("service", index, "floor"), f"floor is above base; lower it to {service.base} or less")

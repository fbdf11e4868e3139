"""From a plan file and flags to a checked plan. Each mistake names its line, or its flag, and the mend."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from forebay._errors import ConfigError
from forebay._plan import model
from forebay._plan.demand import window_sockets
from forebay._plan.libraries import FOREBAY, LIBRARIES, PARTICULAR_KEYS, WINDOW, WINDOW_KEYS
from forebay._plan.model import Plan, Service
from forebay._plan.values import figure, quoted, squeezed
from forebay._settings import refuse_unknown

MOST_BYTES = 1_000_000
MOST_ENTRIES = 200
_TABLES: dict[str, type] = {
    "database": model.Database,
    "deploy": model.Deploy,
    "tenants": model.Tenants,
    "traffic": model.Traffic,
    "routing": model.Routing,
    "retry": model.Retry,
}
_LISTS: dict[str, type] = {
    "service": Service,
    "fleet": model.Fleet,
    "proxy": model.Proxy,
    "other": model.Other,
}
_SPELLINGS = {
    "service": {
        **{squeezed(library.calls_size): "size" for library in LIBRARIES.values()},
        "maxchildren": "size",
        "maxoverflow": "overflow",
        "workers": "processes",
        "centralconnections": "central",
    },
    "proxy": {
        "defaultpoolsize": "pool_size",
        "maxuserconnections": "max_connections",
        "maxclientconn": "max_clients",
    },
}
_RIVALS = {"rate": "trace", "trace": "rate"}  # a flag for one replaces the other in the file
_TRACE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".log", ".gz"}
_HEADER = re.compile(r"""\s*\[\[?\s*["']?([^\]"'.]+?)["']?\s*[\].]""")
_KEY = re.compile(r"""\s*["']?([^\s="'#.]+)["']?\s*[=.]""")

Place = tuple[str, int, str]  # a table, which one of that name, and a key or ""


class Flag(NamedTuple):
    """A value from the command line. It replaces the file's."""

    option: str
    table: str
    key: str
    value: object


def load(path: Path | None, flags: Iterable[Flag] = ()) -> Plan:
    reader = _Reader(path)
    plan = reader.plan(list(flags))
    reader.check(plan)
    return plan


def _lines_of_keys(text: str) -> dict[Place, int]:
    """tomllib keeps no positions. A key inside an inline table is found at its table's line."""
    lines: dict[Place, int] = {}
    seen: Counter[str] = Counter()
    table = None
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            table = header[1].lower()
            seen[table] += 1
            lines[table, seen[table] - 1, ""] = number
        elif key := _KEY.match(line):
            lines.setdefault((table, seen[table] - 1, key[1]) if table else (key[1].lower(), 0, ""), number)
    return lines


class _Reader:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._origins: dict[Place, str] = {}
        self._given: set[Place] = set()
        self._flagged: set[Place] = set()
        self._notes: list[str] = []
        self._document: dict[str, Any] = {} if path is None else self._parse(path)

    def _parse(self, path: Path) -> dict[str, Any]:
        if path.suffix.lower() in _TRACE_SUFFIXES:
            raise ConfigError(f"{path} is named like a trace, and a plan is TOML; give a trace with --trace")
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise ConfigError(f"{path} is over {MOST_BYTES:,} bytes; if it is a trace, give it with --trace")
        try:
            text = re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
            document = tomllib.loads(text)
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
        except RecursionError:
            raise ConfigError(f"{path}: values are nested too deeply; a plan has only flat tables") from None
        except ValueError as error:
            raise ConfigError(_syntax_error(path, text, str(error))) from None
        self._origins = {place: f"{path}, line {line}" for place, line in _lines_of_keys(text).items()}
        return document

    def fail(self, place: Place, problem: str) -> NoReturn:
        table, index, _ = place
        origins = (self._origins.get(each) for each in (place, (table, index, ""), (table, 0, "")))
        origin = next(filter(None, origins), self._path)
        raise ConfigError(f"{origin}: {problem}" if origin else problem) from None

    def _refuse_unknown(self, place: Place, name: str, known: Iterable[str], kind: str) -> None:
        try:
            refuse_unknown([name[:100]], known, kind)
        except ConfigError as error:
            self.fail(place, str(error))

    def plan(self, flags: list[Flag]) -> Plan:
        tables = self._tables()
        if self._path is not None and not tables["service"]:
            self.fail(
                ("service", 0, ""), "there is no service; add a [[service]] table with a name and a pool"
            )
        both_flagged = _RIVALS.keys() <= {flag.key for flag in flags if flag.table == "traffic"}
        for flag in flags:
            entries = tables[flag.table] = tables[flag.table] or [{}]
            index = 0
            if flag.table == "service":
                chosen = (tables["traffic"] or [{}])[0].get("service")
                index = next(
                    (i for i, each in enumerate(entries) if chosen and each.get("name") == chosen), 0
                )
            if flag.table == "traffic" and flag.key in _RIVALS and not both_flagged:
                entries[0].pop(_RIVALS[flag.key], None)
            entries[index][flag.key] = flag.value
            self._origins[flag.table, index, flag.key] = flag.option
            self._flagged.add((flag.table, index, flag.key))
        built = {
            table: [self._build(kind, table, index, entry) for index, entry in enumerate(tables[table])]
            for table, kind in (_TABLES | _LISTS).items()
        }
        single = {
            name: built[name][0] if built[name] else kind()
            for name, kind in _TABLES.items()
            if name != "retry"
        }
        services = built["service"] or [Service()]
        if self._path is None:  # flags describe one service, so a fleet or a proxy is its own
            services[0] = replace(services[0], **{name: name for name in ("fleet", "proxy") if built[name]})
        budgets = {fleet.name: fleet.max_connections for fleet in built["fleet"]}
        services = [
            self._without_window(index, replace(each, fleet_budget=budgets.get(each.fleet)))
            for index, each in enumerate(services)
        ]
        if ("database", 0, "engine") not in self._given:
            engine = min((each.library.engines for each in services), key=len)[0]
            single["database"] = replace(single["database"], engine=engine)
        trace = single["traffic"].trace
        if trace and self._path and not any(flag.key == "trace" for flag in flags):
            single["traffic"] = replace(single["traffic"], trace=str(self._path.parent / trace))
        return Plan(
            services=tuple(services),
            fleets=tuple(built["fleet"]),
            proxies=tuple(built["proxy"]),
            others=tuple(built["other"]),
            retry=next(iter(built["retry"]), None),
            notes=tuple(self._notes),
            **single,
        )

    def _without_window(self, index: int, service: Service) -> Service:
        """A tenant window's keys may stay in the file while `pool` is changed to try another kind."""
        given = {key for key in WINDOW_KEYS if ("service", index, key) in self._given}
        if service.pool == FOREBAY and "window" in given and not service.size:
            self._check_floor(index, service)
            size = window_sockets(replace(service, pool=WINDOW))
            self._notes.append(
                f"{service.name} has a window and no size, so its budget is that window's {figure(size)}."
            )
            self._given.remove(("service", index, "window"))
            return replace(service, size=size)
        foreign = given - set(service.library.keys)
        if unused := {key for key in foreign if ("service", index, key) not in self._flagged}:
            self._given -= {("service", index, key) for key in unused}
            self._notes.append(
                f"{service.name} is counted as {service.pool}, without its {', '.join(sorted(unused))}:"
                f' for a window of pools, set pool = "{WINDOW}".'
            )
        return replace(service, **{key: getattr(Service, key) for key in unused})

    def _check_floor(self, index: int, service: Service) -> None:
        if service.base and (service.floor or 0) > service.base:
            self.fail(("service", index, "floor"), f"floor is above base; lower it to {service.base} or less")

    def _tables(self) -> dict[str, list[dict[str, Any]]]:
        tables: dict[str, list[dict[str, Any]]] = {name: [] for name in _TABLES | _LISTS}
        for written, content in self._document.items():
            table = written.lower()
            place = (table, 0, "")
            if table == "version":
                if content != model.FORMAT:
                    self.fail(place, f"this forebay reads version = {model.FORMAT}, not {quoted(content)}")
                continue
            entries = content if isinstance(content, list) else [content]
            if not all(isinstance(entry, dict) for entry in entries):
                homes = [f"[{name}]" for name, kind in (_TABLES | _LISTS).items() if table in _keys(kind)]
                mend = f"move it under {' or '.join(homes)}" if homes else "put keys under a table's heading"
                self.fail(place, f"{quoted(written)} is not a table; {mend}")
            self._refuse_unknown(place, table, tables, "table")
            most = MOST_ENTRIES if table in _LISTS else 1
            if len(tables[table]) + len(entries) > most:
                self.fail((table, most, ""), f"a plan has at most {most} of [{table}]; merge them")
            tables[table] += [self._respelled(table, index, entry) for index, entry in enumerate(entries)]
        return tables

    def _respelled(self, table: str, index: int, entry: Mapping[str, Any]) -> dict[str, Any]:
        keys = _keys((_TABLES | _LISTS)[table])
        spellings = _SPELLINGS.get(table, {}) | {squeezed(key): key for key in keys}
        respelled: dict[str, Any] = {}
        for written, value in entry.items():
            key, place = spellings.get(squeezed(written), written), (table, index, written)
            self._refuse_unknown(place, key, keys, f"[{table}] key")
            if key in respelled:
                self.fail(place, f"{quoted(written)} sets {key} a second time; keep one")
            respelled[key] = value
            if place in self._origins:
                self._origins[table, index, key] = self._origins[place]
        return respelled

    def _build(self, kind: type, table: str, index: int, entry: Mapping[str, Any]) -> Any:
        checked = {}
        for field in fields(kind):
            place = (table, index, field.name)
            if field.name in entry:
                self._given.add(place)
                try:
                    checked[field.name] = field.metadata["check"](entry[field.name])
                except ValueError as expected:
                    self.fail(place, f"{field.name} is {quoted(entry[field.name])}; set it to {expected}")
            elif field.default is MISSING:
                self.fail(place, f"[{table}] lacks {field.name}; add it")
            elif (table, field.name) == ("service", "pool") and self._path is not None:
                self.fail(place, f"this service lacks pool; set it to one of {', '.join(LIBRARIES)}")
        return kind(**checked)

    def check(self, plan: Plan) -> None:
        database = plan.database
        if database.usable < 1:
            self.fail(
                ("database", 0, "reserved" if database.reserved else "max_connections"),
                f"{database.kept_back} reserved slots leave none of {database.limit}; raise max_connections",
            )
        if database.engine != "mongodb":
            self._only_for("database", 0, ("members", "monitoring"), 'engine = "mongodb"')
        named: dict[str, Iterable[Any]] = {
            "service": plan.services,
            "fleet": plan.fleets,
            "proxy": plan.proxies,
        }
        names = {table: [entry.name for entry in entries] for table, entries in named.items()}
        for table, listed in names.items():
            for index, name in enumerate(listed):
                if name in listed[:index]:
                    self.fail(
                        (table, index, "name"), f"{quoted(name)} is taken; give each {table} its own name"
                    )
        self._check_reference(("traffic", 0, "service"), plan.traffic.service, names)
        for index, service in enumerate(plan.services):
            self._check_service(plan, index, service)
            self._check_reference(("service", index, "fleet"), service.fleet, names)
            self._check_reference(("service", index, "proxy"), service.proxy, names)
        for index, proxy in enumerate(plan.proxies):
            self._check_reference(("proxy", index, "fleet"), proxy.fleet, names)
            if database.engine != "postgresql":
                self.fail(
                    ("proxy", index, ""), f"these proxies do not speak {database.engine}; remove the proxy"
                )
            if proxy.kind != FOREBAY:
                self._only_for("proxy", index, ("fleet",), 'kind = "forebay"')
        used = {
            "fleet": {each.fleet for each in plan.services} | {each.fleet for each in plan.proxies},
            "proxy": {each.proxy for each in plan.services},
        }
        for table, users in used.items():
            for index, name in enumerate(names[table]):
                if name not in users:
                    mend = f"add {table} = {quoted(name)} to a service, or remove it"
                    self.fail((table, index, "max_connections"), f"no service uses this {table}; {mend}")
        if plan.traffic.rate and plan.traffic.trace:
            self.fail(("traffic", 0, "rate"), "a trace has its own rate; give a rate or a trace, not both")

    def _only_for(self, table: str, index: int, keys: Iterable[str], condition: str) -> None:
        for key in keys:
            if (table, index, key) in self._given:
                self.fail((table, index, key), f"{key} applies only with {condition}; remove it")

    def _check_reference(self, place: Place, name: str | None, names: Mapping[str, list[str]]) -> None:
        table = place[2]
        if name is not None and name not in names[table]:
            if not names[table]:
                self.fail(place, f"there is no {table}; add a [[{table}]] table with name = {quoted(name)}")
            self._refuse_unknown(place, name, names[table], table)

    def _check_service(self, plan: Plan, index: int, service: Service) -> None:
        def fail(key: str, problem: str) -> NoReturn:
            self.fail(("service", index, key), problem)

        library = service.library
        for key in sorted(PARTICULAR_KEYS - set(library.keys)):
            if ("service", index, key) in self._given:
                fail(key, f"{key} does not apply to {service.pool}, which takes {', '.join(library.keys)}")
        if plan.database.engine not in library.engines:
            engines = " or ".join(library.engines)
            fail("pool", f"{service.pool} does not speak {plan.database.engine}; set engine to {engines}")
        if service.most_replicas < service.replicas:
            fail("max_replicas", f"max_replicas is below replicas; raise it to {service.replicas} or more")
        self._check_floor(index, service)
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
            self.fail(place, 'a rate needs the time that a request holds its connection, as in hold = "5ms"')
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
            if (service.fleet_budget or inf) < (least := plan.least(service)):
                self.fail(
                    (
                        "fleet",
                        [each.name for each in plan.fleets].index(service.fleet or ""),
                        "max_connections",
                    ),
                    f"a process of {service.name} needs {least} sockets to serve; raise the fleet's budget",
                )


def _keys(kind: type) -> list[str]:
    return [field.name for field in fields(kind) if field.metadata]


def _syntax_error(path: Path, text: str, message: str) -> str:
    lines = text.rstrip().split("\n")
    found = re.search(r"at line (\d+)", message)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    problem = re.sub(r" \(at .*", "", message)[:200]
    if "\xa0" in lines[number - 1]:
        mend = "replace its no-break space with a plain one"
    elif "overwrite" in message or "twice" in message or "Cannot" in message:
        mend = "give each key once in a table, and write [[service]] with two brackets to repeat it"
    else:
        mend = 'write key = value, with text and units in straight quotes ("50ms") and plain numbers (1500.5)'
    return f"{path}, line {number}: {problem} in {quoted(lines[number - 1].strip())}; {mend}"

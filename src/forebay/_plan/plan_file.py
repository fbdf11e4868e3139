"""From a plan file and flags to a checked plan. Each mistake names its line, or its flag, and the mend."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from forebay._errors import ConfigError
from forebay._plan import consistency, model
from forebay._plan.demand import window_sockets
from forebay._plan.libraries import FOREBAY, LIBRARIES, WINDOW, WINDOW_KEYS
from forebay._plan.model import Plan, Service
from forebay._plan.origins import Origins, Place
from forebay._plan.values import figure, quoted, squeezed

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


class Flag(NamedTuple):
    """A value from the command line. It replaces the file's."""

    option: str
    table: str
    key: str
    value: object


def load(path: Path | None, flags: Iterable[Flag] = ()) -> Plan:
    origins = Origins(path)
    plan = _Reader(path, origins).plan(list(flags))
    consistency.check(origins, plan)
    return plan


class _Reader:
    def __init__(self, path: Path | None, origins: Origins) -> None:
        self._path, self._origins = path, origins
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
        self._origins.note_lines(text)
        return document

    def plan(self, flags: list[Flag]) -> Plan:
        tables = self._tables()
        if self._path is not None and not tables["service"]:
            self._origins.fail(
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
            self._origins.written_at[flag.table, index, flag.key] = flag.option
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
        if ("database", 0, "engine") not in self._origins.given:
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
        given = {key for key in WINDOW_KEYS if ("service", index, key) in self._origins.given}
        if service.pool == FOREBAY and "window" in given and not service.size:
            consistency.check_floor(self._origins, index, service)
            size = window_sockets(replace(service, pool=WINDOW))
            self._notes.append(
                f"{service.name} has a window and no size, so its budget is that window's {figure(size)}."
            )
            self._origins.given.remove(("service", index, "window"))
            return replace(service, size=size)
        foreign = given - set(service.library.keys)
        if unused := {key for key in foreign if ("service", index, key) not in self._flagged}:
            self._origins.given -= {("service", index, key) for key in unused}
            self._notes.append(
                f"{service.name} is counted as {service.pool}, without its {', '.join(sorted(unused))}:"
                f' for a window of pools, set pool = "{WINDOW}".'
            )
        return replace(service, **{key: getattr(Service, key) for key in unused})

    def _tables(self) -> dict[str, list[dict[str, Any]]]:
        tables: dict[str, list[dict[str, Any]]] = {name: [] for name in _TABLES | _LISTS}
        for written, content in self._document.items():
            table = written.lower()
            place = (table, 0, "")
            if table == "version":
                if content != model.FORMAT:
                    self._origins.fail(
                        place, f"this forebay reads version = {model.FORMAT}, not {quoted(content)}"
                    )
                continue
            entries = content if isinstance(content, list) else [content]
            if not all(isinstance(entry, dict) for entry in entries):
                homes = [f"[{name}]" for name, kind in (_TABLES | _LISTS).items() if table in _keys(kind)]
                mend = f"move it under {' or '.join(homes)}" if homes else "put keys under a table's heading"
                self._origins.fail(place, f"{quoted(written)} is not a table; {mend}")
            self._origins.refuse_unknown(place, table, tables, "table")
            most = MOST_ENTRIES if table in _LISTS else 1
            if len(tables[table]) + len(entries) > most:
                self._origins.fail((table, most, ""), f"a plan has at most {most} of [{table}]; merge them")
            tables[table] += [self._respelled(table, index, entry) for index, entry in enumerate(entries)]
        return tables

    def _respelled(self, table: str, index: int, entry: Mapping[str, Any]) -> dict[str, Any]:
        keys = _keys((_TABLES | _LISTS)[table])
        spellings = _SPELLINGS.get(table, {}) | {squeezed(key): key for key in keys}
        respelled: dict[str, Any] = {}
        for written, value in entry.items():
            key, place = spellings.get(squeezed(written), written), (table, index, written)
            self._origins.refuse_unknown(place, key, keys, f"[{table}] key")
            if key in respelled:
                self._origins.fail(place, f"{quoted(written)} sets {key} a second time; keep one")
            respelled[key] = value
            if place in self._origins.written_at:
                self._origins.written_at[table, index, key] = self._origins.written_at[place]
        return respelled

    def _build(self, kind: type, table: str, index: int, entry: Mapping[str, Any]) -> Any:
        checked = {}
        for field in fields(kind):
            place = (table, index, field.name)
            if field.name in entry:
                self._origins.given.add(place)
                try:
                    checked[field.name] = field.metadata["check"](entry[field.name])
                except ValueError as expected:
                    self._origins.fail(
                        place, f"{field.name} is {quoted(entry[field.name])}; set it to {expected}"
                    )
            elif field.default is MISSING:
                self._origins.fail(place, f"[{table}] lacks {field.name}; add it")
            elif (table, field.name) == ("service", "pool") and self._path is not None:
                self._origins.fail(place, f"this service lacks pool; set it to one of {', '.join(LIBRARIES)}")
        return kind(**checked)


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

"""Reads a `pgbouncer.ini`, with the files that it names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from forebay._errors import ConfigError
from forebay._proxy import settings
from forebay._proxy.assembly import assemble, bad_value, check_login
from forebay._proxy.budget import derived_budget
from forebay._proxy.config import CONSOLE, Database, ProxyConfig, User
from forebay._proxy.files import Line, read_lines
from forebay._proxy.hba import read_rules
from forebay._proxy.passwords import Password, read_auth_file

_DEEPEST_INCLUDE = 10
_SECTION = re.compile(r"\[\s*(.*?)\s*\]\s*([;#].*)?")
_ENTRY = re.compile(r'(?:"((?:[^"]|"")+)"|([^\s="]+))\s*=\s*(.*)')
_PAIR = re.compile(r"(\w+)\s*=\s*(?:'((?:[^']|'')*)'|([^\s']\S*))(?:\s+|$)")
_LEFT_EMPTY = re.compile(r"\w+\s*=\s+\w+=\S")  # else the next pair, a password perhaps, would be its value


def read_ini(path: str, overrides: Mapping[str, Any]) -> ProxyConfig:
    """`overrides` come from the command line, and win."""
    reading = _Reading()
    for line in _with_includes(path):
        reading.take(line)
    if "pgbouncer" not in reading.sections:
        raise ConfigError(f"{path} has no [pgbouncer] section; add one, with auth_type and auth_file")
    return reading.config(path, overrides)


def _with_includes(path: str, chain: tuple[Line, ...] = ()) -> Iterator[Line]:
    for line in read_lines(path, chain[-1] if chain else None):
        if not (include := re.fullmatch(r"%include\s+(.+)", line.text, re.IGNORECASE)):
            yield line
        elif len(chain) == _DEEPEST_INCLUDE or Path(include[1]) in {Path(at.path) for at in (*chain, line)}:
            raise line.error(f"%include runs in a circle, or over {_DEEPEST_INCLUDE} deep; remove this one")
        else:
            yield from _with_includes(include[1], (*chain, line))


class _Reading:
    def __init__(self) -> None:
        self.sections: list[str] = []
        self.values: dict[str, Any] = {}
        self.places: dict[str, Line] = {}
        self.databases: dict[str, Database] = {}
        self.database_places: dict[str, Line] = {}
        self.users: dict[str, User] = {}
        self.notes: dict[str, str] = {}

    def take(self, line: Line) -> None:
        if header := _SECTION.fullmatch(line.text):
            if header[1].lower() not in ("pgbouncer", "databases", "users", "peers"):
                raise line.error("unknown section; the sections are [databases], [users] and [pgbouncer]")
            self.sections.append(header[1].lower())
            return
        if not (entry := _ENTRY.fullmatch(line.text)):
            raise line.error("write name = value, or start the line with ; to make it a comment")
        if not self.sections:
            raise line.error("this line belongs to no section; put it below [databases] or [pgbouncer]")
        name, text = entry[2] or entry[1].replace('""', '"'), entry[3]
        match self.sections[-1]:
            case "databases":
                self._take_database(line, name, text)
            case "users":
                self.users[name] = User(**self._read(line, _pairs(line, text), settings.USER))
            case "peers":
                self.notes.setdefault("peers", f"{line}: [peers] is not supported, and is ignored")
            case _:
                self.values |= self._read(line, {name.lower(): text}, settings.GENERAL)
                self.places[name.lower()] = line

    def _take_database(self, line: Line, name: str, text: str) -> None:
        if name == CONSOLE:
            raise line.error(f"{CONSOLE} is the console's name; call this entry something else")
        pairs = _pairs(line, text)
        parameters = tuple((key, pairs.pop(key)) for key in settings.SERVER_PARAMETERS if key in pairs)
        database = Database(name, parameters=parameters, **self._read(line, pairs, settings.DATABASE))
        if "," in database.host:
            raise line.error("a list of hosts is not supported; give one host, or one name for them all")
        if database.password and not database.user:
            self.notes[f"password {line}"] = f"{line}: password= is ignored, since the entry has no user="
        if name in self.databases:
            self.notes[str(line)] = f"{line}: this entry replaces the one at {self.database_places[name]}"
        self.databases[name], self.database_places[name] = database, line

    def _read(self, line: Line, pairs: dict[str, str], readers: dict[str, settings.Reader]) -> dict[str, Any]:
        values = {}
        for given, text in pairs.items():
            name = settings.ALIASES.get(given, given)
            if name in readers:
                try:
                    values[name] = readers[name](text)
                except ValueError as expected:
                    raise line.error(bad_value(name, text, expected)) from None
            elif name in settings.ONLY_GENERAL:
                self.notes.setdefault(
                    name, f"{line}: {name} is not supported in an entry, so that of [pgbouncer] applies"
                )
            elif name in settings.IGNORED:
                if name == "min_pool_size" and text == "0":  # templates write this, and it is what happens
                    continue
                reason = settings.IGNORED[name]
                self.notes.setdefault(name, f"{line}: {name} is not supported, and is ignored: {reason}")
            elif name not in settings.GUARDS:
                mend = settings.suggestion(name, readers)
                if "password" in pairs and "?" not in mend:  # it may be the tail of the password
                    raise line.error("a setting is unknown; put a value that holds spaces in single quotes")
                raise line.error(f"unknown setting {name!r}, which may be meant to keep someone out; {mend}")
            elif text not in ("", "0"):
                raise line.error(
                    f"{name} is not supported, and to ignore it would weaken security; remove it"
                )
        return values

    def config(self, path: str, overrides: Mapping[str, Any]) -> ProxyConfig:
        values = {**self.values, **overrides}
        places = {name: str(line) for name, line in self.places.items() if name not in overrides}
        config = assemble(values, databases=self.databases, users=self.users, conffile=path, places=places)
        if config.auth_file:
            config = replace(config, passwords=read_auth_file(config.auth_file, self.places.get("auth_file")))
        if config.auth_type == "hba" and config.auth_hba_file:
            config = replace(config, hba=read_rules(config.auth_hba_file, self.places.get("auth_hba_file")))
        elif config.auth_hba_file:
            self.notes["hba"] = "auth_hba_file is ignored, since auth_type is not hba"
        self._check(config)
        if "max_connections" not in values:
            budget, origin = derived_budget(config)
            self.notes["budget"] = (
                f"max_connections is {budget}, {origin}; --max-connections sets this budget"
            )
            config = replace(config, max_connections=budget)
        return replace(config, notes=tuple(self.notes.values()))

    def _check(self, config: ProxyConfig) -> None:
        for name, database in config.databases.items():
            line = self.database_places[name]
            if config.auth_type == "any" and not database.user:
                raise line.error("with auth_type = any, each database needs user=; add it")
            if not (database.host or config.unix_socket_dir):
                raise line.error("with an empty unix_socket_dir, each database needs host=; add it")
            try:
                Password(database.password)
            except ValueError as problem:
                raise line.error(str(problem)) from None
        check_login(config, self.places.get("auth_type"))
        if not (config.passwords or config.asks_servers or config.auth_type == "any"):
            self.notes["users"] = "no user can log in: auth_file names none, and auth_user is not set"


def _pairs(line: Line, text: str) -> dict[str, str]:
    if text.startswith(("'", '"')) or re.match(r"\w+://", text):
        raise line.error(
            "write host=... port=... dbname=..., with no quotes around the whole and not as a URL"
        )
    pairs, at = {}, 0
    while at < len(text) and text[at] not in ";#":
        if _LEFT_EMPTY.match(text, at) or not (pair := _PAIR.match(text, at)):
            raise line.error(
                "write key=value pairs with spaces between them, and single quotes around a value with spaces"
            )
        pairs[pair[1].lower()], at = pair[3] or pair[2].replace("''", "'"), pair.end()
    return pairs

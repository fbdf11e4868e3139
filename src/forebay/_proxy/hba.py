"""`auth_hba_file`: which way of logging in applies to which client."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple

from forebay._proxy.files import Line, read_lines

BY_PASSWORD = ("scram-sha-256", "md5", "plain")
_KINDS = ("local", "host", "hostssl", "hostnossl")
_METHODS = {
    **{name: name for name in ("scram-sha-256", "md5", "cert", "peer", "trust", "reject")},
    "password": "plain",
}
_NAME = r'"(?:[^"]|"")*"|[^\s",#]+'
_FIELD = re.compile(rf"(?:{_NAME})(?:,\s*(?:{_NAME}))*|#.*|\S")


class Names(NamedTuple):
    exact: frozenset[str]
    keywords: frozenset[str]

    def cover(self, name: str, user: str) -> bool:
        return name in self.exact or "all" in self.keywords or (name == user and "sameuser" in self.keywords)


class Rule(NamedTuple):
    kind: str
    databases: Names
    users: Names
    network: IPv4Network | IPv6Network | None  # None is any address
    method: str

    def reaches(self, address: IPv4Address | IPv6Address | None, tls: bool) -> bool:
        if address is None or self.kind == "local":
            return address is None and self.kind == "local"
        if self.kind != "host" and tls != (self.kind == "hostssl"):
            return False
        return self.network is None or address in self.network


def methods(rules: Iterable[Rule], host: str | None, tls: bool, database: str, user: str) -> tuple[str, str]:
    """The method for this client, and the one to feign if that is `reject`. `host` is None on a Unix socket.

    A refusal that came at once for some names and not for others would show which names the file holds.
    """
    address = ip_address(host.partition("%")[0]) if host else None
    near = [rule for rule in rules if rule.reaches(address, tls)]
    matching = (
        rule for rule in near if rule.databases.cover(database, user) and rule.users.cover(user, user)
    )
    asking = (rule.method for rule in near if rule.method in BY_PASSWORD)
    return next((rule.method for rule in matching), "reject"), next(asking, "reject")


def read_rules(path: str, named_at: Line | None) -> tuple[Rule, ...]:
    return tuple(_rule(line) for line in read_lines(path, named_at))


def _rule(line: Line) -> Rule:
    fields = [field for field in _FIELD.findall(line.text) if not field.startswith("#")]
    if '"' in fields or "," in fields:
        raise line.error("a quote is not closed, or a comma stands apart from its name; mend the list")
    kind = fields[0]
    if kind not in _KINDS:
        raise line.error(f"a rule starts with one of {', '.join(_KINDS)}")
    if len(fields) < (4 if kind == "local" else 5):
        raise line.error("a rule needs a type, databases, users, an address (but for local) and a method")
    rest, network = fields[3:], None
    if kind != "local" and (address := rest.pop(0)) != "all":
        try:
            network = ip_network(address, strict=False) if "/" in address else _masked(address, rest.pop(0))
        except ValueError:
            raise line.error("give the address as all or as a network, such as 10.0.0.0/8") from None
    if len(rest) != 1 or rest[0] not in _METHODS:
        raise line.error(f"end the rule with one of {', '.join(_METHODS)}, and no options")
    databases = _names(line, fields[1], {"all", "sameuser", "replication"})
    return Rule(kind, databases, _names(line, fields[2], {"all"}), network, _METHODS[rest[0]])


def _masked(address: str, mask: str) -> IPv4Network | IPv6Network:
    network = ip_network(f"{address}/{int(ip_address(mask)).bit_count()}", strict=False)
    if network.netmask != ip_address(mask):
        raise ValueError(mask)
    return network


def _names(line: Line, field: str, keywords: set[str]) -> Names:
    words = re.findall(_NAME, field)
    for word in words:
        if word[0] in "@+/" or word in ("samerole", "samegroup"):
            raise line.error(f"{word} is not supported; list the names themselves")
    exact = (
        word[1:-1].replace('""', '"') if word[0] == '"' else word for word in words if word not in keywords
    )
    return Names(frozenset(exact), frozenset(keywords.intersection(words)))

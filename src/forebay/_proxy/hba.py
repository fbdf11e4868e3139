"""`auth_hba_file`: which way of logging in applies to which client."""

from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple


class Rule(NamedTuple):
    kind: str
    network: IPv4Network | IPv6Network | None

"""Which replica of a service should serve a tenant."""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from math import inf, log

from forebay._errors import ConfigError
from forebay._tenancy.context import TenantId, name_of


def replica_for(tenant: TenantId, replicas: Iterable[str] | Mapping[str, float]) -> str:
    """The tenant's replica, the same in every process and release. A mapping gives each a weight.

    This is rendezvous hashing: a tenant moves only to a replica that joins, or from one that leaves.
    """
    if isinstance(replicas, str) or not isinstance(replicas, Iterable):
        raise ConfigError('replicas is a list of names, as in ["worker-1", "worker-2"]')
    weights = replicas if isinstance(replicas, Mapping) else dict.fromkeys(replicas, 1.0)
    if not weights:
        raise ConfigError("there is no replica to choose")
    for replica, weight in weights.items():
        if not isinstance(replica, str):
            raise ConfigError(f"a replica is named by a str, not by {type(replica).__name__}")
        if not isinstance(weight, int | float) or not 0 < weight < inf:
            raise ConfigError(f"a replica's weight is a number above 0, not {weight!r}")
    name = name_of(tenant)
    return max(weights, key=lambda replica: (weights[replica] / -log(_draw(name, replica)), replica))


def _draw(tenant: str, replica: str) -> float:
    """Strictly between 0 and 1. Changing this moves every tenant of every user."""
    digest = blake2b(f"{tenant}\0{replica}".encode(errors="surrogatepass"), digest_size=6).digest()
    return (int.from_bytes(digest, "big") + 0.5) / 2**48

from contextlib import ExitStack
from uuid import uuid4

import pytest

from forebay._fleet import Fleet
from forebay._fleet.neighbours import own_mark
from forebay._fleet.records import Timing
from testbed.workers import Workers

# For tests that inject no fault into the coordinator, and so need not wait for holders to return.
HASTY = Timing(heartbeat=0.3, grace=0.0, gone=1.0, gone_when_needed=1.0, turn=0.05)
needs_neighbours = pytest.mark.skipif(not own_mark(), reason="the system does not say when processes started")


def hasty(url, max_connections, timing=HASTY, **arguments):
    fleet = Fleet(url, max_connections=max_connections, **arguments)
    fleet._timing = timing
    return fleet


class Database:
    """A role that the server itself holds to `limit`."""

    def __init__(self, postgres, limit, refusing):
        self._postgres, self.role = postgres, f"fleet_{uuid4().hex[:8]}"
        postgres.create_role(self.role, connection_limit=limit if refusing else None)
        self.url = postgres.url("postgres", self.role) + "?sslmode=disable"

    def sessions(self):
        return self._postgres.sessions(user=self.role)

    def refusals(self):
        return self._postgres.log_text().count(f'too many connections for role "{self.role}"')

    def workers(self, **arguments):
        return Workers(self.url, **{"acquire_timeout": 40, **arguments})


@pytest.fixture
def database(postgres):
    return lambda limit, refusing=True: Database(postgres, limit, refusing)


@pytest.fixture
def local(tmp_path):
    return tmp_path.as_uri()


@pytest.fixture(params=["local", "valkey"])
def fleet_of(request, local):
    """Makes fleets of one name, on each coordinator."""
    url = local if request.param == "local" else request.getfixturevalue("valkey").url()
    name = uuid4().hex
    return lambda limit, **arguments: hasty(url, limit, **{"name": name, **arguments})


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack

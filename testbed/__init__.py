"""Real, disposable servers on loopback for the tests and benchmarks. Not part of the wheel.

Programs come from PATH, or else from conda-forge. TESTBED_CONDA=1 forces the conda-forge builds.
"""

from testbed.mongo import Mongo
from testbed.mysql import MySQL
from testbed.postgres import PgBouncer, Postgres
from testbed.programs import Missing, find_program
from testbed.relay import Relay
from testbed.server import PASSWORD, Server, free_port
from testbed.valkey import Valkey
from testbed.waiting import eventually

__all__ = [
    "PASSWORD",
    "Missing",
    "Mongo",
    "MySQL",
    "PgBouncer",
    "Postgres",
    "Relay",
    "Server",
    "Valkey",
    "eventually",
    "find_program",
    "free_port",
]

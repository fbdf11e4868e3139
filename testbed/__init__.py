"""Real, disposable servers on loopback for the tests and benchmarks. Not part of the wheel.

Programs come from PATH, or else from conda-forge. TESTBED_CONDA=1 forces the conda-forge builds.
"""

from testbed.postgres import PgBouncer, Postgres
from testbed.programs import Missing, find_program
from testbed.waiting import eventually

__all__ = ["Missing", "PgBouncer", "Postgres", "eventually", "find_program"]

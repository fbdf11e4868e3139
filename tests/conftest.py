"""Servers shared by the whole run, each started when a test first asks for it.

A test that restarts or reconfigures a server starts its own from `testbed`.
"""

import os

import pytest
from hypothesis import HealthCheck, settings

import testbed

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# At import, so that pools built at module level and child processes are covered too.
for name in [name for name in os.environ if name.startswith("FOREBAY_")]:
    del os.environ[name]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In a parallel run a directory stays on one worker, which starts and fills its servers once."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0].split("/")[1]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """A missing server skips the test that needs it, from a fixture or from its body. In CI it fails."""
    try:
        return (yield)
    except testbed.Missing as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(scope="session", autouse=True)
def _shared_bytecode(tmp_path_factory):
    """Or each child process may compile forebay and its libraries anew, which is most of its life."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def postgres():
    with testbed.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def mysql():
    with testbed.MySQL("mysql") as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with testbed.MySQL("mariadb") as server:
        yield server


@pytest.fixture(scope="session")
def mongo():
    with testbed.Mongo() as server:
        yield server


@pytest.fixture(scope="session")
def mongo_replica_set():
    with testbed.Mongo(members=3) as server:
        yield server


@pytest.fixture(scope="session")
def valkey():
    with testbed.Valkey() as server:
        yield server

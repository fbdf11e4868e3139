"""Finds server programs on this machine, or installs them from conda-forge."""

import asyncio
import fcntl
import functools
import os
import pwd
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

CONDA_PACKAGES = {
    "initdb": "postgresql 18.*",
    "mysqld": "mysql-server 9.*",
    "mongod": "mongodb 8.*",
    "valkey-server": "valkey-server",
}

IS_ROOT = os.geteuid() == 0
# Options for subprocess. PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED = (
    {"user": "nobody", "group": pwd.getpwnam("nobody").pw_gid, "extra_groups": []} if IS_ROOT else {}
)


class Missing(Exception):
    """A server's program is not on this machine and cannot be installed."""


@functools.cache
def find_program(name):
    """The real path of a program, so that its companions are found beside it."""
    package = CONDA_PACKAGES.get(name)
    if not (package and os.environ.get("TESTBED_CONDA") == "1"):
        for directory in _search_path():
            if (found := shutil.which(name, path=directory)) and _is_usable(name, Path(found).resolve()):
                return Path(found).resolve()
    if package is None:
        raise Missing(f"{name} is not on PATH: install it with the system's package manager")
    return _install(package) / "bin" / name


def _search_path():
    versions = Path("/usr/lib/postgresql").glob("*/bin")
    newest_first = sorted(versions, key=lambda path: float(path.parent.name), reverse=True)
    return [*os.get_exec_path(), "/usr/sbin", *newest_first]


def _is_usable(name, program):
    # Client packages may ship initdb without the server, and MariaDB installs itself as mysqld too.
    if name == "initdb" and not program.with_name("postgres").exists():
        return False
    try:
        version = subprocess.run([program, "--version"], capture_output=True, check=False, **UNPRIVILEGED)
    except PermissionError:
        return False
    return name != "mysqld" or b"MariaDB" not in version.stdout


def _install(package):
    # Root's home is closed to the user that runs the servers, so root's cache is the system's.
    cache = (platformdirs.site_cache_path if IS_ROOT else platformdirs.user_cache_path)("forebay-testbed")
    prefix = cache / package.removesuffix(".*").replace(" ", "-")
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        complete = prefix / ".complete"
        if not complete.exists():
            # On a thread of its own, because the caller may be inside an event loop.
            with ThreadPoolExecutor(1) as thread:
                try:
                    thread.submit(asyncio.run, _solve_and_install(package, prefix)).result()
                except Exception as error:
                    raise Missing(f"cannot install {package} from conda-forge: {error}") from error
            complete.touch()
    return prefix


async def _solve_and_install(package, prefix):
    import rattler  # a large native library, which most runs never need

    records = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)

"""A pytest plugin: two real tenants, and a watch on how tests use their leases.

Enable it with `pytest_plugins = ["forebay.testing"]` in the top conftest.py.
"""

import asyncio
import contextlib
import functools
import secrets
import sys
import threading
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import pytest

from forebay._errors import ConfigError
from forebay._pool import scopes
from forebay._pool.pools import Pool

__all__ = ["TwoTenants", "two_tenants", "watch"]

_OUTSIDE_CALLS = {"socket.connect", "http.client.send", "smtplib.send", "subprocess.Popen", "os.system"}
_watches: list["watch"] = []


class watch:
    """Fails a block that leaks a lease, holds one across outside work, or visits more than `tenants`.

    `outside` is how many seconds a lease may spend away from its database; None allows any outside work.
    Every pool and thread of the process is watched.
    """

    def __init__(self, *, tenants: int | None = None, outside: float | None = 0.1) -> None:
        self._most_tenants, self._outside = tenants, outside
        self._open: dict[scopes.Hold, None] = {}
        self._faults: dict[str, str] = {}  # one for each call site
        self.visited: dict[str, str] = {}  # each tenant, with the site of its first lease

    def __enter__(self) -> Self:
        _listen()
        _watches.append(self)
        scopes.watch_process(self)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        __tracebackhide__ = True
        scopes.unwatch_process(self)
        _watches.remove(self)
        faults = [f"the lease from {hold.site} was never released" for hold in list(self._open)]
        faults += self._faults.values()
        if self._most_tenants is not None and len(self.visited) > self._most_tenants:
            visits = ", ".join(f"{name!r} at {site}" for name, site in list(self.visited.items())[:10])
            faults.append(f"visited {len(self.visited)} tenants, and declared {self._most_tenants}: {visits}")
        if faults and kind is None:
            raise AssertionError("\n".join(faults))

    def took(self, hold: scopes.Hold) -> None:
        self._open[hold] = None
        if hold.tenant is not None:
            self.visited.setdefault(hold.tenant, hold.site)

    def released(self, hold: scopes.Hold) -> None:
        self._open.pop(hold, None)
        away = hold.held - hold.in_database
        if self._outside is not None and away > self._outside:
            self._blame(hold, f"{away * 1000:.0f} ms away from the database")

    def _called_out(self, event: str) -> None:
        loop = asyncio._get_running_loop()
        callers = (threading.get_ident(), loop and id(asyncio.current_task(loop)))
        for hold in list(self._open):
            if self._outside is not None and hold.holder in callers:
                self._blame(hold, event)

    def _blame(self, hold: scopes.Hold, work: str) -> None:
        self._faults.setdefault(hold.site, f"the lease from {hold.site} was held across outside work: {work}")


@functools.cache
def _listen() -> None:
    """A mocked service answers too quickly for the clock to notice. Audit hooks cannot be removed."""

    def hear(event: str, _: object) -> None:
        if event in _OUTSIDE_CALLS:
            for each in list(_watches):
                each._called_out(event)

    sys.addaudithook(hear)


@dataclass(frozen=True)
class TwoTenants:
    """Two empty databases. `url` is their template, for a pool of your own."""

    url: str
    pool: Pool[Any]
    names: tuple[str, str] = ("acme", "globex")

    def __repr__(self) -> str:  # pytest prints a failed test's arguments, and the URL holds a password
        return f"TwoTenants{self.names}"

    def execute(self, sql: str, params: Any = None) -> None:
        """Run one statement in each. This is set-up, so no watch counts it."""
        with scopes.unwatched():
            for name in self.names:
                self.pool.execute(sql, params, tenant=name)


@pytest.fixture
def two_tenants(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[TwoTenants]:
    """The tenants acme and globex: SQLite files, or databases on the server that --forebay-url names."""
    server = request.config.getoption("--forebay-url")
    with contextlib.ExitStack() as stack:
        if server is None:
            for name in TwoTenants.names:
                (tmp_path / f"{name}.db").touch()
            url = f"sqlite:///{tmp_path}/{{tenant}}.db"
        else:
            url = _create_databases(server, stack)
        yield TwoTenants(url, stack.enter_context(Pool(url)))


def _create_databases(server: str, stack: contextlib.ExitStack) -> str:
    parts, prefix = urlsplit(server), f"test_{secrets.token_hex(6)}_"
    if not parts.scheme.startswith(("postgres", "mysql")):
        raise ConfigError("--forebay-url takes a postgresql:// or mysql:// URL; leave it out for SQLite")
    force = " WITH (FORCE)" if parts.scheme.startswith("postgres") else ""
    admin = stack.enter_context(Pool(server, options={"autocommit": True}, profile="worker"))
    for name in TwoTenants.names:
        admin.execute(f"CREATE DATABASE {prefix}{name}")
        stack.callback(admin.execute, f"DROP DATABASE {prefix}{name}{force}")
    return parts._replace(path=f"/{prefix}{{tenant}}").geturl()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--forebay-url", help="a server on which two_tenants may create and drop databases")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "forebay(tenants=None, outside=0.1): what the test's leases may do")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    declared: dict[str, Any] = {}
    for marker in reversed(list(item.iter_markers("forebay"))):
        if marker.args:
            raise ConfigError("the forebay marker takes keywords, as in forebay(tenants=1)")
        declared.update(marker.kwargs)
    with watch(**declared):
        return (yield)

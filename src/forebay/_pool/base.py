"""What `Pool` and `AsyncPool` share: the configuration, the engine of each process, and making a lease."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import inf
from sys import _getframe
from typing import Any, ClassVar, Literal, TypeVar, Unpack

from forebay._core import BACKGROUND, Scheduler
from forebay._errors import ConfigError
from forebay._fleet import Fleet
from forebay._observe.diagnosis import diagnose
from forebay._observe.finding import Finding
from forebay._observe.ledger import LONGEST_WINDOW, WINDOW
from forebay._observe.report import Report
from forebay._observe.sites import Sites, caller_of
from forebay._observe.stats import Stats
from forebay._pool import forks, reporting, scopes
from forebay._pool.config import Config
from forebay._pool.directory import Directory
from forebay._pool.engine import Engine
from forebay._pool.invalidations import DirectoryEngine
from forebay._pool.lease import AsyncLease, BaseLease, Lease, observers
from forebay._pool.patience import current_patience
from forebay._settings import (
    SettingArguments,
    Settings,
    SizeArguments,
    check_seconds,
    check_timeout,
    refuse_unknown,
)
from forebay._tenancy.context import ScopedName, TenantId, check_name, current, current_tenant, name_of
from forebay._tenancy.routes import Lookup, Source
from forebay._tenancy.targets import Target
from forebay._tenancy.urls import PasswordProvider

L = TypeVar("L", bound=BaseLease)

_CLOSING_TIME = 7.0  # what aborted statements and connects in flight may need after the grace period


class BasePool:
    _asynchronous: ClassVar[bool]

    def __init__(
        self,
        url: str | Target | Lookup,
        *,
        schema: str | Sequence[str] | None = None,
        role: str | None = None,
        settings: Mapping[str, object] | None = None,
        central: str | Target | None = None,
        password: str | PasswordProvider | None = None,
        options: Mapping[str, Any] | None = None,
        on_connect: Callable[[Any], object] | None = None,
        directory: Directory | None = None,
        name: str | None = None,
        fleet: Fleet | Literal[False] | None = None,
        **limits: Unpack[SettingArguments],
    ) -> None:
        self._engines: dict[int, Engine] = {}  # by process id
        self._directory = directory
        if directory is not None:
            if not isinstance(directory, Directory) or not callable(url):
                raise ConfigError("directory= takes a forebay.Directory, for a pool with a lookup function")
            url = directory._before(url, self._engines, self._asynchronous)
        source = Source(
            url, Target("", schema=schema, role=role, settings=settings, password=password), central
        )
        self._config = Config(
            source,
            limits,
            options,
            on_connect,
            asynchronous=self._asynchronous,
            name=name,
            fleet=fleet,
            built_at=caller_of(_getframe(1)),
        )
        self._only_route = source.only_route
        self._lease_type: type[BaseLease] = AsyncLease if self._asynchronous else Lease
        self._sites = Sites()
        self._engine: Engine | None = None
        self._closed = False
        weakref.finalize(self, _close_orphans, self._engines).atexit = False

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"max_connections={self.settings.max_connections}"
        return f"<forebay.{type(self).__name__} {state}>"

    @property
    def settings(self) -> Settings:
        """The values in force, and in `sources` where each came from."""
        return self._config.settings

    @property
    def name(self) -> str:
        """What diagnoses and metrics call this pool."""
        return self._config.name

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def fleet(self) -> Fleet | None:
        """The fleet whose budget this pool shares, from `fleet=` or the environment."""
        return self._config.fleet

    def stats(self) -> Stats:
        """A snapshot of this process's pool. Safe from any thread."""
        return reporting.stats(self._running())

    def report(self, window: float = WINDOW) -> Report:
        """The evidence of the last `window` seconds, in a form that merges across processes."""
        check_seconds(window, "window", most=LONGEST_WINDOW)
        return self._running().report(window)

    def diagnose(self, window: float = WINDOW) -> list[Finding]:
        """Why requests have waited in the last `window` seconds, worst first. Safe from any thread."""
        return diagnose(self.report(window))

    def resize(self, budget: int | None = None, /, **limits: Unpack[SizeArguments]) -> None:
        """Change limits while running. Shrinking closes idle connections now, and others at their release."""
        refuse_unknown(limits, SizeArguments.__annotations__, "limit")
        self._reconfigure(limits if budget is None else {**limits, "max_connections": budget})

    def _reconfigure(self, settings: Mapping[str, object]) -> None:
        """As `resize`, for timeouts too. A refused value changes nothing."""
        self._config.change(settings)
        engine = self._running()
        engine.administer(lambda: engine.apply(Scheduler.resize, self._config.limits))

    def invalidate(self, tenant: TenantId | None = None) -> None:
        """Forget the tenant's lookup, and replace its connections as they come free."""
        engine = self._running()
        engine.administer(partial(engine.invalidate, self._name(tenant)))

    def _lease(
        self, tenant: TenantId | None = None, *, lane: str | None = None, timeout: float | None = None
    ) -> Any:
        """Hold a connection for a block. DB-API drivers commit at its end, or roll back on an exception."""
        frame = _getframe(1)
        site = self._sites.latest.get(frame.f_lasti)
        if site is None or site.code is not frame.f_code:
            site = self._sites.find(frame)
        route = self._only_route
        if route is None:
            if tenant is None:
                tenant = current.get()
            elif type(tenant) is not str:
                tenant = name_of(tenant)
        elif tenant is not None:
            self._name(tenant)
        if timeout is not None:
            check_timeout(timeout)
        if observers:
            if type(tenant) is ScopedName:
                tenant = tenant.live
            in_sweep = current_patience.get() is not None
            if in_sweep and lane is None:
                lane = BACKGROUND
            lease = scopes.new_lease(self._asynchronous, patient=in_sweep and timeout is None)
        else:
            lease = self._lease_type()
        lease.pool = self
        lease.tenant = tenant
        lease.route = route
        lease.lane = lane
        lease.timeout = timeout
        lease.site = site
        lease.transactional = lease.bypasses_drain = False
        lease.token = lease.handle = None
        return lease

    def _to_central(self, lease: L) -> L:
        lease.route = self._config.source.central_route
        if lease.route is None:
            raise ConfigError("this pool has no central database; build it with central=URL")
        lease.lane = None  # in a sweep, a visit that holds a tenant's connection may have filled the lane
        return lease

    def _check_tool(self, tool: str, options: Mapping[str, Any], known: Iterable[str]) -> None:
        if self._only_route is not None:
            raise ConfigError(
                f"{tool} needs a pool with tenants; put {{tenant}} in its URL, or pass a lookup"
            )
        refuse_unknown(options, known, "argument")
        for name in options.keys() & {"patience", "timeout", "miss_ttl"}:
            check_timeout(options[name], name)

    def _name(self, tenant: TenantId | None) -> str:
        if self._only_route is None:
            name = name_of(current_tenant() if tenant is None else tenant)
            check_name(name)
            return name
        if tenant is not None:
            raise ConfigError(
                "this pool has no tenants, so all would share one database; "
                "put {tenant} in its URL, schema=, role= or settings=, or pass no tenant"
            )
        return self._only_route.tenant

    def _running(self) -> Engine:
        """This process's engine."""
        pid = os.getpid()
        if self._engine is not None and self._engine.pid == pid:
            return self._engine
        if self._engine is not None:
            forks.disown_inherited()
            self._sites = Sites()
        shared = self._directory
        fresh = DirectoryEngine(self._config, shared._channel.get()) if shared else Engine(self._config)
        fresh.closed = self._closed
        # `setdefault` is atomic, where a lock may be inherited held.
        self._engine = engine = self._engines.setdefault(pid, fresh)
        forks.engines.add(engine)
        return engine

    async def _close(self, timeout: float | None) -> None:
        grace = self.settings.acquire_timeout if timeout is None else check_timeout(timeout)
        engine = self._running()
        if engine.lock._is_owned():  # a signal handler has interrupted the pool, so we cannot wait for it
            self._closed = True
            engine.defer(partial(engine.begin_closing, grace))
            return
        if engine.scheduler.slots:
            engine.start()
        self._closed = True
        engine.begin_closing(grace)
        if engine.scheduler.slots:
            await engine.changed.until(lambda: not engine.scheduler.slots, engine.abort_at + _CLOSING_TIME)
            engine.runtime.ring()


def _close_orphans(engines: dict[int, Engine]) -> None:
    """The pool has been collected. A handle may outlive it, so no lease is cut short."""
    if (engine := engines.get(os.getpid())) is not None:
        engine.defer(partial(engine.begin_closing, inf))

"""A running proxy: it starts the parts, reloads them, and shuts them down."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Coroutine
from dataclasses import replace
from time import monotonic
from typing import Any

from forebay._errors import ConfigError
from forebay._fleet.fleet import Fleet
from forebay._observe.log import Log, logger
from forebay._proxy import process, settings, tls
from forebay._proxy.accounts import Accounts, Disguise
from forebay._proxy.census import Census
from forebay._proxy.client import Client
from forebay._proxy.client_login import Login
from forebay._proxy.config import ProxyConfig
from forebay._proxy.console import Consoles
from forebay._proxy.listeners import Listeners
from forebay._proxy.metrics import serving_metrics
from forebay._proxy.passwords import Password
from forebay._proxy.records import Destination, Session
from forebay._proxy.relay import Relay
from forebay._proxy.server_login import Dialer
from forebay._settings import LONGEST_SECONDS

Load = Callable[[], ProxyConfig]


async def serve(load: Load) -> None:
    config = load()
    with config.naming_lines():
        process.become(config.user)
        process.open_log(config)
        with process.pidfile(config.pidfile), serving_metrics(config):
            service = Service(config, load)
            gc.freeze()  # or each full collection would stall every client while it walks the modules
            await service.run()


def check(config: ProxyConfig) -> None:
    """What reading the files leaves unchecked."""
    with config.naming_lines():
        tls.accepting(config.client_tls)
        tls.connecting(config.server_tls)
        _fleet(config)


class Service:
    def __init__(self, config: ProxyConfig, load: Load) -> None:
        self.config = config
        self.log = Log()
        self.accepting = tls.accepting(config.client_tls)
        self.accounts = Accounts(config, Disguise())
        self.disabled: set[str] = set()
        self.logins: dict[asyncio.Task[None], None] = {}  # oldest first
        self._load = load
        self._dialer = Dialer(config)
        self._tasks: set[asyncio.Task[None]] = set()
        self._reloading = asyncio.Lock()
        self._stopping = asyncio.Event()
        self._grace = config.shutdown_timeout
        clients, self._room = process.room_for_clients(config)
        self.census = Census(config, clients)
        self.relay = Relay(
            self._dial, config.rules(), name=config.pool_name, fleet=_fleet(config), **_pool_settings(config)
        )
        self.consoles = Consoles(self)

    async def run(self) -> None:
        for note in self.config.notes:
            logger.warning("%s", note)
        self._handle_signals()
        try:
            listeners = Listeners(self.config)
        except ConfigError:
            await self.relay.close(0)
            raise
        listeners.start(self._greet)
        self.spawn(self._keep_time())
        logger.info(
            "listening on %s, with a budget of %d", ", ".join(listeners.names), self.config.max_connections
        )
        await self._stopping.wait()
        listeners.close()
        for login in self.logins:
            login.cancel()
        await self.relay.close(self._grace)
        self.consoles.close()
        logger.info("stopped")

    def stop(self, *, at_once: bool = False) -> None:
        """The first request lets transactions finish, and a second does not."""
        if self._stopping.is_set():
            self.spawn(self.relay.close(0))
            return
        self._grace = 0 if at_once else self.config.shutdown_timeout
        logger.info("shutting down; open transactions have %g s to finish", self._grace)
        self._stopping.set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def reload(self) -> None:
        """Raises ConfigError, and then nothing has changed."""
        async with self._reloading:
            try:
                config = self._with_fixed_settings(await asyncio.to_thread(self._load))
                with config.naming_lines():
                    accepting, dialer = tls.accepting(config.client_tls), Dialer(config)
                    accounts = Accounts(config, self.accounts.disguise)
                    process.open_log(config)
                    if _pool_settings(config) != _pool_settings(self.config):
                        self.relay.pool._reconfigure(_pool_settings(config))
            except ConfigError as error:
                logger.error("the reload failed, and the old configuration stays: %s", error)
                raise
            before, self.accounts = self.accounts, accounts
            self.config, self.accepting, self._dialer = config, accepting, dialer
            self.census.config = config
            self.census.most, self._room = process.room_for_clients(config)
            self.relay.rules = config.rules()
            self.relay.reroute(lambda client: self._new_destination(client, before))
            self.consoles.review(before)
            for note in config.notes:
                if note not in before.config.notes:
                    logger.warning("%s", note)
            logger.info("reloaded")

    def still_admits(self, transport: asyncio.Transport, user: str, database: str, before: Accounts) -> bool:
        """Whether a client that logged in under an earlier configuration has a place in this one."""
        config, accounts = self.config, self.accounts
        peer, session = transport.get_extra_info("peername"), transport.get_extra_info("ssl_object")
        host = peer[0] if isinstance(peer, tuple) else None
        if host is not None and not tls.suffices(config.client_tls, session):
            return False
        was, now = (
            rules.login_methods(host, session is not None, database, user)[0]
            for rules in (before.config, config)
        )
        if now == "any":
            return True
        # A name that was taken on trust must not become one that counts as proven.
        if now == "reject" or (was in ("any", "trust") and now != "trust"):
            return False
        if user in accounts.listed or user in before.listed:
            return user in accounts.listed
        return was != "any" and accounts.lookup_source(database) is not None

    def _new_destination(self, client: Client, before: Accounts) -> Destination | None:
        old = client.group.destination
        database = self.config.database(old.name)
        if database is None or not self.still_admits(client.transport, client.user, old.name, before):
            return None
        # Only what auth_query brought for this very user may go along, and no password of an entry.
        entry = before.config.database(old.name)
        is_own = old.user == client.user and entry is not None and not entry.password
        password = old.credentials if is_own and isinstance(old.credentials, Password) else None
        return self.accounts.destination(database, client.user, password)

    def _with_fixed_settings(self, config: ProxyConfig) -> ProxyConfig:
        kept = {name: getattr(self.config, name) for name in settings.FIXED}
        for name in sorted(kept):
            if getattr(config, name) != kept[name]:
                logger.warning("%s changes only at a restart", name)
        return replace(config, **kept)

    async def _dial(self, destination: Destination) -> Session:
        return await self._dialer.dial(destination)

    def _greet(self, sock: socket.socket, address: object) -> None:
        if self.logins and self.census.total + len(self.logins) >= self._room:
            # Connections that say nothing must not keep out those that would log in at once.
            oldest = next(iter(self.logins))
            oldest.cancel()
            del self.logins[oldest]
        task = asyncio.create_task(Login(self, sock, address).run())
        self.logins[task] = None
        task.add_done_callback(lambda _: self.logins.pop(task, None))

    def _handle_signals(self) -> None:
        handlers: dict[int, Callable[[], object]] = {
            signal.SIGHUP: lambda: self.spawn(self._reload_on_signal()),
            signal.SIGINT: self.stop,
            signal.SIGTERM: self.stop,
            signal.SIGQUIT: lambda: self.stop(at_once=True),
            signal.SIGUSR1: lambda: self.spawn(self.relay.pause(None)),
            signal.SIGUSR2: lambda: self.relay.resume(None),
        }
        for number, handler in handlers.items():
            asyncio.get_running_loop().add_signal_handler(number, handler)

    async def _reload_on_signal(self) -> None:
        try:
            await self.reload()
        except ConfigError:
            pass  # it is in the log

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.log.renew(monotonic())
            self.consoles.tables.tick(monotonic())


def _pool_settings(config: ProxyConfig) -> dict[str, Any]:
    return {
        "max_connections": config.max_connections,
        "max_per_tenant": config.max_per_tenant or None,
        "max_waiting": min(config.max_client_conn + process.SPARE_FILES, 1_000_000),
        "idle_timeout": config.server_idle_timeout or None,
        "max_lifetime": config.server_lifetime or None,
        "acquire_timeout": config.server_connect_timeout or LONGEST_SECONDS,
    }


def _fleet(config: ProxyConfig) -> Fleet | None:
    """None leaves it to the environment."""
    if config.fleet_max_connections:
        return Fleet(
            config.fleet_url or None, max_connections=config.fleet_max_connections, name=config.fleet_name
        )
    if config.fleet_url:
        raise ConfigError("fleet_url needs fleet_max_connections, the budget that the proxies share; add it")
    return None

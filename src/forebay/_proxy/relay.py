"""The proxy's data path as its service sees it: clients come in logged in, and share one pool's sockets."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from math import inf
from time import monotonic
from typing import Any

from forebay._drivers import register
from forebay._pool.pools import AsyncPool
from forebay._proxy import handover, state, timeouts, wire
from forebay._proxy.client import Client
from forebay._proxy.fetching import Fetch
from forebay._proxy.group import DRIVER, Group
from forebay._proxy.lending import Lender
from forebay._proxy.link import WireLink
from forebay._proxy.records import Destination, Dial, Rules, Session, Totals
from forebay._proxy.state import Rows
from forebay._proxy.wire import WireError
from forebay._tenancy.urls import Address

_ROUND, _SLOW_ROUND = 0.1, 1.0
_SHUTTING_DOWN = "terminating connection because the proxy is shutting down"
# The server's own settings, and `Rules`, limit a client's statements.
_POOL_DEFAULTS = dict.fromkeys(
    ("max_per_tenant", "statement_timeout", "idle_in_transaction_timeout", "lock_timeout", "hold_warning")
)

register(DRIVER, WireLink)


class Relay:
    def __init__(self, dial: Dial, rules: Rules, **pool_arguments: Any) -> None:
        self.rules = rules
        self.loop = asyncio.get_running_loop()
        arguments: dict[str, Any] = {"name": "proxy", **_POOL_DEFAULTS, **pool_arguments}
        self.pool: AsyncPool[Any] = AsyncPool(lambda _: None, options={"connect": self._connect}, **arguments)
        self.lender = Lender(self, self.pool._running())
        self.clients: dict[bytes, Client] = {}  # by the key that cancels their statements
        self.groups: dict[Destination, Group] = {}
        self.totals: dict[str, Totals] = {}
        self.paused: set[str | None] = set()
        self._dial = dial
        self._addresses: dict[Address, Group] = {}
        self._numbers = count()
        self._closing = False
        self._no_clients = asyncio.Event()
        self._slow_round_at = 0.0
        self._timer = self.loop.call_later(_ROUND, self._make_round)
        self.lender.engine.start()

    # Clients

    def adopt(
        self,
        transport: asyncio.Transport,
        destination: Destination,
        user: str,
        parameters: Mapping[bytes, bytes],
        leftover: bytes,
        on_close: Callable[[], None],
    ) -> Client:
        """Take over a connection after AuthenticationOk. `leftover` has been read from it already."""
        refusal = WireError("57P03", "the proxy is shutting down") if self._closing else None
        try:
            startup = state.from_startup(parameters)
        except WireError as error:
            startup, refusal = state.DEFAULTS, error
        while (
            key := wire.INT32.pack(1 + secrets.randbelow(2**31 - 1)) + secrets.token_bytes(4)
        ) in self.clients:
            pass
        group = self._group(destination)
        client = self.clients[key] = Client(group, transport, user, key, startup, on_close)
        group.admit(client)
        transport.set_protocol(client)
        transport.resume_reading()
        if leftover:
            client.data_received(leftover)
        if refusal is not None:
            client.disconnect(refusal)
        elif (greeting := group.greetings.get(startup.scope)) is not None:
            handover.greet(client, greeting)
            client.resume()
        elif (server := self.lender.take(client, monotonic())) is not None:
            client.granted(server, monotonic())  # only a server can check its parameters and spell them
        return client

    def forget(self, client: Client) -> None:
        del self.clients[client.key], client.group.clients[client]
        if client.wait is not None:
            self.lender.withdraw(client.wait)
        if self._closing and not self.clients:
            self._no_clients.set()

    def note_disconnect(self, client: Client, error: WireError) -> None:
        message = "disconnected %r from %r: %r"
        arguments = client.user, client.group.destination.name, str(error)
        level = logging.INFO if error.sqlstate == "57P01" else logging.WARNING
        self.lender.engine.log.write(f"disconnections with {error.sqlstate}", level, message, *arguments)

    async def cancel(self, key: bytes) -> None:
        client = self.clients.get(key)
        if client is None:
            return
        server = client.server
        if client.wait is not None:
            self.lender.withdraw(client.wait)
            client.refused(WireError("57014", "canceling statement due to user request"))
        elif server is not None and server.busy and server.errand is None and not server.cancels:
            await server.cancel()

    async def fetch(
        self, destination: Destination, sql: bytes, values: Sequence[bytes], timeout: float
    ) -> Rows:
        return await Fetch(self._group(destination)).run(wire.extended_query(sql, values), timeout)

    # Administration. None stands for every database.

    async def pause(self, name: str | None) -> None:
        """Have new transactions wait. Returns once the server connections have closed, or on `resume`."""
        self.paused.add(name)
        self._apply_pauses()
        self.reconnect(name)
        engine = self.lender.engine

        def is_over() -> bool:
            tenants = {slot.endpoint.route.tenant for slot in engine.scheduler.slots}
            return name not in self.paused or not (tenants if name is None else name in tenants)

        while not await engine.changed.until(is_over, monotonic() + _SLOW_ROUND):
            self.reconnect(name)  # min_idle may have opened another

    def resume(self, name: str | None) -> None:
        self.paused = set() if name is None else self.paused - {name}
        self._apply_pauses()
        self.lender.engine.changed.fire()

    def is_paused(self, name: str) -> bool:
        return None in self.paused or name in self.paused

    def reroute(self, choose: Callable[[Client], Destination | None]) -> None:
        """Move each client between two transactions, or disconnect it then if it has no place any more."""
        for client in list(self.clients.values()):
            destination = choose(client)
            if destination is None:
                self._dismiss(client, "terminating connection because the proxy's configuration changed")
            elif client.server is None:
                self._group(destination).admit(client)
            else:
                client.moving_to = self._group(destination)
        wanted = {(client.moving_to or client.group).address for client in self.clients.values()}
        self.lender.reconsider()
        self.lender.retire(lambda address: address not in wanted)

    def reconnect(self, name: str | None) -> None:
        chosen = {group.address for group in self._groups_of(name)}
        self.lender.retire(chosen.__contains__)

    def has_servers_to_close(self, name: str | None) -> bool:
        return any(server.close_needed for group in self._groups_of(name) for server in group.servers)

    def kill(self, name: str | None) -> None:
        clients = [client for group in self._groups_of(name) for client in group.clients]
        clients.sort(key=lambda client: client.server is not None)  # so that no waiter starts
        for client in clients:
            client.disconnect(WireError("57P01", "terminating connection due to administrator command"))
        self.reconnect(name)

    async def close(self, grace: float) -> None:
        """Disconnect each client once it is outside a transaction, and all after `grace` seconds."""
        self._closing = True
        for client in list(self.clients.values()):
            self._dismiss(client, _SHUTTING_DOWN)
        if self.clients:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._no_clients.wait(), grace)
        for client in list(self.clients.values()):
            client.disconnect(WireError("57P01", _SHUTTING_DOWN))
        self._timer.cancel()
        await self.pool.close(_SLOW_ROUND)

    def _dismiss(self, client: Client, text: str) -> None:
        client.farewell = WireError("57P01", text)
        if client.server is None or client.server.link.at_rest():
            client.disconnect(client.farewell)

    def _apply_pauses(self) -> None:
        for group in self.groups.values():
            group.paused = self.is_paused(group.destination.name)
        self.lender.reconsider()

    # Groups

    def _group(self, destination: Destination) -> Group:
        group = self.groups.get(destination)
        if group is None:
            totals = self.totals.setdefault(destination.name, Totals())
            group = self.groups[destination] = Group(self, destination, totals, next(self._numbers))
            self._addresses[group.address] = group
            group.paused = self.is_paused(group.destination.name)
        group.update(destination)
        return group

    def _groups_of(self, name: str | None) -> list[Group]:
        return [group for group in self.groups.values() if name in (None, group.destination.name)]

    async def _connect(self, address: Address) -> tuple[Group, Session]:
        group = self._addresses[address]
        return group, await self._dial(group.destination)

    def _forget_unused_groups(self) -> None:
        """Any name can make one, so those that nobody uses must go."""
        registry = self.lender.engine.scheduler.registry
        unused = {g for g in self.groups.values() if not g.clients and not registry.find_endpoint(g.route)}
        if not unused:
            return
        unused -= {wait.borrower.group for wait in self.lender.waits}
        unused -= {server.client.moving_to for server in self.lender.lent() if server.client}
        for group in unused:
            del self.groups[group.destination], self._addresses[group.address]
        names = {destination.name for destination in self.groups}
        for group in unused:
            if not group.totals.assignments and group.destination.name not in names:
                self.totals.pop(group.destination.name, None)

    def _make_round(self) -> None:
        self._timer = self.loop.call_later(_ROUND, self._make_round)
        now, rules = monotonic(), self.rules
        self.lender.expire(rules.query_wait_timeout or inf, now)
        for server in self.lender.lent():
            if server.client is not None:
                timeouts.check_holder(server.client, server, rules, now)
            timeouts.check_errand(server, self.pool.settings.acquire_timeout, now)
        if now >= self._slow_round_at:
            self._slow_round_at = now + _SLOW_ROUND
            self._forget_unused_groups()
            for group in self.groups.values():
                for server in group.servers:
                    group.plan_check(server, now)
            for client in list(self.clients.values()) if rules.client_idle_timeout else ():
                timeouts.check_idler(client, rules, now)

"""The clients and server connections of one destination, which PgBouncer calls a pool."""

from __future__ import annotations

from dataclasses import replace
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from forebay._core import State
from forebay._proxy import state, wire
from forebay._proxy.records import Destination, Totals
from forebay._proxy.routines import Routines
from forebay._proxy.state import Audit, Settings
from forebay._tenancy.targets import TenantRoute
from forebay._tenancy.urls import Address, Login

if TYPE_CHECKING:
    from forebay._proxy.client import Client
    from forebay._proxy.relay import Relay
    from forebay._proxy.server import Server

DRIVER = "proxy"
_GREETINGS_KEPT = 64
_CODE_TRUSTED = 60.0  # seconds; a migration that does not pass through the proxy is noticed after that


class Group:
    def __init__(self, relay: Relay, destination: Destination, totals: Totals, number: int) -> None:
        self.relay = relay
        self.destination = destination
        self.totals = totals
        self.clients: dict[Client, None] = {}
        self.servers: dict[Server, None] = {}
        self.paused = False
        self.waiting = 0  # borrowers in line
        self.obstacle, self.explained_until = "connect", 0.0  # why they wait
        self.connect_query = destination.connect_query.encode() + b"\n;" if destination.connect_query else b""
        self.routines = Routines()
        self.checked_at = -inf  # when they were last known to be the database's
        self.greetings: dict[Settings, bytes] = {}  # the ParameterStatus messages for a login, by its scope
        self._defaults: dict[bytes, bytes] = {}
        server = f"{destination.host}:{destination.port}"
        login = Login(DRIVER, server, destination.user, None, (("group", str(number)),), server)
        self.address = Address(login, destination.dbname)
        self.route = self._route()

    @property
    def opening(self) -> int:
        endpoint = self.relay.lender.engine.scheduler.registry.find_endpoint(self.route)
        return sum(slot.state is State.OPENING for slot in endpoint.slots) if endpoint else 0

    def update(self, destination: Destination) -> None:
        if destination.credentials is None:
            destination = replace(destination, credentials=self.destination.credentials)
        self.destination = destination
        route = self._route()
        if (route.caps, route.vouched) != (self.route.caps, self.route.vouched):
            self.route = route

    def admit(self, client: Client) -> None:
        client.group.clients.pop(client, None)
        client.group, client.moving_to = self, None
        client.single_statements = self.destination.mode == "statement"
        self.clients[client] = None

    def note_opened(self, server: Server) -> None:
        self.servers[server] = None
        self.plan_check(server, monotonic())
        if server.reported != self._defaults:
            self._defaults = dict(server.reported)
            self.greetings.clear()

    def is_check_due(self, now: float) -> bool:
        return now - self.checked_at >= _CODE_TRUSTED

    def plan_check(self, server: Server, now: float) -> None:
        """If it is time, have the database's code checked after this server's next transaction."""
        if server.audit is None and self.is_check_due(now):
            server.audit = Audit(of_session=False)

    def learn(self, routines: Routines) -> None:
        self.routines = routines
        for server in self.servers:
            server.dirty |= routines.covert

    def remember_greeting(self, startup: Settings, server: Server) -> bytes:
        if len(self.greetings) >= _GREETINGS_KEPT:
            self.greetings.clear()
        reported = (pair for pair in server.reported.items() if pair[0] != state.APPLICATION)
        greeting = self.greetings[startup.scope] = b"".join(wire.parameter_status(*pair) for pair in reported)
        return greeting

    def _route(self) -> TenantRoute:
        to = self.destination
        caps = (
            (("pool_size", to.name, to.user), to.pool_size),
            (("max_db_connections", to.name), to.max_db_connections),
            (("max_user_connections", to.user), to.max_user_connections),
        )
        return TenantRoute(
            to.name,
            self.address,
            self.address.login.server,
            vouched=to.listed,
            caps=tuple(cap for cap in caps if cap[1]),
        )

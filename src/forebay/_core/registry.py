"""Records exist only while something uses them. An endpoint gone quiet leaves a bounded history."""

from collections import OrderedDict
from collections.abc import Hashable
from weakref import WeakValueDictionary

from forebay._core.model import Endpoint, Flow, History, Lane, Limits, Room, Route, Server, Tenant

_HISTORIES_KEPT = 8192


class Registry:
    def __init__(self, limits: Limits) -> None:
        self.budget = Room(0)  # the tenants' part
        self.allowance = Room(limits.allowance)
        self.kept = 0  # the part of the allowance that only central routes may use
        self.tenants: dict[str, Tenant] = {}
        self.endpoints: dict[tuple[Hashable, bool], Endpoint] = {}
        self.histories: OrderedDict[Hashable, History] = OrderedDict()
        self.servers: WeakValueDictionary[tuple[Hashable, bool], Server] = WeakValueDictionary()
        self._groups: WeakValueDictionary[Hashable, Room] = WeakValueDictionary()
        self._centrals = 0
        self.apply(limits)

    @property
    def live_tenants(self) -> int:
        return len(self.tenants) - self._centrals

    def apply(self, limits: Limits) -> None:
        self._limits = limits
        self.fit_budget()
        for server in self.servers.values():
            server.room.limit = self.limit_of(server)

    def fit_budget(self) -> None:
        limits = self._limits
        self.budget.limit = min(limits.budget - limits.central, max(0, self.allowance.limit - self.kept))

    def limit_of(self, server: Server) -> float:
        limits = self._limits
        if server.central:
            return limits.central
        return limits.per_server - (limits.central if server.key == limits.central_server else 0)

    def add_flow(self, route: Route, lane: Lane, now: float) -> Flow:
        tenant = self.tenants.get(route.tenant)
        if tenant is None:
            tenant = self.tenants[route.tenant] = Tenant(route.tenant, uncapped=route.central)
            self._centrals += route.central
        endpoint = self.endpoint_of(route, now)
        history = History(endpoint.server, now) if lane.background else endpoint.history
        flow = lane.flows[route] = Flow(route, lane, tenant, endpoint, history, 0.0, endpoint.last_hold)
        tenant.flows.append(flow)
        endpoint.flows += 1
        endpoint.shared |= route.tenant != endpoint.route.tenant
        return flow

    def drop_flow(self, flow: Flow) -> None:
        del flow.lane.flows[flow.route]
        flow.endpoint.flows -= 1
        flow.tenant.flows.remove(flow)
        if not flow.tenant.flows:
            del self.tenants[flow.tenant.name]
            self._centrals -= flow.tenant.uncapped

    def find_endpoint(self, route: Route) -> Endpoint | None:
        return self.endpoints.get((route.endpoint, route.central))

    def endpoint_of(self, route: Route, now: float) -> Endpoint:
        endpoint = self.find_endpoint(route)
        if endpoint is None:
            server = self._server_of(route)
            history = self.histories.pop(route.endpoint, None)
            if history is None or history.server is not server:
                history = History(server, now)
            endpoint = Endpoint(route, server, history, server.rooms)
            self.endpoints[route.endpoint, route.central] = endpoint
            if route.caps:
                self.regroup(endpoint, route)
        return endpoint

    def regroup(self, endpoint: Endpoint, route: Route) -> None:
        """Put the endpoint, with the sockets that it has, under this route's caps."""
        groups = []
        for key, cap in sorted(route.caps, key=lambda pair: pair[1]):
            groups.append(self._groups.setdefault(key, Room(cap)))
            groups[-1].limit = cap
        for rooms, sign in ((endpoint.groups, -1), (groups, 1)):
            for room in rooms:
                room.planned += sign * (endpoint.planned and endpoint.planned + route.overhead)
                room.sockets += sign * (endpoint.sockets and endpoint.sockets + route.overhead)
        endpoint.route, endpoint.groups = route, tuple(groups)
        endpoint.rooms = (*groups, *endpoint.server.rooms)

    def drop_endpoint(self, endpoint: Endpoint) -> None:
        route, history = endpoint.route, endpoint.history
        if self.find_endpoint(route) is not endpoint:
            return
        del self.endpoints[route.endpoint, route.central]
        # Names that lead nowhere must not push out the tenants' histories.
        if history.exists or history.outage or history.server.outage:
            self.histories[route.endpoint] = history
            self.histories.move_to_end(route.endpoint, last=history.exists)
            if len(self.histories) > _HISTORIES_KEPT:
                self.histories.popitem(last=False)

    def _server_of(self, route: Route) -> Server:
        server = self.servers.get((route.server, route.central))
        if server is None:
            room = Room(0)
            rooms = (room, self.allowance) if route.central else (room, self.budget, self.allowance)
            server = Server(route.server, route.central, room, rooms)
            room.limit = self.limit_of(server)
            self.servers[route.server, route.central] = server
        return server

"""From tenants' names to their routes: where they come from, and a bounded cache of them."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from os.path import normpath

from forebay._errors import ConfigError
from forebay._settings import Settings
from forebay._tenancy.context import LONGEST_NAME, check_name, unknown
from forebay._tenancy.targets import UNBOUND, NameTooLong, Target, Template, TenantRoute, binding_of
from forebay._tenancy.urls import PLACEHOLDER

Lookup = Callable[[str], Target | str | Awaitable[Target | str | None] | None]

_MISSES_KEPT = 1024
_CENTRAL = "/central"  # no tenant can have this name


class Source:
    """What a pool was told about its tenants: a template, or a lookup function."""

    def __init__(self, source: str | Target | Lookup, defaults: Target, central: str | Target | None) -> None:
        self._defaults = defaults
        binding_of(defaults)
        self.lookup = source if callable(source) else None
        self.template = None if callable(source) else Template(self._complete(source))
        self.has_tenants = self.template is None or self.template.has_tenants
        self.only_route = self.template.route("") if self.template and not self.has_tenants else None
        self.central_route = None
        if central is not None:
            shared = Template(central if isinstance(central, Target) else self._central_target(central))
            if shared.has_tenants:
                raise ConfigError("central= is the same for every tenant; remove {tenant} from it")
            self.central_route = route = shared.route(_CENTRAL, central=True)
            may_be_bound = self.template is None or self.template.binding is not UNBOUND
            if may_be_bound and route.endpoint.login.family == "postgresql":
                route.binding = route.binding._replace(among_tenants=True)

    def fill(self, name: str) -> TenantRoute:
        assert self.template is not None
        return self._route(self.template, name)

    def accept(self, name: str, answer: object) -> TenantRoute:
        """The route for what the lookup function returned."""
        if not isinstance(answer, Target | str):
            raise ConfigError(
                f"a lookup must return forebay.Target, a URL or None, not {type(answer).__name__}"
            )
        try:
            route = self._route(Template(self._complete(answer)), name)
        except NameTooLong:
            raise unknown(name) from None
        database = route.endpoint.database or ""
        if route.endpoint.login.family == "postgresql" and len(database.encode()) > LONGEST_NAME:
            raise unknown(name)
        # A lookup may build a URL for any name at all.
        route.vouched = route.vouched and route.binding is not UNBOUND
        return route

    def _route(self, template: Template, name: str) -> TenantRoute:
        """Fill a template, unless the name would steer it to the central database or schema."""
        route, central = template.route(name), self.central_route
        if central is None or _database(route) != _database(central):
            return route
        schemas = zip(template.binding.schemas, route.binding.schemas, strict=True)
        if PLACEHOLDER in (template.address.database or "") or any(
            PLACEHOLDER in pattern and schema in central.binding.schemas for pattern, schema in schemas
        ):
            raise unknown(name)
        return route

    def _complete(self, target: Target | str) -> Target:
        defaults = self._defaults
        if not isinstance(target, Target):
            target = Target(target)
        return Target(
            target.url,
            schema=defaults.schema if target.schema is None else target.schema,
            role=defaults.role if target.role is None else target.role,
            settings={**(defaults.settings or {}), **(target.settings or {})},
            password=defaults.password if target.password is None else target.password,
        )

    def _central_target(self, url: str) -> Target:
        """The pool's password= serves a central URL that has none, unless that is another login."""
        own = Template(Target(url)).address.login
        tenants = self.template.address.login if self.template else own
        same_login = (own.server, own.user) == (tenants.server, tenants.user)
        return Target(url, password=self._defaults.password if same_login and not own.password else None)


def _database(route: TenantRoute) -> tuple[object, str]:
    if route.binding.database:  # a MySQL server may ignore the case of a database's name
        return route.server, route.binding.database.lower()
    name = route.endpoint.database or ""
    return route.server, normpath(name) if route.endpoint.login.driver == "sqlite" else name


class Routes:
    """Changed only under the engine's lock."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.known: OrderedDict[object, TenantRoute] = OrderedDict()
        self.misses: OrderedDict[str, float] = OrderedDict()  # apart, so that a flood pushes out no tenant
        self._source = source
        self._settings = settings

    def find(self, name: str, now: float) -> TenantRoute | None:
        """None if the lookup function must be asked."""
        route = self.known.get(name)
        if route is not None and now < route.expires_at:
            return route
        check_name(name)
        if self._source.template is not None:
            return self._keep(self._source.fill(name))
        if now < self.misses.get(name, 0.0):
            raise unknown(name)
        return None

    def note_found(self, route: TenantRoute, now: float) -> bool:
        """Remember a lookup's answer. True if the tenant has moved."""
        previous = self.known.pop(route.tenant, None)
        same = previous is not None and (previous.endpoint, previous.binding) == (
            route.endpoint,
            route.binding,
        )
        self._keep(previous if previous and same else route).expires_at = now + self._settings.lookup_ttl
        self.misses.pop(route.tenant, None)
        return previous is not None and not same

    def note_missing(self, name: str, now: float) -> None:
        self.forget(name)
        if self._source.lookup is not None:
            self.misses[name] = now + self._settings.lookup_miss_ttl
            if len(self.misses) > _MISSES_KEPT:
                self.misses.popitem(last=False)

    def forget(self, name: str) -> None:
        self.known.pop(name, None)
        self.misses.pop(name, None)

    def _keep(self, route: TenantRoute) -> TenantRoute:
        self.known[route.tenant] = route
        if len(self.known) > self._settings.max_cached_tenants:
            self.known.popitem(last=False)
        return route

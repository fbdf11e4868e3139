"""Instances and querysets belong to a tenant, and refuse to work under another.

Django copies a database's alias into every instance that it loads or saves. Here the alias also
carries the tenant, so an instance knows its owner at no cost for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from typing import Any

from django.db.models import Model, QuerySet, Subquery
from django.db.models.deletion import Collector
from django.db.models.manager import BaseManager
from django.db.models.query import RawQuerySet
from django.db.models.sql import Query
from django.db.utils import ConnectionRouter

from forebay._errors import TenantMismatch
from forebay._tenancy.context import current_tenant
from forebay.django._config import CENTRAL, shared_apps, tenant_aliases


class OwnedAlias(str):
    tenant: str


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function of a class or module with one that takes the original first."""

    def replace(advice: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: advice(original, *args, **kwargs)))

    return replace


@lru_cache(maxsize=4096)
def _owned_alias(alias: str, tenant: str) -> OwnedAlias:
    owned = OwnedAlias(alias)
    owned.tenant = tenant
    return owned


def _check(owner: str | None, what: str) -> None:
    """With no tenant selected there is nothing to mix up: the statement itself is refused."""
    if owner is not None and current_tenant() not in (owner, None):
        raise TenantMismatch(f"this {what} belongs to another tenant; query again under the current one")


def owner_of(instance: Any) -> str | None:
    # While a cycle is being unpickled, an instance may be compared before it has its state.
    return getattr(getattr(getattr(instance, "_state", None), "db", None), "tenant", None)


def check_instance(instance: Any) -> None:
    if isinstance(instance, Model):
        _check(owner_of(instance), type(instance).__name__)


def checked(objs: Iterable[Any]) -> list[Any]:
    objs = list(objs)
    for instance in objs:
        check_instance(instance)
    return objs


def _own(alias: Any) -> Any:
    if type(alias) is OwnedAlias:
        _check(alias.tenant, "object")
        return alias
    tenant = current_tenant()
    return _owned_alias(alias, tenant) if tenant is not None and alias in tenant_aliases() else alias


def install() -> None:
    _guard_routing(frozenset(shared_apps()))
    _guard_instances()
    for kind in (QuerySet, RawQuerySet):
        _guard_querysets(kind)
    _guard_subqueries()
    manager: Any = BaseManager  # a generic relation asks it for the content type of an instance
    managers_alias = manager.db.fget
    manager.db = property(lambda self: _own(managers_alias(self)))

    querysets: Any = QuerySet
    plain_clone = querysets._clone

    @wraps(plain_clone)  # without `around`, as each query makes several copies
    def clone(self: Any) -> Any:
        copy = plain_clone(self)
        copy._tenant = self._tenant or copy._tenant
        return copy

    querysets._clone = clone

    @around(QuerySet, "all")
    def all_(original: Any, self: Any) -> Any:
        # Django's forms and generic views call this to make a class's queryset the request's own.
        copy = original(self)
        copy._tenant = current_tenant() or self._tenant
        return copy


def _guard_routing(shared: frozenset[str]) -> None:
    def route(original: Any, self: Any, model: Any, **hints: Any) -> Any:
        if model._meta.app_label in shared:
            return CENTRAL
        if hints:
            check_instance(hints.get("instance"))
        alias = original(self, model, **hints)
        # Django falls back on the hinted instance's database, which for a shared one is not this model's.
        if alias == CENTRAL and (instance := hints.get("instance")) and instance._meta.app_label in shared:
            alias = original(self, model)
        return _own(alias)

    around(ConnectionRouter, "db_for_read")(route)
    around(ConnectionRouter, "db_for_write")(route)

    @around(ConnectionRouter, "allow_relation")
    def allow_relation(original: Any, self: Any, one: Any, other: Any, **hints: Any) -> Any:
        if len({owner_of(one), owner_of(other)} - {None}) > 1:
            raise TenantMismatch("these two objects belong to different tenants, and cannot be related")
        if (one._meta.app_label in shared) != (other._meta.app_label in shared):
            return True
        return original(self, one, other, **hints)

    @around(ConnectionRouter, "allow_migrate")
    def allow_migrate(original: Any, self: Any, db: str, app_label: str, **hints: Any) -> Any:
        if app_label in shared:
            return db == CENTRAL and original(self, db, app_label, **hints)
        if db in tenant_aliases() and current_tenant() is None:  # so `makemigrations` looks for no history
            return False
        return db != CENTRAL and original(self, db, app_label, **hints)


def _guard_instances() -> None:
    @around(Model, "save_base")
    def save_base(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        check_instance(self)
        if kwargs.get("using"):
            kwargs["using"] = _own(kwargs["using"])
        return original(self, *args, **kwargs)

    def check_self(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        check_instance(self)
        return original(self, *args, **kwargs)

    around(Model, "refresh_from_db")(check_self)
    around(Model, "prepare_database_save")(check_self)  # update(order=instance)

    @around(Query, "check_query_object_type")  # filter(order=instance)
    def check_type(original: Any, self: Any, value: Any, *args: Any) -> Any:
        check_instance(value)
        if isinstance(value, Model) and (owner := owner_of(value)):
            self._keys_tenant = owner  # every copy of the query has this key in it
        return original(self, value, *args)

    def check_each(original: Any, self: Any, objs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(objs, QuerySet):
            objs = checked(objs)
        return original(self, objs, *args, **kwargs)

    around(QuerySet, "bulk_create")(check_each)
    around(QuerySet, "bulk_update")(check_each)
    around(Collector, "collect")(check_each)


def _guard_subqueries() -> None:
    """A queryset that becomes part of another is never asked for its database, so ask it here."""

    def check_parts(original: Any, *args: Any, **kwargs: Any) -> Any:
        for part in (*args, *kwargs.values()):
            if isinstance(part, QuerySet):
                part.db  # noqa: B018 - raises under another tenant
        return original(*args, **kwargs)

    around(Subquery, "__init__")(check_parts)
    for name in ("resolve_expression", "_combinator_query", "__and__", "__or__", "__xor__"):
        around(QuerySet, name)(check_parts)


def _guard_querysets(kind: Any) -> None:
    find_alias = kind.db.fget

    def db(self: Any) -> Any:
        alias = _own(find_alias(self))
        if type(alias) is OwnedAlias:
            _check(self._tenant, "queryset")
            _check(getattr(getattr(self, "_query", None), "_keys_tenant", None), "queryset's filter")
            if self._hints:
                check_instance(self._hints.get("instance"))
        return alias

    def rows(self: Any) -> Any:
        cached = self.__dict__["_result_cache"]
        if cached is not None:
            _check(self._rows_tenant, "queryset")
        return cached

    def keep_rows(self: Any, cached: Any) -> None:
        self.__dict__["_result_cache"] = cached
        if cached is not None and self.model._meta.app_label not in shared:
            self._rows_tenant = current_tenant()

    @wraps(plain_init := kind.__init__)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        self._tenant = current_tenant()
        plain_init(self, *args, **kwargs)

    shared = frozenset(shared_apps())
    kind._tenant = kind._rows_tenant = None
    kind.__init__, kind.db = init, property(db)
    kind._result_cache = property(rows, keep_rows)

"""Where Django reduces an instance to its key, which in another tenant is the key of another row."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from django.db.models import Model, QuerySet
from django.db.models.fields import related_descriptors
from django.db.models.fields.reverse_related import OneToOneRel
from django.db.models.signals import class_prepared

from forebay._tenancy.context import current_tenant
from forebay.django._config import shared_apps
from forebay.django._ownership import around, check_instance, checked, owner_of


def install() -> None:
    around(related_descriptors, "create_forward_many_to_many_manager")(_guard_manager)
    around(related_descriptors, "create_reverse_many_to_one_manager")(_guard_manager)
    class_prepared.connect(_notice_generic_relations)
    around(Model, "__eq__")(_equal)

    @around(QuerySet, "contains")
    def contains(original: Any, self: Any, obj: Any) -> Any:
        check_instance(obj)
        return original(self, obj)

    shared = frozenset(shared_apps())

    def cache_name(relation: Any) -> Any:
        """A shared row has one such partner in each tenant."""
        name = relation.accessor_name
        crosses = (
            relation.model._meta.app_label in shared and relation.related_model._meta.app_label not in shared
        )
        return f"{name}/{current_tenant() or ''}" if crosses else name

    if shared:
        OneToOneRel.cache_name = property(cache_name)  # type: ignore[assignment, method-assign]


def _notice_generic_relations(**_: Any) -> None:
    """Their module can be imported only if its app is installed, and only once models are loading."""
    module = sys.modules.get("django.contrib.contenttypes.fields")
    if hasattr(module, "create_generic_related_manager"):
        _guard_generic_managers(module)


@cache
def _guard_generic_managers(module: Any) -> None:
    around(module, "create_generic_related_manager")(_guard_manager)


def _guard_manager(create: Any, *args: Any, **kwargs: Any) -> Any:
    kind = create(*args, **kwargs)
    around(kind, "set")(_set)
    if "remove" in vars(kind):
        around(kind, "remove")(_remove)
    return kind


def _remove(original: Any, manager: Any, *objs: Any, **kwargs: Any) -> Any:
    return original(manager, *checked(objs), **kwargs)


def _set(original: Any, manager: Any, objs: Any, **kwargs: Any) -> Any:
    return original(manager, checked(objs), **kwargs)


def _equal(original: Any, one: Any, other: Any) -> Any:
    """So that an instance finds nothing of another tenant's in a set, a dict or an `lru_cache`."""
    equal = original(one, other)
    if equal is True and (owner := owner_of(one)) is not None:
        return owner_of(other) in (owner, None)
    return equal

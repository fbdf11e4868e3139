"""The places outside the backend where Django assumes one database, and has no setting to say otherwise."""

from __future__ import annotations

import sys
from collections import OrderedDict, UserDict
from functools import cache
from threading import Lock
from typing import Any
from urllib.parse import quote

from django.apps import apps
from django.contrib.postgres import signals as postgres_signals
from django.core.cache.backends.base import BaseCache
from django.core.handlers import exception
from django.core.handlers.base import BaseHandler
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models.signals import class_prepared
from django.http import HttpResponse
from django.urls import URLResolver
from django.utils.log import log_response

from forebay._errors import ConfigError
from forebay._pool.scopes import current_scope
from forebay._tenancy.context import current_tenant, tenant
from forebay._web.middleware import Exchange
from forebay.django import _awaiting, _ownership, _relations
from forebay.django._config import get_pool, is_pooled, register_extension_types, shared_apps, tenant_aliases
from forebay.django._ownership import around

_TENANTS_CACHED = 1024


class _TenantsDict(UserDict[Any, Any]):
    """A dict with other contents for each tenant. Those least recently seen are forgotten."""

    def __init__(self) -> None:
        self._each: OrderedDict[str | None, dict[Any, Any]] = OrderedDict()
        self._lock = Lock()

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        name = current_tenant()
        with self._lock:
            contents = self._each[name] = self._each.pop(name, {})
            if len(self._each) > _TENANTS_CACHED:
                self._each.popitem(last=False)
        return contents

    def clear(self) -> None:
        """The current tenant's, or with none selected everybody's."""
        with self._lock:
            if current_tenant() is None:
                self._each.clear()
            self._each.pop(current_tenant(), None)


@cache
def install() -> None:
    around(exception, "response_for_exception")(_answer_refusals)
    around(BaseHandler, "resolve_request")(_begin_request)
    around(postgres_signals, "get_type_oids")(_leave_types_to_the_pool)
    _awaiting.install()
    if not tenant_aliases():
        return
    _ownership.install()
    _relations.install()
    BaseCache.key_func = property(_key_function, _keep_key_function)  # type: ignore[assignment]
    around(vars(URLResolver)["urlconf_module"], "func")(_without_tenant)
    class_prepared.connect(_split_model_cache)
    for label in ("contenttypes", "sites"):
        for model in apps.all_models.get(label, {}).values():
            _split_model_cache(model)


def _answer_refusals(original: Any, request: Any, error: Exception) -> Any:
    """Django would report a crash, and mail the admins about each request that is turned away."""
    scope = current_scope.get()
    refusal = scope.answer_to(error) if isinstance(scope, Exchange) else None
    if refusal is None:
        return original(request, error)
    response = HttpResponse(refusal.body, status=refusal.status, headers=dict(refusal.headers))
    log_response("%s: %s", refusal.phrase, request.path, response=response, request=request, level="warning")
    return response


def _begin_request(original: Any, handler: Any, request: Any) -> Any:
    match = original(handler, request)
    if isinstance(scope := current_scope.get(), Exchange):
        scope.route = match.route
        tenantless = scope.tenant and not tenant_aliases() and is_pooled(DEFAULT_DB_ALIAS)
        if tenantless and scope._middleware._pool is get_pool():
            raise ConfigError(
                'requests name tenants, but all would share DATABASES["default"]; '
                "put {tenant} in its NAME or schema, or give the middleware tenant=None"
            )
    return match


def _leave_types_to_the_pool(original: Any, alias: str, type_name: str) -> Any:
    if not is_pooled(alias):
        return original(alias, type_name)
    logical = connections[alias].connection
    if logical is not None and (held := logical.held.get(logical.tenant())):
        register_extension_types(held.handle)  # a migration has just created the extension
    return (), ()


def _without_tenant(original: Any, resolver: Any) -> Any:
    """The first request imports the views. Their classes' querysets must not become its tenant's."""
    with tenant(None):
        return original(resolver)


def _key_function(backend: Any) -> Any:
    def make_key(*parts: Any) -> str:
        name, key = current_tenant(), str(vars(backend)["key_func"](*parts))
        return key if name is None else f"tenant/{quote(name, safe='')}/{key}"

    return make_key


def _keep_key_function(backend: Any, function: Any) -> None:
    vars(backend)["key_func"] = function


def _split_model_cache(sender: Any, **_: Any) -> None:
    """The model's module may still be importing, but its manager and cache are defined by now."""
    if sender._meta.app_label in shared_apps():
        return
    module: Any = sys.modules.get(sender.__module__)
    if sender.__module__ == "django.contrib.contenttypes.models":
        module.ContentTypeManager._cache = property(lambda self: vars(self)["_cache"], _keep_types)
        for manager in sender._meta.local_managers:
            manager._cache = {}
        sender._meta._expire_cache()
    elif sender.__module__ == "django.contrib.sites.models":
        module.SITE_CACHE = sites = _TenantsDict()
        module.SiteManager.clear_cache = lambda self: sites.clear()


def _keep_types(manager: Any, _: object) -> None:
    vars(manager)["_cache"] = _TenantsDict()

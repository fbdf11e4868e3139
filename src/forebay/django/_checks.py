"""System checks. A server runs none, so those of the settings also run when a pool is built."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from forebay._errors import ConfigError
from forebay._observe.log import logger
from forebay._tenancy.urls import PLACEHOLDER
from forebay.django._config import (
    BINDING,
    CENTRAL,
    ENGINE,
    get_pool,
    is_central,
    is_pooled,
    names_tenant,
    pool_options,
    shared_apps,
    tenant_aliases,
)

_OTHER_TENANCY = ("django_tenants", "tenant_schemas", "django_pgschemas")
_SESSIONS_FOR_ALL = (
    "django.contrib.sessions.backends.file",
    "django.contrib.sessions.backends.signed_cookies",
)


def register() -> None:
    checks.register(check, "forebay")


def check(**_: Any) -> list[checks.CheckMessage]:
    errors = [*_check_settings(), *_check_models()]
    if not errors:
        try:
            for alias in filter(is_pooled, connections):
                get_pool(alias)
        except ConfigError as error:
            errors.append(_error(9, f'DATABASES["{alias}"]: {error}'))
    return errors


def refuse_unsafe_settings() -> None:
    for error in _check_settings():
        if not error.is_silenced():
            raise ImproperlyConfigured(f"({error.id}) {error.msg}")


def warn_if_app_is_missing() -> None:
    """Without the app, Django loads the backend with the first model that has no `db_table`, or later."""
    if not any(app.startswith(ENGINE) for app in settings.INSTALLED_APPS):
        logger.warning(
            'add "%s" to INSTALLED_APPS: without it a process may use the cache before its keys are kept '
            "apart by tenant, and there is no migrate_tenants command",
            ENGINE,
        )


def _error(number: int, message: str) -> checks.CheckMessage:
    return checks.Error(message, id=f"forebay.E{number:03}")


def _check_settings() -> Iterator[checks.CheckMessage]:
    engines = [database["ENGINE"] for database in connections.settings.values()]
    named = [*settings.INSTALLED_APPS, *settings.MIDDLEWARE, *settings.DATABASE_ROUTERS, *engines]
    for package in _OTHER_TENANCY:
        if any(str(name).partition(".")[0] == package for name in named):
            yield _error(
                1,
                f"{package} selects its schema in a statement of its own, so the next may run for another "
                'tenant. Remove it, and set OPTIONS["pool"]["schema"].',
            )
    for alias, database in connections.settings.items():
        if not is_pooled(alias):
            if PLACEHOLDER in str(database["NAME"]):
                yield _error(2, f'DATABASES["{alias}"] has {PLACEHOLDER} in NAME, so it needs {ENGINE}.')
            continue
        if database["CONN_MAX_AGE"] != 0:
            yield _error(3, f'Remove CONN_MAX_AGE from DATABASES["{alias}"]: the pool keeps connections.')
        if alias == CENTRAL and names_tenant(database):
            yield _error(4, f'DATABASES["{CENTRAL}"] is the same for every tenant; remove {PLACEHOLDER}.')
        if is_central(alias) and pool_options(database).keys() - set(BINDING):
            yield _error(4, f'DATABASES["{CENTRAL}"] shares the default pool; move its pool settings there.')
    if tenant_aliases() and DEFAULT_DB_ALIAS not in tenant_aliases():
        yield _error(5, f'Tenants must be in DATABASES["default"]; name the shared database "{CENTRAL}".')
    if shared_apps() and not (CENTRAL in connections.settings and tenant_aliases()):
        yield _error(5, f'FOREBAY_SHARED_APPS needs DATABASES["{CENTRAL}"], and {PLACEHOLDER} in "default".')
    users_app = settings.AUTH_USER_MODEL.partition(".")[0]
    has_users = any(app.startswith("django.contrib.auth") for app in settings.INSTALLED_APPS)
    sessions_for_all = "sessions" in shared_apps() or settings.SESSION_ENGINE in _SESSIONS_FOR_ALL
    if tenant_aliases() and has_users and sessions_for_all and users_app not in shared_apps():
        yield _error(
            6,
            "Each tenant has its own users, but one tenant's session would be valid for all. "
            "Keep sessions in the tenant's database or in the cache.",
        )
    if "sessions" in shared_apps() and settings.SESSION_ENGINE.endswith(".cached_db"):
        yield _error(6, "Each tenant would cache its own copy of a shared session, and miss its logout.")


def _check_models() -> Iterator[checks.CheckMessage]:
    shared = shared_apps()
    for label in sorted(set(shared) - set(apps.app_configs)):
        yield _error(7, f"FOREBAY_SHARED_APPS has {label!r}, which is the label of no installed app.")
    for model in apps.get_models(include_auto_created=True):
        for field in model._meta.local_fields:
            target = field.related_model
            if not isinstance(target, type):
                continue
            is_shared, to_shared = (each._meta.app_label in shared for each in (model, target))
            if is_shared and not to_shared:
                yield _error(8, f"{field} is shared, and cannot refer to a row of one tenant.")
            elif to_shared and not is_shared and getattr(field, "db_constraint", False):
                yield _error(8, f"{field} refers to the central database, so it needs db_constraint=False.")

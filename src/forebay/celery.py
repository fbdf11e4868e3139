"""Celery: a task runs as the tenant that sent it."""

import os
from typing import Any

from celery import signals

from forebay._errors import ConfigError
from forebay._pool.base import BasePool
from forebay._pool.scopes import Scope
from forebay._tenancy.context import current_tenant, name_of

__all__ = ["HEADER", "install"]

HEADER = "forebay_tenant"

_pools: list[BasePool] = []


def install(*pools: BasePool) -> None:
    """Call it wherever tasks are sent or run. In a worker, `pools` and later ones get the worker profile."""
    for pool in pools:
        if not isinstance(pool, BasePool):
            raise ConfigError(f"install() takes forebay pools, not a {type(pool).__name__}")
    _pools.extend(pools)
    signals.before_task_publish.connect(_stamp)
    signals.task_prerun.connect(_begin)
    signals.task_postrun.connect(_end)
    signals.celeryd_init.connect(_become_worker)


def _stamp(headers: dict[str, Any], body: Any, **_: object) -> None:
    name = current_tenant()
    # A retry brings its header along, whichever tenant is current where it is raised.
    headers.setdefault(HEADER, name)
    # Protocol 2 has the rest of the workflow in the body's last part.
    workflow = body if isinstance(body, dict) else body[2]
    workflow.update(_with_chords_stamped(workflow, name))


def _with_chords_stamped(workflow: dict[str, Any], name: str | None) -> dict[str, Any]:
    """Or a chord's body would get the tenant of whichever member ends last.

    It copies, since the caller may send the same signatures again as another tenant.
    """
    workflow = dict(workflow)
    if body := workflow.get("chord"):
        options = _with_chords_stamped(body.get("options") or {}, name)
        headers = {HEADER: name, **(options.get("headers") or {})}
        workflow["chord"] = {**body, "options": {**options, "headers": headers}}
    if chain := workflow.get("chain"):
        workflow["chain"] = [
            {**step, "options": _with_chords_stamped(step.get("options") or {}, name)} for step in chain
        ]
    return workflow


def _begin(task: Any, **_: object) -> None:
    request = task.request
    name = (request.headers or {}).get(HEADER, current_tenant() if request.is_eager else None)
    request.forebay_scope = scope = Scope()
    scope.route = task.name
    scope.__enter__()  # first, so that a bad header leaves the task with no tenant
    scope.name(None if name is None else name_of(name))


def _end(task: Any, **_: object) -> None:
    """Celery has sent the chain's next task and the callbacks by now."""
    if (scope := getattr(task.request, "forebay_scope", None)) is not None:
        scope.__exit__(None)
        scope.end()


def _become_worker(**_: object) -> None:
    profile = os.environ.setdefault("FOREBAY_PROFILE", "worker")
    for pool in _pools:
        pool._config.default_to_profile(profile)
        pool.resize()

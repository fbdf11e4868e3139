"""Django's async ORM calls run in a thread, whose stack does not show the line that awaits them."""

from __future__ import annotations

from contextvars import ContextVar
from sys import _getframe
from types import FrameType
from typing import Any

from django.db.models import base, query
from django.db.models.fields import related_descriptors

from forebay.django._ownership import around

awaiting: ContextVar[FrameType | None] = ContextVar("forebay.awaiting", default=None)


def install() -> None:
    for module in (base, query, related_descriptors):
        around(module, "sync_to_async")(_note_caller)


def _note_caller(sync_to_async: Any, function: Any, **options: Any) -> Any:
    # Found now, since a suspended coroutine's frame no longer knows its caller.
    frame = _getframe(2)
    while frame.f_globals.get("__name__", "").startswith("django.") and frame.f_back:
        frame = frame.f_back

    def call(*args: Any, **kwargs: Any) -> Any:
        token = awaiting.set(frame)
        try:
            return function(*args, **kwargs)
        finally:
            awaiting.reset(token)

    return sync_to_async(call, **options)

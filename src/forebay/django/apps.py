from importlib import import_module

from django.apps import AppConfig


class ForebayConfig(AppConfig):
    """Adds the commands, and loads the backend's guards before any request or task can run."""

    name = "forebay.django"
    label = "forebay"

    def ready(self) -> None:
        import_module("forebay.django.base")

from importlib import import_module

from django.apps import AppConfig


class ForebayConfig(AppConfig):
    """Adds the commands. Nothing that keeps tenants apart depends on it."""

    name = "forebay.django"
    label = "forebay"

    def ready(self) -> None:
        import_module("forebay.django.base")  # so that its checks run even if no alias names it

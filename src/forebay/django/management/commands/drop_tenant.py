from typing import Any

from django.core.management import CommandError

from forebay.django import drop_tenant
from forebay.django.management.commands._base import TenantCommand


class Command(TenantCommand):
    help = "Delete a tenant's database or schema, with all its data."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("tenant")
        parser.add_argument("--noinput", "--no-input", action="store_false", dest="interactive")

    def handle(self, *args: Any, **options: Any) -> None:
        name = options["tenant"]
        if options["interactive"] and input(f"This deletes all data of {name!r}. Type its name: ") != name:
            raise CommandError("nothing was dropped")
        drop_tenant(name)
        self.stdout.write(f"{name}: dropped")

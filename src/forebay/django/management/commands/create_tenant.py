from typing import Any

from forebay.django import create_tenant
from forebay.django.management.commands._base import TenantCommand


class Command(TenantCommand):
    help = "Create each tenant's database or schema, if it is missing, and migrate it."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("tenants", nargs="+", metavar="tenant")

    def handle(self, *args: Any, **options: Any) -> None:
        for name in options["tenants"]:
            create_tenant(name)
            self.stdout.write(f"{name}: ready")

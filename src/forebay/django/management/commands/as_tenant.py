from argparse import REMAINDER
from typing import Any

from django.core.management import execute_from_command_line

from forebay._tenancy.context import tenant
from forebay.django.management.commands._base import TenantCommand


class Command(TenantCommand):
    help = "Run another command as one tenant, as in: as_tenant acme createsuperuser"

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("tenant")
        parser.add_argument("command")
        parser.add_argument("arguments", nargs=REMAINDER)

    def handle(self, *args: Any, **options: Any) -> None:
        with tenant(options["tenant"]):
            execute_from_command_line(["manage.py", options["command"], *options["arguments"]])

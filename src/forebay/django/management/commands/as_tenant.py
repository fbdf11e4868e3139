from argparse import REMAINDER
from typing import Any

from django.core.management import CommandError, execute_from_command_line

from forebay._tenancy.context import tenant
from forebay.django.management.commands._base import TenantCommand


class Command(TenantCommand):
    help = "Run another command as one tenant, as in: as_tenant acme createsuperuser"

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("tenant")
        parser.add_argument("command", nargs=REMAINDER)  # as one, or a `--` after its name would be lost

    def handle(self, *args: Any, **options: Any) -> None:
        if not options["command"]:
            raise CommandError("name a command to run, as in: as_tenant acme createsuperuser")
        with tenant(options["tenant"]):
            execute_from_command_line(["manage.py", *options["command"]])

from typing import Any

from django.core.management import BaseCommand, CommandError

from forebay._errors import Error


class TenantCommand(BaseCommand):
    """Reports the pool's errors as one line."""

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except Error as error:
            raise CommandError(error) from error

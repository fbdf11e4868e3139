from typing import Any

from django.core.management import CommandError, call_command
from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from forebay._pool.sweep_results import Progress
from forebay.django import each_tenant, get_pool
from forebay.django._config import CENTRAL
from forebay.django._tenants import migrate
from forebay.django.management.commands._base import TenantCommand


class Command(TenantCommand):
    help = "Migrate the central database, then every tenant. Run it again to resume."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("app_label", nargs="?")
        parser.add_argument("migration_name", nargs="?")
        parser.add_argument("--tenant", action="append", help="Only this tenant. Repeatable.")
        parser.add_argument("--parallel", type=int, default=4, help="Tenants at once, within the budget.")
        parser.add_argument("--checkpoint", help="A file of finished tenants, which a later run skips.")
        parser.add_argument("--max-failures", type=int, help="Start no more tenants after this many failed.")
        parser.add_argument("--status", action="store_true", help="Change nothing; fail if any is behind.")

    def handle(self, *args: Any, **options: Any) -> None:
        target = [part for part in (options["app_label"], options["migration_name"]) if part]
        status, most_failures = options["status"], options["max_failures"]
        if CENTRAL in connections.settings and not status:
            call_command("migrate", *target, database=CENTRAL, interactive=False, verbosity=0)
            connections[CENTRAL].close()
        limits = get_pool().settings
        parallel = min(options["parallel"], limits.max_connections - limits.central_connections)
        get_pool().resize(lanes={"background": parallel})

        def visit(name: str) -> str:
            before = MigrationExecutor(connections["default"])
            if status:
                if pending := before.migration_plan(before.loader.graph.leaf_nodes()):
                    raise CommandError(f"{len(pending)} to apply, from {pending[0][0]}")
                return "up to date"
            migrate(name, *target)
            changed = set(before.loader.applied_migrations) ^ set(before.recorder.applied_migrations())
            return f"ran {len(changed)}" if changed else "up to date"

        try:
            sweep = each_tenant(
                visit,
                options["tenant"],
                progress=self._report,
                checkpoint=None if status else options["checkpoint"],
                stop_when=lambda progress: most_failures is not None and progress.failed >= most_failures,
            )
        finally:
            get_pool().resize(lanes={"background": limits.lanes["background"]})
        summary = f"{sweep.succeeded} done, {sweep.failed} {'behind' if status else 'failed'}"
        summary += f", {sweep.skipped} skipped{', stopped early' * sweep.stopped}"
        if sweep.failed:
            raise CommandError(summary)
        self.stdout.write(summary)
        if not sweep.succeeded + sweep.skipped and not sweep.stopped:
            self.stdout.write("There are no tenants yet. Add one with `manage.py create_tenant NAME`.")

    def _report(self, progress: Progress) -> None:
        outcome = progress.result
        if (error := progress.error) is not None:
            outcome = error if isinstance(error, CommandError) else f"failed: {error!r}"
        name = progress.tenant if progress.tenant.isprintable() else repr(progress.tenant)
        count = progress.succeeded + progress.failed + progress.skipped
        self.stdout.write(f"[{count}/{progress.total}] {name}: {outcome}")

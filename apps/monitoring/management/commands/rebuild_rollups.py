from typing import Any

from django.core.management.base import BaseCommand

from apps.monitoring.rollups import rebuild, update_rollups


class Command(BaseCommand):
    help = "Work out the dashboards' figures again from the runs. The site may stay up."

    def handle(self, *args: Any, **options: Any) -> None:
        update_rollups()
        self.stdout.write(f"Runs counted again: {rebuild():,}")

from typing import Any

from django.core.management.commands import flush

from apps.permissions import append_only


class Command(flush.Command):
    """Emptying the whole database takes the audit trail with it."""

    def handle(self, **options: Any) -> None:
        append_only.remove(options["database"])
        try:
            super().handle(**options)
        finally:
            append_only.install(options["database"])

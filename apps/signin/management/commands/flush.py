from typing import Any

from django.core.management.commands import flush

from apps.permissions import append_only


class Command(flush.Command):
    """Django's flush, with the append-only triggers removed so that it can empty the audit trail too."""

    def handle(self, **options: Any) -> None:
        append_only.remove(options["database"])
        try:
            super().handle(**options)
        finally:
            append_only.install(options["database"])

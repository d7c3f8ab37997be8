"""The demo's runs are real, but take only seconds. Moved into the past, they fill a chart."""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import F

from apps.execution.models import RunChange
from apps.runs.models import Run


@transaction.atomic
def backdate(run: Run, age: timedelta) -> None:
    tracked = ("queued_at", "started_at", "finished_at")
    moved: list[tuple[Any, tuple[str, ...]]] = [
        (Run.objects.filter(pk=run.pk), tracked),
        (run.nodes, tracked),
        (run.log, ("at",)),
        (run.file_operations, ("at",)),
    ]
    for rows, names in moved:
        rows.update(**{name: F(name) - age for name in names})
    Run.objects.filter(pk=run.pk).update(for_date=(run.queued_at - age).astimezone(run.tenant.zone).date())
    RunChange.objects.create(run_id=run.pk)

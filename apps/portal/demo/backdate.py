"""Moves the demo's runs into the past so that they fill a chart. Really running them takes seconds."""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import F

from apps.execution.outbox import publish_recount
from apps.runs.models import Run
from apps.workflows.freshness import lock_freshness, update


@transaction.atomic
def backdate(run: Run, age: timedelta) -> None:
    tracked = ("queued_at", "started_at", "shifted_start", "finished_at", "new_data_at")
    moved: list[tuple[Any, tuple[str, ...]]] = [
        (Run.objects.filter(pk=run.pk), tracked),
        (run.nodes, tracked),
        (run.log, ("at",)),
        (run.file_operations, ("at",)),
    ]
    for rows, names in moved:
        rows.update(**{name: F(name) - age for name in names})
    Run.objects.filter(pk=run.pk).update(for_date=(run.queued_at - age).astimezone(run.tenant.zone).date())
    publish_recount(run.pk)
    row = lock_freshness(run.workflow_id)
    if row.data_as_of and row.data_run == run.pk:
        update(row, data_as_of=row.data_as_of - age)

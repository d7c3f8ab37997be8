"""How a workflow's other runs stand to a back-fill's.

A back-fill begins a day only while no other run of the workflow is active. Any other run waits for the days
that have begun, and so goes before the rest, unless it is for one of those days: then it is refused.
"""

from datetime import date, datetime

from django.db.models import Exists, Max, OuterRef, Q, QuerySet

from apps.nodes.models import Node
from apps.runs.backfills import BackfillDay, DayState
from apps.runs.models import Run, Trigger
from apps.runs.status import SUCCEEDED, Status

# A back-fill may also restart a day's failed run, which is not one of its own.
IS_A_DAY = Q(backfill__isnull=False) | Q(
    Exists(BackfillDay.objects.filter(run=OuterRef("pk"), state=DayState.RUNNING))
)


def list_backfill_runs(tenant_id: int, workflow_id: int) -> list[int]:
    """Return the ids of the active runs in which a back-fill executes the workflow, oldest first."""
    is_queued_by_a_day = Q(trigger=Trigger.WORKFLOW, caused_by__backfill__isnull=False)
    active = Run.objects.active().whole().filter(IS_A_DAY | is_queued_by_a_day)
    calls = Node.objects.filter(
        run=OuterRef("pk"), status__in=(Status.RUNNING, Status.STOPPING), callee__workflow=workflow_id
    )
    runs = active.filter(Q(workflow=workflow_id) | Q(Exists(calls)), tenant=tenant_id)
    return list(runs.order_by("pk").values_list("pk", flat=True))


def find_day_ahead(tenant_id: int, workflow_id: int, run_id: int | None = None) -> int | None:
    """Return the id of a back-fill's run that another run of the workflow must wait for."""
    ids = list_backfill_runs(tenant_id, workflow_id)
    return ids[-1] if ids and run_id not in ids else None


def find_backfilled_at(workflow_id: int, day: date) -> datetime | None:
    """Return when a back-fill last did the work of the schedule's run for this date, if one has."""
    runs = Run.objects.filter(workflow=workflow_id, backfill__isnull=False, for_date=day, work_key="")
    loads = runs.filter(status__in=SUCCEEDED, undone_at=None)
    at: datetime | None = loads.aggregate(at=Max("finished_at"))["at"]
    return at


def explain_day_taken(workflow_id: int, day: date, work_key: str | None, *, by_any_run: bool = False) -> str:
    """Return why a run of this date and these parameters may not begin, or "" if it may."""
    runs: QuerySet[Run] = Run.objects.active().whole()
    runs = runs.filter(workflow=workflow_id, for_date=day, work_key=work_key or "")
    if runs.filter(IS_A_DAY).exists():
        return f"A back-fill is loading {day}. Wait for that day to end, or stop the back-fill."
    if by_any_run and runs.exists():
        return f"Another run is loading {day}. Wait for it to end, or stop it."
    return ""

"""The runs that alerts look at: whole runs, and so no test, reset, undo or run of chosen steps."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet

from apps.runs.models import Run, Scope
from apps.runs.status import SUCCEEDED, Status

RECENT_RUNS = 400
WEEKS = 8
RHYTHM_SPAN = timedelta(days=35)
RHYTHM_RUNS = 60_000  # one a minute fits
FEWEST_RHYTHM_RUNS = 12


def whole_runs() -> QuerySet[Run]:
    return Run.objects.filter(scope=Scope.WORKFLOW)


def list_successes(run: Run) -> list[Any]:
    """Those before it, newest first: the latest, and those at its hour in earlier weeks."""
    began = run.started_at or run.queued_at
    earlier = (
        whole_runs()
        .filter(workflow=run.workflow_id, status__in=SUCCEEDED, window__isnull=True, started_at__lt=began)
        .values_list("started_at", "id", "loaded", "duration", "restarts", "is_counted", named=True)
    )
    found = list(earlier.order_by("-id")[:RECENT_RUNS])
    if len(found) == RECENT_RUNS:
        hour = began.astimezone(run.tenant.zone).replace(minute=0, second=0, microsecond=0)
        starts = (hour - timedelta(weeks=weeks) for weeks in range(1, WEEKS + 1))
        hours = Q(*(Q(started_at__range=(at, at + timedelta(hours=1))) for at in starts), _connector=Q.OR)
        found += earlier.filter(hours).order_by("-started_at")[:RECENT_RUNS]
    return sorted(set(found), reverse=True)


def list_endings(workflow_id: int) -> list[datetime]:
    """When the runs that had work ended, newest first."""
    runs = whole_runs().filter(workflow=workflow_id, finished_at__isnull=False)
    ends: Any = runs.exclude(status__in=(Status.NO_WORK, Status.SKIPPED)).values_list(
        "finished_at", flat=True
    )
    found = list(ends.order_by("-finished_at")[:FEWEST_RHYTHM_RUNS])
    if found and (since := found[0] - RHYTHM_SPAN) < found[-1]:
        return list(ends.filter(finished_at__gte=since).order_by("-finished_at")[:RHYTHM_RUNS])
    return found

"""The run history for alerts. It leaves out ranges, tests, resets, undos and runs of chosen steps."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import QuerySet

from apps.core.db.prepared import prepared
from apps.runs.figures import Records
from apps.runs.models import Run
from apps.runs.status import SUCCEEDED, Status

RECENT_RUNS = 400
WEEKS = 8
CADENCE_SPAN = timedelta(days=35)
MAX_CADENCE_RUNS = 60_000  # one a minute fits
MIN_CADENCE_RUNS = 12


class Success(NamedTuple):
    at: datetime  # its start, in the tenant's time zone
    id: int
    loaded: int
    duration: timedelta | None
    restarts: int
    is_counted: bool
    received: int
    sql_received: int
    sql_loaded: int

    @property
    def records(self) -> Records:
        loaded = self.loaded - self.sql_loaded
        return Records(max(self.received - self.sql_received, loaded), loaded, sql_rows=self.sql_loaded)


def list_successes(run: Run) -> list[Success]:
    """Return earlier successes, newest first: the latest ones, and those at this hour in earlier weeks."""
    began, zone = run.started_at or run.queued_at, run.tenant.zone
    found = _read_latest(run.workflow_id, began)
    if len(found) == RECENT_RUNS:
        hour = began.astimezone(zone).replace(minute=0, second=0, microsecond=0)
        starts = (hour - timedelta(weeks=weeks) for weeks in range(1, WEEKS + 1))
        oldest = min(found)[0]
        for start in (one for one in starts if one < oldest):
            found += _read_between(run.workflow_id, start, start + timedelta(hours=1))
    return [Success(at.astimezone(zone), *rest) for at, *rest in sorted(set(found), reverse=True)]


def _find_successes(workflow_id: int, before: datetime) -> QuerySet[Run, Any]:
    runs = Run.objects.regular().filter(workflow=workflow_id, status__in=SUCCEEDED, found_no_work=False)
    kept = runs.filter(started_at__lt=before, undo_status=None)  # An undone load was a wrong one.
    return kept.values_list("started_at", *Success._fields[1:])


@prepared
def _read_latest(workflow_id: int, before: datetime) -> QuerySet[Run, Any]:
    return _find_successes(workflow_id, before).order_by("-id")[:RECENT_RUNS]


@prepared
def _read_between(workflow_id: int, start: datetime, end: datetime) -> QuerySet[Run, Any]:
    hour = _find_successes(workflow_id, end).filter(started_at__gte=start)
    return hour.order_by("-started_at")[: RECENT_RUNS // WEEKS]


def list_end_times(workflow_id: int) -> list[datetime]:
    """Return the end times of the recent runs that had work, newest first."""
    runs = Run.objects.regular().filter(workflow=workflow_id, finished_at__isnull=False, found_no_work=False)
    ends: Any = runs.exclude(status__in=(Status.NO_WORK, Status.SKIPPED)).values_list(
        "finished_at", flat=True
    )
    found = list(ends.order_by("-finished_at")[:MIN_CADENCE_RUNS])
    if found and (since := found[0] - CADENCE_SPAN) < found[-1]:
        return list(ends.filter(finished_at__gte=since).order_by("-finished_at")[:MAX_CADENCE_RUNS])
    return found

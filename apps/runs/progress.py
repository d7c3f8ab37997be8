"""A run's progress, estimated from how long its workflow usually takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from statistics import median

from django.db.models import Case, Exists, OuterRef, Q, When
from django.utils import timezone

from apps.runs.latest import find_recent_ids
from apps.runs.models import Run
from apps.runs.status import SUCCEEDED, Status

RUNS_COMPARED = 10
HANDOVER = timedelta(seconds=5)  # A node that has been ready for longer than this is waiting for a worker.


@dataclass(frozen=True)
class Progress:
    elapsed: timedelta
    usual: timedelta | None  # None without history

    @property
    def percent(self) -> int | None:
        """Return the elapsed time as a percentage of the usual duration. It can exceed 100."""
        return max(round(100 * (self.elapsed / self.usual)), 0) if self.usual else None

    def describe(self) -> str:
        return (
            "No earlier runs to compare with"
            if self.percent is None
            else f"{self.percent}% of the usual time"
        )


def attach_progress(runs: Iterable[Run]) -> None:
    """Set `progress` on each run: None unless it is at work. Two queries at most."""
    active = []
    for run in runs:
        run.progress = None
        if run.is_active and run.started_at and run.status != Status.WAITING:
            active.append(run)
    if not active:
        return
    # A run that failed, was stopped or did only part of the work says little about how long all of it takes.
    # With `restarts=0`, SQLite would read the whole history by that column's index.
    whole = Run.objects.regular().filter(
        status__in=SUCCEEDED, found_no_work=False, restarts__lt=1, duration__isnull=False
    )
    ids = set(find_recent_ids(whole, {run.workflow_id for run in active}, RUNS_COMPARED))
    found = Run.objects.filter(pk__in=[*ids, *(run.pk for run in active)]).order_by()
    seconds: dict[int, list[float]] = {}
    waiting = set()
    for pk, workflow_id, duration, waits in found.values_list("pk", "workflow", "duration", _test_waiting()):
        if waits:
            waiting.add(pk)
        elif pk in ids and duration is not None:
            seconds.setdefault(workflow_id, []).append(duration.total_seconds())
    for run in active:
        if run.pk not in waiting:
            past = seconds.get(run.workflow_id)
            run.progress = Progress(
                run.elapsed or timedelta(), timedelta(seconds=median(past)) if past else None
            )


def _test_waiting() -> Case:
    """Test whether a run whose status is Running only waits for a worker, or for the time of a retry."""
    now = timezone.now()
    queued, following, held = (
        Exists(Run.objects.filter(nodes, pk=OuterRef("pk")))
        for nodes in (
            Q(nodes__status__in=(Status.QUEUED, Status.WAITING)),
            Q(nodes__status=Status.QUEUED, nodes__ready_at__range=(now - HANDOVER, now)),
            Q(nodes__status__in=(Status.RUNNING, Status.STOPPING), nodes__lease_until__isnull=False),
        )
    )
    return Case(When(finished_at=None, then=queued & ~held & ~following), default=False)

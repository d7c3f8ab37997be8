"""A run's progress, estimated from how long its workflow usually takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from statistics import median

from apps.runs.latest import find_recent_ids
from apps.runs.models import Run
from apps.runs.status import SUCCEEDED

RUNS_COMPARED = 10


@dataclass(frozen=True)
class Progress:
    elapsed: timedelta
    usual: timedelta | None  # None without history

    @property
    def percent(self) -> int | None:
        """Return the elapsed time as a percentage of the usual duration. It can exceed 100."""
        return max(round(100 * (self.elapsed / self.usual)), 0) if self.usual else None

    @property
    def bar_percent(self) -> int:
        return 100 if self.percent is None else min(self.percent, 100)


def attach_progress(runs: Iterable[Run]) -> None:
    """Set `progress` on each run: None unless it has started and is still active. Two queries at most."""
    active = []
    for run in runs:
        run.progress = None
        if run.is_active and run.started_at:
            active.append(run)
    if not active:
        return
    # A run that failed, was stopped or did only part of the work says little about how long all of it takes.
    whole = Run.objects.regular().filter(
        status__in=SUCCEEDED, found_no_work=False, restarts=0, duration__isnull=False
    )
    ids = find_recent_ids(whole, {run.workflow_id for run in active}, RUNS_COMPARED)
    seconds: dict[int, list[float]] = {}
    for workflow_id, duration in Run.objects.filter(pk__in=ids).values_list("workflow", "duration"):
        seconds.setdefault(workflow_id, []).append(duration.total_seconds() if duration else 0)
    for run in active:
        past = seconds.get(run.workflow_id)
        run.progress = Progress(run.elapsed or timedelta(), timedelta(seconds=median(past)) if past else None)

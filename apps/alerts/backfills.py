"""Keep one incident open for each workflow whose back-fills have failed days that no run has loaded since."""

from datetime import datetime

from apps.alerts.evaluate import explain_failure
from apps.alerts.incidents import close, find_open, open_incident
from apps.alerts.models import Kind
from apps.core.db.locks import lock_alerts
from apps.core.db.outages import contained
from apps.core.time_budget import time_budget
from apps.execution.backfills.progress import list_failed_days
from apps.execution.backfills.service import count_days
from apps.runs.backfills import Backfill, BackfillDay
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY
from apps.workflows.models import Workflow

BUDGET_SECONDS = 0.5
MAX_NAMED = 5


def check_backfills(now: datetime) -> None:
    # In random order, so that every one is reached when there are too many for one time budget.
    unresolved = Backfill.objects.filter(is_unresolved=True).order_by("?")
    workflows = dict.fromkeys(unresolved.values_list("workflow", flat=True))
    for workflow_id, _ in zip(workflows, time_budget(BUDGET_SECONDS), strict=False):
        with contained(f"check the back-fills of workflow {workflow_id} for alerts"):
            _check_workflow(Workflow.objects.get(pk=workflow_id), now)


def _check_workflow(workflow: Workflow, now: datetime) -> None:
    unresolved = workflow.backfills.filter(is_unresolved=True)
    backfills = list(unresolved)
    if not backfills or any(one.is_active for one in backfills):  # A retry is judged once it has ended.
        return
    failed = {one: [] if workflow.archived_at else list_failed_days(one) for one in backfills}
    with lock_alerts():
        if list(unresolved.values_list("pk", "finished_at")) != [(one.pk, one.finished_at) for one in failed]:
            return  # One was dismissed or retried meanwhile, or another has ended.
        for one, days in failed.items():
            if not days:
                unresolved.filter(pk=one.pk, finished_at=one.finished_at).update(is_unresolved=False)
        if days := [day for days in failed.values() for day in days]:
            run = Run.objects.filter(backfill_days=days[0]).first()
            open_incident(workflow, Kind.BACKFILL_FAILED, _explain(days, run), now, run)
        else:
            close(find_open(Kind.BACKFILL_FAILED).filter(workflow=workflow), "No failed day is left.", now)


def _explain(days: list[BackfillDay], run: Run | None) -> str:
    """Name the newest back-fill, and say how the first day's run failed."""
    dates, newest = sorted({str(day) for day in days}), days[0].backfill
    who = f"{newest} and earlier ones" if days[-1].backfill != newest else str(newest)
    more = f" and {len(dates) - MAX_NAMED:,} more" if dates[MAX_NAMED:] else ""
    failure = f" {explain_failure(run)}" if run and run.status in ENDED_BADLY else ""
    return f"{who} did not load {count_days(len(dates))}: {', '.join(dates[:MAX_NAMED])}{more}.{failure}"

"""Start a stream's scheduled runs, which are called polls. The caller holds the tenant's lock."""

from datetime import datetime, timedelta
from itertools import takewhile

from django.db.models import QuerySet

from apps.core.db.prepared import prepared, store
from apps.core.errors import Refused
from apps.engine.definition.durations import parse_interval
from apps.execution.actions.start import WRITING_SCOPES, find_active_run, record_skipped_slot, start_run
from apps.nodes.models import Kind
from apps.permissions.members import make_trusted_member
from apps.permissions.models import Channel
from apps.runs.models import DRY_SCOPES, Run, Scope, Trigger
from apps.runs.status import ENDED_BADLY, SUCCEEDED, Status
from apps.workflows.models import Schedule, Workflow
from apps.workflows.validity import get_valid_definition

RECHECK = timedelta(seconds=0.5)  # while the run before is still going
LONG_POLL = timedelta(seconds=30)
MAX_BACKOFF = timedelta(seconds=30)
RECENT_RUNS = 5  # enough doublings to take 1 s past MAX_BACKOFF


def is_stream(workflow: Workflow) -> bool:
    """Whether the workflow is a stream, or was one before its definition became invalid."""
    if definition := get_valid_definition(workflow):
        return definition.is_stream
    return workflow.runs.filter(version=workflow.version_id, is_poll=True).exists()


def start_poll(schedule: Schedule, slot: datetime, now: datetime) -> datetime | None:
    """Start the slot's poll, or return when to try again. A poll does the work of every slot before it."""
    workflow = schedule.workflow
    if active := find_active_run(workflow, WRITING_SCOPES):
        if active.is_routine and now - active.queued_at > LONG_POLL:
            store(active, is_routine=False)
        return now + RECHECK
    runs = _list_recent_runs(workflow.pk)
    recent = list(takewhile(lambda run: run.version_id == workflow.version_id, runs))
    if (end := _find_backoff_end(schedule, recent)) and end > now:
        return end
    try:
        start_run(
            member=make_trusted_member(workflow.tenant, Channel.SYSTEM),
            workflow=workflow,
            trigger=Trigger.SCHEDULE,
            slot=slot,
            for_date=slot.astimezone(workflow.tenant.zone).date(),
            is_poll=True,
            is_routine=bool(recent) and recent[0].scope != Scope.RESET,
        )
    except Refused as refusal:
        return refuse_poll(workflow, slot, now, str(refusal))
    return None


def refuse_poll(workflow: Workflow, slot: datetime, now: datetime, reason: str) -> datetime:
    """Record a Skipped run, unless the last run gives the same reason. Return when to try again."""
    if workflow.runs.values_list("status", "warning").first() != (Status.SKIPPED, reason):
        record_skipped_slot(workflow, slot, now, reason)
    return now + MAX_BACKOFF


def _find_backoff_end(schedule: Schedule, recent: list[Run]) -> datetime | None:
    """Double the interval for each failure in a row."""
    failures = list(takewhile(lambda run: run.status in ENDED_BADLY, recent))
    if not failures or not failures[0].finished_at:
        return None
    # If only one table's first load or a later step fails, the other tables must not fall behind for it.
    if failures[0].nodes.filter(kind=Kind.LOG, status__in=SUCCEEDED).exists():
        return None
    interval = timedelta(seconds=parse_interval(schedule.rule["every"]))
    return failures[0].finished_at + min(interval * (1 << len(failures) - 1), MAX_BACKOFF)


@prepared
def _list_recent_runs(workflow_id: int) -> QuerySet[Run]:
    runs = Run.objects.filter(workflow=workflow_id).exclude(scope__in=DRY_SCOPES)
    return runs.order_by("-id")[:RECENT_RUNS]

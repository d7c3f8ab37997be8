"""Tell a workflow's `Freshness` row what its runs did. The caller holds the run's or the tenant's lock."""

from datetime import UTC, date, datetime, time
from operator import attrgetter
from typing import Any

from apps.core.db.locks import database_now
from apps.core.db.prepared import fetch
from apps.engine.definition.reset import ResetSpec
from apps.execution.orchestration.same_work import note_reported_end, uses_date
from apps.nodes.models import Kind, Node
from apps.runs.models import Run, Scope
from apps.runs.status import ENDED_BADLY, ENDED_WELL, STILL_ACTIVE, SUCCEEDED, Status
from apps.workflows.freshness import lock_freshness, update
from apps.workflows.models import Freshness, LastOutcome, Version
from apps.workflows.validity import get_valid_definition

EARLIEST_DAY = date(1970, 1, 1)
OUTCOMES: dict[str, str] = {
    **dict.fromkeys(ENDED_BADLY, LastOutcome.FAILED),
    Status.CANCELLED: LastOutcome.STOPPED,
    Status.SKIPPED: LastOutcome.REFUSED,
    Status.NO_WORK: LastOutcome.NO_WORK,
}


def record_end(run: Run) -> None:
    """Record a run that has ended, for its own workflow and for those that were nested in it."""
    if run.scope == Scope.RESET:
        _record_truncate(run)
    elif run.scope == Scope.UNDO:
        _record_undo(run)
    elif run.is_regular and run.error_code != STILL_ACTIVE:
        ends: dict[int, tuple[Run | Node, Version | None]] = {run.workflow_id: (run, run.version)}
        if (definition := get_valid_definition(run)) and definition.calls_workflows:
            ends = _find_calls(run) | ends
        for workflow_id in sorted(ends):  # so that two runs lock their rows in one order
            _record(lock_freshness(workflow_id), run, *ends[workflow_id])


def _find_calls(run: Run) -> dict[int, tuple[Run | Node, Version | None]]:
    """Return, for each nested workflow that succeeded, the call with the newest data, or else the last."""
    calls = run.nodes.filter(kind=Kind.WORKFLOW, is_current=True, status__in=SUCCEEDED).exclude(callee=None)
    found: dict[int, tuple[Run | Node, Version | None]] = {}
    for version in Version.objects.filter(pk__in=calls.values("callee")):
        own = calls.filter(callee=version)
        loads = own.exclude(new_data_at=None).iterator()
        last = max(loads, key=attrgetter("call_date", "new_data_at"), default=None) or own.latest(
            "finished_at"
        )
        found[version.workflow_id] = last, version
    return found


def _record(row: Freshness, run: Run, ended: Run | Node, version: Version | None) -> None:
    assert ended.finished_at is not None
    changes: dict[str, Any] = {}
    outcome = _describe_end(run, ended)
    if ended.status in ENDED_WELL:
        changes["ended_well_at"] = max(ended.finished_at, row.ended_well_at or ended.finished_at)
    if ended.status in SUCCEEDED and ended.new_data_at:
        day = ended.call_date if isinstance(ended, Node) else run.for_date
        as_of = _date_data(run, day, ended.new_data_at, version)
        if as_of >= (row.data_as_of or as_of):
            changes |= {"data_as_of": as_of, "data_run": run.pk}
        if as_of < ended.new_data_at:
            outcome = LastOutcome.PAST_DATE
    update(row, **changes, last_run=run.pk, last_outcome=outcome)


def _describe_end(run: Run, ended: Run | Node) -> str:
    if ended.status not in SUCCEEDED:
        return OUTCOMES[ended.status]
    if ended.new_data_at:
        return LastOutcome.NEW_DATA
    if run.found_no_work:
        return LastOutcome.NO_WORK
    ended = fetch(type(ended), ended.pk)  # Nodes add their counts to a run in the database alone.
    if ended.records.failed == ended.records.received:
        return LastOutcome.NO_ROWS
    return LastOutcome.SAME_FILE if ended.files else LastOutcome.SAME_ROWS


def _date_data(run: Run, day: date, loaded_at: datetime, version: Version | None) -> datetime:
    """Return how recent the data is. What is loaded for a past date is no newer than that day's end."""
    zone = run.tenant.zone
    if day >= loaded_at.astimezone(zone).date() or not uses_date(version):
        return loaded_at
    # Deadlines are worked out from the days around it, so it must not be at the calendar's edge.
    return datetime.combine(max(day, EARLIEST_DAY), time(23, 59, 59, fold=1), zone).astimezone(UTC)


def _record_truncate(run: Run) -> None:
    for node in run.nodes.filter(kind="reset", status__in=SUCCEEDED):
        if isinstance(spec := node.spec.action, ResetSpec) and spec.truncate:
            changes = {"last_run": run.pk, "last_outcome": LastOutcome.EMPTIED, "emptied_at": run.finished_at}
            update(lock_freshness(run.workflow_id), data_as_of=None, data_run=None, **changes)
            return


def _record_undo(undo: Run) -> None:
    """Take the data's age back to the load before, if the run that was undone had brought the latest."""
    undone = Run.objects.filter(pk=undo.system_steps[0]["undo"]["run"]).exclude(undone_in=[]).first()
    if undone is None:
        return
    row = lock_freshness(undo.workflow_id)
    loaded_at = undone.new_data_at or undone.finished_at
    if undone.pk != row.data_run and loaded_at != row.data_as_of:
        return
    # A run that finished the undone one's work has the same time.
    kept = undo.workflow.runs.regular().filter(status__in=SUCCEEDED, new_data_at__lt=loaded_at)
    kept = kept.filter(undone_in=[], new_data_at__gt=row.emptied_at or undo.workflow.created_at)
    found = [
        (_date_data(run, run.for_date, run.new_data_at, run.version), run.pk)
        for run in (kept.order_by("new_data_at").last(), kept.order_by("for_date", "new_data_at").last())
        if run and run.new_data_at
    ]
    data_as_of, data_run = max(found) if found else (None, None)
    update(row, data_as_of=data_as_of, data_run=data_run, last_run=undo.pk, last_outcome=LastOutcome.UNDONE)


def record_reported_end(run: Run) -> None:
    """Record the end of another tool's job. Reports may come out of order, or correct an earlier one."""
    runs, now = run.workflow.runs.exclude(finished_at=None), database_now()
    row = lock_freshness(run.workflow_id)
    changes: dict[str, Any] = {}
    # Its clock may be ahead.
    if not runs.filter(finished_at__gt=run.finished_at, finished_at__lte=now).exists():
        note_reported_end(run)
        changes |= {"last_run": run.pk, "last_outcome": OUTCOMES.get(run.status, LastOutcome.NEW_DATA)}
    is_corrected = row.data_run == run.pk
    best = runs.filter(status__in=SUCCEEDED).order_by("finished_at").last() if is_corrected else run
    at = min(best.finished_at, now) if best and best.finished_at and best.status in SUCCEEDED else None
    if is_corrected or (at and at >= (row.data_as_of or at)):
        changes |= {"data_as_of": at, "ended_well_at": at, "data_run": best and best.pk}
    update(row, **changes)

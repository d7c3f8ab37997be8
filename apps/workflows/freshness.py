"""Keep each workflow's `Freshness` row, and work out when its data turns stale.

The row changes in the transaction that saves the workflow, switches its schedule or ends its run, so it is
right without a scheduler. It is locked last, after the workflow's, the schedule's and the runs' rows.
"""

from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from django.db import transaction
from django.db.models import F, Q, QuerySet

from apps.core.db.outages import contained
from apps.core.db.prepared import prepared, store
from apps.core.time_budget import time_budget
from apps.engine.definition.durations import parse_age
from apps.engine.definition.expect import find_daily_deadline
from apps.engine.definition.schedule import ScheduleSpec
from apps.engine.definition.workflow import Definition
from apps.workflows.models import Freshness, LastOutcome, Limit, Schedule, Workflow

GRACE = timedelta(minutes=15)  # how long a run may be overdue before it counts as late
PLANNED_FIELDS = ("time_zone", "due_slot", "stale_at", "limit")
# The rows that were planned in another time zone than their tenant's, or never.
OUTDATED = ~Q(time_zone=F("workflow__tenant__time_zone"))
BUDGET_SECONDS = 1.0


def sync_expect(workflow: Workflow, definition: Definition) -> None:
    expect = definition.expect
    max_age, fresh_by = (expect.max_age, expect.fresh_by) if expect else ("", "")
    update(lock_freshness(workflow.pk), max_age=(max_age or "").strip(), fresh_by=fresh_by or "")


def sync_slots(workflow_id: int, schedule: Schedule | None, now: datetime) -> None:
    """Start counting a schedule's slots afresh, after it was changed, switched, restored or removed."""
    schedule = schedule if schedule and schedule.is_timed else None
    rule = schedule.rule if schedule and schedule.is_timed else {}
    since = now if schedule and rule and schedule.is_enabled else None
    update(lock_freshness(workflow_id), rule=rule, slots_since=since)


def lock_freshness(workflow_id: int) -> Freshness:
    """Return the workflow's row, locked until the transaction ends."""
    while not (found := _lock(workflow_id)):
        Workflow.objects.values("pk").get(pk=workflow_id)
        Freshness.objects.bulk_create([Freshness(workflow_id=workflow_id)], ignore_conflicts=True)
    return found[0]


@prepared
def _lock(workflow_id: int) -> QuerySet[Freshness]:
    rows = Freshness.objects.filter(workflow=workflow_id).select_related("workflow__tenant")
    return rows.select_for_update(of=("self",))


def update(row: Freshness, **changes: Any) -> None:
    """Change a locked row, along with the times that follow from it."""
    for name, value in changes.items():
        setattr(row, name, value)
    if changes:
        row.limit = ""  # which ends a silence
    plan(row)
    store(row, **{name: getattr(row, name) for name in (*sorted(changes), *PLANNED_FIELDS)})


def plan(row: Freshness) -> None:
    """Set when the row turns stale and by which limit, without saving."""
    row.time_zone = row.workflow.tenant.time_zone
    if row.limit == Limit.SILENCE:
        return
    row.due_slot, limits = _find_limits(row, ZoneInfo(row.time_zone), row.workflow.created_at)
    found = [(at, limit) for limit, at in limits.items() if at]
    row.stale_at, row.limit = min(found) if found else (None, "")


def _find_limits(
    row: Freshness, zone: ZoneInfo, created_at: datetime
) -> tuple[datetime | None, dict[str, datetime | None]]:
    """Return the slot whose run is awaited, if slots are what counts, and when each limit is broken."""
    schedule = ScheduleSpec.model_validate(row.rule) if row.rule else None
    since, slot = row.data_as_of or created_at, None
    limits: dict[str, datetime | None] = {}
    if row.emptied_at and row.emptied_at >= (row.ended_well_at or row.emptied_at):
        return None, {Limit.EMPTIED: row.emptied_at}
    if row.max_age:
        limits[Limit.MAX_AGE] = since + parse_age(row.max_age)
    if row.fresh_by:
        has_data = row.data_as_of is not None
        limits[Limit.FRESH_BY] = find_daily_deadline(row.fresh_by, schedule, zone, since, has_data=has_data)
    if schedule and row.slots_since and not (row.max_age or row.fresh_by):
        slot = schedule.find_next_slot(max(row.slots_since, row.ended_well_at or row.slots_since), zone)
    if schedule and slot:
        # A slot's run has until the next slot to end well, unless it could not even be started.
        following = None if row.last_outcome == LastOutcome.REFUSED else schedule.find_next_slot(slot, zone)
        limits[Limit.SLOTS] = max(following, slot + GRACE) if following else slot + GRACE
    return slot, limits


def replan_outdated() -> None:
    ids = Freshness.objects.filter(OUTDATED).values_list("pk", flat=True)
    for pk, _ in zip(ids, time_budget(BUDGET_SECONDS), strict=False):
        with contained(f"find when workflow {pk} turns stale"), transaction.atomic():
            for row in _lock(pk):
                update(row)

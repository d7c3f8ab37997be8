"""Fire the schedules that are due."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import F, QuerySet

from apps.core.db.locks import BRIEF_SECONDS, Busy, database_now, lock_tenant
from apps.core.db.outages import contained
from apps.core.db.prepared import prepared, store
from apps.core.errors import Refused
from apps.core.time_budget import time_budget
from apps.execution.actions.restart.restored import can_run_twice
from apps.execution.actions.start import LOADING_SCOPES, find_active_run, record_skipped_slot, start_run
from apps.execution.backfills.overlap import find_backfilled_at, list_backfill_runs
from apps.execution.orchestration.same_work import uses_date
from apps.execution.triggers import polls
from apps.permissions.members import make_trusted_member
from apps.permissions.models import Channel
from apps.runs.models import Trigger
from apps.runs.status import STILL_ACTIVE
from apps.workflows.freshness import sync_slots
from apps.workflows.models import Schedule, Workflow
from apps.workflows.schedules import plan_next_slot

# The tenant's workers wait while a batch is fired, and the scheduler's other tasks until time is up.
BATCH_SIZE = 20
BUDGET_SECONDS = 1.0
MAX_MISSED_DAYS = 100
MAX_COUNTED_SLOTS = 1_000
MISSED = "No scheduler was running. To load this day, back-fill it, or use Run with options."
RETRY_DELAY = timedelta(hours=1)  # for a schedule whose next slot cannot be worked out
INTERNAL_ERROR = "Towpath could not start it because of an internal error. The scheduler's log says more."


@dataclass(frozen=True)
class MissedSlots:
    """The slots of one schedule that passed without a run. The times are in the tenant's zone."""

    workflow: str
    first: datetime
    last: datetime
    count: int | None  # None if there were more than MAX_COUNTED_SLOTS
    uses_date: bool  # If so, no later run does their work.

    def describe(self) -> str:
        first, last = (f"{slot:%Y-%m-%d %H:%M %Z}" for slot in (self.first, self.last))
        count = f"{self.count:,}" if self.count else f"over {MAX_COUNTED_SLOTS:,}"
        slots = f"the slot of {first}" if self.count == 1 else f"{count} slots, from {first} to {last}"
        advice = " It loads by date, so back-fill those days." if self.uses_date else ""
        return f"{self.workflow} missed {slots}.{advice}"


def fire_schedules() -> bool:
    """Start the runs that are due, and return whether the time budget ran out with more still due."""
    now = database_now()
    _follow_time_zones(now)
    due = Schedule.objects.unsuspended().filter(next_slot__lte=now).order_by("next_slot", "pk")
    for _ in time_budget(BUDGET_SECONDS):
        if (tenant_id := due.values_list("workflow__tenant", flat=True).first()) is None:
            return False
        batch: Sequence[Schedule] = []
        with suppress(Busy), lock_tenant(tenant_id, wait=BRIEF_SECONDS) as moment:
            batch = list(_lock(due.filter(workflow__tenant=tenant_id))[:BATCH_SIZE])
            for schedule in batch:
                _fire(schedule, now, moment)
        if not batch:  # The tenant is busy, so its schedules wait for the next tick.
            due = due.exclude(workflow__tenant=tenant_id)
    return due.exists()


def skip_missed_slots(tenant_id: int, now: datetime, reason: str) -> list[MissedSlots]:
    """Move a tenant's overdue schedules to their next slot, and start nothing. Hold the tenant's lock.

    A workflow that reads its date gets a skipped run for each day, with this reason.
    """
    due = Schedule.objects.filter(workflow__tenant=tenant_id, next_slot__lte=now).order_by("workflow__name")
    found = []
    for schedule in _lock(due, skip_locked=False):
        workflow, first, zone = schedule.workflow, schedule.next_slot, schedule.workflow.tenant.zone
        assert first is not None
        schedule.last_slot = last = schedule.spec.find_latest_slot(first, now, zone)
        if is_dated := uses_date(workflow.version):
            _record_missed_days(schedule, last, now, reason)
            record_skipped_slot(workflow, last, now, reason)
        count = _count_slots(schedule, last)
        found.append(
            MissedSlots(workflow.name, first.astimezone(zone), last.astimezone(zone), count, is_dated)
        )
        _advance(schedule, now)
        sync_slots(workflow.pk, schedule, now)  # As after a pause, these slots do not make it stale.
    return found


def _count_slots(schedule: Schedule, last: datetime) -> int | None:
    spec, slot = schedule.spec, schedule.next_slot
    for count in range(1, MAX_COUNTED_SLOTS + 1):
        if slot is None or slot >= last:
            return count
        slot = spec.find_next_slot(slot, schedule.workflow.tenant.zone)
    return None


def find_seconds_to_next_slot() -> float | None:
    """Return how long it is until a schedule is due, or None if none will be."""
    now = database_now()
    return next(((slot - now).total_seconds() for slot in _peek_next_slot()), None)


@prepared
def _peek_next_slot() -> QuerySet[Schedule, Any]:
    slots = Schedule.objects.unsuspended().filter(next_slot__isnull=False).order_by("next_slot")
    return slots.values_list("next_slot", flat=True)[:1]


def _lock(schedules: QuerySet[Schedule], *, skip_locked: bool = True) -> QuerySet[Schedule]:
    # A schedule that is being saved is left for the next tick: waiting for it could deadlock.
    locked = schedules.select_for_update(skip_locked=skip_locked, no_key=True, of=("self", "workflow"))
    return locked.select_related("workflow__tenant", "workflow__version")


def _follow_time_zones(now: datetime) -> None:
    moved = Schedule.objects.filter(next_slot__gt=now).exclude(time_zone=F("workflow__tenant__time_zone"))
    if moved.exists():
        with transaction.atomic():
            for schedule in _lock(moved):
                _advance(schedule, now)


def _fire(schedule: Schedule, now: datetime, moment: datetime) -> None:
    assert schedule.next_slot is not None
    workflow, slot = schedule.workflow, schedule.next_slot
    reason, code, is_stream, retry_at = INTERNAL_ERROR, "", False, None
    with contained(f"fire the schedule of workflow {workflow.pk}"), transaction.atomic():
        slot = schedule.spec.find_latest_slot(slot, now, workflow.tenant.zone)
        is_stream = polls.is_stream(workflow)
        # A poll that is put off past midnight has missed no day.
        if not is_stream or slot - schedule.next_slot > polls.MAX_BACKOFF:
            _record_missed_days(schedule, slot, moment, MISSED)
        if is_stream:
            retry_at, reason = polls.start_poll(schedule, slot, now), ""
        else:
            reason, code = _start(workflow, slot)
    if reason:
        with contained(f"record a skipped slot of workflow {workflow.pk}"), transaction.atomic():
            if is_stream:
                retry_at = polls.refuse_poll(workflow, slot, now, reason)
            else:
                record_skipped_slot(workflow, slot, moment, reason, code)
    if retry_at:
        store(schedule, next_slot=retry_at)
        return
    schedule.last_slot = slot
    _advance(schedule, now)


def _record_missed_days(schedule: Schedule, slot: datetime, moment: datetime, reason: str) -> None:
    """Record a skipped run for each earlier day that an outage missed, if the workflow reads its date."""
    workflow, zone, missed = schedule.workflow, schedule.workflow.tenant.zone, schedule.next_slot
    for _ in range(MAX_MISSED_DAYS):
        if missed is None or missed.astimezone(zone).date() >= slot.astimezone(zone).date():
            return
        if not uses_date(workflow.version):
            return
        if not find_backfilled_at(workflow.pk, missed.astimezone(zone).date()):
            record_skipped_slot(workflow, missed, moment, reason)
        day_end = datetime.combine(missed.astimezone(zone), datetime.max.time(), zone)
        missed = schedule.spec.find_next_slot(day_end, zone)


def _advance(schedule: Schedule, now: datetime) -> None:
    schedule.next_slot = now + RETRY_DELAY
    with contained(f"find the next slot of workflow {schedule.workflow_id}"):
        plan_next_slot(schedule, now)
    store(schedule, **{name: getattr(schedule, name) for name in ("last_slot", "next_slot", "time_zone")})


def _start(workflow: Workflow, slot: datetime) -> tuple[str, str]:
    """Start the slot's run. Return the reason and error code of a refusal, or two empty strings."""
    day = slot.astimezone(workflow.tenant.zone).date()
    if uses_date(workflow.version) and (backfilled_at := find_backfilled_at(workflow.pk, day)):
        if backfilled_at >= slot:  # The slot is fired late, and its work has been done since.
            return "", ""
        is_first = not workflow.runs.filter(for_date=day, slot__isnull=False).exists()
        if is_first and not can_run_twice(workflow.version):
            return f"A back-fill had already loaded {day}, and a second run could double its rows.", ""
    # A test or a schema change does not do the slot's work, and a run waits by itself for a reset or an undo.
    active, days = find_active_run(workflow, LOADING_SCOPES), []
    # Nor does a back-fill. The run waits for the days that have begun, and goes before the rest.
    if active and (days := list_backfill_runs(workflow.tenant_id, workflow.pk)):
        active = find_active_run(workflow, LOADING_SCOPES, besides=days)
    if active:
        name = f"Run {active.pk}" if active.type_id == workflow.type_id else "A run of another type"
        return f"{name} had not ended.", STILL_ACTIVE
    try:
        start_run(
            member=make_trusted_member(workflow.tenant, Channel.SYSTEM),
            workflow=workflow,
            trigger=Trigger.SCHEDULE,
            slot=slot,
            for_date=day,
            follows_id=days[-1] if days else None,
        )
    except Refused as refusal:
        return str(refusal), ""
    return "", ""

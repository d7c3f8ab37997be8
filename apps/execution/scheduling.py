"""Firing the schedules that are due."""

import logging
import time
from datetime import datetime

from django.db import InterfaceError, OperationalError, transaction
from django.db.models import F, QuerySet

from apps.execution.starting import LOADING_SCOPES, find_active_run, record_skipped_slot, start_run
from apps.execution.transitions import read_clock, transition
from apps.permissions.members import make_trusted_member
from apps.permissions.models import Channel
from apps.runs.models import Trigger
from apps.runs.status import STILL_ACTIVE
from apps.tenants.errors import Refused
from apps.workflows.models import Schedule, Workflow
from apps.workflows.schedules import plan_next_slot

# Workers wait while a transition lasts, and the clock's other duties while a stint does.
BATCH_SIZE = 20
STINT_SECONDS = 1.0

logger = logging.getLogger(__name__)


def fire_schedules() -> bool:
    """Returns whether its time ran out while more were due."""
    deadline = time.monotonic() + STINT_SECONDS
    now = read_clock()
    _follow_time_zones(now)
    due = Schedule.objects.filter(next_slot__lte=now).order_by("next_slot", "pk")
    while due.exists():
        with transition() as moment:
            batch = _lock(due)[:BATCH_SIZE]
            for schedule in batch:
                _fire(schedule, now, moment)
        if not batch:
            break
        if time.monotonic() > deadline:
            return due.exists()
    return False


def _lock(schedules: QuerySet[Schedule]) -> QuerySet[Schedule]:
    # One that is being saved is left for the next tick: waiting for it could deadlock.
    locked = schedules.select_for_update(skip_locked=True, no_key=True, of=("self", "workflow"))
    return locked.select_related("workflow__tenant")


def _follow_time_zones(now: datetime) -> None:
    moved = Schedule.objects.filter(next_slot__gt=now).exclude(time_zone=F("workflow__tenant__time_zone"))
    if moved.exists():
        with transaction.atomic():
            for schedule in _lock(moved):
                plan_next_slot(schedule, now)
                schedule.save(update_fields=["next_slot", "time_zone"])


def _fire(schedule: Schedule, now: datetime, moment: datetime) -> None:
    assert schedule.next_slot is not None
    workflow = schedule.workflow
    slot = schedule.spec.find_latest_slot(schedule.next_slot, now, workflow.tenant.zone)
    # A test or a schema change does not do the slot's work, and a run waits by itself for a reset or an undo.
    if active := find_active_run(workflow, LOADING_SCOPES):
        name = f"Run {active.pk}" if active.type_id == workflow.type_id else "A run of another type"
        record_skipped_slot(workflow, slot, moment, f"{name} had not ended.", STILL_ACTIVE)
    elif reason := _start(workflow, slot):
        record_skipped_slot(workflow, slot, moment, reason)
    schedule.last_slot = slot
    plan_next_slot(schedule, now)
    schedule.save(update_fields=["last_slot", "next_slot", "time_zone"])


def _start(workflow: Workflow, slot: datetime) -> str:
    """Why no run started, or nothing."""
    try:
        with transaction.atomic():
            start_run(
                member=make_trusted_member(workflow.tenant, Channel.SYSTEM),
                workflow=workflow,
                trigger=Trigger.SCHEDULE,
                slot=slot,
                for_date=slot.astimezone(workflow.tenant.zone).date(),
            )
    except Refused as refusal:
        return str(refusal)
    except (OperationalError, InterfaceError):
        raise  # The slot stays due until the database answers again.
    except Exception as error:
        logger.exception("The schedule of workflow %s could not start it", workflow.pk)
        return f"Towpath could not start it because of a fault of its own ({type(error).__name__})."
    return ""

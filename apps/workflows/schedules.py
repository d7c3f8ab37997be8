"""Keeps a workflow's schedule in sync with its definition, and switches it on and off."""

from datetime import datetime

from django.db import transaction
from django.utils import timezone

from apps.core.errors import Refused
from apps.engine.definition.workflow import Definition
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.after.inputs import list_input_names, sync_inputs
from apps.workflows.freshness import sync_slots
from apps.workflows.models import Schedule, Workflow


def sync_schedule(member: Member, workflow: Workflow, definition: Definition, *, is_new: bool) -> None:
    """Make the schedule match the definition. Call this in the transaction that saves the definition."""
    stored = None if is_new else Schedule.objects.select_for_update().filter(workflow=workflow).first()
    spec = definition.schedule or definition.after
    if stored and (spec is None or stored.is_timed != bool(definition.schedule)):
        stored.delete()
        stored = None
    if definition.schedule is None:
        sync_slots(workflow.pk, None, timezone.now())
    if spec is None:
        return
    schedule = stored or Schedule(workflow=workflow, rule={})
    old, was_enabled = schedule.rule, schedule.is_enabled
    schedule.rule, schedule.words = spec.model_dump(exclude_none=True), spec.describe()
    if definition.after:
        schedule.rule = {"inputs": len(list_input_names(definition.after)), "enabled": spec.enabled}
        schedule.is_enabled = was_enabled or not stored
    # Applying the same files again must not undo a pause that someone made by hand.
    if spec.enabled is not None and spec.enabled != old.get("enabled"):
        schedule.is_enabled = spec.enabled
    if schedule.is_enabled != was_enabled:
        if not member.may(Action.RUN, definition.type):
            need = f"needs the permission run on {definition.type} workflows."
            if definition.schedule:
                raise Refused(f"Switching a schedule {need} Take `enabled` out of the schedule.")
            advice = "Take `enabled` out of it." if stored else "Give it `enabled: false`."
            raise Refused(f"Switching `after` {need} {advice}")
        _record_switch(member, schedule)
    is_retimed = any(old.get(key) != schedule.rule.get(key) for key in ("every", "cron"))
    if is_retimed or schedule.is_enabled != was_enabled:
        restart_slots(schedule, timezone.now())
    schedule.save()
    if definition.after:
        sync_inputs(schedule, definition.after)


@transaction.atomic
def switch_schedule(*, member: Member, workflow: Workflow, enabled: bool) -> Schedule:
    """Switch a schedule on or off. Slots that pass while it is off are skipped, but new data waits."""
    member.require(Action.RUN, workflow)
    schedule = Schedule.objects.select_for_update().filter(workflow=workflow).first()
    if schedule is None:
        raise Refused(f"{workflow} has no schedule. Add `schedule` or `after` to its definition.")
    if schedule.is_enabled != enabled:
        schedule.is_enabled = enabled
        restart_slots(schedule, timezone.now())
        _record_switch(member, schedule)
        schedule.save()
    return schedule


def _record_switch(member: Member, schedule: Schedule) -> None:
    schedule.switched_at, schedule.switched_by = timezone.now(), str(member)
    audit.record(member, "schedule.enable" if schedule.is_enabled else "schedule.disable", schedule.workflow)


def restart_slots(schedule: Schedule, now: datetime) -> None:
    """Go on from now, so that no earlier slot is fired or counts as missed. The caller saves the schedule."""
    schedule.held_since = None
    plan_next_slot(schedule, now)
    sync_slots(schedule.workflow_id, schedule, now)


def plan_next_slot(schedule: Schedule, now: datetime) -> None:
    """Set the next slot, without saving. It follows the last one even if the time has been set back."""
    tenant = schedule.workflow.tenant
    after = max(now, schedule.last_slot or now)
    schedule.time_zone = tenant.time_zone
    fires = schedule.is_timed and schedule.is_enabled and not schedule.workflow.archived_at
    schedule.next_slot = schedule.spec.find_next_slot(after, tenant.zone) if fires else None

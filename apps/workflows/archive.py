"""An archived workflow never starts. It keeps its name, versions, runs and watermarks."""

from django.db import transaction
from django.utils import timezone

from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.models import Schedule, Workflow
from apps.workflows.names import refuse_if_called
from apps.workflows.schedules import plan_next_slot
from apps.workflows.services import take_turn
from apps.workflows.validation import check_definition


@transaction.atomic
def archive_workflow(*, member: Member, workflow: Workflow, with_calls: bool = True) -> None:
    _switch(member, workflow, archived=True)
    if with_calls:
        refuse_if_called(member, workflow.name)


@transaction.atomic
def restore_workflow(*, member: Member, workflow: Workflow, with_check: bool = True) -> None:
    """Its schedule goes on from now: the slots that it missed are not made up."""
    _switch(member, workflow, archived=False)
    if with_check and workflow.version:
        check_definition(member=member, source=workflow.version.source)


def _switch(member: Member, workflow: Workflow, *, archived: bool) -> None:
    member.require(Action.EDIT, workflow)
    take_turn(member)
    workflow.refresh_from_db()
    if bool(workflow.archived_at) == archived:
        return
    workflow.archived_at = timezone.now() if archived else None
    workflow.save(update_fields=["archived_at"])
    for schedule in Schedule.objects.select_for_update().filter(workflow=workflow):
        plan_next_slot(schedule, timezone.now())
        schedule.save()
    audit.record(member, "workflow.archive" if archived else "workflow.restore", workflow)

"""Archives and restores workflows. An archived one never starts, but keeps its name, runs and watermarks."""

from django.utils import timezone

from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.models import Schedule, Workflow
from apps.workflows.names import refuse_if_called
from apps.workflows.schedules import restart_slots
from apps.workflows.services import validate_then_lock
from apps.workflows.validation import check_definition


def archive_workflow(*, member: Member, workflow: Workflow) -> None:
    def validate() -> None:
        member.require(Action.EDIT, workflow)
        workflow.refresh_from_db()
        refuse_if_called(member, workflow.name, {workflow.name: None})

    with validate_then_lock([member], validate):
        set_archived(member, workflow, archived=True)


def restore_workflow(*, member: Member, workflow: Workflow) -> None:
    """Restore an archived workflow. Its schedule resumes from now, and skips the slots that it missed."""

    def validate() -> None:
        member.require(Action.EDIT, workflow)
        workflow.refresh_from_db()
        if workflow.version:
            check_definition(member=member, source=workflow.version.source)

    with validate_then_lock([member], validate):
        set_archived(member, workflow, archived=False)


def set_archived(member: Member, workflow: Workflow, *, archived: bool) -> None:
    if bool(workflow.archived_at) == archived:
        return
    workflow.archived_at = timezone.now() if archived else None
    workflow.save(update_fields=["archived_at"])
    for schedule in Schedule.objects.select_for_update().filter(workflow=workflow):
        restart_slots(schedule, timezone.now())
        schedule.save()
    audit.record(member, "workflow.archive" if archived else "workflow.restore", workflow)

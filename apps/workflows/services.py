"""Saving definitions."""

from dataclasses import dataclass
from typing import Any, Literal

from django.db import transaction

from apps.core.errors import Refused
from apps.engine.definition.workflow import Definition
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.tenants.models import Tenant
from apps.workflows.diff import compare
from apps.workflows.keep_or_reset import Question
from apps.workflows.models import Version, Workflow
from apps.workflows.names import create_workflow, find_subject, refuse_if_called, rename_workflow
from apps.workflows.schedules import sync_schedule
from apps.workflows.streams import plan_routes
from apps.workflows.validation import check_definition


class Conflict(Refused):
    """Saving would overwrite a version that the member has not seen."""

    def __init__(self, newest: Version, difference: str) -> None:
        super().__init__(
            f"{newest.created_by} saved version {newest.number} of {newest.workflow}, so yours is not saved. "
            f"Take in their changes, and send `base_version` {newest.number}.\n{difference}".strip()
        )
        self.newest, self.difference = newest, difference


@dataclass(frozen=True)
class Applied:
    workflow: Workflow
    change: Literal["created", "updated", "unchanged"]


def take_turn(member: Member) -> None:
    """Changes to one tenant's workflows take turns, so that two cannot make the same version or name."""
    Tenant.objects.select_for_update(no_key=True).get(pk=member.tenant_id)


@transaction.atomic
def apply_workflow(
    *,
    member: Member,
    source: str,
    source_module: str = "",
    with_calls: bool = True,
    workflow: Workflow | None = None,
    base_version: int | Literal["own"] | None = None,
    watermarks: str = "",
    confirmation: str = "",
    managed_from: str = "",
) -> Applied:
    """Save YAML as the newest version of the workflow that it names, or of `workflow`, which it may rename.

    `base_version` is the one that was edited: 0 for a new workflow, "own" for any that this member saved.
    `watermarks` is keep or reset, for steps that change. `confirmation` binds it to the question shown.
    Where workflows call one another, save each without `with_calls` and then check each, in one transaction.
    """
    definition = _admit(member, source, with_calls=with_calls)
    found = Workflow.objects.get(pk=workflow.pk) if workflow else find_subject(member, definition)
    created, workflow = found is None, found or create_workflow(member, definition)
    member.require(Action.EDIT, workflow)
    if not created and workflow.is_external:
        raise Refused(f"{workflow} is a job that another tool reports here. Choose another name.")
    if workflow.archived_at:
        raise Refused(f"{workflow} is archived. Restore it first, or choose another name.")
    _check_base(member, workflow, source, base_version)
    former, former_type = workflow.name, workflow.type_id
    if former != definition.name:
        rename_workflow(member, workflow, definition.name)
    newest = workflow.version
    if newest is None or newest.source != source:
        number = workflow.newest_number + 1
        routes = plan_routes(workflow, definition, Question(watermarks, confirmation))
        workflow.version = _add_version(member, workflow, source, definition, number=number, routes=routes)
        audit.record(
            member,
            "workflow.save",
            workflow,
            version=number,
            **({"watermarks": watermarks} if watermarks else {}),
        )
    workflow.type_id, workflow.description = definition.type, definition.description
    workflow.source_module = source_module[-300:] or workflow.source_module
    workflow.managed_from = managed_from or workflow.managed_from
    workflow.save(update_fields=["version", "type", "description", "source_module", "managed_from"])
    if (former, former_type) != (workflow.name, workflow.type_id):
        # Runs of another type keep the name that they had, since some who see them may not see the workflow.
        workflow.runs.filter(type=workflow.type_id).update(workflow_name=workflow.name)
    if with_calls and former != workflow.name:
        refuse_if_called(member, former)
    sync_schedule(member, workflow, definition)
    return Applied(
        workflow, "created" if created else "unchanged" if workflow.version == newest else "updated"
    )


@transaction.atomic
def keep_draft(*, member: Member, workflow: Workflow, source: str, watermarks: str = "") -> Version:
    """A version for a test to pin. The workflow, its schedule and its watermarks stay as they are."""
    definition = _admit(member, source)
    member.require(Action.EDIT, workflow)
    # Planning moves and forgets watermarks, as a save must.
    with transaction.atomic():
        routes = plan_routes(workflow, definition, Question(watermarks), is_draft=True)
        transaction.set_rollback(True)
    return _add_version(member, workflow, source, definition, number=None, routes=routes)


def _admit(member: Member, source: str, *, with_calls: bool = True) -> Definition:
    member.require_any(Action.EDIT)
    take_turn(member)
    definition = check_definition(member=member, source=source, with_calls=with_calls)
    if not member.may(Action.EDIT, definition.type):
        member.deny(f"edit on {definition.type} workflows")
    return definition


def _add_version(
    member: Member, workflow: Workflow, source: str, definition: Definition, **fields: Any
) -> Version:
    return Version.objects.create(
        workflow=workflow,
        source=source,
        created_by=str(member),
        has_parameters=bool(definition.parameters),
        undo=definition.undo,
        has_copies=bool(definition.copies),
        takes_range=any(copy.takes_range for copy in definition.copies.values()),
        **fields,
    )


def _check_base(member: Member, workflow: Workflow, source: str, base: int | str | None) -> None:
    newest = workflow.version
    if newest is None or newest.source == source or base in (None, newest.number):
        return
    if base == "own" and newest.created_by == str(member):
        return
    may_read = member.may(Action.VIEW_OBJECTS, workflow.type_id)
    raise Conflict(newest, compare(newest.source, source, str(newest), "yours") if may_read else "")

"""Saving definitions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from django.db import transaction

from apps.connections.models import Connection
from apps.engine.definition.document import DefinitionError, Document, Problem, read_document
from apps.engine.definition.parsing import check_document
from apps.engine.definition.workflow import Definition, suggest
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member, WorkflowType
from apps.tenants.errors import Invalid
from apps.tenants.models import Tenant
from apps.workflows.models import Version, Workflow


class InvalidDefinition(Invalid):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


@dataclass(frozen=True)
class Applied:
    workflow: Workflow
    change: Literal["created", "updated", "unchanged"]


def check_definition(*, member: Member, source: str) -> Definition:
    """Read a definition, and see that what it names exists for this member."""
    try:
        document = read_document(source)
        definition = check_document(document)
    except DefinitionError as error:
        raise InvalidDefinition(*error.problems) from None
    if problems := [*_check_type(definition, document), *_check_connections(member, definition, document)]:
        raise InvalidDefinition(*problems)
    return definition


@transaction.atomic
def apply_workflow(*, member: Member, source: str, source_module: str = "") -> Applied:
    """Save YAML as the newest version of the workflow that it names."""
    if not member.may(Action.EDIT):
        member.deny("edit")
    definition = check_definition(member=member, source=source)
    if not member.may(Action.EDIT, definition.type):
        member.deny(f"edit on {definition.type} workflows")
    # Two saves in one tenant take turns, so that they cannot both make the same version.
    Tenant.objects.select_for_update(no_key=True).get(pk=member.tenant_id)
    workflow, created = Workflow.objects.get_or_create(
        tenant=member.tenant,
        name=definition.name,
        defaults={"type_id": definition.type, "stream_prefix": f"{member.tenant.slug}/{definition.name}/"},
    )
    member.require(Action.EDIT, workflow)
    newest = workflow.version
    if newest is None or newest.source != source:
        number = newest.number + 1 if newest else 1
        workflow.version = Version.objects.create(
            workflow=workflow,
            number=number,
            source=source,
            created_by=str(member),
            has_parameters=bool(definition.parameters),
            has_copies=bool(definition.copies),
            takes_range=any(copy.takes_range for copy in definition.copies.values()),
        )
        audit.record(member, "workflow.save", workflow, version=number)
    workflow.type_id, workflow.description = definition.type, definition.description
    workflow.source_module = source_module[-300:] or workflow.source_module
    workflow.save(update_fields=["version", "type", "description", "source_module"])
    return Applied(
        workflow, "created" if created else "unchanged" if workflow.version == newest else "updated"
    )


def _check_type(definition: Definition, document: Document) -> Iterator[Problem]:
    types = list(WorkflowType.objects.values_list("name", flat=True))
    if definition.type not in types:
        message = f"There is no workflow type `{definition.type}`. {suggest(definition.type, types)}"
        yield Problem(document.find_line(("type",)), message)


def _check_connections(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    usable = list(Connection.objects.restrict(member, Action.EDIT).values_list("name", flat=True))
    for name in sorted(definition.connections.difference(usable)):
        mend = suggest(name, usable) or "Add it first."
        message = f"There is no connection `{name}` that you may use. {mend}"
        yield Problem(document.find_value("connection", name), message)

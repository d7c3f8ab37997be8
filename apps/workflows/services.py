"""Saving definitions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from django.conf import settings
from django.db import transaction

from apps.connections.models import Connection
from apps.engine.definition.base import suggest
from apps.engine.definition.document import DefinitionError, Document, Problem, read_document
from apps.engine.definition.parsing import check_document
from apps.engine.definition.schedule import REQUEST
from apps.engine.definition.workflow import Definition
from apps.engine.errors import StepError
from apps.engine.programs.catalog import check_program
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member, WorkflowType
from apps.tenants.errors import Invalid
from apps.tenants.models import Tenant
from apps.workflows.models import Version, Workflow
from apps.workflows.schedules import sync_schedule
from apps.workflows.triggers import check_triggers


class InvalidDefinition(Invalid):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


@dataclass(frozen=True)
class Applied:
    workflow: Workflow
    change: Literal["created", "updated", "unchanged"]


def check_definition(*, member: Member, source: str, with_calls: bool = True) -> Definition:
    """Read a definition, and see that what it names exists for this member."""
    try:
        document = read_document(source)
        definition = check_document(document)
    except DefinitionError as error:
        raise InvalidDefinition(*error.problems) from None
    checks = (
        _check_type,
        _check_connections,
        _check_programs,
        check_triggers,
        *((_check_calls,) * with_calls),
    )
    if problems := [problem for check in checks for problem in check(member, definition, document)]:
        raise InvalidDefinition(*problems)
    return definition


@transaction.atomic
def apply_workflow(
    *, member: Member, source: str, source_module: str = "", with_calls: bool = True
) -> Applied:
    """Save YAML as the newest version of the workflow that it names.

    Where workflows call one another, save each without `with_calls` and then check each, in one transaction.
    """
    if not member.may(Action.EDIT):
        member.deny("edit")
    definition = check_definition(member=member, source=source, with_calls=with_calls)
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
    sync_schedule(workflow, definition)
    return Applied(
        workflow, "created" if created else "unchanged" if workflow.version == newest else "updated"
    )


def _check_type(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    types = list(WorkflowType.objects.values_list("name", flat=True))
    if definition.type not in types:
        message = f"There is no workflow type `{definition.type}`. {suggest(definition.type, types)}"
        yield Problem(document.find_line(("type",)), message)


def _check_connections(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    usable = list(Connection.objects.restrict(member, Action.EDIT).values_list("name", flat=True))
    for name in sorted(definition.connections.difference(usable, [REQUEST])):
        mend = suggest(name, usable) or "Add it first."
        message = f"There is no connection `{name}` that you may use. {mend}"
        yield Problem(document.find_value("connection", name), message)


def _check_programs(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    for name, step in definition.steps_by_id.items():
        try:
            if program := step.task or step.command:
                check_program(program, settings.TOWPATH_PROGRAMS.offer_to(member.tenant.slug))
        except StepError as error:
            yield Problem(
                document.find_line((*definition.outline.places[name].location, step.kind)), error.message
            )


def _check_calls(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    calls = {name: step.workflow for name, step in definition.steps_by_id.items() if step.workflow}
    if not calls:
        return
    workflows = Workflow.objects.filter(tenant=member.tenant_id).select_related("version")
    usable = set(workflows.restrict(member, Action.RUN).values_list("name", flat=True))
    if member.may(Action.RUN, definition.type):
        usable.add(definition.name)

    @cache
    def read(name: str) -> Definition | None:
        if name == definition.name:
            return definition
        found = workflows.filter(name=name).first()
        return found.definition if found else None

    for name, call in calls.items():
        line = document.find_line((*definition.outline.places[name].location, "workflow"))
        if call.name not in usable or (callee := read(call.name)) is None:
            mend = suggest(call.name, sorted(usable - {definition.name}))
            yield Problem(line, f"There is no workflow `{call.name}` that you may run. {mend}".strip())
        elif unknown := sorted(call.parameters.keys() - callee.parameters.keys()):
            yield Problem(line, f"`{call.name}` has no parameter `{unknown[0]}`.")
        elif needed := [
            key for key, one in callee.parameters.items() if one.is_required and key not in call.parameters
        ]:
            yield Problem(line, f"`{call.name}` needs the parameter `{needed[0]}`.")
        elif call.wait and _nests(call.name, definition.name, read):
            yield Problem(
                line,
                f"Nesting `{call.name}` here would nest `{definition.name}` in itself. Use `wait: false`.",
            )


def _nests(outer: str, inner: str, read: Callable[[str], Definition | None]) -> bool:
    pending, seen = [outer], {outer}
    while pending and inner not in seen:
        steps = found.steps_by_id.values() if (found := read(pending.pop())) else ()
        nested = {step.workflow.name for step in steps if step.workflow and step.workflow.wait} - seen
        seen |= nested
        pending += nested
    return inner in seen

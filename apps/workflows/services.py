"""Saving definitions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from django.conf import settings
from django.db import transaction

from apps.connections.models import Connection
from apps.engine.catalogue import get_kind
from apps.engine.catalogue.abilities import find_faults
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
from apps.tenants.errors import Invalid, Refused
from apps.tenants.models import Tenant
from apps.workflows.differences import compare
from apps.workflows.models import Version, Workflow
from apps.workflows.naming import create_workflow, find_subject, refuse_if_called, rename_workflow
from apps.workflows.schedules import sync_schedule
from apps.workflows.streams import plan_routes
from apps.workflows.triggers import check_triggers


class InvalidDefinition(Invalid):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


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
        _check_abilities,
        _check_programs,
        check_triggers,
        *((_check_calls,) * with_calls),
    )
    if problems := [problem for check in checks for problem in check(member, definition, document)]:
        raise InvalidDefinition(*problems)
    return definition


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
    managed_from: str = "",
) -> Applied:
    """Save YAML as the newest version of the workflow that it names, or of `workflow`, which it may rename.

    `base_version` is the one that was edited: 0 for a new workflow, "own" for any that this member saved.
    `watermarks` is keep or reset, for steps whose source or target changes.
    Where workflows call one another, save each without `with_calls` and then check each, in one transaction.
    """
    member.require_any(Action.EDIT)
    take_turn(member)
    definition = check_definition(member=member, source=source, with_calls=with_calls)
    if not member.may(Action.EDIT, definition.type):
        member.deny(f"edit on {definition.type} workflows")
    found = Workflow.objects.get(pk=workflow.pk) if workflow else find_subject(member, definition)
    created, workflow = found is None, found or create_workflow(member, definition)
    member.require(Action.EDIT, workflow)
    if not created and workflow.is_external:
        raise Refused(f"{workflow} is a job that another tool reports here. Choose another name.")
    if workflow.archived_at:
        raise Refused(f"{workflow} is archived. Restore it first, or choose another name.")
    _check_base(member, workflow, source, base_version)
    if (former := workflow.name) != definition.name:
        rename_workflow(member, workflow, definition.name)
    newest = workflow.version
    if newest is None or newest.source != source:
        number = newest.number + 1 if newest else 1
        workflow.version = Version.objects.create(
            workflow=workflow,
            number=number,
            source=source,
            routes=plan_routes(workflow, definition, watermarks),
            created_by=str(member),
            has_parameters=bool(definition.parameters),
            undo=definition.undo,
            has_copies=bool(definition.copies),
            takes_range=any(copy.takes_range for copy in definition.copies.values()),
        )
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
    if with_calls and former != workflow.name:
        refuse_if_called(member, former)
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


def _check_abilities(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    used = Connection.objects.restrict(member, Action.EDIT).filter(name__in=definition.connections)
    kinds = {name: kind for name, scheme in used.values_list("name", "scheme") if (kind := get_kind(scheme))}
    for name, step in definition.steps_by_id.items():
        for keys, message in find_faults(step, kinds):
            yield Problem(document.find_line((*definition.outline.places[name].location, *keys)), message)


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
    workflows = Workflow.objects.filter(tenant=member.tenant_id, archived_at=None, version__isnull=False)
    workflows = workflows.select_related("version")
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


def _check_base(member: Member, workflow: Workflow, source: str, base: int | str | None) -> None:
    newest = workflow.version
    if newest is None or newest.source == source or base in (None, newest.number):
        return
    if base == "own" and newest.created_by == str(member):
        return
    may_read = member.may(Action.VIEW_OBJECTS, workflow.type_id)
    raise Conflict(newest, compare(newest.source, source, str(newest), "yours") if may_read else "")

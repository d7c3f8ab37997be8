"""Saves definitions. Each is validated first, so that the transaction that writes it stays short."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from django.db import transaction

from apps.connections.mask_keys import ensure_mask_key
from apps.core.db.locks import retry_on_deadlock
from apps.core.errors import Refused
from apps.engine.definition.base import TENANT_VARIABLE
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.workflow import Definition
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.tenants.models import Tenant
from apps.workflows.agents import share_for_workflow
from apps.workflows.diff import compare
from apps.workflows.freshness import sync_expect
from apps.workflows.keep_or_reset import Question
from apps.workflows.models import Version, Workflow
from apps.workflows.names import build_workflow, find_workflow, load_workflows, refuse_if_called
from apps.workflows.schedules import sync_schedule
from apps.workflows.streams import BindingPlanner
from apps.workflows.validation import check_definition, read_dependencies
from apps.workflows.validity import get_valid_definition

MAX_UNLOCKED_VALIDATIONS = 3

T = TypeVar("T")


class Conflict(Refused):
    """Saving would overwrite a version that the member has not seen."""

    def __init__(self, newest: Version, difference: str) -> None:
        super().__init__(
            f"{newest.created_by} saved version {newest.number} of {newest.workflow}, so yours is not saved. "
            f"Merge their changes, and send `base_version` {newest.number}.\n{difference}".strip()
        )
        self.newest, self.difference = newest, difference


def lock_definitions(member: Member) -> None:
    """Serialize changes to a tenant's workflows, so that two cannot create the same version or name."""
    Tenant.objects.select_for_update(no_key=True).get(pk=member.tenant_id)


@contextmanager
def validate_then_lock(members: Sequence[Member], validate: Callable[[], T]) -> Iterator[T]:
    """Call `validate` with no lock held, and yield its result in a transaction that locks the tenants.

    Validation is repeated if what it depends on has changed meanwhile. After too many such races it runs
    under the lock, so that a busy tenant can still save.
    """
    for attempts_left in reversed(range(MAX_UNLOCKED_VALIDATIONS)):
        before = list(map(read_dependencies, members))
        result = validate()
        with transaction.atomic():
            for member in members:
                lock_definitions(member)
            is_current = before == list(map(read_dependencies, members))
            if is_current or not attempts_left:
                yield result if is_current else validate()
                return


class Save:
    """A valid definition and the workflow that it is for. Only `write` changes the database."""

    def __init__(self, member: Member, source: str, definition: Definition, workflow: Workflow) -> None:
        if workflow.pk:
            member.require(Action.EDIT, workflow)
            if workflow.is_external:
                raise Refused(f"{workflow} is a job that another tool reports here. Choose another name.")
        self.member, self.source, self.definition, self.workflow = member, source, definition, workflow
        newest = workflow.version
        self.change = "created" if not newest else "unchanged" if newest.source == source else "updated"
        self.planner = BindingPlanner(workflow, definition) if self.change != "unchanged" else None
        previous = self.planner and get_valid_definition(newest)
        self.keeps_expect = (
            previous.expect == definition.expect if previous else not (newest or definition.expect)
        )
        triggers = definition.schedule, definition.after
        if newest:
            self.keeps_schedule = bool(previous and (previous.schedule, previous.after) == triggers)
        else:
            self.keeps_schedule = not any(triggers)

    def write(self, question: Question, source_module: str = "", managed_from: str = "") -> None:
        workflow = self.workflow
        origin = (source_module[-300:] or workflow.source_module, managed_from or workflow.managed_from)
        if self.planner:
            self._add_newest_version(self.planner.plan(question), question.answer)
        elif origin == (workflow.source_module, workflow.managed_from):
            return  # On PostgreSQL, an update would make the workflow's starts wait.
        workflow.source_module, workflow.managed_from = origin
        fields = ["name", "former_names", "version", "type", "description", "source_module", "managed_from"]
        workflow.save(update_fields=fields)

    def _add_newest_version(self, routes: dict[str, Any], watermarks: str) -> None:
        member, workflow, definition = self.member, self.workflow, self.definition
        former_name, former_type = workflow.name, workflow.type_id
        if former_name != definition.name:
            audit.record(member, "workflow.rename", workflow, to=definition.name, before={"to": former_name})
            workflow.name, workflow.former_names = definition.name, [*workflow.former_names, former_name]
        workflow.type_id, workflow.description = definition.type, definition.description
        if self.change == "created":
            workflow.save()
        elif (former_name, former_type) != (workflow.name, workflow.type_id):
            # A start locks the workflow's row before any run's, so the other order could deadlock.
            Workflow.objects.select_for_update(no_key=True).get(pk=workflow.pk)
            # Runs of another type keep their name, since some who see them may not see the workflow.
            workflow.runs.filter(type=workflow.type_id).update(workflow_name=workflow.name)
        number = workflow.newest_number + 1
        before = None if self.change == "created" else {"version": number - 1, "type": former_type}
        workflow.version = self.add_version(number, routes)
        answer = {"watermarks": watermarks} if watermarks else {}
        details = audit.compare(before, {"version": number, "type": workflow.type_id})
        audit.record(member, "workflow.save", workflow, **details, **answer)
        if not self.keeps_schedule:
            sync_schedule(member, workflow, definition, is_new=self.change == "created")
        if not self.keeps_expect:
            sync_expect(workflow, definition)

    def add_version(self, number: int | None, routes: dict[str, Any]) -> Version:
        copies = self.definition.copies
        if any(load.needs_mask_key for load in self.definition.loads.values()):
            # Made now, so that every backup which holds the workflow also holds the key.
            ensure_mask_key(self.member.tenant_id)
        share_for_workflow(self.member, self.definition.agent, self.definition.connections)
        return Version.objects.create(
            workflow=self.workflow,
            number=number,
            source=self.source,
            routes=routes,
            created_by=str(self.member),
            has_parameters=bool(self.definition.parameters),
            undo=self.definition.undo,
            has_copies=bool(self.definition.loads),
            takes_range=any(copy.takes_range for copy in copies.values()),
        )


@retry_on_deadlock
def apply_workflow(
    *,
    member: Member,
    source: str,
    source_module: str = "",
    workflow: Workflow | None = None,
    base_version: int | Literal["own"] | None = None,
    watermarks: str = "",
    confirmation: str = "",
) -> Save:
    """Save YAML as the newest version of the workflow that it names, or of `workflow`, which it may rename.

    `base_version` is the one that was edited: 0 for a new workflow, "own" for any that this member saved.
    `watermarks` is keep or reset, for steps that change. `confirmation` binds it to the question shown.
    """

    def validate() -> Save:
        filled, definition = _check_for_edit(member, source)
        known = load_workflows(member, name__in=[definition.name, definition.renamed_from])
        found = Workflow.objects.get(pk=workflow.pk) if workflow else find_workflow(known, definition)
        prefixes = member.tenant.workflows.values_list("stream_prefix", flat=True)
        save = Save(member, filled, definition, found or build_workflow(member, definition, set(prefixes)))
        if save.workflow.archived_at:
            raise Refused(f"{found} is archived. Restore it first, or choose another name.")
        _check_base(member, save.workflow, filled, base_version)
        if (former := save.workflow.name) != (name := definition.name):
            if name in known:
                message = f"There is a workflow {name} already, perhaps an archived one. Choose another name."
                raise Refused(message)
            refuse_if_called(member, former, {former: None, name: definition})
        return save

    with validate_then_lock([member], validate) as save:
        save.write(Question(watermarks, confirmation), source_module)
    return save


def save_draft(*, member: Member, workflow: Workflow, source: str, watermarks: str = "") -> Version:
    """Save a version for a test run to pin. The workflow, its schedule and its watermarks do not change."""

    def validate() -> Save:
        return Save(member, *_check_for_edit(member, source), workflow)

    with validate_then_lock([member], validate) as save:
        planner = save.planner or BindingPlanner(workflow, save.definition)
        return save.add_version(None, planner.preview(Question(watermarks), is_draft=True))


def _check_for_edit(member: Member, source: str) -> tuple[str, Definition]:
    """Return the YAML to save, and its definition."""
    member.require_any(Action.EDIT)
    definition = check_definition(member=member, source=source)
    if _separates_tenants_by_variable(definition):
        # Left as it is, the variable's name would be every tenant's scope or schema.
        source = source.replace(TENANT_VARIABLE, member.tenant.slug)
        definition = check_definition(member=member, source=source)
    if not member.may(Action.EDIT, definition.type):
        member.deny(f"edit on {definition.type} workflows")
    return source, definition


def _separates_tenants_by_variable(definition: Definition) -> bool:
    values = [value for load in definition.loads.values() for value in load.target.scope.values()]
    for spec in definition.replicates.values():
        values += [spec.target.schema_ or "", spec.target.prefix]
    actions = (step.action for step in definition.steps_by_id.values())
    values += [action.schema_ or "" for action in actions if isinstance(action, DbtSpec)]
    return any(TENANT_VARIABLE in value for value in values)


def _check_base(member: Member, workflow: Workflow, source: str, base: int | str | None) -> None:
    newest = workflow.version
    if newest is None or newest.source == source or base in (None, newest.number):
        return
    if base == "own" and newest.created_by == str(member):
        return
    may_read = member.may(Action.VIEW_OBJECTS, workflow.type_id)
    raise Conflict(newest, compare(newest.source, source, str(newest), "yours") if may_read else "")

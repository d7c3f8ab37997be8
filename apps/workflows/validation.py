"""Validates a definition for a tenant and a member, before it is saved or tested."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

from django.conf import settings

from apps.connections.endpoints import explain_not_shared, explain_other_agent
from apps.connections.models import Connection
from apps.core.errors import Invalid
from apps.engine.catalogue import get_kind
from apps.engine.dbt.invocation import check_step
from apps.engine.definition.base import suggest
from apps.engine.definition.capabilities import find_faults
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.document import MAX_PROBLEMS, DefinitionError, Document, Problem, read_document
from apps.engine.definition.flow import LoopSpec
from apps.engine.definition.parser import check_document
from apps.engine.definition.placeholders import MisplacedList, check_lists, dump
from apps.engine.definition.programs import ProgramSpec
from apps.engine.definition.schedule import REQUEST
from apps.engine.definition.workflow import Definition
from apps.engine.errors import StepError
from apps.engine.programs.catalog import check_program
from apps.permissions.actions import Action
from apps.permissions.models import Member, WorkflowType
from apps.workflows.after.checks import check_after
from apps.workflows.after.graph import Graph
from apps.workflows.agents import explain_no_agent, is_remote
from apps.workflows.models import Agent, Workflow
from apps.workflows.names import Pending
from apps.workflows.nested import list_calls
from apps.workflows.triggers import check_triggers

MAX_ITEM_SHAPES = 5


class InvalidDefinition(Invalid):
    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def check_definition(
    *, member: Member, source: str, with_calls: bool = True, graph: Graph | None = None
) -> Definition:
    """Parse a definition, and check that everything it names exists for this member.

    `graph` holds this definition and the others that are saved with it.
    """
    try:
        document = read_document(source)
        definition = check_document(document)
    except DefinitionError as error:
        raise InvalidDefinition(*error.problems) from None
    checks = [_check_type, _check_connections, _check_sharing, _check_programs, _check_lists, check_triggers]
    if with_calls:
        graph = graph or Graph(member.tenant_id, {definition.name: definition})
        checks += [partial(_check_calls, graph.pending), partial(check_after, graph)]
    found = (problem for check in checks for problem in check(member, definition, document))
    if problems := list(islice(found, MAX_PROBLEMS)):
        raise InvalidDefinition(*problems)
    return definition


def read_dependencies(member: Member) -> list[set[tuple[object, ...]]]:
    """Return the rows that validating a save depends on, so that a change to them can be noticed."""
    workflows = Workflow.objects.filter(tenant=member.tenant_id)
    return [
        set(workflows.values_list("pk", "version", "archived_at", "source_module", "managed_from")),
        set(Connection.objects.restrict(member, Action.EDIT).values_list("name", "scheme", "agent")),
        set(WorkflowType.objects.values_list("name")),
        set(Agent.objects.open_to(member.tenant_id).values_list("name")),
    ]


def _check_type(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    types = list(WorkflowType.objects.values_list("name", flat=True))
    if definition.type not in types:
        message = f"There is no workflow type `{definition.type}`. {suggest(definition.type, types)}"
        yield Problem(document.find_line(("type",)), message)


def _check_connections(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    rows = list(Connection.objects.restrict(member, Action.EDIT).values_list("name", "scheme", "agent"))
    usable = {name: scheme for name, scheme, _ in rows}
    for name, _, agent in rows:
        if name in definition.connections and (reason := explain_other_agent(name, agent, definition.agent)):
            yield Problem(document.find_values("connection").get(name, 1), reason)
    missing = sorted(definition.connections.difference(usable, [REQUEST]))
    lines = document.find_values("connection") if missing else {}
    for name in missing:
        advice = suggest(name, list(usable)) or "Add it first."
        message = f"There is no connection `{name}` that you may use. {advice}"
        yield Problem(lines.get(name, 1), message)
    kinds = {name: kind for name, scheme in usable.items() if (kind := get_kind(scheme))}
    for name, step in definition.steps_by_id.items():
        for keys, message in find_faults(step, kinds):
            yield Problem(document.find_line((*definition.outline.places[name].location, *keys)), message)


def _check_sharing(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    """Say early what each step would be refused. A site admin's save shares the connections."""
    agent = definition.agent
    if member.is_trusted or not (agent and is_remote(agent)) or explain_no_agent(member.tenant_id, agent):
        return
    usable = Connection.objects.restrict(member, Action.EDIT)
    for one in usable.filter(name__in=definition.connections, agent=""):
        if one.withholds_secrets_from(agent):
            line = document.find_values("connection").get(one.name, 1)
            yield Problem(line, explain_not_shared(one.name, agent))


def _check_programs(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    for name, step in definition.steps_by_id.items():
        try:
            if isinstance(program := step.action, ProgramSpec):
                check_program(program, settings.TOWPATH_PROGRAMS.offer_to(member.tenant.slug))
            elif isinstance(program, DbtSpec):
                named = Connection.objects.restrict(member, Action.EDIT).filter(name=program.connection)
                scheme = named.values_list("scheme", flat=True).first()
                check_step(program, settings.TOWPATH_PROGRAMS.offer_to(member.tenant.slug), scheme)
        except StepError as error:
            yield Problem(
                document.find_line((*definition.outline.places[name].location, step.kind)), error.message
            )


def _check_lists(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    """Say early that a loop's written item would put a list where none can go."""
    steps, samples = definition.steps_by_id, cache(lambda name: _sample_items(steps[name].for_each))
    for name, step in steps.items():
        if (action := step.action) is None:
            continue
        place = definition.outline.places[name]
        for _, around in reversed(place.chain):
            try:
                for variables in samples(around):
                    check_lists(dump(action), variables)
            except MisplacedList as error:
                yield Problem(document.find_line((*place.location, step.kind)), error.message)
                break
            if steps[around].condition:  # It may keep an outer loop's item from the step.
                break


def _sample_items(loop: LoopSpec | None) -> list[dict[str, Any]]:
    """Return the variables for one written item of each shape."""
    if not (loop and isinstance(loop.items, list)):
        return []
    shapes: dict[object, dict[str, Any]] = {}
    for item in loop.items:
        if isinstance(item, dict):
            shape = frozenset((key, type(one)) for key, one in item.items() if isinstance(one, list | dict))
            shapes.setdefault(shape, {loop.name: item})
        elif isinstance(item, list):
            shapes.setdefault(list, {loop.name: item})
    return list(shapes.values())[:MAX_ITEM_SHAPES]


def _check_calls(
    pending: Pending, member: Member, definition: Definition, document: Document
) -> Iterator[Problem]:
    if not (calls := list_calls(definition)):
        return
    workflows = Workflow.objects.filter(tenant=member.tenant_id, archived_at=None, version__isnull=False)
    workflows = workflows.select_related("version")
    usable = set(workflows.restrict(member, Action.RUN).values_list("name", flat=True)) - pending.keys()
    usable |= {name for name, one in pending.items() if one and member.may(Action.RUN, one.type)}

    @cache
    def read(name: str) -> Definition | None:
        if name in pending:
            return pending[name]
        found = workflows.filter(name=name).first()
        return found.definition if found else None

    for name, call in calls.items():
        line = document.find_line((*definition.outline.places[name].location, "workflow"))
        if call.name not in usable or (callee := read(call.name)) is None:
            advice = suggest(call.name, sorted(usable - {definition.name}))
            yield Problem(line, f"There is no workflow `{call.name}` that you may run. {advice}".strip())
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
    unvisited, seen = [outer], {outer}
    while unvisited and inner not in seen:
        nested = {call.name for call in list_calls(read(unvisited.pop())).values() if call.wait} - seen
        seen |= nested
        unvisited += nested
    return inner in seen

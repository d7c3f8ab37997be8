"""Validates a definition's `after`, and refuses a definition that would close a cycle."""

from collections.abc import Iterator

from apps.connections.models import Connection
from apps.engine.catalogue import get_kind
from apps.engine.definition.base import suggest
from apps.engine.definition.document import Document, Problem
from apps.engine.definition.workflow import Definition
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.after.graph import Edge, Graph
from apps.workflows.nested import list_calls

MAX_EDGES_SHOWN = 20


def check_after(
    graph: Graph, member: Member, definition: Definition, document: Document
) -> Iterator[Problem]:
    if problems := list(_check_inputs(graph, member, definition, document)):
        yield from problems
    elif cycle := graph.find_cycle(definition.name):
        yield Problem(_find_line(cycle, definition, document), _explain_cycle(graph, member, cycle))


def _check_inputs(
    graph: Graph, member: Member, definition: Definition, document: Document
) -> Iterator[Problem]:
    if definition.after is None:
        return
    visible = _list_visible(graph, member)
    for at, name in enumerate(definition.after.workflows):
        if name not in visible:
            advice = suggest(name, sorted(visible - {definition.name}))
            message = f"There is no workflow `{name}` that you may see. {advice}".strip()
            yield Problem(document.find_line(("after", "workflows", at)), message)
    schemes = dict(Connection.objects.restrict(member, Action.EDIT).values_list("name", "scheme"))
    for at, table in enumerate(definition.after.tables):
        kind = get_kind(schemes[table.connection]) if table.connection in schemes else None
        if kind and kind.target != "table":
            yield Problem(
                document.find_line(("after", "tables", at)),
                f"Connection `{table.connection}` ({kind.title}) has no tables that a workflow could write. "
                "Name the workflow that brings the data.",
            )


def _list_visible(graph: Graph, member: Member) -> set[str]:
    types = {name: one.type_id for name, one in graph.workflows.items() if name not in graph.pending}
    types |= {name: one.type for name, one in graph.pending.items() if one}
    return {name for name, type_ in types.items() if member.may(Action.VIEW, type_)}


def _find_line(cycle: list[Edge], definition: Definition, document: Document) -> int:
    if cycle[-1].input:
        return document.find_line(("after",))
    steps = (step for step, call in list_calls(definition).items() if call.name == cycle[0].end)
    step = next(steps, None)
    return document.find_line(definition.outline.places[step].location if step else ("steps",))


def _explain_cycle(graph: Graph, member: Member, cycle: list[Edge]) -> str:
    visible = _list_visible(graph, member) | {cycle[0].start}
    parts = []
    for edge in cycle[:MAX_EDGES_SHOWN]:
        end = f"`{edge.end}`" if edge.end in visible else "another workflow"
        if edge.input is None:
            parts.append(f"{'nests' if edge.is_nested else 'queues'} {end}")
        elif edge.input.connection:
            table = f"`{edge.input}`" if edge.end in visible else "a table"
            parts.append(f"writes {table}, which starts {end}")
        else:
            parts.append(f"starts {end}")
    rest = f", and so on through {len(cycle) - len(parts):,} more" if len(cycle) > len(parts) else ""
    path = f"`{cycle[0].start}` {', which '.join(parts)}{rest}"
    return f"This makes a cycle, which would never end: {path}. Take one of these links out."

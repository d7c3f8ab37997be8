"""Which of a tenant's workflows set off which, through `after` and by calling each other."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from django.utils.functional import cached_property

from apps.engine.definition.workflow import Definition
from apps.workflows.after.inputs import list_input_names
from apps.workflows.after.tables import Key, TableIndex
from apps.workflows.models import Input, Workflow
from apps.workflows.names import Pending
from apps.workflows.nested import list_calls
from apps.workflows.target_names import strip_schema
from apps.workflows.validity import get_valid_definition


class Edge(NamedTuple):
    """A run of `start` leads to `end`, through an input of `end` or else through a call."""

    start: str
    end: str
    input: Input | None = None
    is_nested: bool = False


class Graph:
    """The tenant's live workflows, as they will be once the `pending` definitions are saved."""

    def __init__(self, tenant_id: int, pending: Pending | None = None) -> None:
        self.tenant_id, self.pending = tenant_id, pending or {}
        self.tables = TableIndex(tenant_id)
        self._edges: dict[str, list[Edge]] = {}

    @cached_property
    def workflows(self) -> dict[str, Workflow]:
        live = Workflow.objects.filter(tenant=self.tenant_id, archived_at=None)
        return {one.name: one for one in live.select_related("version").defer("version__routes")}

    @cached_property
    def inputs(self) -> dict[str, list[Input]]:
        """The inputs of each workflow that has any. Those that are pending may be unsaved."""
        found = defaultdict(list)
        live = Input.objects.filter(tenant=self.tenant_id, schedule__workflow__archived_at=None)
        for one in live.select_related("schedule__workflow"):
            found[one.schedule.workflow.name].append(one)
        for name, definition in self.pending.items():
            stored = {(one.connection, one.name): one for one in found.pop(name, ())}
            for key in list_input_names(definition.after) if definition and definition.after else ():
                found[name].append(stored.get(key) or Input(connection=key[0], name=key[1]))
        return dict(found)

    @cached_property
    def _waiting(self) -> tuple[dict[str, list[Edge]], dict[Key, list[tuple[str, Input]]]]:
        by_workflow, by_table = defaultdict(list), defaultdict(list)
        for name, inputs in self.inputs.items():
            for one in inputs:
                if not one.connection:
                    by_workflow[one.name].append(Edge(one.name, name, one))
                for key in self.tables.find_input_keys(one) if one.connection else ():
                    by_table[key].append((name, one))
        return dict(by_workflow), dict(by_table)

    def read(self, name: str) -> Definition | None:
        return self.pending[name] if name in self.pending else get_valid_definition(self.workflows.get(name))

    def list_edges(self, name: str) -> list[Edge]:
        if name not in self._edges:
            self._edges[name] = list(self._find_edges(name))
        return self._edges[name]

    def _find_edges(self, name: str) -> Iterator[Edge]:
        by_workflow, by_table = self._waiting
        yield from by_workflow.get(name, ())
        if (definition := self.read(name)) is None:
            return
        if by_table:
            written = self.tables.find_written(definition, self.workflows.get(name))
            ends = {(end, str(one)): one for key in written for end, one in by_table.get(key, ())}
            yield from (Edge(name, end, ends[end, label]) for end, label in sorted(ends))
        for call in list_calls(definition).values():
            if not call.verify:
                yield Edge(name, call.name, is_nested=call.wait)

    def list_waiting_for(self, identity: str) -> set[str]:
        return {name for name, _ in self._waiting[1].get(identity, ())}

    def list_writers(self, table: Input) -> list[str]:
        """Return the saved workflows that name a table as a target, or that have ever written it."""
        keys, word = self.tables.find_input_keys(table), strip_schema(table.name)
        writers = []
        for name, one in self.workflows.items():
            # Few definitions hold the word, and the others need not be parsed.
            definition = self.read(name) if one.version and word in one.version.source.casefold() else None
            named = self.tables.find_written(definition, None) if definition else set()
            if keys & (named | self.tables.find_ever_written(one)):
                writers.append(name)
        return writers

    def find_cycle(self, name: str) -> list[Edge]:
        """Return the shortest way from a workflow back to itself that goes through an input, if any.

        Workflows that only queue each other are no such cycle: they have conditions, and a limit.
        """
        if not self.inputs:
            return []
        start, goal = (name, False), (name, True)
        came_by: dict[tuple[str, bool], tuple[tuple[str, bool], Edge]] = {}
        unvisited = deque([start])
        while unvisited and goal not in came_by:
            here = unvisited.popleft()
            for edge in self.list_edges(here[0]):
                if (there := (edge.end, here[1] or edge.input is not None)) not in came_by and there != start:
                    came_by[there] = here, edge
                    unvisited.append(there)
        path, at = [], goal
        while at in came_by:
            at, edge = came_by[at]
            path.append(edge)
        return path[::-1]

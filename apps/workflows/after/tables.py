"""Tells which names mean the same table, from what the portal knows. It connects to no database."""

from collections import defaultdict
from collections.abc import Iterator

from django.utils.functional import cached_property

from apps.connections.models import Connection
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.definition.programs import ProgramSpec
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.sql import SqlSpec
from apps.engine.definition.table_patterns import parse_pattern
from apps.engine.definition.workflow import Definition
from apps.workflows.models import Input, TableUse, Workflow
from apps.workflows.target_names import normalize_name
from apps.workflows.validity import get_valid_definition

# A table's identity, as in TableUse, or its database's location and its name there.
Key = str | tuple[str, str]


class TableIndex:
    """One tenant's names for tables. Two names mean the same table if they have a key in common."""

    def __init__(self, tenant_id: int) -> None:
        self.tenant_id = tenant_id

    @cached_property
    def connections(self) -> dict[str, Connection]:
        return {one.name: one for one in Connection.objects.filter(tenant=self.tenant_id)}

    @cached_property
    def locations(self) -> dict[str, str]:
        return {name: one.location for name, one in self.connections.items()}

    @cached_property
    def _identities(self) -> dict[Key, set[str]]:
        found = defaultdict(set)
        uses = TableUse.objects.filter(workflow__tenant=self.tenant_id).exclude(name="")
        for name, identity in uses.values_list("name", "identity").distinct():
            connection, _, table = name.partition(": ")
            found[self._locate(connection, table)].add(identity)
        return dict(found)

    def _locate(self, connection: str, table: str) -> Key:
        name = normalize_name(table.replace("`", "").strip())
        if found := self.connections.get(connection):
            usual = {"mysql": found.database, "clickhouse": found.database, "mssql": "dbo"}
            if schema := (usual | {"oracle": found.username}).get(found.scheme):
                name = name.removeprefix(f"{schema.casefold()}.")
        return self.locations.get(connection, connection), name

    def find_keys(self, connection: str, table: str) -> set[Key]:
        place = self._locate(connection, table)
        return {place, *self._identities.get(place, ())}

    def is_identified(self, table: Input) -> bool:
        """Whether a worker has said which table this is, since its connection last moved."""
        return bool(table.identity) and table.location == self.locations.get(table.connection)

    def find_identities(self, table: Input) -> set[str]:
        """Return the identities under which loads of the table are recorded. A new server gives another."""
        if not self.is_identified(table):
            return set(self._identities.get(self._locate(table.connection, table.name), ()))
        return {table.identity, *self._identities.get(self._locate(table.connection, table.full_name), ())}

    def find_input_keys(self, table: Input) -> set[Key]:
        names = (table.name, table.full_name) if self.is_identified(table) else (table.name,)
        return {*(self._locate(table.connection, name) for name in names), *self.find_identities(table)}

    def find_written(self, definition: Definition, saved: Workflow | None) -> set[Key]:
        """Return the keys of the tables that a definition names as targets, or that its steps have written.

        `saved` is the workflow as it is stored, which may have another definition.
        """
        keys = {
            key
            for connection, table in _list_targets(definition)
            if not PLACEHOLDER.search(table)
            for key in self.find_keys(connection, table)
        }
        if saved and (stored := get_valid_definition(saved)) and stored.steps_by_id == definition.steps_by_id:
            keys.update(
                one for one, version in self._written.get(saved.pk, ()) if version == saved.version_id
            )
        return keys

    def find_ever_written(self, workflow: Workflow) -> set[str]:
        return {identity for identity, _ in self._written.get(workflow.pk, ())}

    @cached_property
    def _written(self) -> dict[int, list[tuple[str, int]]]:
        """By workflow, the identity of each table that it has written, and the last version that did."""
        found = defaultdict(list)
        uses = TableUse.objects.filter(workflow__tenant=self.tenant_id, is_read=False).exclude(name="")
        for workflow_id, identity, version_id in uses.values_list("workflow", "identity", "version"):
            found[workflow_id].append((identity, version_id))
        return dict(found)


def _list_targets(definition: Definition) -> Iterator[tuple[str, str]]:
    for step in definition.steps_by_id.values():
        if step.copy_:
            yield from ((step.copy_.target.connection, table) for table in step.copy_.tables)
        elif step.replicate:
            yield from ((step.replicate.target.connection, name) for name in _name_copies(step.replicate))
        elif isinstance(spec := step.action, SqlSpec | ProgramSpec | DbtSpec) and spec.connection:
            yield from ((spec.connection, table) for table in spec.writes)


def _name_copies(spec: ReplicateSpec) -> Iterator[str]:
    """Yield the copies of the tables that are named in full. Only a run finds out what a wildcard takes."""
    for pattern in (parse_pattern(text) for text in spec.source.tables if not PLACEHOLDER.search(text)):
        if not pattern.name.wildcard:
            options = spec.find_options(pattern.schema.text if pattern.schema else "", pattern.name.text)
            name = (options and spec.tables[options[0]].table) or f"{spec.target.prefix}{pattern.name.text}"
            yield f"{spec.target.schema_}.{name}" if spec.target.schema_ and "." not in name else name

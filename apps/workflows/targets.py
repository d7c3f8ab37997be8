"""Finds which workflows write a table, and which of its rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, TypeVar

from django.db.models import F

from apps.connections.models import Connection
from apps.engine.columns import fold_name
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.sql import SqlSpec
from apps.workflows.models import TableUse, Workflow
from apps.workflows.replicas import list_copies
from apps.workflows.streams import read_bindings
from apps.workflows.target_names import normalize_name, strip_schema
from apps.workflows.validity import get_valid_definition

Scopes = tuple[dict[str, str], ...]
V = TypeVar("V")


def list_scopes(workflow: Workflow, connection: str) -> dict[str, Scopes]:
    """Return, for each table that is loaded only in part, the scopes of its copies.

    A column whose value varies, such as the day, is left out: the workflow has loaded all of its values.
    """
    found = defaultdict(list)
    for target in (copy.target for _, copy in list_copies(workflow)):
        if target.connection == connection and target.table:
            found[target.table].append(_omit_varying(target.scope))
    return {
        table: tuple(scope for at, scope in enumerate(scopes) if scope not in scopes[:at])
        for table, scopes in found.items()
        if all(scopes)
    }


def find_other_writer(
    workflow: Workflow, targets: Mapping[str, Sequence[str]], *, is_partial: bool = False
) -> tuple[str, Workflow] | None:
    """Return one of the target tables, given by connection, with a live workflow that shares its rows.

    `is_partial` says that the targets are only some of the workflow's tables.
    """
    scopes = defaultdict(list)
    for name, tables in targets.items():
        found = list_scopes(workflow, name)
        for table in tables:
            scopes[strip_schema(table)].append(found.get(table, ()))
    read_constants = cache(_list_constants)
    past = _list_by_past_writes(workflow)
    if is_partial:
        past = (write for write in past if strip_schema(write[0]) in scopes)
    for table, other in chain(_list_by_definition(workflow, targets), past):
        ours = scopes.get(strip_schema(table))
        if not (ours and all(ours)):
            return table, other
        # The target's own ledger keeps a scope from emptying another tenant's rows.
        if other.tenant_id == workflow.tenant_id and _may_overlap(
            sum(ours, ()), read_constants(other).get(strip_schema(table), [{}])
        ):
            return table, other
    return None


def _list_by_definition(
    workflow: Workflow, targets: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, Workflow]]:
    """Find other writers by table name, which includes workflows that have not run yet."""
    places = {one.name: one.location for one in Connection.objects.filter(tenant=workflow.tenant_id)}
    ours = {
        (places.get(name), normalize_name(table)): table
        for name, tables in targets.items()
        for table in tables
    }
    others = Workflow.objects.filter(tenant=workflow.tenant_id, archived_at=None).exclude(pk=workflow.pk)
    for other in others.select_related("version"):
        for name, table in list_written(other):
            if shared := ours.get((places.get(name), normalize_name(table))):
                yield shared, other


def _list_by_past_writes(workflow: Workflow) -> Iterator[tuple[str, Workflow]]:
    """Find other writers by the real tables that they wrote, whatever the tenant, connection or name."""
    tables = workflow.table_uses.filter(is_copy=True, version=workflow.version_id).exclude(name="")
    ours = dict(tables.values_list("identity", "name"))
    uses = TableUse.objects.filter(
        identity__in=ours, is_read=False, version=F("workflow__version"), workflow__archived_at=None
    )
    for use in uses.exclude(workflow=workflow).select_related("workflow"):
        yield ours[use.identity], use.workflow


def _list_constants(workflow: Workflow) -> dict[str, list[dict[str, str]]]:
    """Return, by bare table name, the fixed column values of each write. SQL has none."""
    found = defaultdict(list)
    for _, copy in list_copies(workflow):
        constants = _omit_varying(copy.with_scope_columns().constants)
        found[strip_schema(copy.target.table or "")].append(_fold_keys(constants))
    for _, table in _list_written_by_sql(workflow):
        found[strip_schema(table)].append({})
    return found


def _may_overlap(scopes: Scopes, writes: Sequence[Mapping[str, str]]) -> bool:
    """Return False only if each write sets a column of each scope to another value."""
    return any(
        all(theirs.get(fold_name(name), value) == value for name, value in scope.items())
        for scope in scopes
        for theirs in writes
    )


def find_rivals(
    workflow: Workflow, stream: str, spec: ReplicateSpec, items: Sequence[Mapping[str, Any]]
) -> dict[str, tuple[Workflow, str]]:
    """Return, by target table, a workflow and step that would undo a replica's work, or lose its own to it.

    `items` are the tables of the replicate step whose stream is `stream`. The target's ledger guards the
    rows of other tenants.
    """
    places = {one.name: one.location for one in Connection.objects.filter(tenant=workflow.tenant_id)}

    def locate(connection: str, table: str | None) -> tuple[str | None, str]:
        return places.get(connection), normalize_name(table or "")

    def describe_rows(copy: CopySpec) -> list[object]:
        shape = (getattr(copy, key) for key in ShapeOptions.model_fields if key != "diagnostics")
        return [locate(copy.source.connection, copy.source.table), *shape]

    ours = {locate(spec.target.connection, item["target"]): item for item in items}
    databases, found = {place for place, _ in ours}, {}
    live = Workflow.objects.filter(tenant=workflow.tenant_id, archived_at=None)
    for other in live.select_related("version"):
        # The bindings show which databases a workflow writes, without parsing its definition.
        if databases.isdisjoint(
            places.get(one.target[0] or "") for one in read_bindings(other.version).values()
        ):
            continue
        own_stream = stream if other == workflow else ""
        for step, theirs in list_copies(
            other, except_stream=own_stream, is_wanted=lambda *target: locate(*target) in ours
        ):
            item = ours.get(locate(theirs.target.connection, theirs.target.table))
            own = spec.make_copy(item) if item else None
            # A worker finds these out by listing the other step's tables, which a remote agent cannot.
            is_sibling = bool(
                own_stream and theirs.replica and not other.definition.outline.places[step].items
            )
            if (
                own
                and _may_undo(own, theirs, by_merging=is_sibling)
                and describe_rows(own) != describe_rows(theirs)
            ):
                found[own.target.table or ""] = other, step
    return found


def _may_undo(replica: CopySpec, other: CopySpec, *, by_merging: bool) -> bool:
    """Return whether either copy may delete, or with `by_merging` overwrite, rows that the other loaded."""
    for copy, victim in (replica, other), (other, replica):
        if copy.deletes == "keep" and copy.target.mode != "replace" and not by_merging:
            continue
        theirs = _fold_keys(victim.with_scope_columns().constants)
        # Values with placeholders, such as a loop's item, are taken to differ.
        if all(
            name not in theirs or (theirs[name] == value and not PLACEHOLDER.search(value))
            for name, value in _fold_keys(copy.target.scope).items()
        ):
            return True
    return False


def list_written(workflow: Workflow) -> Iterator[tuple[str, str]]:
    """Yield the connection and name of each table that the workflow is known to write."""
    for _, copy in list_copies(workflow):
        if copy.target.table:
            yield copy.target.connection, copy.target.table
    yield from _list_written_by_sql(workflow)


def _list_written_by_sql(workflow: Workflow) -> Iterator[tuple[str, str]]:
    definition = get_valid_definition(workflow)
    for step in definition.steps_by_id.values() if definition else ():
        if isinstance(sql := step.action, SqlSpec):
            yield from ((sql.connection, table) for table in sql.writes)


def _fold_keys(values: Mapping[str, V]) -> dict[str, V]:
    return {fold_name(name): value for name, value in values.items()}


def _omit_varying(values: Mapping[str, object]) -> dict[str, str]:
    return {name: one for name, one in values.items() if isinstance(one, str) and not PLACEHOLDER.search(one)}

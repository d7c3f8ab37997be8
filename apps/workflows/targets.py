"""Finds which workflows write a table, and which of its rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from django.db.models import F

from apps.connections.models import Connection
from apps.engine.columns import fold_name
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.definition.sql import SqlSpec
from apps.engine.definition.workflow import Definition
from apps.workflows.models import TableUse, Workflow
from apps.workflows.validity import get_valid_definition

Scopes = tuple[dict[str, str], ...]


def list_scopes(definition: Definition, connection: str) -> dict[str, Scopes]:
    """Return, for each table that is loaded only in part, the scopes of its copies.

    A column whose value varies, such as the day, is left out: the workflow has loaded all of its values.
    """
    found = defaultdict(list)
    for target in (copy.target for copy in definition.copies.values()):
        if target.connection == connection and target.table:
            found[target.table].append(_omit_varying(target.scope))
    return {
        table: tuple(scope for at, scope in enumerate(scopes) if scope not in scopes[:at])
        for table, scopes in found.items()
        if all(scopes)
    }


def find_other_writer(
    workflow: Workflow, targets: Mapping[str, Sequence[str]]
) -> tuple[str, Workflow] | None:
    """Return one of the target tables, given by connection, with a live workflow that shares its rows."""
    scopes = {name: list_scopes(workflow.definition, name) for name in targets}
    for table, other in chain(_list_by_definition(workflow, targets), _list_by_past_writes(workflow)):
        ours = [
            scopes[name].get(one, ())
            for name, tables in targets.items()
            for one in tables
            if _strip_schema(one) == _strip_schema(table)
        ]
        if not (ours and all(ours)):
            return table, other
        # The target's own ledger keeps a scope from emptying another tenant's rows.
        if other.tenant_id == workflow.tenant_id and _may_overlap(sum(ours, ()), other, table):
            return table, other
    return None


def _list_by_definition(
    workflow: Workflow, targets: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, Workflow]]:
    """Find other writers by table name, which includes workflows that have not run yet."""
    places = {one.name: one.location for one in Connection.objects.filter(tenant=workflow.tenant_id)}
    ours = {
        (places.get(name), _normalize(table)): table for name, tables in targets.items() for table in tables
    }
    others = Workflow.objects.filter(tenant=workflow.tenant_id, archived_at=None).exclude(pk=workflow.pk)
    for other in others.select_related("version"):
        for name, table in list_written(other):
            if shared := ours.get((places.get(name), _normalize(table))):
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


def _may_overlap(scopes: Scopes, other: Workflow, table: str) -> bool:
    """Return False only if each write of the other workflow sets a column of each scope to another value."""
    writes = [one for _, one in list_written(other) if _strip_schema(one) == _strip_schema(table)]
    constants = [
        {fold_name(name): value for name, value in _omit_varying(copy.with_scope_columns().constants).items()}
        for copy in (other.definition.copies.values() if writes else ())
        if copy.target.table in writes
    ]
    return not 0 < len(constants) == len(writes) or any(
        all(theirs.get(fold_name(name), value) == value for name, value in scope.items())
        for scope in scopes
        for theirs in constants
    )


def list_written(workflow: Workflow) -> Iterator[tuple[str, str]]:
    if (definition := get_valid_definition(workflow)) is None:
        return  # it cannot run, and what it wrote before is on record
    for step in definition.steps_by_id.values():
        if step.copy_ and step.copy_.target.table:
            yield step.copy_.target.connection, step.copy_.target.table
        if isinstance(sql := step.action, SqlSpec):
            yield from ((sql.connection, table) for table in sql.writes)


def _omit_varying(values: Mapping[str, object]) -> dict[str, str]:
    return {name: one for name, one in values.items() if isinstance(one, str) and not PLACEHOLDER.search(one)}


def _normalize(table: str) -> str:
    return table.casefold().replace('"', "").removeprefix("public.").removeprefix("main.")


def _strip_schema(table: str) -> str:
    """Return the bare table name from a name, or from a label such as `warehouse: public.orders`."""
    return _normalize(table).rpartition(": ")[2].rpartition(".")[2]

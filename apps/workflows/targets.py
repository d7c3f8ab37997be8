"""Finds which workflows write a table, and which of its rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import TypeVar

from django.db.models import F

from apps.connections.models import Connection
from apps.core.errors import Invalid
from apps.engine.columns import fold_name
from apps.engine.definition.base import suggest
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.placeholders import PLACEHOLDER
from apps.engine.definition.sql import SqlSpec
from apps.workflows.models import TableUse, Workflow
from apps.workflows.replicas import explain_unknown_tables, list_copies
from apps.workflows.streams import read_bindings
from apps.workflows.validity import get_valid_definition

Scopes = tuple[dict[str, str], ...]
V = TypeVar("V")
CHOICES_SHOWN = 20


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
            scopes[_strip_schema(table)].append(found.get(table, ()))
    read_constants = cache(_list_constants)
    past = _list_by_past_writes(workflow)
    if is_partial:
        past = (write for write in past if _strip_schema(write[0]) in scopes)
    for table, other in chain(_list_by_definition(workflow, targets), past):
        ours = scopes.get(_strip_schema(table))
        if not (ours and all(ours)):
            return table, other
        # The target's own ledger keeps a scope from emptying another tenant's rows.
        if other.tenant_id == workflow.tenant_id and _may_overlap(
            sum(ours, ()), read_constants(other).get(_strip_schema(table), [{}])
        ):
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


def _list_constants(workflow: Workflow) -> dict[str, list[dict[str, str]]]:
    """Return, by bare table name, the fixed column values of each write. SQL has none."""
    found = defaultdict(list)
    for _, copy in list_copies(workflow):
        constants = _omit_varying(copy.with_scope_columns().constants)
        found[_strip_schema(copy.target.table or "")].append(_fold_keys(constants))
    for _, table in _list_written_by_sql(workflow):
        found[_strip_schema(table)].append({})
    return found


def _may_overlap(scopes: Scopes, writes: Sequence[Mapping[str, str]]) -> bool:
    """Return False only if each write sets a column of each scope to another value."""
    return any(
        all(theirs.get(fold_name(name), value) == value for name, value in scope.items())
        for scope in scopes
        for theirs in writes
    )


def find_rivals(
    workflow: Workflow, stream: str, copies: Sequence[CopySpec]
) -> dict[str, tuple[Workflow, str]]:
    """Return, by target table, a workflow and step that would undo a replica's work, or lose its own to it.

    `copies` are the tables of the replicate step whose stream is `stream`. The target's ledger guards the
    rows of other tenants.
    """
    places = {one.name: one.location for one in Connection.objects.filter(tenant=workflow.tenant_id)}

    def locate(connection: str, table: str | None) -> tuple[str | None, str]:
        return places.get(connection), _normalize(table or "")

    def describe_rows(copy: CopySpec) -> list[object]:
        shape = (getattr(copy, key) for key in ShapeOptions.model_fields if key != "diagnostics")
        return [locate(copy.source.connection, copy.source.table), *shape]

    ours = {locate(copy.target.connection, copy.target.table): copy for copy in copies}
    databases, found = {place for place, _ in ours}, {}
    live = Workflow.objects.filter(tenant=workflow.tenant_id, archived_at=None)
    for other in live.select_related("version"):
        # The bindings show which databases a workflow writes, without parsing its definition.
        if databases.isdisjoint(
            places.get(one.target[0] or "") for one in read_bindings(other.version).values()
        ):
            continue
        for step, theirs in list_copies(other, except_stream=stream if other == workflow else ""):
            own = ours.get(locate(theirs.target.connection, theirs.target.table))
            if own and _deletes_rows_of(own, theirs) and describe_rows(own) != describe_rows(theirs):
                found[own.target.table or ""] = other, step
    return found


def _deletes_rows_of(replica: CopySpec, other: CopySpec) -> bool:
    """Return whether either copy may delete rows that the other has loaded into their table."""
    for copy, victim in (replica, other), (other, replica):
        if copy.deletes == "keep" and copy.target.mode != "replace":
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


def name_targets(workflow: Workflow) -> dict[str, list[CopySpec]]:
    """Return the copies into tables, by names such as `warehouse: orders`. Names that vary are left out."""
    found = defaultdict(list)
    for _, copy in list_copies(workflow):
        if copy.target.table and not PLACEHOLDER.search(copy.target.table):
            found[f"{copy.target.connection}: {copy.target.table}"].append(copy)
    return found


def find_target(workflow: Workflow, typed: str) -> tuple[str, str]:
    """Return the connection and name of the one target table that a user means.

    They may give its name or its source's, with or without the schema, in any case. The closest match wins.
    """
    typed, targets = typed.strip(), name_targets(workflow)
    names = {
        label: {name for copy in copies for name in (label, copy.target.table, copy.source.table) if name}
        for label, copies in targets.items()
    }
    wanted = _normalize(typed)
    tests: list[Callable[[str], bool]] = [
        typed.__eq__,
        lambda name: _normalize(name) == wanted,
        lambda name: _strip_schema(name) == wanted,
    ]
    # A name without a schema is in its connection's own, which only a run finds out.
    real = workflow.table_uses.values_list("name", flat=True)
    if any(_normalize(name.rpartition(": ")[2]) == wanted for name in real):
        tests.append(lambda name: _normalize(name) == _strip_schema(typed))
    for test in tests:
        matches = [label for label in names if any(map(test, names[label]))]
        if len(matches) > 1:
            raise Invalid(f"`{typed}` matches several tables. Name one of them: {_list_choices(matches)}.")
        if matches:
            target = targets[matches[0]][0].target
            return target.connection, target.table or ""
    sentences = [f"{workflow} loads no table named `{typed}`."]
    if len(names) > CHOICES_SHOWN:
        sentences.append(suggest(typed, [_strip_schema(label) for label in names]))
    if names:
        sentences.append(f"Its tables are {_list_choices(names)}.")
    raise Invalid(" ".join(filter(None, [*sentences, explain_unknown_tables(workflow)])))


def _list_choices(labels: Iterable[str]) -> str:
    names = [f"`{label}`" for label in labels]
    rest = len(names) - CHOICES_SHOWN
    return ", ".join(names[:CHOICES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _fold_keys(values: Mapping[str, V]) -> dict[str, V]:
    return {fold_name(name): value for name, value in values.items()}


def _omit_varying(values: Mapping[str, object]) -> dict[str, str]:
    return {name: one for name, one in values.items() if isinstance(one, str) and not PLACEHOLDER.search(one)}


def _normalize(table: str) -> str:
    return table.casefold().replace('"', "").removeprefix("public.").removeprefix("main.")


def _strip_schema(table: str) -> str:
    """Return the bare table name from a name, or from a label such as `warehouse: public.orders`."""
    return _normalize(table).rpartition(": ")[2].rpartition(".")[2]

"""Remembers the tables that each replicate step last listed, since its definition does not name them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from django.db.models.functions import Left

from apps.engine.definition.copy import CopySpec
from apps.engine.definition.placeholders import PLACEHOLDER, dump
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.table_patterns import PatternIndex, parse_pattern
from apps.workflows.models import TableList, Workflow
from apps.workflows.validity import get_valid_definition


def _describe_selection(spec: ReplicateSpec) -> str:
    """Return the settings, other than `except`, that decide which tables a step copies and to where."""
    names = {name: options.table for name, options in spec.tables.items() if options.table}
    return json.dumps([spec.source.connection, spec.source.tables, dump(spec.target), names], sort_keys=True)


def has_tables(
    workflow: Workflow, stream: str, spec: ReplicateSpec, items: Sequence[Mapping[str, Any]]
) -> bool:
    """Return whether `store_tables` would change nothing."""
    return workflow.table_lists.filter(stream=stream, **_describe_list(workflow, spec, items)).exists()


def store_tables(
    workflow: Workflow, stream: str, spec: ReplicateSpec, items: Sequence[Mapping[str, Any]]
) -> None:
    """Record the tables that a step has listed. `stream` names the step and any loop items around it."""
    values = _describe_list(workflow, spec, items)
    TableList.objects.bulk_create(
        [TableList(workflow=workflow, stream=stream, **values)],
        update_conflicts=True,
        unique_fields=["workflow", "stream"],
        update_fields=list(values),
    )


def _describe_list(
    workflow: Workflow, spec: ReplicateSpec, items: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    selection = _describe_selection(spec) + json.dumps(spec.source.except_)
    return {"selection": selection, "items": list(items), "version_id": workflow.version_id}


def list_copies(
    workflow: Workflow,
    *,
    except_stream: str = "",
    is_wanted: Callable[[str, str], bool] = lambda connection, table: True,
) -> Iterator[tuple[str, CopySpec]]:
    """Yield each copy with its step's id, in order. Each child table has one, and so has each replicated one.

    The last are costly to make, so `is_wanted` can choose among them by their targets.
    """
    if (definition := get_valid_definition(workflow)) is None:
        return  # it cannot run, and what it wrote before is on record
    for step, load in definition.loads.items():
        if isinstance(load, CopySpec):
            yield step, load
            yield from ((step, load.make_child(child)) for child in load.children)
            continue
        for found in _find_lists(workflow, load, except_stream):
            wanted = (item for item in found.items if is_wanted(load.target.connection, item["target"]))
            yield from ((step, load.make_copy(item)) for item in wanted)


def explain_unknown_tables(workflow: Workflow) -> str:
    """Return a sentence about a replicate step whose tables are not known, or "" if there is none."""
    for step, spec in workflow.definition.replicates.items():
        if not _find_lists(workflow, spec):
            return (
                f"The tables of the step `{step}` are not known until it has run with its present `from` and "
                "`to`. Run the workflow first."
            )
    return ""


def _find_lists(workflow: Workflow, spec: ReplicateSpec, except_stream: str = "") -> list[TableList]:
    """Return the step's lists, without the tables that `except` has come to leave out since."""
    selection, lists = _describe_selection(spec), list[TableList]()
    own = workflow.table_lists.alias(start=Left("selection", len(selection))).filter(start=selection)
    for found in own.exclude(stream=except_stream).order_by("pk"):
        added = set(spec.source.except_) - set(json.loads(found.selection.removeprefix(selection)))
        if any(map(PLACEHOLDER.search, added)):
            continue  # Only a run can tell what it leaves out.
        if added:
            left_out = PatternIndex(tuple(added))
            found.items = [
                item
                for item in found.items
                if not left_out.find(item["schema"], parse_pattern(item["table"]).name.text)
            ]
        lists.append(found)
    return lists

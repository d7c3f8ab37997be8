"""Checks the tables that a replicate step has listed against other writers, and records them."""

import json
from typing import Any

from apps.engine.worker.endings import choose_own
from apps.engine.worker.portal import Review
from apps.execution.orchestration.variables import name_stream
from apps.nodes.models import Node
from apps.runs.models import DRY_SCOPES, Scope
from apps.workflows.models import Workflow
from apps.workflows.replicas import has_tables, store_tables
from apps.workflows.streams import filter_watermarks
from apps.workflows.targets import find_rivals


def review(node: Node, items: list[dict[str, Any]]) -> Review:
    assert node.spec.replicate
    _unmark_listed(node, items)
    _refuse_contested(node, items)
    is_changed = not node.is_log and not (
        _is_recording(node)
        and has_tables(node.workflow, _name_list(node), node.spec.replicate, choose_own(items))
    )
    return Review(items, is_changed)


def store_listing(loop: Node, items: list[dict[str, Any]]) -> None:
    """Record the tables as the step's own."""
    assert loop.spec.replicate
    if _is_recording(loop):
        stream, own = _name_list(loop), choose_own(items)
        store_tables(loop.workflow, stream, loop.spec.replicate, own)
        _delete_other_watermarks(loop, stream, own)


def read_listing(node: Node) -> list[dict[str, Any]]:
    lists = node.workflow.table_lists.filter(stream=_name_list(node))
    return lists.values_list("items", flat=True).first() or []


def _is_recording(loop: Node) -> bool:
    return loop.run.scope not in DRY_SCOPES and loop.version_id == loop.workflow.version_id


def _unmark_listed(node: Node, items: list[dict[str, Any]]) -> None:
    """Count no table as new that the first load listed, and then failed on or never reached."""
    if any("new" in item for item in items):
        known = {item["table"] for item in read_listing(node) if "new" not in item}
        for item in items:
            if item["table"] in known:
                item.pop("new", None)


def _refuse_contested(node: Node, items: list[dict[str, Any]]) -> None:
    """Give a `refusal` to each table that another step loads differently."""
    spec = node.spec.replicate
    assert spec
    if node.run.scope == Scope.VERIFY:
        return
    present = [item for item in items if not item.get("gone")]
    rivals = find_rivals(node.workflow, _name_list(node), spec, present)
    for item in present:
        if rival := rivals.get(item["target"]):
            item["refusal"] = _explain_rival(node, item["target"], *rival)


def _name_list(node: Node) -> str:
    return name_stream(node).removeprefix(node.workflow.stream_prefix)


def _explain_rival(loop: Node, table: str, other: Workflow, step: str) -> str:
    # Some of those who read the error may not know of a workflow of another type.
    is_known = other.type_id == loop.run.type_id == loop.workflow.type_id
    who = f"The step `{step}` of {other}" if is_known else "Another workflow"
    return (
        f"{who} loads other rows into {table}, and each would undo the other's work, so nothing was loaded. "
        "Give each its own `schema`, `prefix` or `scope`, or leave the table out with `except`."
    )


def _delete_other_watermarks(loop: Node, stream: str, items: list[dict[str, Any]]) -> None:
    """Remove the tables that the step does not copy any more from the portal's list of watermarks."""
    if loop.step not in loop.definition.steps_with_watermarks:
        return
    around = stream.partition("[")[2].removesuffix("]")
    start = f"{loop.step}[{around}{', ' if around else ''}"
    current = {f"{start}{json.dumps(item['table'])}]" for item in items}
    marks = filter_watermarks(loop.workflow, loop.step)
    names = marks.values_list("stream", flat=True)
    marks.filter(
        stream__in=[name for name in names if name.startswith(start) and name not in current]
    ).delete()

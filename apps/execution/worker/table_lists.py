"""Checks the tables that a replicate step has listed against other writers, and records them."""

import json
from typing import Any

from apps.execution.orchestration.variables import name_stream
from apps.nodes.models import Node
from apps.runs.models import DRY_SCOPES, Scope
from apps.workflows.models import Workflow
from apps.workflows.replicas import store_tables
from apps.workflows.streams import filter_watermarks
from apps.workflows.targets import find_rivals


def register_tables(loop: Node, items: list[dict[str, Any]]) -> None:
    """Record the tables as the step's own. One that another step loads differently gets a `refusal`."""
    spec, workflow = loop.spec.replicate, loop.workflow
    assert spec
    if loop.run.scope == Scope.VERIFY:
        return
    stream = name_stream(loop).removeprefix(workflow.stream_prefix)
    present = [item for item in items if not item.get("gone")]
    rivals = find_rivals(workflow, stream, [spec.make_copy(item) for item in present])
    for item in present:
        if rival := rivals.get(item["target"]):
            item["refusal"] = _explain_rival(loop, item["target"], *rival)
    if loop.run.scope not in DRY_SCOPES and loop.version_id == workflow.version_id:
        own = [item for item in present if "refusal" not in item]
        store_tables(workflow, stream, spec, own)
        _delete_other_watermarks(loop, stream, own)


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

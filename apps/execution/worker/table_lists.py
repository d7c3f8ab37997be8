"""Checks the tables that a replicate step has listed against other writers, and records them."""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from apps.core.db.locks import lock_run, retry_on_deadlock
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.job import Job, Table
from apps.execution.orchestration.variables import name_stream
from apps.nodes.models import Node
from apps.runs.models import DRY_SCOPES, Scope
from apps.workflows.models import Workflow
from apps.workflows.replicas import store_tables
from apps.workflows.streams import filter_watermarks
from apps.workflows.targets import find_rivals
from apps.workflows.watermarks import record_table_uses


def refuse_contested(node: Node, items: list[dict[str, Any]]) -> None:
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


def store_listing(loop: Node, items: list[dict[str, Any]]) -> bool:
    """Record the tables as the step's own. Return False if this version had listed just these before."""
    assert loop.spec.replicate
    if loop.run.scope in DRY_SCOPES or loop.version_id != loop.workflow.version_id:
        return True
    stream, own = _name_list(loop), _choose_own(items)
    if is_changed := store_tables(loop.workflow, stream, loop.spec.replicate, own):
        _delete_other_watermarks(loop, stream, own)
    return is_changed


def read_listing(node: Node) -> list[dict[str, Any]]:
    lists = node.workflow.table_lists.filter(stream=_name_list(node))
    return lists.values_list("items", flat=True).first() or []


def digest(items: list[dict[str, Any]]) -> str:
    """Hash what `store_listing` keeps of the items."""
    return sha256(json.dumps(_choose_own(items), sort_keys=True).encode()).hexdigest()[:32]


def renew_uses(loop: Node, spec: ReplicateSpec, items: Sequence[dict[str, Any]], job: Job) -> None:
    """Record that the loop's version writes these tables, since a log node locks only those that change."""
    from apps.engine.connectors import connect_database, find_endpoint

    if items:
        with connect_database(find_endpoint(job.endpoints, spec.target.connection), job.monitor) as target:
            tables = [target.identify(item["target"]) for item in items]
        _record_uses(loop, tables)


@retry_on_deadlock
def _record_uses(loop: Node, tables: list[Table]) -> None:
    assert loop.version
    with lock_run(loop.tenant_id, loop.run_id) as now:
        record_table_uses(loop.version, tables, now, is_copy=True)


def _choose_own(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [item for item in items if not (item.get("gone") or item.get("refusal"))]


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

"""Lists the tables of a replicate step's loop."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from apps.connections.endpoints import load_endpoints
from apps.engine.definition.placeholders import dump, fill_spec, find_formulas
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.replicate.tables import list_tables
from apps.nodes.models import Node


def list_replicated(node: Node, variables: Mapping[str, Any], job: Job) -> list[dict[str, Any]]:
    """Return the loop's items, having checked their names against the workflow's other replicate steps."""
    assert node.spec.replicate
    others: dict[str, ReplicateSpec] = {}
    endpoints = dict(job.endpoints)
    for name, step in node.definition.steps_by_id.items():
        if name == node.step or not step.replicate:
            continue
        # In another loop, a placeholder may mean something else. The first load's guard covers such a step.
        if node.definition.outline.places[name].items and find_formulas(dump(step.replicate)):
            continue
        with suppress(StepError):  # The other step will report it.
            endpoints |= load_endpoints(node.tenant_id, step.replicate.connections - endpoints.keys())
            others[name] = fill_spec(step.replicate, variables)
    items = list_tables(fill_spec(node.spec.replicate, variables), replace(job, endpoints=endpoints), others)
    _unmark_listed(node, job.stream, items)
    return items


def _unmark_listed(node: Node, stream: str, items: list[dict[str, Any]]) -> None:
    """Count no table as new that the first load listed, and then failed on or never reached."""
    if not any("new" in item for item in items):
        return
    lists = node.workflow.table_lists.filter(stream=stream.removeprefix(node.workflow.stream_prefix))
    known = {item["table"] for found in lists for item in found.items if "new" not in item}
    for item in items:
        if item["table"] in known:
            item.pop("new", None)

"""Handing a copy the answers that were given when it was changed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from apps.connections.endpoints import load_endpoints
from apps.engine.definition.change_choices import Turn, Turns
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.placeholders import fill
from apps.engine.definition.reset import WatermarkSpec
from apps.execution.orchestration.variables import name_stream
from apps.nodes.models import Node
from apps.workflows.streams import find_route

A = TypeVar("A")


def add_turns(action: A, node: Node, variables: Mapping[str, Any]) -> A:
    if isinstance(action, WatermarkSpec):
        return action.model_copy(update={"copy_": add_turns(action.copy_, node, variables)})
    if not isinstance(action, CopySpec):
        return action
    route = find_route(node.version or node.run.version, node.step)
    if not route or not (route.turns or route.altered_at):
        return action
    turns = [Turn(**turn) for turn in route.turns]
    if any(turn.is_moved for turn in turns) and not _has_watermark(node):
        # A new item of a loop has nothing at the former address, which may be gone for good.
        turns = [
            replace(turn, connection=action.target.connection) if turn.is_moved else turn for turn in turns
        ]
    return action.with_turns(
        Turns(
            tuple(replace(turn, **fill({"table": turn.table}, variables)) for turn in turns),
            node.workflow.stream_prefix,
            lambda name: load_endpoints(node.tenant_id, [name])[name],
            route.altered_at,
        )
    )


def _has_watermark(node: Node) -> bool:
    _, bracket, items = name_stream(node).partition("[")
    return node.workflow.watermarks.filter(stream=node.step + bracket + items).exists()

"""Passes the user's keep-or-reset choices to a copy whose source or target has changed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from apps.connections.endpoints import load_endpoints
from apps.engine.definition.change_choices import WatermarkChoice, WatermarkChoices
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.placeholders import fill
from apps.engine.definition.reset import WatermarkSpec
from apps.execution.orchestration.variables import name_stream
from apps.nodes.models import Node
from apps.workflows.streams import find_binding

A = TypeVar("A")


def add_choices(action: A, node: Node, variables: Mapping[str, Any]) -> A:
    if isinstance(action, WatermarkSpec):
        return action.model_copy(update={"copy_": add_choices(action.copy_, node, variables)})
    if not isinstance(action, CopySpec):
        return action
    binding = find_binding(node.version or node.run.version, node.step)
    if not binding or not (binding.turns or binding.altered_at):
        return action
    choices = [WatermarkChoice(**choice) for choice in binding.turns]
    if any(choice.is_moved for choice in choices) and not _has_watermark(node):
        # A new item of a loop has nothing at the former address, which may be gone for good.
        choices = [
            replace(choice, connection=action.target.connection) if choice.is_moved else choice
            for choice in choices
        ]
    return action.with_choices(
        WatermarkChoices(
            tuple(replace(choice, **fill({"table": choice.table}, variables)) for choice in choices),
            node.workflow.stream_prefix,
            lambda name: load_endpoints(node.tenant_id, [name])[name],
            binding.altered_at,
        )
    )


def _has_watermark(node: Node) -> bool:
    _, bracket, items = name_stream(node).partition("[")
    return node.workflow.watermarks.filter(stream=node.step + bracket + items).exists()

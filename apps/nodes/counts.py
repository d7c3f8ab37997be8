"""Keeping the counts of runs and parent nodes equal to the sum of what lies under them."""

from django.db.models import F

from apps.engine.monitor import Counts
from apps.nodes.models import Node
from apps.runs.models import COUNT_FIELDS, Run


def set_counts(node: Node, counts: Counts) -> None:
    """Store a node's counts, and pass the difference up. `node` must hold what is stored now."""
    changes = {name: getattr(counts, name) - getattr(node, name) for name in COUNT_FIELDS}
    if node.is_current:
        _add([node.run_id], [*node.ancestors, node.pk], changes)
    else:
        _add([], [node.pk], changes)
    for name, change in changes.items():
        setattr(node, name, getattr(node, name) + change)


def withdraw_counts(node: Node) -> None:
    """Take an attempt out of the sums above it, because another takes its place. It keeps its own."""
    _add([node.run_id], node.ancestors, {name: -getattr(node, name) for name in COUNT_FIELDS})


def _add(run_ids: list[int], node_ids: list[int], changes: dict[str, int]) -> None:
    if sums := {name: F(name) + change for name, change in changes.items() if change}:
        Node.objects.filter(pk__in=node_ids).update(**sums)
        Run.objects.filter(pk__in=run_ids).update(**sums)

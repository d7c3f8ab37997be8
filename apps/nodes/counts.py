"""Keeping the counts of runs and parent nodes equal to the sum of what lies under them."""

from django.db.models import Model

from apps.core.db.prepared import execute, store
from apps.engine.monitor import Counts
from apps.nodes.models import Node
from apps.runs.models import COUNT_FIELDS, Run


def set_counts(node: Node, counts: Counts, **other_fields: object) -> None:
    """Store a node's counts, and pass the difference up. `node` must hold what is stored now."""
    if node.is_current:
        _add_above(node, {name: getattr(counts, name) - getattr(node, name) for name in COUNT_FIELDS})
    store(node, **{name: getattr(counts, name) for name in COUNT_FIELDS}, **other_fields)


def withdraw_counts(node: Node) -> None:
    """Take an attempt out of the sums above it, because another takes its place. It keeps its own."""
    _add_above(node, {name: -getattr(node, name) for name in COUNT_FIELDS})


def _add_above(node: Node, changes: dict[str, int]) -> None:
    changes = {name: change for name, change in changes.items() if change}
    _add(Node, node.ancestors, changes)
    _add(Run, [node.run_id], changes)


def _add(model: type[Model], ids: list[int], changes: dict[str, int]) -> None:
    if ids and changes:
        sums, blanks = ", ".join(f"{name} = {name} + %s" for name in changes), ", ".join(["%s"] * len(ids))
        execute(f"UPDATE {model._meta.db_table} SET {sums} WHERE id IN ({blanks})", *changes.values(), *ids)

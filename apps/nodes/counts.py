"""Keep the counts of runs and parent nodes equal to the sums of their descendants' counts."""

from collections.abc import Sequence

from django.db.models import Model, Sum

from apps.core.db.prepared import execute, store
from apps.engine.monitor import Counts
from apps.nodes.models import Node
from apps.runs.models import COUNT_FIELDS, Run

SQL_FIELDS = {"sql_received": "received", "sql_loaded": "loaded"}


def set_counts(node: Node, counts: Counts, **other_fields: object) -> None:
    """Store a node's counts, and add the change to its ancestors and run. `node` must match its row."""
    changed = {
        name: value for name in COUNT_FIELDS if (value := getattr(counts, name)) != getattr(node, name)
    }
    if node.is_current:
        _add_to_ancestors(node, {name: value - getattr(node, name) for name, value in changed.items()})
    if changed or other_fields:
        store(node, **changed, **other_fields)


def sum_children(node: Node) -> Counts:
    children = node.children.filter(is_current=True)
    return Counts(**children.aggregate(**{name: Sum(name, default=0) for name in COUNT_FIELDS}))


def withdraw_counts(node: Node) -> None:
    """Subtract a superseded attempt's counts from its ancestors and run. The attempt keeps its own."""
    _add_to_ancestors(node, {name: -getattr(node, name) for name in (*COUNT_FIELDS, *SQL_FIELDS)})


def add_counts(siblings: Sequence[Node]) -> None:
    """Add the counts of new nodes, which were saved with them, to their ancestors and run."""
    if current := [node for node in siblings if node.is_current]:
        sums = {name: sum(getattr(node, name) for node in current) for name in COUNT_FIELDS}
        _add_to_ancestors(current[0], sums)


def _add_to_ancestors(node: Node, changes: dict[str, int]) -> None:
    if node.kind == "sql":
        changes = changes | {name: changes.get(count, 0) for name, count in SQL_FIELDS.items()}
    changes = {name: change for name, change in changes.items() if change}
    _add(Node, node.ancestors, changes)
    _add(Run, [node.run_id], changes)


def _add(model: type[Model], ids: list[int], changes: dict[str, int]) -> None:
    if ids and changes:
        sums, markers = ", ".join(f"{name} = {name} + %s" for name in changes), ", ".join(["%s"] * len(ids))
        execute(f"UPDATE {model._meta.db_table} SET {sums} WHERE id IN ({markers})", *changes.values(), *ids)

"""The order in which people read a run's nodes."""

from collections import defaultdict

from django.db.models import QuerySet

from apps.nodes.models import Node


def list_in_tree_order(nodes: QuerySet[Node]) -> list[int]:
    """The ids of a run's nodes: each followed by its children, and then by its next attempt."""
    children: defaultdict[int | None, list[tuple[int, int]]] = defaultdict(list)
    first_attempts: dict[int | None, int] = {}
    for pk, parent, previous in nodes.order_by("pk").values_list("pk", "parent", "previous"):
        first_attempts[pk] = first_attempts.get(previous, pk)
        children[parent].append((first_attempts[pk], pk))
    ordered = []
    pending = sorted(children[None], reverse=True)
    while pending:
        _, pk = pending.pop()
        ordered.append(pk)
        pending += sorted(children.get(pk, ()), reverse=True)
    return ordered

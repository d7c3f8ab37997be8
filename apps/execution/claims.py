"""A worker's hold on a node. Every write that a worker makes to a node goes through its claim."""

from django.db.models import QuerySet

from apps.nodes.models import Node


class ClaimLost(Exception):
    """The node is no longer this worker's: it was presumed dead, and may since have woken up."""


def find_held(node: Node) -> QuerySet[Node]:
    """The node's row, if the claim that `node` carries still holds it."""
    return Node.objects.filter(pk=node.pk, claim=node.claim, lease_until__isnull=False, lost_at=None)


def reload_held(node: Node) -> Node:
    if fresh := find_held(node).select_related("run").first():
        return fresh
    raise ClaimLost(node.pk)

"""A worker's hold on a node. Every write that a worker makes to a node goes through its claim."""

from uuid import UUID

from django.db.models import QuerySet

from apps.core.db.prepared import fetch, prepared
from apps.nodes.models import Node
from apps.runs.models import Run


class ClaimLost(Exception):
    """The node is no longer this worker's: it was presumed dead, and may since have woken up."""


def find_held(node: Node) -> QuerySet[Node]:
    """The node's row, if the claim that `node` carries still holds it."""
    return _find_claimed(node.pk, node.claim)


def reload_held(node: Node) -> Node:
    """The node and its run as they are now. Until the transition ends, they are this worker's to change."""
    for fresh in _read_claimed(node.pk, node.claim):
        fresh.run = fetch(Run, node.run_id)
        # A version never changes, so those that were read are still good.
        if fresh.version_id == node.version_id:
            fresh.version = node.version
        if fresh.run.version_id == node.run.version_id:
            fresh.run.version = node.run.version
        return fresh
    raise ClaimLost(node.pk)


def check_held(node: Node) -> str:
    """The node's status. It is cheaper than `reload_held`, and gives the same right to change the node."""
    for status in _read_status(node.pk, node.claim):
        return status
    raise ClaimLost(node.pk)


def _find_claimed(pk: int, claim: UUID | None) -> QuerySet[Node]:
    return Node.objects.filter(pk=pk, claim=claim, lease_until__isnull=False, lost_at=None)


_read_claimed = prepared(_find_claimed)


@prepared
def _read_status(pk: int, claim: UUID | None) -> QuerySet[Node, str]:
    return _find_claimed(pk, claim).values_list("status", flat=True)

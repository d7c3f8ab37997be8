"""Check that a remote agent may act on the claim that its call names."""

from datetime import timedelta
from uuid import UUID

from django.db.models import QuerySet
from django.utils import timezone

from apps.core.db.locks import database_now
from apps.core.db.prepared import prepared
from apps.engine.errors import Stopped
from apps.engine.worker.endings import Ended, Ending
from apps.engine.worker.orders import Order
from apps.engine.worker.portal import ClaimLost
from apps.engine.worker.wire import ENDING, ORDER, Claim
from apps.execution.worker.execute import begin, record_ending
from apps.execution.worker.node_portal import NodePortal
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.workflows.models import Agent

# A step that has lost its claim may still hold the only copy of a rotated token.
AFTER_LOSS, LOSS_GRACE = "end_turn", timedelta(minutes=10)
# A suspended tenant's steps are stopping. They may say how that went, and learn nothing more.
WHILE_SUSPENDED = (ORDER, ENDING, "beat", "save_progress", AFTER_LOSS)


def open_claim(agent: Agent, claim: Claim, call: str) -> NodePortal:
    """Return the portal as the claim sees it. Another's claim looks the same as one that does not exist.

    As for a worker, a lease that has run out can be renewed until the scheduler takes the node back.
    """
    node = next(iter(_read_node(agent.pk, agent.name, claim.node)), None)
    if node is None or not (_is_recent(node) if call == AFTER_LOSS else _is_held(node, claim.id)):
        raise ClaimLost
    if node.run.tenant.suspended_at and call not in WHILE_SUSPENDED:
        raise Stopped
    if node.version_id == node.run.version_id:
        node.version = node.run.version
    return NodePortal(node, is_remote=True)


def hand_over_order(portal: NodePortal) -> Order:
    """Return the order, with its secrets, unless the lease has run out or the tenant is suspended."""
    node = portal.node
    if node.run.tenant.suspended_at:
        if not node.has_begun:
            record_ending(portal, Ending(Ended.STOPPED))
    elif node.lease_until and node.lease_until > database_now() and (order := begin(portal)):
        return order
    raise ClaimLost


def _is_held(node: Node, claim: UUID) -> bool:
    return node.claim == claim and node.lease_until is not None and node.lost_at is None


def _is_recent(node: Node) -> bool:
    """Return whether the agent may have been running the node a moment ago, under any claim."""
    if node.kind in CONTAINERS and node.kind != Kind.LOOP:
        return False
    return node.finished_at is None or timezone.now() - node.finished_at < LOSS_GRACE


@prepared
def _read_node(agent_id: int, agent: str, pk: int) -> QuerySet[Node]:
    granted = Agent.tenants.through.objects.filter(agent=agent_id).values("tenant")
    nodes = Node.objects.filter(pk=pk, agent=agent, tenant__in=granted).order_by()
    return nodes.select_related("run__tenant", "run__workflow", "run__version")

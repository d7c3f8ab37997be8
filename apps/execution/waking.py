from collections.abc import Collection
from datetime import datetime

from apps.execution import hints
from apps.locks.services import find_next_in_line
from apps.nodes.models import Node
from apps.runs.status import Status


def wake_waiters(keys: Collection[str], now: datetime) -> None:
    """Queue the nodes whose turn has come at these tables. Call it inside a transition."""
    if not keys:
        return
    for node in Node.objects.filter(pk__in=find_next_in_line(keys), status=Status.WAITING):
        node.status, node.ready_at = Status.QUEUED, now
        node.save(update_fields=["status", "ready_at"])
        hints.hint_work(node.agent)

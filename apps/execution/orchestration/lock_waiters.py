from collections.abc import Collection
from datetime import datetime

from apps.core.db.prepared import fetch, store
from apps.execution.worker import queue
from apps.locks.services import find_next_in_line
from apps.nodes.models import Node
from apps.runs.status import Status


def wake_waiters(keys: Collection[str], now: datetime) -> None:
    """Queue the nodes whose turn has come at these tables. Call it inside a transition."""
    for node in (fetch(Node, pk) for pk in find_next_in_line(keys)):
        if node.status == Status.WAITING:
            # It keeps its age, or its tables would stand idle while every younger node went first.
            store(node, status=Status.QUEUED, ready_at=min(node.queued_at, now))
            queue.wake_workers(node.agent)

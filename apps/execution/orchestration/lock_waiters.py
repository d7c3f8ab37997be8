"""Queue the waiting nodes that have reached the front of their tables' queues.

A release and a request do not see each other until they commit. So both look for waiters afterwards, and
whichever commits second finds the other. The scheduler looks too, in case a process died in between.
"""

from collections.abc import Collection
from functools import partial

from django.db.models import QuerySet

from apps.core.db.locks import lock
from apps.core.db.outages import after_commit
from apps.core.db.prepared import prepared, store
from apps.execution.worker import queue
from apps.locks.services import find_next_in_line, list_awaited_keys
from apps.nodes.models import Node
from apps.runs.status import Status


def wake_waiters(keys: Collection[str]) -> None:
    """After the current transaction commits, queue the nodes that are next for these tables."""
    if keys:
        after_commit(partial(_wake, keys))


def wake_forgotten_waiters() -> None:
    _wake(list_awaited_keys())


def _wake(keys: Collection[str]) -> None:
    for node_id in find_next_in_line(keys):
        # The waiter may be any tenant's, so no run is locked, and a row that another is changing is skipped.
        with lock([]) as now:
            for node in _lock_waiter(node_id):
                # It keeps its age, or its tables would stand idle while every younger node went first.
                store(node, status=Status.QUEUED, ready_at=min(node.queued_at, now))
                queue.wake_workers(node.agent)


@prepared
def _lock_waiter(node_id: int) -> QuerySet[Node]:
    return Node.objects.filter(pk=node_id, status=Status.WAITING, ready_at=None).lock(skip_locked=True)

"""Queue the waiting nodes that have reached the front of their tables' queues.

A release and a request do not see each other until they commit. So both look for waiters afterwards, and
whichever commits second finds the other. The scheduler looks too, in case a process died in between.
"""

from collections.abc import Collection
from functools import partial

from apps.core.db.locks import lock
from apps.core.db.outages import after_commit
from apps.core.db.prepared import store
from apps.execution.worker import queue
from apps.locks.services import find_next_in_line, has_waiters
from apps.runs.status import Status


def wake_waiters(keys: Collection[str]) -> None:
    """After the current transaction commits, queue the nodes that are next for these tables."""
    if keys:
        after_commit(partial(_wake_at, keys))


def wake_forgotten_waiters() -> None:
    if find_next_in_line().exists():
        _wake(None)


def _wake_at(keys: Collection[str]) -> None:
    if has_waiters(keys):
        _wake(keys)


def _wake(keys: Collection[str] | None) -> None:
    # The waiters may be any tenant's, so no run is locked, and a row that another is changing is passed over.
    with lock([]) as now:
        for node in find_next_in_line(keys).lock(skip_locked=True):
            # It keeps its age, or its tables would stand idle while every younger node went first.
            store(node, status=Status.QUEUED, ready_at=min(node.queued_at, now))
            queue.wake_workers(node.agent)

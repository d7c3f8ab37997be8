"""Table locks. A node gets all of its locks at once, first come, first served."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from django.db.models import Exists, OuterRef, Q, QuerySet

from apps.core.db.prepared import execute, insert, prepared, store
from apps.engine.job import Table
from apps.locks.models import Lock
from apps.nodes.models import Node, NodeQuerySet
from apps.runs.status import Status


def digest_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def label_keys(tables: Iterable[Table]) -> dict[str, str]:
    """Return each table's label by its lock key."""
    return {digest_key(table.key): table.label for table in tables}


def request_locks(node: Node, labels: Mapping[str, str], now: datetime) -> tuple[bool, set[str]]:
    """Join the queue for each key, keeping any place held from before. The caller has locked the keys.

    Return whether the node holds all the locks, and the keys of any queues that it left.
    """
    found = _read_own_and_first(node.pk, *labels)
    own = [lock for lock in found if lock.node_id == node.pk]
    # A connection may point at another database than when the node began to wait.
    if own and {lock.key for lock in own} != set(labels):
        given_up = release_locks(node)
        return request_locks(node, labels, now)[0], given_up
    granted = len(own) == len(found)
    state, acquired_at = (Lock.State.HELD, now) if granted else (Lock.State.WAITING, None)
    for key, label in () if own else labels.items():
        insert(Lock(node=node, key=key, label=label, state=state, requested_at=now, acquired_at=acquired_at))
    for lock in own if granted else ():
        store(lock, state=state, acquired_at=acquired_at)
    return granted, set()


def mark_releasing(node: Node) -> None:
    Lock.objects.filter(node=node, state=Lock.State.HELD).update(state=Lock.State.RELEASING)


def release_locks(node: Node, *, unsettled: bool = False) -> set[str]:
    """Free a node's locks and queue places, and return their keys. `unsettled` keeps them as markers."""
    table = Lock._meta.db_table
    change = f"UPDATE {table} SET state = '{Lock.State.UNSETTLED}'" if unsettled else f"DELETE FROM {table}"
    return {key for (key,) in execute(f"{change} WHERE node_id = %s RETURNING key", node.pk)}


def has_waiters(keys: Collection[str]) -> bool:
    return bool(_peek_waiting(*keys))


def find_next_in_line(keys: Collection[str] | None = None) -> NodeQuerySet:
    """Return the waiting nodes that are first in all their queues. `keys` limits the queues to check."""
    firsts = Lock.objects.filter(~_has_one_ahead(), state=Lock.State.WAITING)
    firsts = firsts if keys is None else firsts.filter(key__in=keys)
    is_behind = Exists(Lock.objects.filter(_has_one_ahead(), node=OuterRef("pk")))
    return Node.objects.filter(~is_behind, pk__in=firsts.values("node"), status=Status.WAITING, ready_at=None)


def find_unsettled(node: Node) -> list[Node]:
    """Return the earlier nodes on this node's tables whose outcome is still unknown."""
    return _read_unsettled(node.pk)


def _find_queued() -> QuerySet[Lock]:
    return Lock.objects.exclude(state=Lock.State.UNSETTLED)


def _has_one_ahead() -> Exists:
    return Exists(_find_queued().filter(key=OuterRef("key"), pk__lt=OuterRef("pk")))


@prepared
def _read_own_and_first(node_id: int, *keys: str) -> QuerySet[Lock]:
    return _find_queued().filter(Q(node=node_id) | Q(~_has_one_ahead(), key__in=keys))


@prepared
def _peek_waiting(*keys: str) -> QuerySet[Lock, int]:
    return (
        Lock.objects.filter(key__in=keys, state=Lock.State.WAITING)
        .order_by()
        .values_list("pk", flat=True)[:1]
    )


@prepared
def _read_unsettled(node_id: int) -> QuerySet[Node]:
    keys = Lock.objects.filter(node=node_id).values("key")
    marks = Lock.objects.filter(key__in=keys, state=Lock.State.UNSETTLED).values("node")
    return Node.objects.filter(pk__in=marks)

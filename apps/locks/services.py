"""Table locks: all of a node's at once, first come first served. Callers are inside a transition."""

import hashlib
from collections.abc import Collection, Iterable
from datetime import datetime

from django.db.models import QuerySet

from apps.core.db.prepared import prepared, store
from apps.engine.job import Table
from apps.locks.models import Lock
from apps.nodes.models import Node


def digest_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def request_locks(node: Node, tables: Iterable[Table], now: datetime) -> tuple[bool, set[str]]:
    """Join the queue for each table, keeping any place held from before.

    Gives whether the node now holds them all, and the keys of any places that it gave up.
    """
    labels = {digest_key(table.key): table.label for table in tables}
    own = _read_own(node.pk)
    given_up: set[str] = set()
    # A connection may lead somewhere else than when the node began to wait.
    if {lock.key for lock in own} != set(labels):
        given_up, own = release_locks(node) if own else set(), []
    firsts = [first for key in labels for first in _read_first(key)]
    granted = all(first.node_id == node.pk for first in firsts)
    state, acquired_at = (Lock.State.HELD, now) if granted else (Lock.State.WAITING, None)
    if not own:
        Lock.objects.bulk_create(
            Lock(node=node, key=key, label=label, state=state, requested_at=now, acquired_at=acquired_at)
            for key, label in labels.items()
        )
    for lock in own if granted else ():
        store(lock, state=state, acquired_at=acquired_at)
    return granted, given_up


def mark_releasing(node: Node) -> None:
    Lock.objects.filter(node=node, state=Lock.State.HELD).update(state=Lock.State.RELEASING)


def release_locks(node: Node, *, unsettled: bool = False) -> set[str]:
    """Free a node's locks and places, and return their keys. `unsettled` leaves the next holder a mark."""
    keys = {lock.key for lock in _read_own(node.pk)}
    if keys and unsettled:
        Lock.objects.filter(node=node).update(state=Lock.State.UNSETTLED)
    elif keys:
        Lock.objects.filter(node=node).delete()
    return keys


def find_next_in_line(keys: Collection[str]) -> list[int]:
    """The ids of the nodes that now stand first in one of these queues, and in all their others."""
    firsts = [first for key in keys for first in _read_first(key)]
    waiting = {first.node_id for first in firsts if first.state == Lock.State.WAITING}
    return [pk for pk in sorted(waiting) if _stands_first(pk)]


def find_unsettled(node: Node) -> list[Node]:
    """Earlier nodes on this node's tables whose outcome is still unknown."""
    return _read_unsettled(node.pk)


def _stands_first(node_id: int) -> bool:
    return all(_read_first(lock.key) == [lock] for lock in _read_own(node_id))


@prepared
def _read_own(node_id: int) -> QuerySet[Lock]:
    return Lock.objects.filter(node=node_id)


@prepared
def _read_first(key: str) -> QuerySet[Lock]:
    return Lock.objects.filter(key=key).exclude(state=Lock.State.UNSETTLED)[:1]


@prepared
def _read_unsettled(node_id: int) -> QuerySet[Node]:
    keys = Lock.objects.filter(node=node_id).values("key")
    marks = Lock.objects.filter(key__in=keys, state=Lock.State.UNSETTLED).values("node")
    return Node.objects.filter(pk__in=marks)

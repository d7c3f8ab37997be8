"""Table locks: all of a node's at once, first come first served. Callers are inside a transition."""

import hashlib
from collections.abc import Collection, Iterable
from datetime import datetime

from django.db.models import Exists, OuterRef, QuerySet

from apps.engine.job import Table
from apps.locks.models import Lock
from apps.nodes.models import Node


def digest_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def request_locks(node: Node, tables: Iterable[Table], now: datetime) -> bool:
    """Join the queue for each table, keeping any place held from before. True if the node now holds all."""
    labels = {digest_key(table.key): table.label for table in tables}
    own = Lock.objects.filter(node=node)
    # A connection may lead somewhere else than when the node began to wait.
    if set(own.values_list("key", flat=True)) != set(labels):
        own.delete()
        Lock.objects.bulk_create(
            Lock(node=node, key=key, label=label, state=Lock.State.WAITING, requested_at=now)
            for key, label in labels.items()
        )
    if labels and find_blocked().filter(node=node).exists():
        return False
    own.update(state=Lock.State.HELD, acquired_at=now)
    return True


def find_blocked() -> QuerySet[Lock]:
    """The waiting locks that have another ahead of them. A holder is always the oldest in its queue."""
    ahead = Lock.objects.filter(key=OuterRef("key"), pk__lt=OuterRef("pk")).exclude(
        state=Lock.State.UNSETTLED
    )
    return Lock.objects.filter(Exists(ahead), state=Lock.State.WAITING)


def mark_releasing(node: Node) -> None:
    Lock.objects.filter(node=node, state=Lock.State.HELD).update(state=Lock.State.RELEASING)


def release_locks(node: Node, *, unsettled: bool = False) -> set[str]:
    """Free a node's locks and places, and return their keys. `unsettled` leaves the next holder a mark."""
    own = Lock.objects.filter(node=node)
    keys = set(own.values_list("key", flat=True))
    if keys and unsettled:
        own.update(state=Lock.State.UNSETTLED)
    elif keys:
        own.delete()
    return keys


def find_next_in_line(keys: Collection[str]) -> list[int]:
    """The ids of the nodes that now stand first in one of these queues, and in all their others."""
    queues = Lock.objects.exclude(state=Lock.State.UNSETTLED)
    firsts = [queues.filter(key=key).first() for key in keys]
    waiting = {lock.node_id for lock in firsts if lock and lock.state == Lock.State.WAITING}
    if not waiting:
        return []
    return sorted(waiting.difference(find_blocked().filter(node__in=waiting).values_list("node", flat=True)))


def find_unsettled(node: Node) -> list[Node]:
    """Earlier nodes on this node's tables whose outcome is still unknown."""
    keys = Lock.objects.filter(node=node).values("key")
    marks = Lock.objects.filter(key__in=keys, state=Lock.State.UNSETTLED).values("node")
    return list(Node.objects.filter(pk__in=marks))

"""Table locks. A node gets all of its locks at once, first come, first served."""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import datetime

from django.db.models import Min, QuerySet

from apps.core.db.prepared import execute, insert, prepared, store
from apps.engine.job import Table
from apps.locks.models import Lock
from apps.nodes.models import Node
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
    own, given_up = {lock.key: lock for lock in _read_own(node.pk)}, set[str]()
    granted = _is_first(node.pk, labels)
    # While a node waited, a log may have named other tables, or a connection moved to another database.
    if own and own.keys() != labels.keys():
        if not granted:  # Keeping some of its places while it joins other queues could deadlock.
            given_up = release_locks(node)
            return request_locks(node, labels, now)[0], given_up
        given_up = own.keys() - labels.keys()
        Lock.objects.filter(pk__in=[own.pop(key).pk for key in given_up]).delete()
    state, acquired_at = (Lock.State.HELD, now) if granted else (Lock.State.WAITING, None)
    for key, label in labels.items():
        if key not in own:
            insert(
                Lock(node=node, key=key, label=label, state=state, requested_at=now, acquired_at=acquired_at)
            )
        elif granted:
            store(own[key], state=state, acquired_at=acquired_at)
    return granted, given_up


def mark_releasing(node: Node) -> None:
    Lock.objects.filter(node=node, state=Lock.State.HELD).update(state=Lock.State.RELEASING)


def release_locks(node: Node, *, unsettled: bool = False) -> set[str]:
    """Free a node's locks and queue places, and return their keys. `unsettled` keeps them as markers."""
    table = Lock._meta.db_table
    change = f"UPDATE {table} SET state = '{Lock.State.UNSETTLED}'" if unsettled else f"DELETE FROM {table}"
    return {key for (key,) in execute(f"{change} WHERE node_id = %s RETURNING key", node.pk)}


def list_awaited_keys() -> set[str]:
    """Return one key of each waiting node. That is enough for `find_next_in_line` to consider them all."""
    waiting = Lock.objects.filter(state=Lock.State.WAITING).values("node")
    return set(waiting.annotate(one=Min("key")).values_list("one", flat=True))


def find_next_in_line(keys: Iterable[str]) -> list[int]:
    """Return the ids of the waiting nodes that are first in one of these queues, and in all their others."""
    firsts = {pk for key in keys for pk, state in _read_first(key) if state == Lock.State.WAITING}
    return [pk for pk in sorted(firsts) if (awaited := _read_awaited(pk)) and _is_first(pk, awaited)]


def find_unsettled(node: Node) -> list[Node]:
    """Return the earlier nodes on this node's tables whose outcome is still unknown."""
    return _read_unsettled(node.pk)


def _is_first(node_id: int, keys: Iterable[str]) -> bool:
    """Return whether no other node is ahead in any of these queues."""
    return all(first == node_id for key in keys for first, _ in _read_first(key))


def _find_queued() -> QuerySet[Lock]:
    return Lock.objects.exclude(state=Lock.State.UNSETTLED)


@prepared
def _read_first(key: str) -> QuerySet[Lock, tuple[int, str]]:
    # One query for several keys would test every waiter against the others, which is slow in a long queue.
    return _find_queued().filter(key=key).values_list("node", "state")[:1]


@prepared
def _read_own(node_id: int) -> QuerySet[Lock]:
    return _find_queued().filter(node=node_id)


@prepared
def _read_awaited(node_id: int) -> QuerySet[Lock, str]:
    """Return the keys that a node waits for, or none if it has been woken already."""
    return Lock.objects.filter(node=node_id, node__status=Status.WAITING).values_list("key", flat=True)


@prepared
def _read_unsettled(node_id: int) -> QuerySet[Node]:
    keys = Lock.objects.filter(node=node_id).values("key")
    marks = Lock.objects.filter(key__in=keys, state=Lock.State.UNSETTLED).values("node")
    return Node.objects.filter(pk__in=marks)

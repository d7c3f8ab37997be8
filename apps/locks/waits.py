"""Describe which run a waiting lock is queued behind, as far as a member may see."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Min

from apps.locks.models import Lock
from apps.permissions.models import Member
from apps.runs.models import Run


@dataclass(frozen=True)
class Wait:
    table: str  # the waiting node's label for it
    holder: Run | None  # None if the member may not see the run
    since: datetime
    is_releasing: bool


def describe_waits(member: Member, run: Run) -> list[Wait]:
    waiting = Lock.objects.restrict(member).filter(node__run=run, state=Lock.State.WAITING)
    return list(dict.fromkeys(find_holders(member, waiting).values()))


def find_holders(member: Member | None, locks: Iterable[Lock]) -> dict[int, Wait]:
    """Return the head of each waiting lock's queue, by lock id, in two queries. None is the site API."""
    waiting = [lock for lock in locks if lock.state == Lock.State.WAITING]
    queues = Lock.objects.filter(key__in={lock.key for lock in waiting}).exclude(state=Lock.State.UNSETTLED)
    firsts = {
        lock.key: lock
        for lock in Lock.objects.filter(
            pk__in=queues.order_by().values("key").annotate(first=Min("pk")).values("first")
        ).select_related("node")
    }
    visible = (Run.objects.restrict(member, "view") if member else Run.objects).select_related("tenant")
    runs = visible.in_bulk({lock.node.run_id for lock in firsts.values()})
    return {
        lock.pk: Wait(
            lock.label,
            runs.get(first.node.run_id),
            first.acquired_at or first.requested_at,
            first.state == Lock.State.RELEASING,
        )
        for lock in waiting
        if (first := firsts.get(lock.key)) and first.pk != lock.pk
    }


def describe_holder(member: Member, lock: Lock) -> str:
    run = Run.objects.restrict(member, "view").filter(pk=lock.node.run_id).first()
    since = (lock.acquired_at or lock.requested_at).astimezone(member.tenant.zone)
    return f"{run or 'another run'} has held it since {since:%Y-%m-%d %H:%M:%S}"

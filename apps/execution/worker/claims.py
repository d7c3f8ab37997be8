"""A worker's hold on a node. Every write that a worker makes to a node goes through its claim."""

from datetime import datetime, timedelta
from uuid import UUID

from django.conf import settings
from django.db import connection
from django.db.models import QuerySet

from apps.core.db.prepared import execute, prepared
from apps.engine.worker.portal import ClaimLost
from apps.nodes.models import Node, NodeQuerySet
from apps.runs.models import Run
from apps.runs.status import Status

HELD = "id = %s AND claim = %s AND lease_until IS NOT NULL AND lost_at IS NULL"
UNCLAIMED = {"claim": None, "lease_until": None, "worker": "", "activity": ""}


def lease_from(now: datetime) -> datetime:
    return now + timedelta(seconds=settings.TOWPATH_LEASE_SECONDS)


def find_held(node: Node) -> QuerySet[Node]:
    """Return the node's row, if the claim that `node` carries still holds it."""
    return _find_claimed(node.pk, node.claim)


def reload_held(node: Node) -> Node:
    """Read the node and its run again, under the run's lock. They are then this worker's to change."""
    for fresh in _lock_claimed(node.pk, node.claim):
        fresh.run.workflow, fresh.run.tenant = node.run.workflow, node.run.tenant
        # A version never changes, so those that were read are still good.
        if fresh.version_id == node.version_id:
            fresh.version = node.version
        if fresh.run.version_id == node.run.version_id:
            fresh.run.version = node.run.version
        return fresh
    raise ClaimLost(node.pk)


def check_held(node: Node) -> str:
    """Return the node's status, or raise ClaimLost."""
    for status in _read_status(node.pk, node.claim):
        return status
    raise ClaimLost(node.pk)


def renew_lease(node: Node) -> str:
    """Extend the lease and return the node's status. It takes no lock, so nothing else can make it late."""
    seconds = settings.TOWPATH_LEASE_SECONDS
    if connection.vendor == "sqlite":
        until, value = "strftime('%%Y-%%m-%%d %%H:%%M:%%f', 'now', %s)", f"{seconds} seconds"
    else:
        until, value = "clock_timestamp() + %s::interval", f"{seconds} seconds"
    sql = f"UPDATE {Node._meta.db_table} SET lease_until = {until} WHERE {HELD} RETURNING status"
    for (status,) in execute(sql, value, node.pk, node.claim):
        return str(status)
    raise ClaimLost(node.pk)


def mark_begun(node: Node) -> bool:
    """Record that the step may write from now on. Returns False if it has been told to stop."""
    sql = f"UPDATE {Node._meta.db_table} SET has_begun = true, waits_for = '' WHERE {HELD} AND status = %s"
    if execute(f"{sql} RETURNING id", node.pk, node.claim, Status.RUNNING.value):
        node.has_begun, node.waits_for = True, ""
        return True
    check_held(node)
    return False


def mark_run_started(node: Node) -> None:
    """Show that the node's run is running. This is one statement, so it does without the run's lock."""
    execute(
        f"UPDATE {Run._meta.db_table} SET started_at = coalesce(started_at, %s), "
        "status = CASE WHEN status IN ('queued', 'waiting') THEN 'running' ELSE status END "
        "WHERE id = %s AND finished_at IS NULL AND (started_at IS NULL OR status IN ('queued', 'waiting'))",
        node.started_at,
        node.run_id,
    )
    node.run.started_at, node.run.status = node.run.started_at or node.started_at, Status.RUNNING


def needs_start_mark(run: Run) -> bool:
    return not run.started_at or run.status in (Status.QUEUED, Status.WAITING)


def _find_claimed(pk: int, claim: UUID | None) -> NodeQuerySet:
    return Node.objects.filter(pk=pk, claim=claim, lease_until__isnull=False, lost_at=None)


@prepared
def _lock_claimed(pk: int, claim: UUID | None) -> QuerySet[Node]:
    return _find_claimed(pk, claim).select_related("run").lock()


@prepared
def _read_status(pk: int, claim: UUID | None) -> QuerySet[Node, str]:
    return _find_claimed(pk, claim).values_list("status", flat=True)

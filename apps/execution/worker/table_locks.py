"""Let a claimed node begin to write, once it holds the locks of its tables."""

from apps.core.db.locks import lock_run, retry_on_deadlock
from apps.core.db.prepared import fetch, insert_all, store
from apps.engine.errors import Stopped
from apps.engine.job import Table
from apps.engine.worker.portal import ClaimLost
from apps.execution.models import TableLoad
from apps.execution.orchestration.lock_waiters import wake_waiters
from apps.execution.orchestration.run_status import refresh_status
from apps.execution.worker.claims import UNCLAIMED, mark_begun
from apps.locks.services import label_keys, request_locks
from apps.nodes.logs import log
from apps.nodes.models import Kind, Node
from apps.runs.models import DRY_SCOPES, Run, Scope
from apps.runs.status import Status
from apps.workflows.watermarks import record_table_uses


class MustWait(ClaimLost):
    """Another node is ahead at one of the tables, so this one was handed back."""


def take_locks(node: Node, tables: list[Table]) -> None:
    # Only the target can say which table a name means, so this comes after the claim, not with it.
    if node.spec.is_read_only:
        return  # It only reads, so it needs no lock, and whether it has begun changes nothing.
    if not (_join_queues(node, tables) if tables else mark_begun(node)):
        raise MustWait if tables else Stopped


@retry_on_deadlock
def _join_queues(node: Node, tables: list[Table]) -> bool:
    """Returns whether the node holds all its tables. If not, it has been handed back."""
    # Of Towpath's own steps, which have no version, only the one that reloads rejected rows is a load.
    version = node.run.version if node.run.scope == Scope.RELOAD else node.version
    labels = label_keys(tables)
    with lock_run(node.tenant_id, node.run_id, tables=labels) as now:
        if not mark_begun(node):
            raise Stopped
        granted, given_up = request_locks(node, labels, now)
        wake_waiters(given_up if granted else {*given_up, *labels})
        if not granted:
            # `mark_begun` has checked the claim and locked the row. `node` keeps its claim for a retry.
            store(Node(pk=node.pk), status=Status.WAITING, started_at=None, has_begun=False, **UNCLAIMED)
            log(node.run_id, node, f"Waiting for {', '.join(dict.fromkeys(one.label for one in tables))}.")
            refresh_status(fetch(Run, node.run_id))
        elif version and node.run.scope not in DRY_SCOPES:
            is_copy = node.kind in ("copy", Kind.LOG)
            record_table_uses(version, tables, now, is_copy=is_copy)
            loads = [TableLoad(node=node, identity=one.digest) for one in tables if one.name or is_copy]
            insert_all(loads, on_conflict="DO NOTHING")
    return granted

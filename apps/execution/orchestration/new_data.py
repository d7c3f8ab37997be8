"""Record when nodes and runs brought new data, in `new_data_at`. The caller holds the run's lock.

A copy brings new data if it loads or deletes rows, unless they are the same rows as in its last load.
Its parents and its run share its time, however they end. A run or a nested workflow without copies
brings new data by succeeding.
"""

from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet

from apps.core.db.prepared import execute, prepared
from apps.engine.definition.workflow import Definition
from apps.engine.job import Result
from apps.engine.monitor import Counts
from apps.execution.orchestration.retry import find_below
from apps.nodes.models import Kind, Node
from apps.runs.models import REGULAR, Run, Scope
from apps.runs.status import SUCCEEDED, Status
from apps.workflows.validity import get_valid_definition

LOADING_SCOPES = (Scope.WORKFLOW, Scope.SINGLE_NODE, Scope.RELOAD, Scope.REPAIR)
COPIES = Q(kind="copy") | Q(is_replicate=True)


def record_node(node: Node, status: Status, counts: Counts, result: Result, now: datetime) -> dict[str, Any]:
    """Return what to store with a node that is ending. A copy's parents and run are marked here."""
    if status not in SUCCEEDED or node.run.scope not in LOADING_SCOPES:
        return {}
    if node.kind == Kind.WORKFLOW and node.callee:
        return {} if _has_copies(node.inner_definition, find_below(node.run, node)) else {"new_data_at": now}
    if node.kind != "copy" or result.is_repeat or not (counts.loaded or counts.deleted):
        return {}
    mark_parents(node, now)
    return {"new_data_at": now}


def mark_parents(node: Node, now: datetime) -> None:
    for model, ids in ((Node, node.ancestors), (Run, [node.run_id])):
        if markers := ", ".join(["%s"] * len(ids)):
            execute(f"UPDATE {model._meta.db_table} SET new_data_at = %s WHERE id IN ({markers})", now, *ids)


def record_run(run: Run, status: Status, now: datetime) -> dict[str, Any]:
    """Return what to store with a run that is ending."""
    if not run.is_regular or status == Status.NO_WORK or not (definition := get_valid_definition(run)):
        return {}
    if not _has_copies(definition, run.nodes.all()):
        return {"new_data_at": now} if status in SUCCEEDED else {}
    [(own, _, _), *earlier] = _peek_last_two(run.workflow_id, run.pk)
    # A run that failed, or ran only some steps, has left this one to finish the work on its new data.
    left = (at for at, ended, scope in earlier if ended not in SUCCEEDED or scope == Scope.SINGLE_NODE)
    return {"new_data_at": own or next(left, None)}


def _has_copies(definition: Definition, nodes: QuerySet[Node]) -> bool:
    return bool(definition.loads) or (definition.calls_workflows and nodes.filter(COPIES).exists())


@prepared
def _peek_last_two(workflow_id: int, run_id: int) -> QuerySet[Run, Any]:
    loaded_alone = Q(scope=Scope.SINGLE_NODE, new_data_at__isnull=False)
    runs = Run.objects.filter(REGULAR | loaded_alone, workflow=workflow_id, pk__lte=run_id, undone_at=None)
    runs = runs.exclude(status__in=[Status.NO_WORK, Status.SKIPPED]).order_by("-id")
    return runs.values_list("new_data_at", "status", "scope")[:2]

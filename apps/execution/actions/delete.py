from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from apps.core.db.locks import (
    lock_tenant,
    retry_on_deadlock,
)
from apps.core.errors import Refused
from apps.execution.actions.confirmations import fingerprint_run
from apps.execution.models import RunChange, TableLoad
from apps.execution.orchestration.advance import start_followers
from apps.locks.models import Lock
from apps.nodes.models import FileOperation, LogLine, LoopChunk, Node, RejectPart
from apps.nodes.rejects import name_folder
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import Status
from apps.storage.services import discard
from apps.workflows.confirmations import check_confirmation
from apps.workflows.models import Workflow

NO_WORK_KEPT = timedelta(hours=1)


@retry_on_deadlock
def delete_run(*, member: Member, run: Run, confirmation: str = "") -> None:
    """Delete its history: nodes, log and rejected rows. The rows that it loaded stay, as do watermarks."""
    member.require(Action.DELETE, run)
    with lock_tenant(member.tenant_id) as now:
        run = Run.objects.get(pk=run.pk)
        if reason := explain_no_delete(member, run):
            raise Refused(reason)
        check_confirmation(confirmation, fingerprint_run(run))
        audit.record(member, "run.delete", run)
        RunChange.objects.create(run_id=run.pk, is_deletion=True)
        start_followers(run.tenant_id, now)
        erase_runs([run.pk])


def explain_no_delete(member: Member, run: Run) -> str:
    if not member.may(Action.DELETE, run.type_id):
        return f"Your role may not delete runs of {run.type_id} workflows."
    states = [Lock.State.RELEASING, Lock.State.UNSETTLED]
    if releasing := Lock.objects.filter(node__run=run, state__in=states).count():
        locks = "1 of its locks is" if releasing == 1 else f"{releasing} of its locks are"
        return f"{locks} still being released. See the Locks tab."
    if run.is_external and run.is_active:
        return "This job is still active in its own tool. Wait until it ends or goes silent."
    return "This run is still active. Stop it first." if run.is_active else ""


def erase_idle_runs(workflow: Workflow, now: datetime) -> None:
    """Delete the workflow's old starts that found no work. The caller holds the tenant's lock."""
    old = workflow.runs.filter(status=Status.NO_WORK, finished_at__lt=now - NO_WORK_KEPT)
    if ids := list(old.values_list("pk", flat=True)):
        erase_runs(ids)


def erase_runs(ids: Sequence[int]) -> None:
    """Delete ended runs that hold no tables, under the tenant's lock. The dashboards keep their figures."""
    # Alerts may be about to refer to one of them.
    list(Run.objects.filter(pk__in=ids).select_for_update().values_list("pk"))
    parts = RejectPart.objects.filter(run__in=ids).exclude(file="").order_by()
    discard(parts.values_list("file", flat=True))
    discard(name_folder(tenant, run) for tenant, run in parts.values_list("run__tenant", "run").distinct())
    contents: list[Any] = [
        *(model.objects.filter(node__run__in=ids) for model in (LoopChunk, TableLoad)),
        *(model.objects.filter(run__in=ids) for model in (LogLine, FileOperation, RejectPart, Node)),
    ]
    for rows in contents:
        # Django's own delete would load each of a long loop's nodes to look for its children.
        rows._raw_delete(rows.db)
    Run.objects.filter(pk__in=ids).delete()

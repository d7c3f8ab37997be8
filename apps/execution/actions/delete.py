"""Delete: remove runs from the history."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db import connection
from django.db.models import Q, QuerySet

from apps.core.db.locks import lock_tenant
from apps.core.db.prepared import prepared
from apps.execution.actions.registry import RunAction, fingerprint_run
from apps.execution.backfills.history import remember_days
from apps.execution.models import TableLoad, UnsettledClaim
from apps.execution.orchestration.advance import start_followers
from apps.execution.orchestration.same_work import uses_date
from apps.execution.outbox import publish_recount
from apps.execution.triggers.after.arrivals import read_whole_outbox
from apps.locks.models import Lock
from apps.nodes.models import FileOperation, LogLine, LoopChunk, Node, RejectPart
from apps.nodes.rejects import name_folder
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import Status
from apps.storage.services import discard
from apps.verification.models import SchemaChange, Verification
from apps.workflows.models import Workflow

NO_WORK_KEPT = timedelta(hours=1)
QUIET_POLLS_AT_ONCE = 5  # Deleting several runs costs little more than deleting one.


def explain_no_delete(member: Member, run: Run) -> str:
    states = [Lock.State.RELEASING, Lock.State.UNSETTLED]
    if releasing := Lock.objects.filter(node__run=run, state__in=states).count():
        locks = "1 of its locks is" if releasing == 1 else f"{releasing} of its locks are"
        return f"{locks} still being released. See the Locks tab."
    if run.is_external and run.is_active:
        return "This job is still active in its own tool. Wait until it ends or goes silent."
    return "This run is still active. Stop it first." if run.is_active else ""


DELETE = RunAction(
    name="delete",
    label="Delete",
    done="Deleted",
    icon="delete",
    order=40,
    permission=Action.DELETE,
    explain_state=explain_no_delete,
    explanation="Its steps, log and rejected rows are deleted for good. "
    "The rows that it loaded stay, and so do the watermarks.",
    bulk_explanation="Their steps, logs and rejected rows are deleted for good. "
    "Loaded rows and watermarks stay.",
    is_destructive=True,
    fingerprint=fingerprint_run,
)


@DELETE.register
def delete_run(*, member: Member, run: Run, confirmation: str = "") -> None:
    """Delete a run with its nodes, log and rejected rows. Loaded rows and watermarks stay."""
    with lock_tenant(member.tenant_id) as now:
        run = Run.objects.get(pk=run.pk)
        DELETE.check(member, run, confirmation)
        audit.record(member, "run.delete", run)
        publish_recount(run.pk, is_deletion=True)
        start_followers(run.tenant_id, now)
        remember_days([run.pk])
        read_whole_outbox(run.tenant_id, now)  # Its rows stay, so they still count as new data.
        erase_runs([run.pk])


def erase_idle_runs(workflow: Workflow, now: datetime) -> None:
    """Delete the workflow's old No Work runs. The caller holds the tenant's lock."""
    found = _list_idle_runs(workflow.pk, now - NO_WORK_KEPT)
    # The newest quiet poll stays, since it shows that its stream has recovered.
    polls = [pk for pk, is_poll in found if is_poll][1:]
    ids = [pk for pk, is_poll in found if not is_poll]
    if ids and uses_date(workflow.version):
        remember_days(ids)
    ids += polls if len(polls) >= QUIET_POLLS_AT_ONCE else []
    if ids:
        # The scheduler finds a run that has yet to start through the run that it follows.
        followed = Run.objects.filter(follows__in=ids, status=Status.QUEUED).values_list("follows", flat=True)
        erase_runs(list(set(ids) - set(followed)))


@prepared
def _list_idle_runs(workflow_id: int, before: datetime) -> QuerySet[Run, tuple[int, bool]]:
    idle = Run.objects.filter(workflow=workflow_id, status=Status.NO_WORK)
    return idle.filter(Q(is_poll=True) | Q(finished_at__lt=before)).values_list("pk", "is_poll")


def erase_runs(ids: Sequence[int]) -> None:
    """Delete ended runs that hold no table locks. Rollups stay. The caller holds the tenant's lock."""
    # Lock the rows, since an alert may be about to refer to one of these runs.
    list(Run.objects.filter(pk__in=ids).select_for_update().values_list("pk"))
    parts = RejectPart.objects.filter(run__in=ids).exclude(file="").order_by()
    discard(parts.values_list("file", flat=True))
    discard(name_folder(tenant, run) for tenant, run in parts.values_list("run__tenant", "run").distinct())
    for model in (LoopChunk, TableLoad, UnsettledClaim):
        model.objects.filter(node__run__in=ids).delete()
    # QuerySet.delete() would load every node of a long loop to look for its children.
    with connection.cursor() as cursor:
        for table in (
            one._meta.db_table
            for one in (LogLine, FileOperation, RejectPart, Verification, SchemaChange, Node)
        ):
            cursor.executemany(f"DELETE FROM {table} WHERE run_id = %s", [(pk,) for pk in ids])
    Run.objects.filter(pk__in=ids).delete()

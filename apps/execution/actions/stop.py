import logging
from datetime import datetime

from apps.core.db.locks import (
    lock_run,
    retry_on_deadlock,
)
from apps.core.errors import Refused
from apps.execution.orchestration.abort import lock_active_nodes
from apps.execution.orchestration.advance import advance, error_boundary
from apps.execution.orchestration.finish import Outcome, end_node
from apps.nodes.logs import log
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import Status
from apps.workflows.models import RUNS_ELSEWHERE


@retry_on_deadlock
def stop_run(*, member: Member, run: Run) -> Run:
    """Start nothing more, and have the running steps rolled back. The run ends once they are."""
    member.require(Action.STOP, run)
    with lock_run(run.tenant_id, run.pk) as now:
        run = Run.objects.get(pk=run.pk)
        if run.is_external or not run.is_active:
            raise Refused(explain_no_stop(member, run))
        if run.status != Status.STOPPING:
            audit.record(member, "run.stop", run)
            request_stop(run, now, f"{member} stopped the run.")
            run.refresh_from_db()
    return run


def explain_no_stop(member: Member, run: Run) -> str:
    if not member.may(Action.STOP, run.type_id):
        return f"Your role may not stop {run.type_id} workflows."
    if run.is_external:
        return RUNS_ELSEWHERE
    if not run.is_active:
        return f"This run has already ended: {run.get_status_display()}."
    return "This run is already stopping." if run.status == Status.STOPPING else ""


def request_stop(run: Run, now: datetime, reason: str) -> None:
    """Call it under the run's lock."""
    log(run.pk, None, reason, logging.WARNING)
    run.status = Status.STOPPING
    run.save(update_fields=["status"])
    lock_active_nodes(run)
    run.nodes.filter(status=Status.RUNNING).update(status=Status.STOPPING)
    # Last in line first, so that ending one does not wake another of this run.
    for node in run.nodes.filter(status__in=[Status.QUEUED, Status.WAITING]).order_by("-id"):
        end_node(node, Outcome(Status.CANCELLED), now)
    with error_boundary(run.pk, now):
        advance(run, now, [None, *run.nodes.filter(status=Status.STOPPING, lease_until=None)])

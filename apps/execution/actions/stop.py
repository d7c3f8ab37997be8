"""Stop: cancel an active run."""

import logging
from contextlib import suppress
from datetime import datetime

from apps.core.db.locks import BRIEF_SECONDS, Busy, lock_run
from apps.core.db.prepared import store
from apps.execution.actions.registry import RunAction
from apps.execution.orchestration.abort import lock_active_nodes
from apps.execution.orchestration.advance import advance, error_boundary
from apps.execution.orchestration.finish import AGENT_WITHDRAWN, Outcome, end_node
from apps.nodes.logs import log
from apps.nodes.models import Node
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import LABELS, Status
from apps.workflows.models import RUNS_ELSEWHERE, Agent

STOPPED_AT_ONCE = 10


def explain_no_stop(member: Member, run: Run) -> str:
    if run.is_external:
        return RUNS_ELSEWHERE
    if not run.is_active:
        return f"This run has already ended: {LABELS[run.display_status]}."
    return "This run is already stopping." if run.status == Status.STOPPING else ""


STOP = RunAction(
    name="stop",
    label="Stop",
    done="Stopped",
    icon="stop",
    order=20,
    permission=Action.STOP,
    explain_state=explain_no_stop,
    explanation="Running statements are cancelled and rolled back, and nothing more starts. "
    "Steps that have finished stay, and Restart can carry on from there.",
    bulk_explanation="Running statements are cancelled and rolled back. Steps that have finished stay.",
    is_destructive=True,
)


@STOP.register
def stop_run(*, member: Member, run: Run, confirmation: str = "") -> Run:
    """Cancel the run's queued steps and roll back its running ones. The run ends when they have."""
    with lock_run(run.tenant_id, run.pk) as now:
        run = Run.objects.get(pk=run.pk)
        if run.status != Status.STOPPING:  # A second Stop is not an error.
            STOP.check(member, run, confirmation)
            audit.record(member, "run.stop", run)
            request_stop(run, now, f"{member} stopped the run.")
            run.refresh_from_db()
    return run


def request_stop(run: Run, now: datetime, reason: str) -> None:
    """Mark the run and its active nodes as stopping. The caller holds the run's lock."""
    log(run.pk, None, reason, logging.WARNING)
    run.status = Status.STOPPING
    run.save(update_fields=["status"])
    lock_active_nodes(run)
    run.nodes.filter(status=Status.RUNNING).update(status=Status.STOPPING)
    # Newest first, so that cancelling one node does not wake another node of this run.
    for node in run.nodes.filter(status__in=[Status.QUEUED, Status.WAITING]).order_by("-id"):
        end_node(node, Outcome(Status.CANCELLED), now)
    with error_boundary(run.pk, now):
        advance(run, now, [None, *run.nodes.filter(status=Status.STOPPING, lease_until=None)])


def stop_withdrawn_runs(agent: str) -> None:
    """Fail the runs that wait for a remote agent which their tenant has lost, since it gets no more."""
    granted = Agent.tenants.through.objects.filter(agent__name=agent).values("tenant")
    stranded = Node.objects.filter(agent=agent, ready_at__isnull=False).exclude(tenant__in=granted).order_by()
    for tenant_id, run_id in list(stranded.values_list("tenant", "run").distinct()[:STOPPED_AT_ONCE]):
        with suppress(Busy), lock_run(tenant_id, run_id, wait=BRIEF_SECONDS) as now:
            if run := Run.objects.active().exclude(status=Status.STOPPING).filter(pk=run_id).first():
                error = f"The agent {agent} was withdrawn from this tenant. A site admin can grant it again."
                store(run, error_code=AGENT_WITHDRAWN, error=error)
                request_stop(run, now, error)

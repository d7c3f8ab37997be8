from apps.execution.advancing import advance
from apps.execution.transitions import lease_from, transition
from apps.nodes.logs import log
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.workflows.models import Workflow


def start_run(*, member: Member, workflow: Workflow, foreground: bool = False) -> Run:
    """Queue a run of the newest version. With `foreground`, workers leave it to `run_in_foreground`."""
    with transition() as now:
        workflow = Workflow.objects.select_related("version").get(pk=workflow.pk)
        member.require(Action.RUN, workflow)
        run = Run.objects.create(
            tenant=member.tenant,
            workflow=workflow,
            version=workflow.version,
            type_id=workflow.type_id,
            trigger=member.channel,
            starter_id=member.user_id,
            started_by=str(member),
            queued_at=now,
            attended_until=lease_from(now) if foreground else None,
        )
        Workflow.objects.filter(pk=workflow.pk).update(checked_at=now)
        audit.record(member, "run.start", run)
        log(run.pk, None, f"{member} started {workflow} {workflow.version}.")
        advance(run, now)
    return run

"""Open and close incidents. The caller holds the alerts' lock."""

from datetime import datetime
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet

from apps.alerts.models import FINDING_KINDS, UNARCHIVED_KINDS, Finding, Incident
from apps.execution.orchestration.same_work import find_same_work
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY, SUCCEEDED, Status
from apps.workflows.models import Workflow


def find_open(*kinds: str) -> QuerySet[Incident]:
    return Incident.objects.filter(closed_at=None, kind__in=kinds)


def open_incident(workflow: Workflow, kind: str, reason: str, now: datetime, run: Run | None = None) -> None:
    """Open an incident, or update the open one's cause. That is sent again only if runs succeeded since."""
    if workflow.archived_at and kind in UNARCHIVED_KINDS:
        return
    cause, existing = _describe_cause(workflow, run, reason), find_open(kind).filter(workflow=workflow)
    if not existing.update(**cause):
        Incident.objects.create(
            tenant_id=workflow.tenant_id, workflow=workflow, kind=kind, opened_at=now, **cause
        )
    # One message stands for all of a back-fill's days.
    elif not (run and run.backfill_id and existing.filter(findings__run__backfill=run.backfill_id).exists()):
        existing.filter(is_overtaken=True).update(
            is_overtaken=False, is_announced=False, has_news=True, opened_at=now
        )
    if run and kind in FINDING_KINDS:
        incident = existing.get()
        find_redone(incident, run).delete()
        Finding.objects.create(incident=incident, run=run, reason=reason)


def find_redone(incident: Incident, run: Run) -> QuerySet[Finding]:
    """Return the incident's findings whose work this run has redone."""
    if run.is_whole:
        return incident.findings.filter(Exists(find_same_work(run).filter(pk=OuterRef("run"))))
    # Load again covers one step, and can reject rows itself, so a finding may take several reloads.
    while run.reloads and (earlier := Run.objects.filter(nodes=run.reloads).first()):
        run = earlier
    return incident.findings.filter(run=run, run__failed__lte=_count_reloaded(run))


def _count_reloaded(run: Run) -> int:
    """Return how many of a run's rejected rows have been loaded since."""
    reloads = run.workflow.runs.filter(
        reloads__in=run.nodes.values("pk"), status__in=SUCCEEDED, undone_at=None
    )
    # A replicated table has no system step: it is compared, and so receives all its rows.
    counts = ((one.received - one.failed if one.system_steps else one.loaded, one) for one in reloads)
    return sum(count + _count_reloaded(one) for count, one in counts)


def keep_open(incident: Incident, run: Run, reason: str) -> None:
    """Record why the incident stays open although a later run succeeded."""
    reason += f" It was for {run.for_date}, and no later run has done the same work."
    cause = _describe_cause(run.workflow, run, reason)
    Incident.objects.filter(pk=incident.pk).update(is_overtaken=True, **cause)


def close(incidents: QuerySet[Incident], recovery: str, now: datetime, by: Run | None = None) -> None:
    # The message links to the run, and these are soon deleted.
    is_kept = by and by.status != Status.NO_WORK and not by.is_routine
    incidents.update(
        closed_at=now, recovery=recovery, has_news=True, recovered_by=by.pk if by and is_kept else None
    )


def _describe_cause(workflow: Workflow, run: Run | None, reason: str) -> dict[str, Any]:
    return {
        "type_id": (run or workflow).type_id,
        "starter_id": run.starter_id if run else None,
        "run": run,
        "reason": reason,
        "error_code": run.error_code if run and run.status in ENDED_BADLY else "",
    }

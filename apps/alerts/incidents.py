"""Opening and closing incidents. Callers are inside a transition."""

from datetime import datetime

from django.db.models import QuerySet

from apps.alerts.models import Incident
from apps.runs.models import Run
from apps.workflows.models import Workflow


def find_open(*kinds: str) -> QuerySet[Incident]:
    return Incident.objects.filter(closed_at=None, kind__in=kinds)


def open_incident(workflow: Workflow, kind: str, reason: str, now: datetime, run: Run | None = None) -> None:
    """One that is open already takes on the new cause, which is the one to mend, and is not sent again."""
    cause = {
        "type_id": (run or workflow).type_id,
        "starter_id": run.starter_id if run else None,
        "run": run,
        "reason": reason,
    }
    if not workflow.archived_at and not find_open(kind).filter(workflow=workflow).update(**cause):
        Incident.objects.create(
            tenant_id=workflow.tenant_id, workflow=workflow, kind=kind, opened_at=now, **cause
        )


def close(incidents: QuerySet[Incident], recovery: str, now: datetime) -> None:
    incidents.update(closed_at=now, recovery=recovery, has_news=True)

"""Opening and closing incidents. Callers are inside a transition."""

from datetime import datetime

from django.db.models import QuerySet

from apps.alerts.models import Incident
from apps.runs.models import Run
from apps.workflows.models import Workflow


def find_open(*kinds: str) -> QuerySet[Incident]:
    return Incident.objects.filter(closed_at=None, kind__in=kinds)


def open_incident(workflow: Workflow, kind: str, reason: str, now: datetime, run: Run | None = None) -> None:
    if not workflow.archived_at and not find_open(kind).filter(workflow=workflow).exists():
        Incident.objects.create(
            tenant_id=workflow.tenant_id,
            workflow=workflow,
            type_id=(run or workflow).type_id,
            starter_id=run.starter_id if run else None,
            run=run,
            kind=kind,
            reason=reason,
            opened_at=now,
        )


def close(incidents: QuerySet[Incident], recovery: str, now: datetime) -> None:
    incidents.update(closed_at=now, recovery=recovery, has_news=True)

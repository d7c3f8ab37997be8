"""Decide whether a stream's poll is routine, and so need not be listed or kept."""

from django.db.models import QuerySet

from apps.core.db.prepared import prepared
from apps.runs.models import Run
from apps.runs.status import SUCCEEDED, Status
from apps.verification.models import SchemaChange


def is_routine(run: Run, status: str) -> bool:
    """Whether a stream's poll, which ends with this status, has nothing to say that the last run did not."""
    if status == Status.NO_WORK:
        return True
    if status == Status.CANCELLED or (run.restarts and status == Status.SUCCESS):
        return False
    if _peek_schema_change(run.pk):
        return False
    # A load that failed rejects the same rows each time. One that committed reports them only once.
    if run.failed and run.nodes.filter(status__in=SUCCEEDED, failed__gt=0, children=None).exists():
        return False
    return _describe_last_end(run.workflow_id, run.pk) == [
        (status, run.warning, run.error_step, run.error_code)
    ]


@prepared
def _peek_schema_change(run_id: int) -> QuerySet[SchemaChange, int]:
    return SchemaChange.objects.filter(run=run_id).order_by().values_list("pk", flat=True)[:1]


@prepared
def _describe_last_end(workflow_id: int, before: int) -> QuerySet[Run, tuple[str, str, str, str]]:
    runs = Run.objects.filter(workflow=workflow_id, pk__lt=before).regular().exclude(status=Status.NO_WORK)
    return runs.order_by("-id").values_list("status", "warning", "error_step", "error_code")[:1]

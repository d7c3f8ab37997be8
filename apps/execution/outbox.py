"""The outbox through which other apps learn that a run has ended or changed.

Publish in the transaction that changes the run. Each consumer gets an entry of its own, and deletes it in the
transaction that acts on it. Entries can commit out of order, so a consumer must keep no high-water mark.
"""

from django.db.models import QuerySet

from apps.core.db.prepared import execute
from apps.execution.models import Consumer, RunChange
from apps.runs.models import Run
from apps.runs.status import Status
from apps.workflows.models import Input


def publish_end(run_id: int, status: str) -> None:
    """Tell the consumers that a run has ended.

    The dashboards do not count a start that ran nothing, and `after` hears only of tenants that use it.
    """
    is_idle = status in (Status.SKIPPED, Status.NO_WORK)
    skipped = (Consumer.AFTER, Consumer.ROLLUPS) if is_idle else (Consumer.AFTER,)
    rows = [(one, run_id) for one in Consumer.values if one not in skipped]
    sql = (
        f"INSERT INTO {RunChange._meta.db_table} (consumer, run_id, is_deletion) "
        f"SELECT '{Consumer.AFTER.value}', id, false FROM {Run._meta.db_table} AS run WHERE id = %s "
        f"AND EXISTS (SELECT 1 FROM {Input._meta.db_table} WHERE tenant_id = run.tenant_id) "
        f"UNION ALL VALUES {', '.join(['(%s, CAST(%s AS bigint), false)'] * len(rows))}"
    )
    execute(sql, run_id, *(value for row in rows for value in row))


def publish_recount(run_id: int, *, is_deletion: bool = False) -> None:
    """Tell the dashboards that an ended run's figures are out of date, as after a restart or a deletion."""
    RunChange.objects.create(consumer=Consumer.ROLLUPS, run_id=run_id, is_deletion=is_deletion)


def find_pending(consumer: Consumer) -> QuerySet[RunChange]:
    """Return the entries that a consumer has yet to process, oldest first."""
    return RunChange.objects.filter(consumer=consumer).order_by("pk")

"""The outbox through which other apps learn that a run has ended or changed.

Publish in the transaction that changes the run. Each consumer gets an entry of its own, and deletes it in the
transaction that acts on it. Entries can commit out of order, so a consumer must keep no high-water mark.
"""

from django.db.models import QuerySet

from apps.core.db.prepared import execute
from apps.execution.models import Consumer, RunChange
from apps.runs.status import Status


def publish_end(run_id: int, status: str) -> None:
    """Tell every consumer that a run has ended. The dashboards do not count a start that ran nothing."""
    is_idle = status in (Status.SKIPPED, Status.NO_WORK)
    rows = [(one, run_id) for one in Consumer.values if not (is_idle and one == Consumer.ROLLUPS)]
    values = ", ".join(["(%s, %s, false)"] * len(rows))
    sql = f"INSERT INTO {RunChange._meta.db_table} (consumer, run_id, is_deletion) VALUES {values}"
    execute(sql, *(value for row in rows for value in row))


def publish_recount(run_id: int, *, is_deletion: bool = False) -> None:
    """Tell the dashboards that an ended run's figures are out of date, as after a restart or a deletion."""
    RunChange.objects.create(consumer=Consumer.ROLLUPS, run_id=run_id, is_deletion=is_deletion)


def find_pending(consumer: Consumer) -> QuerySet[RunChange]:
    """Return the entries that a consumer has yet to process, oldest first."""
    return RunChange.objects.filter(consumer=consumer).order_by("pk")

from celery import shared_task

from apps.ops.retention import work_on_retention
from apps.ops.tenants.deletion import work_on_deletions


@shared_task
def apply_retention(agent: str) -> None:
    work_on_retention()


@shared_task
def delete_tenants(agent: str) -> None:
    work_on_deletions()

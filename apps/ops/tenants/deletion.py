"""Delete a tenant with all that the portal stores about it.

`delete_tenant` marks the tenant, which shuts everyone out. `advance_deletion` then works in short
transactions, and keeps no state but the rows that are left. So any process can carry on after a crash.
Only site admins and the command line call these services.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

from django.db.models import Exists, OuterRef, Q

from apps.cdc import services as slots
from apps.connections.endpoints import locate_site_database
from apps.core import broker
from apps.core.db.locks import lock_tenant, retry_on_deadlock
from apps.core.db.outages import contained
from apps.core.errors import Invalid
from apps.core.time_budget import time_budget
from apps.execution.worker import queue
from apps.execution.worker.recovery import fence_unsettled_claims
from apps.ops.tenants.rows import erase_rows, erase_tenant
from apps.ops.tenants.summary import describe_deletion
from apps.ops.tenants.suspension import find_runs_to_stop, stop_runs
from apps.permissions import audit
from apps.permissions.actors import Actor
from apps.permissions.append_only import TENANT_DELETION
from apps.runs.models import Run, Trigger
from apps.storage.services import delete_folder, is_holding_files
from apps.tenants.models import Tenant
from apps.workflows.models import DEFAULT_AGENT

REQUEST_SECONDS = 2.0
WORKER_SECONDS = 5.0
SCHEDULER_SECONDS = 0.2
# SQLite's waiting writers poll, and would never find a gap between two batches.
WORK_SECONDS, PAUSE_SECONDS = 0.2, 0.05
# How long the guard has for its first try. After that the deletion goes on, and so does the guard.
SLOT_WAIT = timedelta(minutes=2)
FOLDERS = ("payloads", "rejects", "uploads")  # of the file storage, each with a folder for every tenant


def delete_tenant(*, tenant: Tenant, slug: str, by: Actor = None, seconds: float = REQUEST_SECONDS) -> bool:
    """Begin to delete a tenant, whose `slug` confirms it. Return whether it has gone already.

    Whatever is left after `seconds` is done by a worker. A repeat is not an error.
    """
    if slug != tenant.slug:
        raise Invalid(f"Nothing was deleted. To confirm, give the tenant's slug: {tenant.slug}.")
    _mark_deleting(tenant, by)
    return advance_deletion(tenant.pk, seconds=seconds, may_connect=False)


@retry_on_deadlock
def _mark_deleting(tenant: Tenant, by: Actor) -> None:
    counts = describe_deletion(tenant=tenant).counts
    with lock_tenant(tenant.pk) as now:
        row = Tenant.objects.filter(pk=tenant.pk, deleting_since=None)
        row.filter(suspended_at=None).update(suspended_at=now)
        if row.update(deleting_since=now):
            # With this entry, the database lets the tenant's own entries be deleted.
            audit.record_on_site(by, TENANT_DELETION, tenant.slug, id=tenant.pk, **counts)


@retry_on_deadlock
def advance_deletion(tenant_id: int, *, seconds: float, may_connect: bool = True) -> bool:
    """Delete more of a tenant, within a time budget, and return whether it has gone.

    If the deletion must wait, the tenant's `deletion_note` says for what. The web server may not connect to
    tenants' systems.
    """
    row = Tenant.objects.filter(pk=tenant_id, deleting_since__isnull=False)
    if (tenant := row.first()) is None:
        return not Tenant.objects.filter(pk=tenant_id).exists()
    stop_runs(tenant_id, seconds=seconds / 2)
    note, worked_since = "", time.monotonic()
    for _, note in zip(time_budget(seconds), _delete(tenant, may_connect), strict=False):
        if note:
            break
        if time.monotonic() - worked_since > WORK_SECONDS:
            time.sleep(PAUSE_SECONDS)
            worked_since = time.monotonic()
    if note != tenant.deletion_note:
        row.update(deletion_note=note)
    return not row.exists()


def _delete(tenant: Tenant, may_connect: bool) -> Iterator[str]:
    """Yield "" after each batch, or the reason why the deletion must wait."""
    if Run.objects.active().filter(tenant=tenant).exclude(trigger=Trigger.EXTERNAL).exists():
        yield "Waiting for its runs to stop."
        return
    if not fence_unsettled_claims(tenant, may_connect=may_connect):
        yield "Waiting for a worker to fence the steps whose outcome is unknown."
        return
    if not slots.release_for_deletion(tenant.pk, patience=SLOT_WAIT):
        yield "Waiting for its replication slots to be dropped."
        return
    for _ in erase_rows(tenant):
        yield ""
    if is_holding_files():
        yield "Waiting for a backup to end."
        return
    try:
        for folder in FOLDERS:
            delete_folder(f"{folder}/{tenant.pk}/")
        _delete_site_database(tenant.pk)
    except OSError as error:
        yield f"Its files cannot be deleted yet: {error.strerror or error}."
        return
    erase_tenant(tenant)


def _delete_site_database(tenant_id: int) -> None:
    """Delete only what the site made. A connection may lead to this folder and keep other files there."""
    path = locate_site_database(tenant_id)
    for suffix in ("", "-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
    with suppress(OSError):
        path.parent.rmdir()


def watch_suspended_tenants() -> None:
    """Stop the runs that a suspension has left, and wake a worker for deletions. Idle, this is one query."""
    has_runs = Exists(find_runs_to_stop().filter(tenant=OuterRef("pk")))
    tenants = Tenant.objects.filter(Q(deleting_since__isnull=False) | has_runs, suspended_at__isnull=False)
    found = dict(tenants.order_by().values_list("pk", "deleting_since"))
    for pk in found:
        with contained(f"stop the runs of tenant {pk}"):
            stop_runs(pk, seconds=SCHEDULER_SECONDS / len(found))
    if any(found.values()) and broker.count_messages(queue.EXPORT_QUEUE) == 0:
        broker.send("apps.ops.tasks.delete_tenants", queue.EXPORT_QUEUE, DEFAULT_AGENT, 1)


def work_on_deletions() -> None:
    """Advance the deletions within a time budget. They go in random order, so that each gets its turn."""
    ids = list(Tenant.objects.exclude(deleting_since=None).order_by("?").values_list("pk", flat=True))
    for pk, _ in zip(ids, time_budget(WORKER_SECONDS), strict=False):
        with contained(f"delete tenant {pk}"):
            advance_deletion(pk, seconds=WORKER_SECONDS)

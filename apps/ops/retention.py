"""Remove old runs, logs and rejected rows. The dashboards' rollups and the watermarks are kept."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Exists, F, Max, OuterRef, Q, QuerySet, Subquery, Value
from django.db.models.functions import Coalesce

from apps.alerts.models import Finding, Incident, Kind
from apps.connections.token_store import delete_unused_tokens
from apps.core import broker
from apps.core.db.locks import database_now, lock_tenant
from apps.core.errors import Invalid
from apps.core.time_budget import time_budget
from apps.engine.definition.undo import MAX_RUNS
from apps.execution.actions.delete import erase_runs
from apps.execution.backfills.history import remember_days
from apps.execution.models import RunChange, TableLoad
from apps.execution.worker import queue
from apps.locks.models import Lock
from apps.monitoring.rollups import merge_shares
from apps.nodes.models import CHANGED_ROWS, LogLine, Node, RejectPart
from apps.permissions import audit
from apps.permissions.models import Member
from apps.runs.backfills import Backfill
from apps.runs.models import Run, Scope
from apps.runs.status import ACTIVE, SUCCEEDED
from apps.storage.services import delete_orphans, discard
from apps.tenants.models import RETENTION_INTERVAL, Tenant
from apps.verification.models import Verification
from apps.workflows.models import DEFAULT_AGENT, Workflow

PERIODS = ("keep_runs_days", "keep_logs_days", "keep_rejects_days")
MAX_KEPT_DAYS = 36_500
ROUTINE_KEPT = timedelta(hours=1)
BATCH_RUNS = 50
BATCH_LOG_LINES = 10_000  # stands for a run's size, so that long loops go one at a time
SCAN_RUNS = 5000
BUDGET_SECONDS = 5.0
# SQLite's waiting writers poll, and would never find a gap between two batches.
PAUSE_SECONDS = 0.05


@transaction.atomic
def set_retention(*, member: Member, **periods: int | None) -> Tenant:
    """Set the tenant's retention periods. None keeps for ever, and an omitted period is unchanged."""
    member.require_admin()
    tenant = Tenant.objects.select_for_update(no_key=True).get(pk=member.tenant_id)
    before = {name: getattr(tenant, name) for name in PERIODS}
    after = {name: periods.get(name, days) for name, days in before.items()}
    if not all(days is None or 1 <= days <= MAX_KEPT_DAYS for days in after.values()):
        raise Invalid(f"Give a number of days from 1 to {MAX_KEPT_DAYS:,}, or none to keep for ever.")
    if after != before:
        # The wait leaves time to correct a mistyped number.
        Tenant.objects.filter(pk=tenant.pk).update(
            **after, retention_due_at=database_now() + RETENTION_INTERVAL
        )
        audit.record(member, "retention.change", tenant, before=before, after=after)
        tenant.refresh_from_db()
    return tenant


def wake_for_retention() -> None:
    """Wake a worker if retention is due. The scheduler may have no access to the file storage."""
    if _find_due().exists() and broker.count_messages(queue.EXPORT_QUEUE) == 0:
        broker.send("apps.ops.tasks.apply_retention", queue.EXPORT_QUEUE, DEFAULT_AGENT, 1)


def work_on_retention() -> None:
    """Purge the due tenants within a time budget. One with more to remove goes to the back of the queue."""
    budget = time_budget(BUDGET_SECONDS)
    delete_orphans(seconds=BUDGET_SECONDS / 2)
    while tenant := _find_due().first():
        row = Tenant.objects.filter(pk=tenant.pk)
        taken_until = database_now() + RETENTION_INTERVAL
        if not row.filter(retention_due_at=tenant.retention_due_at).update(retention_due_at=taken_until):
            continue
        claimed = row.filter(retention_due_at=taken_until)  # Changing a period ends the claim.
        batches = _purge(tenant)
        for _ in budget:
            if not next(batches, False) or not claimed.exists():
                break
            time.sleep(PAUSE_SECONDS)
        else:
            claimed.update(retention_due_at=database_now())
            return


def _find_due() -> QuerySet[Tenant]:
    return Tenant.objects.filter(retention_due_at__lte=database_now()).order_by("retention_due_at")


def _purge(tenant: Tenant) -> Iterator[bool]:
    """Remove what the tenant's periods no longer keep, and yield after each batch."""
    if tenant.suspended_at:
        return
    delete_unused_tokens(tenant.pk)
    yield from _thin_streams(tenant)
    if days := tenant.keep_runs_days:
        alerting = Incident.objects.filter(kind=Kind.DIFFERENCES, closed_at=None).values("workflow")
        runs = _find_removable(tenant, days).exclude(
            pk__in=Verification.objects.outstanding().filter(workflow__in=alerting).values("run")
        )
        yield from _in_batches(tenant, runs, _remove_runs)
        _remove_backfills(tenant, days)
    if days := tenant.keep_rejects_days:
        kept = RejectPart.objects.exclude(file="").values("run")
        yield from _in_batches(tenant, _find_old(tenant, days).filter(pk__in=kept), _remove_rejects)
        sampled = Verification.objects.exclude(samples="").values("run")
        yield from _in_batches(tenant, _find_old(tenant, days).filter(pk__in=sampled), _remove_samples)
    if days := tenant.keep_logs_days:
        # A restart writes new lines.
        has_log = Q(log_removed_at=None) | Q(log_removed_at__lt=F("finished_at"))
        yield from _in_batches(tenant, _find_old(tenant, days).filter(has_log), _remove_logs)


def _thin_streams(tenant: Tenant) -> Iterator[bool]:
    """Remove streams' routine runs, except those that a page, an alert or Undo still needs."""
    routine = Run.objects.filter(tenant=tenant, is_routine=True)
    if not (workflows := list(routine.order_by().values_list("workflow", flat=True).distinct())):
        return
    old = _find_removable(tenant, ROUTINE_KEPT / timedelta(days=1)).filter(
        ~Exists(Incident.objects.filter(run=OuterRef("pk"))), is_routine=True, note="", undone_in=[]
    )
    for workflow in workflows:
        undoable = routine.filter(CHANGED_ROWS, workflow=workflow, version__undo__gt=0)[:MAX_RUNS]
        loads = TableLoad.objects.filter(node__run__workflow=workflow, node__status__in=SUCCEEDED)
        last_loads = loads.values("identity").annotate(last=Max("node__run")).values_list("last", flat=True)
        kept = {*undoable.values_list("pk", flat=True), *last_loads}
        runs = old.filter(workflow=workflow).exclude(pk__in=kept)
        yield from _in_batches(tenant, runs, lambda ids, now: erase_runs(ids))
        merge_shares(workflow)


def _find_removable(tenant: Tenant, days: float) -> QuerySet[Run]:
    runs = _find_old(tenant, days).exclude(pk__in=_list_latest(tenant))
    runs = runs.filter(Q(is_unresolved=False) | Exists(_find_same_failures()))
    # Without its finding, an open alert would report a recovery although nobody redid the work.
    return runs.exclude(pk__in=Finding.objects.filter(incident__closed_at=None).values("run"))


def _find_same_failures() -> QuerySet[Run]:
    """Return a subquery of the later unresolved runs that keep an alert open for the outer run's work."""
    same = {name: OuterRef(name) for name in ("workflow", "status", "parameters", "for_date", "error_step")}
    later = Run.objects.filter(is_unresolved=True, pk__gt=OuterRef("pk"), backfill=None, **same)
    return later.alias(key=Coalesce("work_key", Value(""))).filter(
        key=Coalesce(OuterRef("work_key"), Value(""))
    )


def _find_old(tenant: Tenant, days: float) -> QuerySet[Run]:
    reloading = Node.objects.filter(pk__in=Run.objects.active().filter(scope=Scope.RELOAD).values("reloads"))
    return (
        Run.objects.filter(tenant=tenant, finished_at__lt=database_now() - timedelta(days=days))
        .exclude(status__in=ACTIVE)
        .exclude(pk__in=Lock.objects.values("node__run"))
        .exclude(pk__in=RunChange.objects.values("run_id"))
        .exclude(pk__in=reloading.values("run"))
    )


def _list_latest(tenant: Tenant) -> list[int]:
    """Return the ids of each workflow's last run and last full verification, and those in Data Transforms."""
    own = Run.objects.history().of_outer_workflow()
    shown = (
        own,
        own.regular(),
        own.unresolved(),
        own.regular().filter(status__in=SUCCEEDED),
        own.filter(
            scope=Scope.VERIFY, only_steps__isnull=True, only_tables__isnull=True, status__in=SUCCEEDED
        ),
    )
    workflows = Workflow.objects.filter(Exists(own), tenant=tenant)
    return [
        pk
        for row in workflows.values_list(*(Subquery(runs.values("pk")[:1]) for runs in shown))
        for pk in row
        if pk
    ]


def _in_batches(
    tenant: Tenant, runs: QuerySet[Run], remove: Callable[[Sequence[int], datetime], None]
) -> Iterator[bool]:
    """Search without the lock, then check each batch again under it: a run may have been restarted."""
    while found := list(runs.order_by().values_list("pk", "log_lines")[:SCAN_RUNS]):
        while found:
            batch: list[int] = []
            lines = 0
            while found and len(batch) < BATCH_RUNS and lines < BATCH_LOG_LINES:
                pk, count = found.pop()
                batch.append(pk)
                lines += count
            with lock_tenant(tenant.pk) as now:
                remove(list(runs.filter(pk__in=batch).values_list("pk", flat=True)), now)
            yield True


def _remove_runs(ids: Sequence[int], now: datetime) -> None:
    remember_days(ids)
    erase_runs(ids)


def _remove_backfills(tenant: Tenant, days: int) -> None:
    """Remove the old back-fills whose runs have all gone, unless they keep an alert open."""
    old = Backfill.objects.filter(tenant=tenant, finished_at__lt=database_now() - timedelta(days=days))
    if (
        old := old.filter(~Exists(Run.objects.filter(backfill=OuterRef("pk"))), is_unresolved=False)
    ).exists():
        with lock_tenant(tenant.pk):
            old.delete()


def _remove_rejects(ids: Sequence[int], now: datetime) -> None:
    """Delete the files of rejected rows. Their causes and counts hold no values, and are kept."""
    parts = RejectPart.objects.filter(run__in=ids).exclude(file="")
    discard(parts.values_list("file", flat=True))
    parts.update(file="")
    Run.objects.filter(pk__in=ids).update(rejects_removed_at=now)


def _remove_samples(ids: Sequence[int], now: datetime) -> None:
    """Delete the keys and values that verify runs kept. Their counts and column names stay."""
    Verification.objects.filter(run__in=ids).update(samples="")


def _remove_logs(ids: Sequence[int], now: datetime) -> None:
    LogLine.objects.filter(run__in=ids).delete()
    Run.objects.filter(pk__in=ids).update(log_removed_at=now)

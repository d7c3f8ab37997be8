"""Suspend and resume a tenant.

`launch` and Restart refuse a suspended tenant, and no worker claims its nodes. Its schedules keep the first
slot that they miss, from which Resume works out the rest.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import QuerySet

from apps.core.db.locks import BRIEF_SECONDS, Busy, lock_tenant, retry_on_deadlock
from apps.core.db.prepared import store
from apps.core.errors import Refused
from apps.core.time_budget import time_budget
from apps.execution.actions.stop import request_stop
from apps.execution.backfills.advance import halt
from apps.execution.triggers.schedule import MissedSlots, skip_missed_slots
from apps.permissions import audit
from apps.permissions.actors import Actor
from apps.permissions.members import act_as
from apps.permissions.models import Member
from apps.runs.backfills import Backfill
from apps.runs.models import Run, Trigger
from apps.runs.status import Status
from apps.tenants.models import Tenant

STOP_SECONDS = 5.0  # The scheduler stops the runs that are left after this.
STOPPED_AT_ONCE = 10
STOPPED = "The run was stopped because its tenant was suspended."
SKIPPED = "The tenant was suspended. To load this day, back-fill it, or use Run with options."
# Time to restart a stopped run or export the history, before retention catches up.
RETENTION_GRACE = timedelta(hours=24)
MAX_NAMED = 20


@dataclass(frozen=True)
class Resumption:
    """What a tenant missed while it was suspended."""

    missed: list[MissedSlots]
    stopped_runs: list[int]  # oldest first
    runs_with_bodies: list[int]  # those of them that hold the body of a listener's call
    stopped_backfills: list[int]

    @property
    def notes(self) -> list[str]:
        notes = [one.describe() for one in self.missed]
        if self.stopped_runs:
            notes.append(f"These runs were stopped, and can be restarted: {_join(self.stopped_runs)}.")
        if self.runs_with_bodies:
            notes.append(
                f"These runs hold rows that a listener accepted: {_join(self.runs_with_bodies)}. "
                "Restart them one at a time, oldest first, or the rows are not loaded."
            )
        if self.stopped_backfills:
            notes.append(
                f"These back-fills were stopped, and can be resumed: {_join(self.stopped_backfills)}."
            )
        return notes or ["No slot was missed, and no run was stopped."]


def suspend_tenant(*, tenant: Tenant, by: Actor = None) -> int:
    """Suspend a tenant and stop its active runs. Return how many. A repeat changes nothing."""
    count = _mark_suspended(tenant, by)
    stop_runs(tenant.pk, seconds=STOP_SECONDS)
    return count


@retry_on_deadlock
def _mark_suspended(tenant: Tenant, by: Actor) -> int:
    with lock_tenant(tenant.pk) as now:
        member = _reload_as(by, tenant)
        if tenant.suspended_at:
            return 0
        # A new due time also ends a round of retention that is under way.
        store(tenant, suspended_at=now, retention_due_at=now)
        for backfill in Backfill.objects.filter(tenant=tenant, finished_at=None):
            halt(backfill, now, "Its tenant was suspended.")
        count = find_runs_to_stop().filter(tenant=tenant.pk).count()
        audit.record(member, "tenant.suspend", tenant.slug, stopped_runs=count)
    return count


@retry_on_deadlock
def resume_tenant(*, tenant: Tenant, by: Actor = None) -> Resumption:
    """Let a tenant work again. Each schedule goes on from its next slot, and nothing is rerun."""
    with lock_tenant(tenant.pk) as now:
        member = _reload_as(by, tenant)
        if (since := tenant.suspended_at) is None:
            return Resumption([], [], [], [])
        store(tenant, suspended_at=None, resumed_at=now, retention_due_at=now + RETENTION_GRACE)
        stopped = list(_find_stopped(tenant.pk, since).values_list("pk", "payload"))
        backfills = Backfill.objects.filter(tenant=tenant, stopped_at__gte=since)
        result = Resumption(
            skip_missed_slots(tenant.pk, now, SKIPPED),
            [pk for pk, _ in stopped],
            [pk for pk, payload in stopped if payload],
            list(backfills.order_by("pk").values_list("pk", flat=True)),
        )
        audit.record(member, "tenant.resume", tenant.slug, missed=" ".join(result.notes))
    return result


def find_runs_to_stop() -> QuerySet[Run]:
    """Return the runs of suspended tenants that are yet to be stopped. Another tool's jobs cannot be."""
    runs = Run.objects.active().filter(tenant__suspended_at__isnull=False)
    return runs.exclude(status=Status.STOPPING).exclude(trigger=Trigger.EXTERNAL)


def stop_runs(tenant_id: int, *, seconds: float) -> None:
    """Stop a suspended tenant's runs, within a time budget."""
    # Newest first, so that ending a run starts none that was waiting for it.
    runs = find_runs_to_stop().filter(tenant=tenant_id).order_by("-pk")
    with suppress(Busy):
        for _ in time_budget(seconds):
            with lock_tenant(tenant_id, wait=max(seconds / 2, BRIEF_SECONDS)) as now:
                for _ in range(STOPPED_AT_ONCE):
                    if (run := runs.first()) is None:
                        return
                    request_stop(run, now, STOPPED)


def _reload_as(by: Actor, tenant: Tenant) -> Member:
    """Read the tenant again, and return the actor as its member. This refuses one that is being deleted."""
    try:
        tenant.refresh_from_db()
    except Tenant.DoesNotExist:
        raise Refused(f"The tenant {tenant.slug} has been deleted.") from None
    return act_as(by, tenant)


def _find_stopped(tenant_id: int, since: datetime) -> QuerySet[Run]:
    runs = Run.objects.filter(tenant=tenant_id, status__in=(Status.CANCELLED, Status.STOPPING))
    return runs.exclude(finished_at__lt=since).exclude(is_poll=True).order_by("pk")


def _join(ids: list[int]) -> str:
    more = f" and {len(ids) - MAX_NAMED:,} more" if ids[MAX_NAMED:] else ""
    return ", ".join(map(str, ids[:MAX_NAMED])) + more

"""Make an older copy of the portal's database safe to start on.

The site went on after the copy was made, and the targets hold what it did. So nothing that the copy shows
as still to do may be done unasked, and no id that was given out meanwhile may be given out again.
"""

import math
from datetime import datetime

from django.apps import apps
from django.contrib.sessions.models import Session
from django.db import transaction

from apps.core.db.locks import (
    lock_site,
)
from apps.core.db.outages import contained
from apps.core.errors import Refused
from apps.execution.actions.restart.restored import RESTORED, add_unplanned_steps, can_run_twice
from apps.execution.actions.start import record_skipped_slot
from apps.execution.backfills.advance import advance_backfills, halt
from apps.execution.models import DoubtedRun, ProcessHeartbeat, RpcRequest, SiteState
from apps.execution.orchestration.abort import abort_run
from apps.execution.orchestration.retry import UNFINISHED
from apps.execution.restores import witnesses
from apps.execution.restores.ids import read_last_id, set_last_id
from apps.execution.restores.location import read_location
from apps.execution.triggers.after.start import skip_due_starts
from apps.permissions import audit
from apps.runs.backfills import Backfill
from apps.runs.models import Run, Trigger
from apps.workflows.models import Schedule
from apps.workflows.schedules import plan_next_slot

# Their ids are kept elsewhere too: in undo journals, stamped rows, folders' names, links and other systems.
EXTERNALLY_REFERENCED = (
    *("runs.Run", "nodes.Node", "tenants.Tenant"),
    *("alerts.Incident", "alerts.Delivery", "permissions.AuditEvent"),
)
# More than a site uses, on average. A gap based on time lets one backup be restored repeatedly.
IDS_PER_SECOND = 100
PAGE_ROWS = 500
ADVICE = "Repeat the changes made after the backup: to workflows, schedules, uploads, members and tokens."
ABORTED = (
    "Towpath was restored from a backup in which this was still active. "
    "It may have gone on after that, so look at the targets before you run it again."
)


def reconcile(taken_at: datetime | None = None) -> list[str]:
    """End active runs, skip due slots and advance the id sequences. Returns notes for the admin."""
    with lock_site() as now:
        last_claim = SiteState.objects.values_list("advanced_at", flat=True).first()
        since = taken_at or last_claim or now
        if since > now:
            raise Refused(
                f"The backup is from {since:%c} UTC, which has yet to come. Set this machine's clock."
            )
        for model in map(apps.get_model, EXTERNALLY_REFERENCED):
            gap = math.ceil((now - since).total_seconds() * IDS_PER_SECOND)
            set_last_id(model, read_last_id(model) + max(gap, 1))
        for transient in (RpcRequest, ProcessHeartbeat, Session):
            transient.objects.all().delete()
        ended, skipped = _end_active_runs(now), _skip_past_slots(now)
        skipped += [f"{one.tenant.slug}/{one}" for one in skip_due_starts(now)]
        _doubt_unfinished_runs()
        _end_backfills(now)
        _mark_current(now)
        SiteState.objects.update(reconciled_at=now)
        audit.record_on_site(None, "site.reconcile", "The whole site", runs=len(ended), slots=len(skipped))
    return [
        *(f"Ended {run.tenant.slug}/{run}, which was active in the backup." for run in ended),
        *(f"Skipped the slot of {name} that was due, since it may have fired already." for name in skipped),
    ]


def accept_move() -> None:
    """Accept this copy as current, since the admin says that the site has done nothing after it."""
    positions = witnesses.read_positions()
    with lock_site() as now:
        if (state := SiteState.objects.first()) and state.location and state.is_behind(positions):
            raise Refused(
                "The site has run steps since this copy was made. "
                "Stop the old site and copy it again, or leave out --moving."
            )
        _mark_current(now)
        audit.record_on_site(None, "site.move", "The whole site")


def _mark_current(now: datetime) -> None:
    """Move the position past every witness. Basing it on the time covers other machines' witnesses too."""
    state = SiteState.objects.first() or SiteState()
    seen = witnesses.read_positions().get(str(state.pk), 0)
    state.position = 1 + max(state.position, seen, int(now.timestamp() * 1_000_000))
    state.location, state.advanced_at = read_location(), now
    state.save()


def _end_active_runs(now: datetime) -> list[Run]:
    runs = list(Run.objects.active().exclude(trigger=Trigger.EXTERNAL).select_related("tenant", "workflow"))
    for run in runs:
        abort_run(run, now, code=RESTORED, error=ABORTED)
        if not run.nodes.exists():
            add_unplanned_steps(run, now)
    return runs


def _end_backfills(now: datetime) -> None:
    active = list(Backfill.objects.filter(finished_at=None))
    for backfill in active:
        halt(backfill, now, ABORTED)
    for workflow_id in {backfill.workflow_id for backfill in active}:
        advance_backfills(workflow_id, now)


def _doubt_unfinished_runs() -> None:
    """Flag the runs that did not succeed, since any may have been restarted after the backup."""
    unfinished = Run.objects.filter(status__in=UNFINISHED).order_by("pk").values_list("pk", flat=True)
    last = 0
    while page := list(unfinished.filter(pk__gt=last)[:PAGE_ROWS]):
        DoubtedRun.objects.bulk_create((DoubtedRun(run_id=pk) for pk in page), ignore_conflicts=True)
        last = page[-1]


def _skip_past_slots(now: datetime) -> list[str]:
    skipped = []
    reason = (
        "Towpath was restored from a backup, and this slot may have fired before that. If not, use Run Now."
    )
    due = Schedule.objects.unsuspended().filter(next_slot__lte=now)
    for schedule in list(due.select_related("workflow__tenant")):
        workflow = schedule.workflow
        assert schedule.next_slot is not None
        if can_run_twice(workflow.version):
            continue
        with contained(f"skip the slot of workflow {workflow.pk}"), transaction.atomic():
            schedule.last_slot = schedule.spec.find_latest_slot(schedule.next_slot, now, workflow.tenant.zone)
            record_skipped_slot(workflow=workflow, slot=schedule.last_slot, now=now, reason=reason)
            plan_next_slot(schedule, now)
            schedule.save()
            skipped.append(f"{workflow.tenant.slug}/{workflow}")
    return skipped

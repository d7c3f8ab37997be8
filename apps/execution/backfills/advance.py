"""Move back-fills forward: note the days that have ended, begin the next, and end the back-fill.

All of their state is in the database, and a pass may be repeated at any time. The worker that ends a day
makes one, and the scheduler makes another on each tick in which a back-fill has room.
"""

import logging
from contextlib import suppress
from datetime import datetime

from django.db import transaction
from django.db.models import Count, F, Q

from apps.core.db import outages
from apps.core.db.locks import BRIEF_SECONDS, Busy, lock_tenant
from apps.core.db.prepared import store
from apps.core.errors import Refused
from apps.core.time_budget import time_budget
from apps.execution.actions.start import WRITING_SCOPES, check_startable, find_active_run
from apps.execution.backfills.days import DayStarter
from apps.execution.backfills.history import read_history
from apps.execution.backfills.traits import Traits, find_traits
from apps.runs.backfills import Backfill, DayState
from apps.runs.models import Run
from apps.runs.status import ACTIVE, ENDED_WELL, Status

DAYS_PER_PASS = 100  # Days that are skipped take no room, and the tenant's lock is held meanwhile.
BUDGET_SECONDS = 0.5
COMMAND_LOST = "The `towpath backfill` command that was carrying it out ended before it did."
TYPE_CHANGED = "The workflow's type has changed. Start another back-fill for the remaining days."
INTERNAL_ERROR = "Towpath could not begin a day because of an internal error. The server's log says more."

logger = logging.getLogger(__name__)


def advance_all_backfills() -> None:
    """Make a pass over each workflow whose back-fill has room for another day."""
    running = Count("days", filter=Q(days__state=DayState.RUNNING, days__run__status__in=ACTIVE))
    due = Backfill.objects.filter(finished_at=None).alias(running=running).filter(running__lt=F("parallel"))
    # In random order, so that every one is reached when there are too many for one time budget.
    workflows = dict.fromkeys(due.order_by("?").values_list("tenant", "workflow"))
    for (tenant_id, workflow_id), _ in zip(workflows, time_budget(BUDGET_SECONDS), strict=False):
        with outages.contained(f"advance the back-fills of workflow {workflow_id}"):
            try_to_advance(tenant_id, workflow_id)


def try_to_advance(tenant_id: int, workflow_id: int) -> None:
    with suppress(Busy), lock_tenant(tenant_id, wait=BRIEF_SECONDS) as now:
        advance_backfills(workflow_id, now)


def advance_backfills(workflow_id: int, now: datetime, *, attending: int | None = None) -> None:
    """Make a pass over a workflow's back-fills, of which the oldest begins days. Hold the tenant's lock.

    Only the command that is `attending` a foreground back-fill begins its days.
    """
    active = Backfill.objects.filter(workflow=workflow_id, finished_at=None).order_by("pk")
    is_first = True
    for backfill in active.select_related("workflow__tenant", "workflow__version"):
        traits = find_traits(backfill.workflow)
        _note_ended_days(backfill, traits, now)
        if backfill.attended_until and backfill.attended_until < now:
            halt(backfill, now, COMMAND_LOST)
        if is_first and not backfill.stopped_at and (not backfill.attended_until or backfill.pk == attending):
            _begin_days(backfill, traits, now)
        if backfill.days.filter(state__in=[DayState.PENDING, DayState.RUNNING]).exists():
            is_first = False
        else:
            store(backfill, finished_at=now, attended_until=None)
            if backfill.error or backfill.days.filter(state=DayState.FAILED).exists():
                store(backfill, is_unresolved=True)


def halt(backfill: Backfill, now: datetime, reason: str = "") -> None:
    """Begin no more days. Those that are running go on."""
    if backfill.days.filter(state=DayState.PENDING).update(state=DayState.STOPPED) and reason:
        store(backfill, error=reason)
    store(backfill, stopped_at=backfill.stopped_at or now)


def find_run_in_the_way(backfill: Backfill, traits: Traits) -> Run | None:
    """Return an active run, other than its own, of the workflow or of one that it calls."""
    own = set(backfill.days.filter(state=DayState.RUNNING).values_list("run", flat=True))
    # A command does not execute the runs that its days queue, and there may be no worker that does.
    called = traits.nested + ([] if backfill.attended_until else traits.queued)
    found = (find_active_run(one, WRITING_SCOPES, besides=own) for one in (backfill.workflow, *called))
    return next(filter(None, found), None)


def _note_ended_days(backfill: Backfill, traits: Traits, now: datetime) -> None:
    running = backfill.days.filter(state=DayState.RUNNING)
    for day in running.exclude(run__status__in=ACTIVE).select_related("run"):
        if day.run is None:  # It was deleted. What is kept of it decides whether the day needs another.
            store(day, state=DayState.STOPPED if backfill.stopped_at else DayState.PENDING)
        elif day.run.status in ENDED_WELL:
            store(day, state=DayState.LOADED)
        else:
            store(day, state=DayState.STOPPED if day.run.status == Status.CANCELLED else DayState.FAILED)
            _halt_on_error(backfill, traits, str(day), now)


def _halt_on_error(backfill: Backfill, traits: Traits, day: str, now: datetime) -> None:
    if backfill.stop_on_error or traits.in_order:
        halt(backfill, now, f"{day} did not load, so no later day began. {traits.in_order}".strip())


def _begin_days(backfill: Backfill, traits: Traits, now: datetime) -> None:
    parallel = 1 if traits.in_order else backfill.parallel
    room = parallel - backfill.days.filter(state=DayState.RUNNING).count()
    days = list(backfill.days.filter(state=DayState.PENDING)[:DAYS_PER_PASS]) if room > 0 else []
    if not days or find_run_in_the_way(backfill, traits):
        return
    try:
        starter = _check_workflow(backfill, traits, now)
        history = read_history(backfill.workflow, traits, days[0].date, days[-1].date)
        for day in days:
            with transaction.atomic():
                starter.begin(day, history[day.date])
                day.save()
            if day.run and day.state == DayState.RUNNING and not day.run.is_active:
                _note_ended_days(backfill, traits, now)  # No step needed a worker.
            elif day.state == DayState.RUNNING:
                room -= 1
            elif day.state == DayState.FAILED:
                _halt_on_error(backfill, traits, str(day), now)
            if not room or backfill.stopped_at:
                break
    except Refused as refusal:
        halt(backfill, now, str(refusal))
    except Exception as error:
        if outages.is_temporary(error):
            raise
        logger.exception("%s could not begin a day", backfill)
        halt(backfill, now, INTERNAL_ERROR)


def _check_workflow(backfill: Backfill, traits: Traits, now: datetime) -> DayStarter:
    """Each day runs the newest definition, which may have been edited since the back-fill began."""
    if backfill.workflow.type_id != backfill.type_id:
        raise Refused(TYPE_CHANGED)
    check_startable(backfill.workflow)
    if traits.refusal:
        raise Refused(traits.refusal)
    return DayStarter(backfill, traits, now)

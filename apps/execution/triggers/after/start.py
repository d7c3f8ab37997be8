"""Start the workflows whose inputs all have new data.

Under the tenant's lock no run ends or starts. A run is created in the transaction that uses up its arrivals,
so neither a race nor a crash can lose a start or repeat one.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import OuterRef, Subquery
from django.db.models.functions import Now

from apps.core.db.locks import BRIEF_SECONDS, Busy, lock_tenant
from apps.core.db.outages import contained
from apps.core.db.prepared import store
from apps.core.errors import Refused
from apps.core.time_budget import time_budget
from apps.execution.actions.restart.restored import can_run_twice
from apps.execution.actions.start import WRITING_SCOPES, find_active_run, record_skipped_slot, start_run
from apps.execution.backfills.overlap import list_backfill_runs
from apps.execution.models import Consumer, RunChange
from apps.execution.outbox import find_pending
from apps.execution.triggers.after import identify
from apps.execution.triggers.after.arrivals import Inbox, drop_oldest, read_whole_outbox, record_refusal
from apps.execution.triggers.after.holds import Hold, find_hold
from apps.execution.triggers.schedule import BUDGET_SECONDS, INTERNAL_ERROR
from apps.nodes.logs import log
from apps.permissions.members import make_trusted_member
from apps.permissions.models import Channel
from apps.runs.models import Run, Trigger
from apps.tenants.models import Tenant
from apps.workflows.models import Arrival, Input, Schedule, Workflow

MAX_ENTRIES = 1_000  # of the outbox, in one tick
# The end of a run prompts a check. This is for the rest, such as an agent that is granted again.
RECHECK = timedelta(seconds=30)
# Loads that always overlap leave no quiet moment. Those that begin this far into a wait do not prolong it.
MAX_OVERLAP = timedelta(hours=1)
RUNS_NAMED = 20
REFUSED = "start_refused"
OVERTAKEN = "Loads of its inputs have overlapped for over an hour, so it did not wait for {} to end."
RESTORED = "Towpath was restored from a backup, and this may have started before that. If not, use Run Now."


def notice_new_data() -> None:
    """Check the inputs of the tenants in which runs have ended."""
    tenant = Subquery(Run.objects.filter(pk=OuterRef("run_id")).order_by().values("tenant"))
    entries = list(find_pending(Consumer.AFTER).values_list("pk", tenant)[:MAX_ENTRIES])
    if of_deleted_runs := [pk for pk, tenant_id in entries if tenant_id is None]:
        RunChange.objects.filter(pk__in=of_deleted_runs).delete()
    _check_tenants(tenant_id for _, tenant_id in entries if tenant_id)


def recheck_inputs() -> None:
    """Check the inputs that were saved or switched on, or whose start had to wait."""
    due = Schedule.objects.filter(
        check_at__lte=Now(),
        is_enabled=True,
        workflow__archived_at=None,
        workflow__tenant__suspended_at=None,
    )
    _check_tenants(due.order_by("check_at").values_list("workflow__tenant", flat=True))


def _check_tenants(tenant_ids: Iterable[int]) -> None:
    for tenant_id, _ in zip(dict.fromkeys(tenant_ids), time_budget(BUDGET_SECONDS), strict=False):
        # A tenant that is busy waits for the next tick.
        with (
            contained(f"check the inputs of tenant {tenant_id}"),
            suppress(Busy),
            lock_tenant(tenant_id, wait=BRIEF_SECONDS) as now,
        ):
            _check_tenant(Inbox(tenant_id, now))


def _check_tenant(inbox: Inbox) -> None:
    if not inbox.read_outbox():
        return  # One of the runs that are still unread may have failed half way.
    tenant, now = Tenant.objects.get(pk=inbox.tenant_id), inbox.now
    ask_at = {} if tenant.suspended_at else identify.ask_workers(inbox)
    complete = {schedule.pk: inputs for schedule, inputs in _list_complete(inbox)}
    budget = time_budget(BUDGET_SECONDS)
    for schedule in {one.schedule for one in inbox.inputs}:
        check_at, held_since = ask_at.get(schedule.pk), None
        inputs = complete.get(schedule.pk)
        if tenant.suspended_at or not schedule.is_enabled:
            check_at = schedule.check_at or now  # for when it is resumed
        elif inputs and next(budget, False) is False:
            check_at, held_since = now, schedule.held_since
        elif inputs and _is_active(schedule.workflow):
            check_at = now + RECHECK
        elif inputs and (holds := _list_holds(inbox, inputs, schedule.held_since)):
            check_at = now + RECHECK
            held_since = (schedule.held_since or now) if all(one.is_under_way for one in holds) else None
        elif inputs and not _try_to_start(inbox, tenant, schedule, inputs):
            check_at = now + RECHECK
        if (check_at, held_since) != (schedule.check_at, schedule.held_since):
            store(schedule, check_at=check_at, held_since=held_since)


def _list_complete(inbox: Inbox) -> Iterator[tuple[Schedule, list[Input]]]:
    ready = Arrival.objects.filter(input__tenant=inbox.tenant_id, state=Arrival.State.READY)
    arrived, by_schedule = set(ready.order_by().values_list("input", flat=True).distinct()), defaultdict(list)
    for one in inbox.inputs:
        by_schedule[one.schedule].append(one)
    return (item for item in by_schedule.items() if all(one.pk in arrived for one in item[1]))


def _is_active(workflow: Workflow) -> bool:
    # Behind a back-fill it is queued at once, so that it goes before the days that have yet to begin.
    backfills = list_backfill_runs(workflow.tenant_id, workflow.pk)
    return find_active_run(workflow, WRITING_SCOPES, besides=backfills) is not None


def _list_holds(inbox: Inbox, inputs: Sequence[Input], held_since: datetime | None = None) -> list[Hold]:
    begun_by = held_since + MAX_OVERLAP if held_since else None
    return [hold for one in inputs if (hold := find_hold(one, inbox.tables, begun_by=begun_by))]


def _try_to_start(inbox: Inbox, tenant: Tenant, schedule: Schedule, inputs: Sequence[Input]) -> bool:
    workflow, now = schedule.workflow, inbox.now
    overtaken = sorted({one.run_id for one in _list_holds(inbox, inputs)}) if schedule.held_since else []
    origin, reason = _describe_origin(tenant, inputs, now), INTERNAL_ERROR
    with contained(f"start workflow {workflow.pk} after its inputs"):
        try:
            with transaction.atomic():
                member = make_trusted_member(tenant, Channel.SYSTEM)
                run = start_run(member=member, workflow=workflow, trigger=Trigger.AFTER, **origin)
                log(run.pk, None, f"New data came from {_name_runs(origin['causes'])}.")
                if overtaken:
                    log(run.pk, None, OVERTAKEN.format(_name_runs(overtaken)), logging.WARNING)
                _use_up(schedule, inputs, now)
            return True
        except Refused as refusal:
            reason = str(refusal)
    message = f"It could not be started. {reason} Its new data is kept, and it starts once it can."
    if workflow.runs.values_list("error", flat=True).first() != message:
        record_refusal(workflow, now, REFUSED, message, **origin)
    return False


def _describe_origin(tenant: Tenant, inputs: Sequence[Input], now: datetime) -> dict[str, Any]:
    ready = Arrival.objects.filter(input__in=inputs, state=Arrival.State.READY)
    causes = list(Run.objects.filter(pk__in=ready.values("run_number")).order_by("pk"))
    dates = [run.for_date for run in causes if not run.backfill_id]
    return {
        "causes": sorted(set(ready.values_list("run_number", flat=True))),
        "upstreams": sorted({pk for run in causes for pk in run.lineage}),
        "caused_by": causes[-1] if causes else None,
        "for_date": max(dates, default=now.astimezone(tenant.zone).date()),
    }


def _name_runs(ids: Sequence[int]) -> str:
    more = f" and {len(ids) - RUNS_NAMED:,} more" if len(ids) > RUNS_NAMED else ""
    return f"run{'s' * (len(ids) > 1)} {', '.join(map(str, ids[-RUNS_NAMED:]))}{more}"


def _use_up(schedule: Schedule, inputs: Sequence[Input], now: datetime) -> None:
    Arrival.objects.filter(input__in=inputs, state=Arrival.State.READY).update(state=Arrival.State.USED)
    for one in inputs:
        drop_oldest(one, Arrival.State.USED)
    store(schedule, last_slot=now)


def skip_due_starts(now: datetime) -> list[Workflow]:
    """After a restore, skip the starts that were due and cannot safely repeat. The site is locked."""
    skipped = []
    for tenant_id in Input.objects.order_by().values_list("tenant", flat=True).distinct():
        for schedule, inputs in _list_complete(read_whole_outbox(tenant_id, now)):
            if not can_run_twice((workflow := schedule.workflow).version):
                origin = _describe_origin(workflow.tenant, inputs, now)
                run = record_skipped_slot(workflow, now, now, RESTORED)
                store(run, trigger=Trigger.AFTER, causes=origin["causes"], for_date=origin["for_date"])
                _use_up(schedule, inputs, now)
                skipped.append(workflow)
    return skipped

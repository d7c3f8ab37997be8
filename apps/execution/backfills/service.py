"""Start, stop and retry a back-fill."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date, datetime

from apps.core.db.locks import database_now, lock_tenant, retry_on_deadlock
from apps.core.db.prepared import store
from apps.core.errors import Invalid, Refused
from apps.execution.actions.start import check_parameters, check_startable, reload_for
from apps.execution.actions.stop import request_stop
from apps.execution.backfills.advance import TYPE_CHANGED, advance_backfills, halt
from apps.execution.backfills.calendar import check_range, list_expected_days
from apps.execution.backfills.days import LEFT_TO_SCHEDULE, RAN_EMPTY, DayStarter
from apps.execution.backfills.history import read_history
from apps.execution.backfills.progress import DayStatus, find_days
from apps.execution.backfills.traits import find_traits
from apps.execution.models import SiteState
from apps.execution.worker.claims import lease_from
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.backfills import Backfill, BackfillDay, DayState
from apps.runs.models import Run
from apps.runs.status import Status
from apps.workflows.confirmations import check_confirmation, fingerprint_workflow
from apps.workflows.models import Workflow

MAX_PARALLEL = 16
MAX_ACTIVE_BACKFILLS = 10  # of one workflow
EVERY_DAY = "To load such days, choose Every day (`--every-day`)."


@dataclass(frozen=True)
class Options:
    first_day: date
    last_day: date
    parallel: int = 1
    stop_on_error: bool = False
    reload: bool | None = None  # see `Backfill.reload`
    every_day: bool = False  # also the days on which the schedule has no slot
    parameters: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    backfill: Backfill  # unsaved
    days: list[date]
    to_run: int  # as things stand: each day is looked at again when its turn comes
    notes: list[str]
    warnings: list[str]


def plan_backfill(*, member: Member, workflow: Workflow, options: Options) -> Plan:
    """Check a request, and say what it would do. This changes nothing."""
    workflow, now = reload_for(member, Action.RUN, workflow), database_now()
    check_startable(workflow)
    traits = find_traits(workflow)
    if traits.refusal:
        raise Refused(traits.refusal)
    _check_options(options, now.astimezone(member.tenant.zone).date())
    if options.parallel > 1 and traits.in_order:
        raise Invalid(f"{traits.in_order} So its days must run one at a time.")
    backfill = _make_backfill(member, workflow, options, now)
    first, last = options.first_day, options.last_day
    if not (days := list_expected_days(None if options.every_day else workflow, first, last)):
        raise Invalid(f"The workflow's schedule runs on none of these days. {EVERY_DAY}")
    starter, history = DayStarter(backfill, traits, now), read_history(workflow, traits, first, last)
    skips = [reason for day in days if (reason := starter.explain_skip(day, history[day]))]
    notes, warnings = [], list(dict.fromkeys(traits.warnings))
    if left_out := (last - first).days + 1 - len(days):
        notes.append(f"Left out: {count_days(left_out)} on which the schedule does not run. {EVERY_DAY}")
    if loaded := len(skips) - skips.count(LEFT_TO_SCHEDULE) - skips.count(RAN_EMPTY):
        why = traits.no_reload if options.reload is None else ""
        notes.append(f"Skipped: {count_days(loaded)} already loaded. {why}".strip())
    if empty := skips.count(RAN_EMPTY):
        notes.append(f"Skipped: {count_days(empty)} that ran and found no rows. {traits.no_reload}")
    if LEFT_TO_SCHEDULE in skips:
        notes.append("Skipped: today, for which the workflow has yet to run by itself.")
    if traits.in_order:
        notes.append(f"A failed day stops the back-fill. {traits.in_order}")
    if options.reload and traits.no_reload and traits.no_reload not in warnings:
        warnings.append(f"Days that are already loaded run again. {traits.no_reload}")
    return Plan(backfill, days, len(days) - len(skips), notes, warnings)


@retry_on_deadlock
def start_backfill(
    *, member: Member, workflow: Workflow, options: Options, foreground: bool = False, confirmation: str = ""
) -> Backfill:
    """Record a back-fill and begin its first days. With `foreground`, that is left to `attend`."""
    plan = plan_backfill(member=member, workflow=workflow, options=options)
    with lock_tenant(member.tenant_id) as now:
        backfill = plan.backfill
        check_confirmation(confirmation, fingerprint_workflow(backfill.workflow))
        _check_room(backfill.workflow)
        backfill.attended_until = lease_from(now) if foreground else None
        backfill.save()
        BackfillDay.objects.bulk_create(BackfillDay(backfill=backfill, date=day) for day in plan.days)
        dates = {"from": str(backfill.first_day), "to": str(backfill.last_day)}
        _record(member, "start", backfill, **dates, parallel=backfill.parallel, reload=backfill.reload)
        return _advance(backfill, now)


@retry_on_deadlock
def stop_backfill(*, member: Member, backfill: Backfill) -> Backfill:
    """Begin no more days, and stop those that are running."""
    member.require(Action.STOP, backfill)
    with lock_tenant(member.tenant_id) as now:
        backfill = Backfill.objects.get(pk=backfill.pk)
        check_stoppable(backfill)
        _record(member, "stop", backfill)
        halt(backfill, now)
        running = backfill.days.filter(state=DayState.RUNNING).values("run")
        for run in Run.objects.active().filter(pk__in=running).exclude(status=Status.STOPPING):
            request_stop(run, now, f"{member} stopped {str(backfill).lower()}.")
        return _advance(backfill, now)


@retry_on_deadlock
def retry_backfill(
    *, member: Member, backfill: Backfill, resume: bool = False, foreground: bool = False
) -> Backfill:
    """Try the failed days again. With `resume`, or if a failure held them up, also the stopped ones."""
    member.require(Action.RUN, backfill)
    with lock_tenant(member.tenant_id) as now:
        backfill = Backfill.objects.get(pk=backfill.pk)
        workflow = reload_for(member, Action.RUN, backfill.workflow)
        days = plan_retry(backfill, workflow, resume=resume, foreground=foreground)
        if not backfill.is_active:
            _check_room(workflow)
            lease = lease_from(now) if foreground else None
            store(backfill, stopped_at=None, finished_at=None, error="", attended_until=lease)
        BackfillDay.objects.filter(pk__in=days).update(state=DayState.PENDING, note="")
        _record(member, "retry", backfill, days=len(days))
        return _advance(backfill, now)


def check_stoppable(backfill: Backfill) -> None:
    if not backfill.is_active:
        raise Refused("This back-fill has already ended.")


def plan_retry(
    backfill: Backfill, workflow: Workflow, *, resume: bool, foreground: bool = False
) -> list[int]:
    """Return the ids of the days that a retry would run, or refuse it."""
    check_startable(workflow)
    traits = find_traits(workflow)
    if reason := traits.refusal or _explain_no_retry(backfill, foreground, bool(traits.no_reload)):
        raise Refused(reason)
    resume = resume or backfill.stop_on_error or bool(traits.in_order or backfill.error)
    wanted = [DayStatus.FAILED, DayStatus.STOPPED] if resume else [DayStatus.FAILED]
    days = list(find_days(backfill).filter(status__in=wanted).values_list("pk", flat=True))
    if not days:
        raise Refused(f"No day of this back-fill has failed{' or was stopped' * resume}.")
    return days


def count_days(count: int) -> str:
    return f"{count:,} day{'s' * (count != 1)}"


def _explain_no_retry(backfill: Backfill, foreground: bool, can_double: bool) -> str:
    if backfill.is_active and backfill.stopped_at:
        return "This back-fill is still stopping. Wait for its running days to end."
    if backfill.is_active and foreground:
        return "This back-fill is still active. Wait for it to end, or retry it from its page."
    if backfill.workflow.type_id != backfill.type_id:
        return TYPE_CHANGED
    if can_double and SiteState.objects.filter(reconciled_at__gt=backfill.queued_at).exists():
        return (
            "Towpath was restored from a backup, and this back-fill may have gone on after that was made. "
            "Look at the targets, and start another, with Reload, for the days that are missing."
        )
    return ""


def _check_options(options: Options, today: date) -> None:
    if options.last_day > today:
        raise Invalid(f"{options.last_day} has yet to come. A back-fill ends today, {today}, at the latest.")
    check_range(options.first_day, options.last_day)
    if not 1 <= options.parallel <= MAX_PARALLEL:
        raise Invalid(f"A back-fill runs 1 to {MAX_PARALLEL} days at once.")


def _make_backfill(member: Member, workflow: Workflow, options: Options, now: datetime) -> Backfill:
    declared = workflow.definition.parameters
    parameters = {
        name: value
        for name, value in check_parameters(workflow, options.parameters).items()
        if value != declared[name].read(name, declared[name].default)
    }
    return Backfill(
        tenant=member.tenant,
        workflow=workflow,
        type_id=workflow.type_id,
        first_day=options.first_day,
        last_day=options.last_day,
        parallel=options.parallel,
        stop_on_error=options.stop_on_error,
        reload=options.reload,
        parameters=parameters,
        trigger=member.channel,
        starter_id=member.user_id,
        started_by=str(member),
        queued_at=now,
    )


def _check_room(workflow: Workflow) -> None:
    if workflow.backfills.filter(finished_at=None).count() >= MAX_ACTIVE_BACKFILLS:
        raise Refused(
            f"The workflow already has {MAX_ACTIVE_BACKFILLS} active back-fills. Wait for one, or stop it."
        )


def _record(member: Member, verb: str, backfill: Backfill, **details: object) -> None:
    audit.record(member, f"backfill.{verb}", backfill.workflow, backfill=backfill.pk, **details)


def _advance(backfill: Backfill, now: datetime) -> Backfill:
    advance_backfills(backfill.workflow_id, now)
    backfill.refresh_from_db()
    return backfill

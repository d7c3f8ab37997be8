"""Which days a workflow has loaded, and which it should have."""

from datetime import date, datetime, time, timedelta

from django.db.models import Min

from apps.core.db.locks import database_now
from apps.core.errors import Invalid, Refused
from apps.execution.backfills.history import Attempt, is_past_retention, read_history
from apps.execution.backfills.progress import PARTLY_UNDONE, Day, DayStatus
from apps.execution.backfills.traits import READS_NO_DATE, find_traits
from apps.execution.orchestration.same_work import uses_date
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.backfills import DeletedRun
from apps.runs.status import ACTIVE, ENDED_BADLY, SUCCEEDED, Status
from apps.workflows.models import Schedule, Workflow

MAX_DAYS = 3_660
EARLIEST_DAY = date(1900, 1, 1)
LATEST_DAY = date(2999, 12, 31)
USUAL_DAYS = 31
# Of a day that was run with several sets of parameters, the first of these is shown.
WORST_FIRST = (
    DayStatus.RUNNING,
    DayStatus.FAILED,
    DayStatus.STOPPED,
    DayStatus.WARNING,
    DayStatus.LOADED,
    DayStatus.NO_ROWS,
)


def read_calendar(
    member: Member, workflow: Workflow, first: date | None = None, last: date | None = None
) -> list[Day]:
    """Return every day of a range. By default it ends today, and is a month long."""
    member.require(Action.VIEW, workflow)
    if not uses_date(workflow.version):
        raise Refused(READS_NO_DATE)
    now = database_now()
    last = last or now.astimezone(member.tenant.zone).date()
    first = first or max(last, EARLIEST_DAY + timedelta(USUAL_DAYS)) - timedelta(USUAL_DAYS - 1)
    check_range(first, last)
    history = read_history(workflow, find_traits(workflow), first, last, member=member)
    sees_all = not member.sees_only_own_runs
    start = _find_start(workflow)
    due = {day for day in _list_due_days(workflow, first, last, now) if day >= start}

    def describe(day: date) -> Day:
        if attempts := [one for one in history[day] if sees_all or not one.is_deleted]:
            return _describe_runs(day, attempts)
        if day not in due:
            return Day(day, DayStatus.NOT_DUE)
        is_known = sees_all and not is_past_retention(workflow, day, now)
        return Day(day, DayStatus.MISSING if is_known else DayStatus.UNKNOWN)

    return [describe(day) for day in list_expected_days(None, first, last)]


def check_range(first: date, last: date) -> None:
    if last < first:
        raise Invalid(f"The range ends on {last}, before it begins on {first}. Swap the two.")
    if first < EARLIEST_DAY or last > LATEST_DAY:
        raise Invalid(f"Give dates from {EARLIEST_DAY} to {LATEST_DAY}.")
    if (count := (last - first).days + 1) > MAX_DAYS:
        raise Invalid(f"A range has {MAX_DAYS:,} days at most, and this one has {count:,}.")


def list_expected_days(workflow: Workflow | None, first: date, last: date) -> list[date]:
    """Return the days of a range on which the workflow's schedule has a slot, or all of them without one."""
    if workflow and (slots := _list_first_slots(workflow, first, last)) is not None:
        return [slot.date() for slot in slots]
    return [first + timedelta(days) for days in range((last - first).days + 1)]


def _list_due_days(workflow: Workflow, first: date, last: date, now: datetime) -> list[date]:
    if (slots := _list_first_slots(workflow, first, last)) is not None:
        return [slot.date() for slot in slots if slot <= now]
    today = now.astimezone(workflow.tenant.zone).date()
    return [day for day in list_expected_days(None, first, last) if day < today]


def _list_first_slots(workflow: Workflow, first: date, last: date) -> list[datetime] | None:
    """Return each day's first slot in the tenant's time zone, or None if the workflow has no schedule."""
    schedule = Schedule.objects.filter(workflow=workflow).first()
    if schedule is None or not schedule.is_timed:
        return None
    spec, zone, day = schedule.spec, workflow.tenant.zone, first - timedelta(1)
    slots = []
    while slot := spec.find_next_slot(datetime.combine(day, time.max.replace(fold=1), zone), zone):
        if (day := max(slot.astimezone(zone).date(), day + timedelta(1))) > last:
            break
        slots.append(slot.astimezone(zone))
    return slots


def _find_start(workflow: Workflow) -> date:
    """Return the day on which the workflow was first saved, or any earlier one that it has loaded."""
    loads = (workflow.runs.whole(), DeletedRun.objects.filter(workflow=workflow))
    earliest = (one.filter(status__in=SUCCEEDED).aggregate(day=Min("for_date"))["day"] for one in loads)
    # A slot of the first day may have passed before there was a workflow to run.
    saved = workflow.created_at.astimezone(workflow.tenant.zone)
    slots = _list_first_slots(workflow, saved.date(), saved.date())
    return min(saved.date() + timedelta(bool(slots and slots[0] < saved)), *filter(None, earliest), date.max)


def _describe_runs(day: date, attempts: list[Attempt]) -> Day:
    days = []
    for key in {one.work_key for one in attempts}:
        # A run that was stopped or found nothing takes nothing away from an earlier run's outcome.
        last = max(
            (one for one in attempts if one.work_key == key),
            key=lambda one: (
                one.status in ACTIVE,
                one.status not in (Status.CANCELLED, Status.NO_WORK),
                one.finished_at.timestamp() if one.finished_at else 0,
                one.run_id,
            ),
        )
        note = "Its run has been deleted." if last.is_deleted else ""
        status = _read_status(last.status)
        if last.has_no_rows:
            same = (one for one in attempts if one.work_key == key and one.status in SUCCEEDED)
            load = max((one for one in same if not one.has_no_rows), key=lambda one: one.run_id, default=None)
            status = _read_status(load.status) if load else DayStatus.NO_ROWS
        if last.is_partly_undone:
            status, note = DayStatus.WARNING, PARTLY_UNDONE
        days.append(Day(day, status, None if last.is_deleted else last.run_id, note))
    return min(days, key=lambda one: (WORST_FIRST.index(one.status), -(one.run_id or 0)))


def _read_status(status: str) -> DayStatus:
    if status in ACTIVE:
        return DayStatus.RUNNING
    if status in SUCCEEDED:
        return DayStatus.WARNING if status == Status.WARNING else DayStatus.LOADED
    if status in ENDED_BADLY:
        return DayStatus.FAILED
    return DayStatus.NO_ROWS if status == Status.NO_WORK else DayStatus.STOPPED

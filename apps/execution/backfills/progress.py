"""How a back-fill and its days stand. A day follows its run, which may be restarted or undone at any time."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Any

from django.db import models
from django.db.models import Case, Count, F, Q, QuerySet, Value, When

from apps.core.errors import Refused
from apps.execution.actions.start import check_parameters, name_run
from apps.execution.backfills.advance import find_run_in_the_way
from apps.execution.backfills.history import Attempt, match_no_rows, read_history
from apps.execution.backfills.traits import find_traits
from apps.execution.orchestration.same_work import make_work_key
from apps.execution.wait_reasons import STARTING, explain_run_waits
from apps.nodes.nested_workflows import reveal_errors
from apps.permissions.models import Member
from apps.runs.backfills import Backfill, BackfillDay, DayState
from apps.runs.figures import IS_UNDONE
from apps.runs.models import Run
from apps.runs.status import ACTIVE, ENDED_BADLY, ENDED_WELL, Status, UndoStatus
from apps.workflows.models import Workflow

PARTLY_UNDONE = "Its run is partly undone."


class DayStatus(models.TextChoices):
    """A day as it is shown, in a back-fill or in a workflow's calendar."""

    LOADED = "loaded"
    # It is loaded, but rejected rows, had a step warn, or is partly undone.
    WARNING = "warning", "With warnings"
    NO_ROWS = "no_rows", "No rows"
    FAILED = "failed"
    RUNNING = "running"
    STOPPED = "stopped"
    # Only in a back-fill:
    PENDING = "pending"
    SKIPPED = "skipped"
    UNDONE = "undone"
    # Only in a calendar:
    MISSING = "missing"
    UNKNOWN = "unknown", "Not kept"
    NOT_DUE = "not_due", "Not due"


@dataclass(frozen=True)
class Day:
    date: date
    status: DayStatus
    run_id: int | None = None
    note: str = ""  # its run's error or warning, or why it has no run


@dataclass(frozen=True)
class Progress:
    backfill: Backfill
    counts: Counter[DayStatus]

    @property
    def status(self) -> Status:
        if self.backfill.is_active:
            if self.backfill.stopped_at:
                return Status.STOPPING
            return Status.RUNNING if self.counts[DayStatus.RUNNING] else Status.WAITING
        if self.counts[DayStatus.RUNNING]:
            return Status.RUNNING
        if self.counts[DayStatus.FAILED]:
            return Status.FAILED
        if self.counts[DayStatus.STOPPED]:
            return Status.ERROR if self.backfill.error else Status.CANCELLED
        return Status.WARNING if self.counts[DayStatus.WARNING] else Status.SUCCESS

    @property
    def total(self) -> int:
        return self.counts.total()

    @property
    def ended(self) -> int:
        unended = (DayStatus.PENDING, DayStatus.RUNNING, DayStatus.STOPPED)
        return self.total - sum(self.counts[status] for status in unended)

    @property
    def left_out(self) -> int:
        """How many days of its range it does not have, since the schedule has no slot on them."""
        return (self.backfill.last_day - self.backfill.first_day).days + 1 - self.total

    @property
    def summary(self) -> str:
        left_out = f", {self.left_out:,} left out as not on the schedule" if self.left_out else ""
        return summarise(self.counts) + left_out


def summarise(counts: Counter[DayStatus]) -> str:
    """Return a text such as "29 loaded, 1 failed"."""
    shown = (status for status in DayStatus if counts[status] and status != DayStatus.NOT_DUE)
    return ", ".join(f"{counts[status]:,} {status.label.lower()}" for status in shown)


def find_backfills(member: Member) -> QuerySet[Backfill]:
    """Return the back-fills that the member may see. Each names its workflow, whose type may have changed."""
    backfills = Backfill.objects.restrict(member).filter(workflow__in=Workflow.objects.restrict(member))
    return backfills.select_related("workflow__version")


def find_days(*backfills: Backfill) -> QuerySet[Any]:
    """Return the back-fills' days, each with its `status`."""
    ended_well = Q(run__status__in=ENDED_WELL)
    status = Case(
        When(Q(run=None) | Q(state__in=[DayState.PENDING, DayState.SKIPPED]), then=F("state")),
        When(run__undone_at__isnull=False, then=Value(DayStatus.UNDONE.value)),
        When(run__undo_status=UndoStatus.PARTLY_UNDONE, then=Value(DayStatus.WARNING.value)),
        When(run__status__in=ACTIVE, then=Value(DayStatus.RUNNING.value)),
        When(ended_well & match_no_rows("run__"), then=Value(DayStatus.NO_ROWS.value)),
        When(run__status=Status.WARNING, then=Value(DayStatus.WARNING.value)),
        When(ended_well, then=Value(DayStatus.LOADED.value)),
        When(Q(run__status__in=ENDED_BADLY) | Q(state=DayState.FAILED), then=Value(DayStatus.FAILED.value)),
        default=Value(DayStatus.STOPPED.value),
    )
    return BackfillDay.objects.filter(backfill__in=backfills).annotate(status=status)


def read_progress(backfills: Iterable[Backfill]) -> list[Progress]:
    backfills, counts = list(backfills), defaultdict[int, Counter[DayStatus]](Counter)
    groups = find_days(*backfills).order_by().values_list("backfill", "status").annotate(Count("pk"))
    for pk, status, count in groups:
        counts[pk][DayStatus(status)] = count
    return [Progress(backfill, counts[backfill.pk]) for backfill in backfills]


def list_days(member: Member, backfill: Backfill) -> list[Day]:
    """Return a back-fill's days, with those of their runs that the member may see."""
    runs = Run.objects.restrict(member).filter(backfill_days__backfill=backfill)
    visible = set(runs.values_list("pk", flat=True))
    troubled = list(runs.filter(Q(status__in=[*ENDED_BADLY, Status.WARNING]) | IS_UNDONE).defer("trace"))
    reveal_errors(member, troubled)
    problems = {run.pk: PARTLY_UNDONE if run.undo_status else run.error or run.warning for run in troubled}
    return [
        Day(
            day,
            DayStatus(status),
            run if run in visible else None,
            _choose_note(status, note, problems.get(run)),
        )
        for day, status, run, note in find_days(backfill).values_list("date", "status", "run", "note")
    ]


def list_failed_days(backfill: Backfill) -> list[BackfillDay]:
    """Return the days that failed, or that an error kept from beginning, and that no run has loaded since."""
    # A run that is being restarted, or whose retry was stopped before it began, has yet to load its day.
    failed = Q(status__in=[DayStatus.FAILED, DayStatus.RUNNING]) | Q(run__status__in=ENDED_BADLY)
    failed |= Q(status=DayStatus.STOPPED) if backfill.error else Q()
    if not (days := list(find_days(backfill).filter(failed).select_related("backfill"))):
        return []
    workflow = backfill.workflow
    try:
        key = make_work_key(workflow.definition, check_parameters(workflow, backfill.parameters), "")
    except Refused:  # No run can do the same work any more.
        return days
    history = read_history(workflow, find_traits(workflow), days[0].date, days[-1].date)

    def makes_up(one: Attempt) -> bool:
        is_later = one.finished_at is not None and one.finished_at >= backfill.queued_at
        return is_later and one.work_key == key and one.status in ENDED_WELL

    return [day for day in days if not any(map(makes_up, history[day.date]))]


def _choose_note(status: str, own: str, problem: str | None) -> str:
    if status in (DayStatus.FAILED, DayStatus.SKIPPED):
        return own or problem or ""
    return problem or "" if status in (DayStatus.WARNING, DayStatus.NO_ROWS) else ""


def explain_wait(member: Member, backfill: Backfill) -> str:
    """Return what keeps an active back-fill from beginning a day or ending one, or "" if nothing does."""
    if not backfill.is_active or backfill.stopped_at:
        return ""
    if earlier := backfill.workflow.backfills.filter(finished_at=None, pk__lt=backfill.pk).first():
        is_visible = Backfill.objects.restrict(member).contains(earlier)
        return f"Waiting for {str(earlier).lower() if is_visible else 'an earlier back-fill'} to end."
    if run := find_run_in_the_way(backfill, find_traits(backfill.workflow)):
        return f"Waiting for {name_run(member, run)} to end, since a workflow's other runs go first."
    days = Run.objects.restrict(member).active().filter(backfill=backfill).values_list("pk", flat=True)
    for pk, waits in sorted(explain_run_waits(member, list(days)).items()):
        for wait in waits:
            # A day that waits for another day does not hold up the back-fill.
            if wait != STARTING and not (wait.ahead and wait.ahead.backfill_id == backfill.pk):
                return f"Run {pk}: {wait}"
    return ""

"""What has been run for each date: by the workflow's own runs, runs that nested it, and deleted runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import cache

from django.db.models import Case, Exists, Max, OuterRef, Q, QuerySet, TextField, When
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Coalesce

from apps.core.errors import Refused
from apps.execution.backfills.traits import Traits, can_repeat, find_traits
from apps.execution.models import DoubtedRun
from apps.execution.orchestration.new_data import COPIES
from apps.execution.orchestration.retry import UNFINISHED, find_below, pick_one_of_each_step
from apps.execution.orchestration.same_work import make_work_key, uses_date
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.permissions.models import Member
from apps.runs.backfills import BackfillDay, DayState, DeletedRun
from apps.runs.models import Run, Scope
from apps.runs.status import OUTCOME_UNKNOWN, SUCCEEDED, Status
from apps.workflows.models import Workflow
from apps.workflows.validity import get_valid_definition

READ_ROWS = COPIES & Q(received__gt=0, status__in=SUCCEEDED)


@dataclass(frozen=True)
class Attempt:
    """The last of a day's runs that have the same parameters and status."""

    run_id: int
    status: str  # a success that read no rows, and so left nothing to double, counts as No Work
    finished_at: datetime | None
    work_key: str
    is_deleted: bool = False
    has_no_rows: bool = False  # it succeeded, and its copies read nothing
    is_partly_undone: bool = False  # It counts, since another load would double the rows that are left.
    call: Node | None = None  # the node that nested the workflow in another's run


def read_history(
    workflow: Workflow, traits: Traits, first: date, last: date, *, member: Member | None = None
) -> dict[date, list[Attempt]]:
    """Return each day's attempts that still count. With `member`, only those that they may see."""
    runs = Run.objects.restrict(member) if member else Run.objects.all()
    nodes = Node.objects.restrict(member) if member else Node.objects.all()
    dated = {"workflow": workflow, "for_date__range": (first, last)}
    given = Coalesce(KT("context__call_date"), Cast("run__for_date", TextField()), output_field=TextField())
    nodes = nodes.alias(day=given).filter(callee__workflow=workflow, day__range=(str(first), str(last)))
    found = [
        *_summarise_runs(runs.filter(**dated), traits),
        *(_describe_call(call, traits) for call in _find_calls(nodes)),
        *((one.for_date, _describe_deleted(one)) for one in DeletedRun.objects.filter(**dated)),
    ]
    emptied_by, days = find_last_truncate(workflow), defaultdict(list)
    for day, attempt in found:
        if day and attempt.run_id > emptied_by:
            days[day].append(attempt)
    return days


def match_no_rows(prefix: str = "") -> Q:
    """Match a run whose copies read nothing. Its own count will not do, since that includes rows of SQL."""
    nodes = Node.objects.filter(run=OuterRef(f"{prefix}pk"))
    has_copies = Q(**{f"{prefix}version__has_copies": True}) | Q(Exists(nodes.filter(COPIES)))
    return has_copies & ~Q(Exists(nodes.filter(READ_ROWS)))


def find_last_truncate(workflow: Workflow) -> int:
    """Return the id of the last run that emptied all of the workflow's targets, or 0."""
    resets = workflow.runs.filter(scope=Scope.RESET, status__in=SUCCEEDED).only("system_steps", "workflow")
    kept = next((run.pk for run in resets if _empties_all(run)), 0)
    deleted = DeletedRun.objects.filter(workflow=workflow, for_date=None).aggregate(last=Max("run_id"))
    return max(kept, deleted["last"] or 0)


def is_past_retention(workflow: Workflow, day: date, now: datetime) -> bool:
    """Whether the day's run may have been removed without a trace, as it is by an earlier release."""
    tenant = workflow.tenant
    if tenant.keep_runs_days is None:
        return False
    horizon = (now - timedelta(days=tenant.keep_runs_days)).astimezone(tenant.zone).date()
    return workflow.created_at.astimezone(tenant.zone).date() <= day <= horizon


def has_left_work(run: Run, call: Node | None = None) -> bool:
    """Whether an unfinished run, or one call in it, has or may have done work that a new run would double."""
    if DoubtedRun.objects.filter(run=run).exists() and find_traits(run.workflow).no_reload:
        return True
    nodes = find_below(run, call) if call else run.nodes.all()
    done = nodes.filter(Q(status__in=SUCCEEDED) | Q(error_code=OUTCOME_UNKNOWN))
    try:
        steps = pick_one_of_each_step(done.exclude(kind__in=[*CONTAINERS, Kind.PROBE]))
        return not all(can_repeat(node.spec) for node in steps)
    except Refused:  # Its definition is no longer valid.
        return True


def remember_days(run_ids: Sequence[int]) -> None:
    """Keep what the calendar and back-fills need of runs that are about to be deleted."""

    @cache
    def find_if_dated(workflow: Workflow) -> Traits | None:
        return find_traits(workflow) if uses_date(workflow.version) else None

    runs = Run.objects.filter(pk__in=run_ids)
    for run in runs.select_related("workflow__version"):
        if not (traits := find_if_dated(run.workflow)):
            continue
        if run.scope == Scope.RESET and run.status in SUCCEEDED and _empties_all(run):
            _remember(run.workflow, None, Attempt(run.pk, run.status, run.finished_at, ""))
        elif run.status not in UNFINISHED or has_left_work(run):
            for day, attempt in _summarise_runs(runs.filter(pk=run.pk), traits):
                _remember(run.workflow, day, attempt)
                if attempt.has_no_rows or attempt.status == Status.WARNING:
                    state = DayState.NO_ROWS if attempt.has_no_rows else DayState.WARNING
                    BackfillDay.objects.filter(run=run, state=DayState.LOADED).update(state=state)
    for call in _find_calls(Node.objects.filter(run__in=run_ids, kind=Kind.WORKFLOW, callee__isnull=False)):
        traits = find_if_dated(call.callee.workflow) if call.callee else None
        if call.callee and traits and (call.status not in UNFINISHED or has_left_work(call.run, call)):
            _remember(call.callee.workflow, *_describe_call(call, traits))


def _remember(workflow: Workflow, day: date | None, attempt: Attempt) -> None:
    if attempt.finished_at is None:  # Only a run that has ended is deleted.
        return
    like = {
        "workflow": workflow,
        "for_date": day,
        "work_key": attempt.work_key,
        "status": attempt.status,
        "has_no_rows": attempt.has_no_rows,
    }
    if not DeletedRun.objects.filter(**like, run_id__gt=attempt.run_id).exists():
        DeletedRun.objects.filter(**like).delete()
        DeletedRun.objects.create(**like, run_id=attempt.run_id, finished_at=attempt.finished_at)


def _describe_deleted(run: DeletedRun) -> Attempt:
    return Attempt(
        run.run_id, run.status, run.finished_at, run.work_key, is_deleted=True, has_no_rows=run.has_no_rows
    )


def _empties_all(reset: Run) -> bool:
    specs = [step.get("reset", {}) for step in reset.system_steps]
    return any(spec.get("truncate") for spec in specs) and not any(spec.get("table") for spec in specs)


def _summarise_runs(runs: QuerySet[Run], traits: Traits) -> Iterator[tuple[date, Attempt]]:
    counted = runs.filter(scope=Scope.WORKFLOW, window__isnull=True, undone_at=None)
    counted = counted.exclude(status=Status.SKIPPED).order_by()
    counted = counted.annotate(is_empty=Case(When(match_no_rows(), then=True), default=False))
    groups = counted.values_list("for_date", "status", "work_key", "is_empty", "undo_status")
    for day, status, key, is_empty, undone, pk, ended in groups.annotate(Max("pk"), Max("finished_at")):
        key = _find_old_key(pk) if key is None else key
        attempt = Attempt(pk, status, ended, key, is_partly_undone=bool(undone))
        yield day, _note_no_rows(attempt, traits, is_empty)


def _find_old_key(run_id: int) -> str:
    """Work out the key of a run that was stored without one."""
    run = Run.objects.get(pk=run_id)
    definition = get_valid_definition(run)
    return make_work_key(definition, run.parameters, "") if definition else ""


def _find_calls(nodes: QuerySet[Node]) -> QuerySet[Node]:
    loading = Q(run__scope__in=[Scope.WORKFLOW, Scope.SINGLE_NODE], run__window__isnull=True)
    calls = nodes.filter(loading, Q(is_current=True) | Q(status__in=SUCCEEDED), run__undone_at=None)
    return calls.select_related("run", "callee__workflow__version")


def _describe_call(call: Node, traits: Traits) -> tuple[date, Attempt]:
    definition = get_valid_definition(call.callee)
    key = make_work_key(definition, call.context["call"], "") if definition else ""
    attempt = Attempt(call.run_id, call.status, call.finished_at, key, call=call)
    is_empty = bool(call.callee and call.callee.has_copies) and not (
        call.received and (traits.only_copies or find_below(call.run, call).filter(READ_ROWS).exists())
    )
    return call.call_date, _note_no_rows(attempt, traits, is_empty)


def _note_no_rows(attempt: Attempt, traits: Traits, is_empty: bool) -> Attempt:
    if not is_empty or attempt.status not in SUCCEEDED:
        return attempt
    return replace(attempt, has_no_rows=True, status=Status.NO_WORK if traits.only_copies else attempt.status)

"""Decide whether a run is No Work.

If a workflow only loads new rows, a worker checks for them first. If it compares, its loads run first.
"""

from datetime import datetime

from django.db.models import F, Q, QuerySet

from apps.core.db.prepared import prepared, store
from apps.engine.definition.formulas import find_references
from apps.engine.definition.outline import RUN_DATE
from apps.engine.definition.placeholders import find_formulas
from apps.engine.definition.workflow import Definition
from apps.execution.actions.restart.restored import should_catch_up
from apps.execution.models import TableLoad
from apps.execution.orchestration.retry import UNFINISHED
from apps.execution.orchestration.same_work import covers, find_covered_failures
from apps.nodes.models import CHANGED_ROWS, Node
from apps.runs.models import DRY_SCOPES, Run, Scope
from apps.runs.status import SUCCEEDED, Status


def can_probe(definition: Definition) -> bool:
    """Whether a worker can tell, before any step runs, that there is nothing to load."""
    # What a loop would copy is not known until it runs.
    is_known = not definition.compares and not any(map(definition.is_in_loop, definition.copies))
    return is_known and _can_be_idle(definition)


def _can_be_idle(definition: Definition) -> bool:
    copies = definition.copies.values()
    if not definition.loads or not all(copy.incremental or copy.deletes != "keep" for copy in copies):
        return False
    # A nested workflow may have work, or checks, of its own.
    return not definition.calls_workflows and _can_check_alone(definition)


def check_for_changes(run: Run) -> None:
    """Set `found_no_work` if the run compares and has changed nothing. Call it once its loads have ended."""
    if run.found_no_work or not run.is_regular or run.payload or run.restarts or run.loaded or run.deleted:
        return
    definition = run.definition
    if definition.after_loads is None or not _can_be_idle(definition):
        return
    worked = _list_steps_with_work(run.pk)
    if definition.after_loads:
        # A later step may have to archive a file, or note a watermark, that brought no new row.
        worked += _list_steps_that_read_on(run.pk)
    if definition.loads.keys().isdisjoint(worked) and repeats_a_success(run):
        store(run, found_no_work=True)


@prepared
def _list_steps_with_work(run_id: int) -> QuerySet[Node, str]:
    did_work = CHANGED_ROWS | Q(failed__gt=0) | Q(outputs__has_key="schema_changes")
    did_work |= ~Q(status__in=[Status.SUCCESS, Status.SKIPPED]) | Q(is_blocked=True)
    return _list_steps(run_id, did_work)


@prepared
def _list_steps_that_read_on(run_id: int) -> QuerySet[Node, str]:
    return _list_steps(
        run_id, Q(files__gt=0) | Q(is_replicate=False) & ~Q(watermark_after=F("watermark_before"))
    )


def _list_steps(run_id: int, condition: Q) -> QuerySet[Node, str]:
    return Node.objects.filter(condition, run=run_id).order_by().values_list("step", flat=True).distinct()


def trim_idle_run(run: Run) -> None:
    """Delete what a No Work run holds for each table. A frequent schedule would fill the database with it."""
    # A poll will soon be deleted as a whole, but until then a table's page would list its loads.
    if run.definition.compares and (not run.is_poll or _peek_table_load(run.pk)):
        TableLoad.objects.filter(node__run=run).delete()
        run.nodes.filter(is_replicate=True, iteration__isnull=False).delete()


@prepared
def _peek_table_load(run_id: int) -> QuerySet[TableLoad, int]:
    return TableLoad.objects.filter(node__run=run_id).values_list("pk", flat=True)[:1]


def _can_check_alone(definition: Definition) -> bool:
    """Whether the checks need no output of a skipped step. An idle copy's outputs are all zero."""
    outline = definition.outline
    needed = {
        step for name in outline.checks for kind, step in outline.find_references(name) if kind == "steps"
    }
    return needed <= outline.checks | definition.loads.keys()


def repeats_a_success(run: Run) -> bool:
    """Whether the workflow's last run was the same as this one, and left its steps nothing to catch up on."""
    last = next(iter(_peek_last_run(run.workflow_id, run.pk)), None)
    if last is None or last.status not in SUCCEEDED:
        return False
    if (last.scope, last.version_id, last.parameters) != (run.scope, run.version_id, run.parameters):
        return False
    if last.for_date != run.for_date and _has_work_each_day(run.definition):
        return False
    last.version = run.version
    return not (
        _peek_partial_run(run.workflow_id, run.pk, last.finished_at)
        or _peek_partial_call(run.workflow_id, last.finished_at)
        or _could_redo_a_failure(run, last)
        or should_catch_up(last)
    )


def _has_work_each_day(definition: Definition) -> bool:
    """Whether a step that No Work would skip reads the date, and so has yet to run for another one."""
    outline = definition.outline
    if not outline.dated_steps - outline.checks - definition.loads.keys():
        return False
    # If all that it loads is the day's own files, its steps wait for those.
    paths = [copy.source.path for copy in definition.copies.values()]
    return bool(definition.replicates) or not all(map(_names_date, paths))


def _names_date(path: str | None) -> bool:
    return any(RUN_DATE.intersection(find_references(one)) for one in find_formulas({"path": path}))


def _find_earlier(workflow_id: int, before: int) -> QuerySet[Run]:
    # Any other scope may load rows that the steps after the copy have yet to see.
    runs = Run.objects.filter(workflow=workflow_id, pk__lt=before).exclude(status=Status.NO_WORK)
    return runs.exclude(scope__in=[*DRY_SCOPES, Scope.SCHEMA])


@prepared
def _peek_last_run(workflow_id: int, before: int) -> QuerySet[Run]:
    return _find_earlier(workflow_id, before).exclude(status=Status.SKIPPED).order_by("-id")[:1]


@prepared
def _peek_partial_run(workflow_id: int, before: int, since: datetime | None) -> QuerySet[Run, int]:
    """Find an older run that was restarted, and so may have loaded rows after the last one."""
    runs = _find_earlier(workflow_id, before).filter(Q(status__in=UNFINISHED) | ~Q(scope=Scope.WORKFLOW))
    return runs.filter(finished_at__gt=since).order_by().values_list("pk", flat=True)[:1]


@prepared
def _peek_partial_call(workflow_id: int, since: datetime | None) -> QuerySet[Node, int]:
    """Find the same in a run in which the workflow was nested."""
    calls = Node.objects.filter(callee__workflow=workflow_id, finished_at__gt=since).order_by()
    partial = calls.filter(Q(status__in=UNFINISHED) | Q(run__scope=Scope.REPAIR))
    return partial.values_list("pk", flat=True)[:1]


def _could_redo_a_failure(run: Run, last: Run) -> bool:
    """Whether the run could resolve a failure. If the last run did not, its step would be skipped again."""
    failures = find_covered_failures(run)
    return failures.exists() and (failures.filter(pk__gt=last.pk).exists() or not covers(run, last))

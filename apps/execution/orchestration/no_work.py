"""Decide whether a run is No Work.

If a workflow only loads new rows, a worker checks for them first. If it compares, its loads run first.
"""

from django.db.models import F, Q

from apps.core.db.prepared import store
from apps.engine.definition.workflow import Definition
from apps.execution.actions.restart.restored import should_catch_up
from apps.execution.models import TableLoad
from apps.execution.orchestration.retry import UNFINISHED
from apps.execution.orchestration.same_work import covers, find_covered_failures
from apps.nodes.models import CHANGED_ROWS, Kind, Node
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
    nests = any(step.kind == Kind.WORKFLOW for step in definition.steps_by_id.values())
    return not nests and _can_check_alone(definition)


def check_for_changes(run: Run) -> None:
    """Set `found_no_work` if the run compares and has changed nothing. Call it once its loads have ended."""
    if run.found_no_work or not run.is_regular or run.payload or run.restarts or run.loaded or run.deleted:
        return
    definition = run.definition
    if definition.after_loads is None or not _can_be_idle(definition):
        return
    did_work = CHANGED_ROWS | Q(failed__gt=0) | Q(outputs__has_key="schema_changes")
    did_work |= ~Q(status__in=[Status.SUCCESS, Status.SKIPPED]) | Q(is_blocked=True)
    if definition.after_loads:
        # A later step may have to archive a file, or note a watermark, that brought no new row.
        did_work |= Q(files__gt=0) | Q(is_replicate=False) & ~Q(watermark_after=F("watermark_before"))
    if not run.nodes.filter(did_work, step__in=definition.loads).exists() and repeats_a_success(run):
        store(run, found_no_work=True)


def trim_idle_run(run: Run) -> None:
    """Delete what a No Work run holds for each table. A frequent schedule would fill the database with it."""
    if run.definition.compares:
        TableLoad.objects.filter(node__run=run).delete()
        run.nodes.filter(is_replicate=True, iteration__isnull=False).delete()


def _can_check_alone(definition: Definition) -> bool:
    """Whether the checks need no output of a skipped step. An idle copy's outputs are all zero."""
    outline = definition.outline
    needed = {
        step for name in outline.checks for kind, step in outline.find_references(name) if kind == "steps"
    }
    return needed <= outline.checks | definition.loads.keys()


def repeats_a_success(run: Run) -> bool:
    """Whether the workflow's last run was the same as this one, and left its steps nothing to catch up on."""
    # Any other scope may load rows that the steps after the copy have yet to see.
    earlier = run.workflow.runs.history().filter(pk__lt=run.pk).exclude(scope__in=[*DRY_SCOPES, Scope.SCHEMA])
    last = earlier.exclude(status=Status.SKIPPED).first()
    # So may an older run that was restarted, or a run in which the workflow was nested.
    nested, unfinished = Node.objects.filter(callee__workflow=run.workflow_id), Q(status__in=UNFINISHED)
    partial = (
        earlier.filter(unfinished | ~Q(scope=Scope.WORKFLOW)),
        nested.filter(unfinished | Q(run__scope=Scope.REPAIR)),
    )
    return (
        last is not None
        and last.status in SUCCEEDED
        and (last.scope, last.version_id, last.parameters) == (run.scope, run.version_id, run.parameters)
        and not any(attempts.filter(finished_at__gt=last.finished_at).exists() for attempts in partial)
        and not _could_redo_a_failure(run, last)
        and not should_catch_up(last)
    )


def _could_redo_a_failure(run: Run, last: Run) -> bool:
    """Whether the run could resolve a failure. If the last run did not, its step would be skipped again."""
    failures = find_covered_failures(run)
    return failures.exists() and (failures.filter(pk__gt=last.pk).exists() or not covers(run, last))

"""Decide whether a run has work only if there are new rows. If so, a worker checks for them first."""

from apps.engine.definition.workflow import Definition
from apps.execution.actions.restart.restored import should_catch_up
from apps.execution.orchestration.retry import UNFINISHED
from apps.execution.orchestration.same_work import covers, find_covered_failures
from apps.nodes.models import Kind, Node
from apps.runs.models import DRY_SCOPES, Run, Scope
from apps.runs.status import SUCCEEDED, Status


def can_be_idle(definition: Definition) -> bool:
    copies = definition.copies
    if not copies or not all(copy.incremental for copy in copies.values()):
        return False
    # What a loop or a nested workflow would copy is not known until it runs.
    nests = any(step.kind == Kind.WORKFLOW for step in definition.steps_by_id.values())
    return not nests and not any(map(definition.is_in_loop, copies)) and _can_check_alone(definition)


def _can_check_alone(definition: Definition) -> bool:
    """Whether the checks need no output of a skipped step. An idle copy's outputs are all zero."""
    outline = definition.outline
    needed = {
        step for name in outline.checks for kind, step in outline.find_references(name) if kind == "steps"
    }
    return needed <= outline.checks | definition.copies.keys()


def repeats_a_success(run: Run) -> bool:
    """Whether the workflow's last run was the same as this one, and left its steps nothing to catch up on."""
    # Any other scope may load rows that the steps after the copy have yet to see.
    earlier = run.workflow.runs.history().filter(pk__lt=run.pk).exclude(scope__in=[*DRY_SCOPES, Scope.SCHEMA])
    last = earlier.exclude(status=Status.SKIPPED).first()
    return (
        last is not None
        and last.status in SUCCEEDED
        and (last.scope, last.version_id, last.parameters) == (run.scope, run.version_id, run.parameters)
        # So may an older run that was restarted, or a run in which the workflow was nested.
        and not any(
            attempts.filter(status__in=UNFINISHED, finished_at__gt=last.finished_at).exists()
            for attempts in (earlier, Node.objects.filter(callee__workflow=run.workflow_id))
        )
        and not _could_redo_a_failure(run, last)
        and not should_catch_up(last)
    )


def _could_redo_a_failure(run: Run, last: Run) -> bool:
    """Whether the run could resolve a failure. If the last run did not, its step would be skipped again."""
    failures = find_covered_failures(run)
    return failures.exists() and (failures.filter(pk__gt=last.pk).exists() or not covers(run, last))

"""Checks for runs that may have progressed further than the portal's restored backup records."""

from datetime import datetime

from apps.engine.definition.step import Step
from apps.execution.models import DoubtedRun, SiteState
from apps.execution.orchestration.create_nodes import make_node
from apps.nodes.models import Kind
from apps.runs.models import Run
from apps.runs.status import Status
from apps.workflows.models import Version
from apps.workflows.validity import get_valid_definition

RESTORED = "restored"


def explain_restore_risk(run: Run) -> str:
    """Return why someone must inspect the targets before the run resumes from its failures, or "" if not."""
    # An old webhook body or range would overwrite or duplicate what has been loaded since.
    if not (run.payload or run.window) and all(map(can_run_twice, (run.version, run.workflow.version))):
        return ""
    if not DoubtedRun.objects.filter(run=run).exists():
        return ""
    return (
        "Towpath was restored from a backup, and this run may have gone on after that was made. "
        "Look at the targets. If its work is missing, choose the step to run again from."
    )


def add_unplanned_steps(run: Run, now: datetime) -> None:
    """Add a skipped node for each step of a run that has no nodes, so that a restart can choose one."""
    if definition := get_valid_definition(run):
        for step in definition.steps:
            node = make_node(run, None, step.id, Kind.LOOP if step.loop else step.kind, now)
            node.skip_reason, node.is_blocked = "The run had not begun when the backup was made.", True
            node.mark_ended(Status.SKIPPED, now)
            node.save()


def should_catch_up(last: Run) -> bool:
    """Return whether the steps after a copy should run although the copy finds nothing new.

    `last` is the workflow's last run. After a restore, a lost run may have loaded rows for those steps.
    """
    if last.version is None or not can_run_twice(last.version):
        return False
    steps = last.version.definition.steps_by_id.values()
    if all(step.load or step.is_read_only or step.steps for step in steps):
        return False
    return SiteState.objects.filter(reconciled_at__gt=last.finished_at).exists()


def can_run_twice(version: Version | None) -> bool:
    """Return whether the version is idempotent: a second run straight after the first duplicates nothing."""
    definition = get_valid_definition(version)
    return definition is not None and all(map(_is_harmless, definition.steps_by_id.values()))


def _is_harmless(step: Step) -> bool:
    if copy := step.copy_:
        return bool(copy.incremental) or copy.target.mode != "append"
    return bool(step.replicate) or step.idempotent or step.is_read_only or step.kind == Kind.GROUP

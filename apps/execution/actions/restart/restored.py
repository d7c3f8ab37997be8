"""Runs that may have gone further than the portal knows, because it was restored from a backup."""

from contextlib import suppress
from datetime import datetime

from apps.core.errors import Refused
from apps.engine.definition.step import Step
from apps.execution.models import DoubtedRun, SiteState
from apps.execution.orchestration.create_nodes import make_node
from apps.nodes.models import Kind
from apps.runs.models import Run
from apps.runs.status import Status
from apps.workflows.models import Version

RESTORED = "restored"


def explain_doubt(run: Run) -> str:
    """Why going on from the run's failures needs a person to look first, or nothing."""
    # An old body or range would be written over, or beside, what has come since.
    if not (run.payload or run.window) and all(map(can_run_twice, (run.version, run.workflow.version))):
        return ""
    if not DoubtedRun.objects.filter(run=run).exists():
        return ""
    return (
        "Towpath was restored from a backup, and this run may have gone on after that was made. "
        "Look at the targets. If its work is missing, choose the step to run again from."
    )


def add_unplanned_steps(run: Run, now: datetime) -> None:
    """Give a run that had no node yet its steps, as never run, so that there is one to choose."""
    with suppress(Refused):  # Its definition is no longer valid.
        for step in run.definition.steps:
            node = make_node(run, None, step.id, Kind.LOOP if step.for_each else step.kind, now)
            node.skip_reason, node.is_blocked = "The run had not begun when the backup was made.", True
            node.mark_ended(Status.SKIPPED, now)
            node.save()


def should_catch_up(last: Run) -> bool:
    """Whether the steps after a copy should run although it finds nothing new.

    `last` is the workflow's last run. After a restore, a lost one may have loaded rows for them.
    """
    if last.version is None or not can_run_twice(last.version):
        return False
    kinds = {step.kind for step in last.version.definition.steps_by_id.values()}
    if kinds <= {"copy", "check", Kind.GROUP}:
        return False
    return SiteState.objects.filter(reconciled_at__gt=last.finished_at).exists()


def can_run_twice(version: Version | None) -> bool:
    """Whether a second run straight after the first would double nothing."""
    try:
        return version is not None and all(map(_is_harmless, version.definition.steps_by_id.values()))
    except Refused:
        return False


def _is_harmless(step: Step) -> bool:
    if copy := step.copy_:
        return bool(copy.incremental) or copy.target.mode != "append"
    return step.idempotent or step.kind in (Kind.GROUP, "check")

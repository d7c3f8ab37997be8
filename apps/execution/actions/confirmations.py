"""Fingerprints that bind a confirmation to the state of a run or lock. See `apps.workflows.confirmations`."""

from apps.locks.models import Lock
from apps.runs.models import Run, Scope
from apps.runs.status import SUCCEEDED
from apps.workflows.confirmations import fingerprint, fingerprint_workflow


def fingerprint_run(run: Run) -> str:
    return fingerprint(run.pk, run.status, run.restarts, run.version_id, run.undone_in)


def fingerprint_undo(run: Run) -> str:
    return fingerprint(fingerprint_run(run), fingerprint_workflow(run.workflow))


def fingerprint_restart(run: Run) -> str:
    """Include whether a later run succeeded, since the dialog then warns that work may be done twice."""
    later = run.workflow.runs.filter(
        pk__gt=run.pk, scope=Scope.WORKFLOW, status__in=SUCCEEDED, undone_at=None, parameters=run.parameters
    )
    return fingerprint(fingerprint_run(run), fingerprint_workflow(run.workflow), later.exists())


def fingerprint_lock(lock: Lock) -> str:
    return fingerprint(lock.pk, lock.state, lock.node_id, lock.node.claim)

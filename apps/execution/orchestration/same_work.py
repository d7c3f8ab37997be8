"""Decide whether a successful run has done the work of a failed one, and so resolves it."""

import hashlib
import json
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from django.db.models import Q, QuerySet

from apps.core.db.prepared import prepared
from apps.engine.definition.workflow import Definition
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY, SUCCEEDED, Status
from apps.workflows.models import Version, Workflow
from apps.workflows.validity import get_valid_definition


def make_work_key(definition: Definition, parameters: Mapping[str, Any], body_digest: str) -> str:
    """Hash a run's inputs. Defaults are left out, so adding a parameter or fixing a default keeps keys."""
    given = {
        name: parameters[name]
        for name, declared in definition.parameters.items()
        if parameters[name] != declared.read(name, declared.default)
    }
    if not given and not body_digest:
        return ""
    return hashlib.sha256(json.dumps([given, body_digest], sort_keys=True).encode()).hexdigest()


def covers(run: Run, other: Run) -> bool:
    """Whether two regular runs of a workflow are for the same parameters, body and, if it matters, date."""
    has_keys = run.work_key is not None and other.work_key is not None
    is_alike: bool = run.work_key == other.work_key if has_keys else run.parameters == other.parameters
    return is_alike and (run.for_date == other.for_date or not uses_date(run.version))


def find_covered_failures(run: Run) -> QuerySet[Run]:
    """Return the earlier unresolved runs whose work this run repeats."""
    if not _peek_unresolved(run.workflow_id):
        return Run.objects.none()
    failures = find_same_work(run).filter(is_unresolved=True)
    # No other run of its date begins while a back-fill's is active, but a slot may be skipped for it.
    return failures if run.backfill_id else failures.filter(pk__lt=run.pk)


def find_same_work(run: Run) -> QuerySet[Run]:
    """Return the runs of the same workflow that this run `covers`."""
    alike = Q(work_key=None, parameters=run.parameters)
    if run.work_key is not None:
        alike |= Q(work_key=run.work_key)
    runs = Run.objects.filter(alike, workflow=run.workflow_id)
    return runs.filter(for_date=run.for_date) if uses_date(run.version) else runs


def resolve_failures(run: Run) -> None:
    """Mark as resolved the failures that a successful whole run has redone. Hold the run's lock."""
    failures = find_covered_failures(run)
    for path in list(failures.order_by().values_list("error_step", flat=True).distinct()):
        # Positions in a loop differ from run to run, so a loop counts as a whole.
        paths = list(accumulate(path.partition("[")[0].split("/"), "{}/{}".format))
        if not run.nodes.filter(is_current=True, status=Status.SKIPPED, path__in=paths).exists():
            failures.filter(error_step=path).update(is_unresolved=False)


def note_reported_end(run: Run) -> None:
    """Update the unresolved flags when an external job ends. Its parameters identify its namespace."""
    runs = Run.objects.filter(workflow=run.workflow_id)
    if run.status in ENDED_BADLY:
        runs.filter(pk=run.pk).update(is_unresolved=True)
    elif run.status in SUCCEEDED:
        runs.filter(is_unresolved=True, parameters=run.parameters).update(is_unresolved=False)


def uses_date(version: Version | None) -> bool:
    """Whether a version, or a workflow that it calls, does different work for different run dates."""
    versions, seen = [version], set[str]()
    while versions:
        # A definition that is no longer valid has loaded nothing.
        if (version := versions.pop()) and (definition := get_valid_definition(version)):
            if definition.outline.uses_run_date:
                return True
            calls = (step.workflow for step in definition.steps_by_id.values() if step.workflow)
            called = {call.name for call in calls if call.date is None}
            if unseen := called - seen:
                workflows = Workflow.objects.filter(tenant=version.workflow.tenant_id, name__in=unseen)
                versions += [one.version for one in workflows.select_related("version")]
                seen |= unseen
    return False


@prepared
def _peek_unresolved(workflow_id: int) -> QuerySet[Run, int]:
    return Run.objects.filter(workflow=workflow_id, is_unresolved=True).values_list("pk", flat=True)[:1]

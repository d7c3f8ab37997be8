"""Find the saved definitions that the site cannot read, as when it has lost a plug-in."""

from apps.core import periodic
from apps.core.db.outages import contained
from apps.core.time_budget import time_budget
from apps.workflows.models import Freshness, Workflow
from apps.workflows.validity import get_valid_definition

BUDGET_SECONDS = 0.05
READ_AT_ONCE = 50

# What is valid changes only with the code or the settings, so each scheduler checks once, a little each tick.
_checked_until: int | None = 0


@periodic.register
def check_definitions() -> None:
    global _checked_until
    if _checked_until is None:
        return
    left = Workflow.objects.filter(pk__gt=_checked_until, version__isnull=False, freshness__isnull=False)
    workflows = list(left.select_related("version", "freshness").order_by("pk")[:READ_AT_ONCE])
    if not workflows:
        _checked_until = None
    for workflow, _ in zip(workflows, time_budget(BUDGET_SECONDS), strict=False):
        with contained(f"check the definition of workflow {workflow.pk}"):
            invalid = None if get_valid_definition(workflow) else workflow.version_id
            if invalid != workflow.freshness.invalid_version:
                Freshness.objects.filter(workflow=workflow).update(invalid_version=invalid)
        _checked_until = workflow.pk

"""Which workflows a workflow nests."""

from apps.workflows.models import Workflow
from apps.workflows.validity import get_valid_definition


def list_nested(workflow: Workflow) -> list[Workflow]:
    """At any depth. One that is missing or no longer valid is left out, since it fails before it loads."""
    known = Workflow.objects.filter(tenant=workflow.tenant_id, archived_at=None).select_related("version")
    found: dict[str, Workflow] = {}
    callees = [workflow]
    while callees:
        names: set[str] = set()
        for callee in callees:
            if definition := get_valid_definition(callee):
                calls = (step.workflow for step in definition.steps_by_id.values())
                names |= {call.name for call in calls if call and call.wait}
                found[callee.name] = callee
        callees = list(known.filter(name__in=names - found.keys()))
    return list(found.values())[1:]

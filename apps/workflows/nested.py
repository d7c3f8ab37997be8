"""Finds the workflows that a workflow calls or nests."""

from apps.engine.definition.flow import CallSpec
from apps.engine.definition.workflow import Definition
from apps.workflows.models import Workflow
from apps.workflows.validity import get_valid_definition


def list_calls(definition: Definition | None) -> dict[str, CallSpec]:
    """Return a definition's calls of workflows, by step id."""
    steps = definition.steps_by_id.items() if definition else ()
    return {name: step.workflow for name, step in steps if step.workflow}


def list_nested(workflow: Workflow) -> list[Workflow]:
    """Return the workflows nested at any depth. A missing or invalid one is left out: it loads nothing."""
    known = Workflow.objects.filter(tenant=workflow.tenant_id, archived_at=None).select_related("version")
    found: dict[str, Workflow] = {}
    callees = [workflow]
    while callees:
        names: set[str] = set()
        for callee in callees:
            if definition := get_valid_definition(callee):
                names |= {call.name for call in list_calls(definition).values() if call.wait}
                found[callee.name] = callee
        callees = list(known.filter(name__in=names - found.keys()))
    return list(found.values())[1:]

"""Binds a confirmation to the facts that were shown with it.

A page that asks for confirmation sends a fingerprint of those facts, and gets it back with the answer. The
service compares it with the fingerprint of the objects that it is about to act on.
"""

import hashlib
import json

from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.workflows.models import Workflow
from apps.workflows.nested import list_nested
from apps.workflows.validity import get_valid_definition


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def check_confirmation(confirmation: str, current: str) -> None:
    """Refuse if the facts have changed. A caller that was shown none, such as a script, is not checked."""
    if confirmation and confirmation != current:
        raise Refused(
            "Nothing was done, because this has changed since it was shown to you. Check it again, and "
            "confirm once more."
        )


def fingerprint_workflow(workflow: Workflow) -> str:
    """Fingerprint the versions of a workflow and those it nests, and their connections' addresses."""
    workflows = [workflow, *list_nested(workflow)]
    names = {name for one in workflows for name in one.list_connections()}
    connections = Connection.objects.filter(tenant=workflow.tenant_id, name__in=names)
    return fingerprint(
        [(one.pk, one.version_id) for one in workflows], {one.name: one.location for one in connections}
    )


def fingerprint_loads(workflow: Workflow) -> str:
    """Fingerprint a workflow, its watermarks and the tables that it replicates."""
    tables = workflow.table_lists.order_by("pk").values_list("items", flat=True)
    definition = get_valid_definition(workflow)
    # A stream's watermarks move faster than anyone could confirm them.
    fields = ["stream"] if definition and definition.is_stream else ["stream", "value"]
    return fingerprint(
        fingerprint_workflow(workflow),
        list(workflow.watermarks.values_list(*fields)),
        [item["target"] for items in tables for item in items],
    )

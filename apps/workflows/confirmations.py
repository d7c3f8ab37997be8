"""Binding a confirmation to what it showed.

Whoever asks for one sends a fingerprint of the facts behind it, and gets it back with the answer. The service
then compares it with that of the very objects that it is about to act on.
"""

import hashlib
import json

from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.workflows.models import Workflow
from apps.workflows.nested import list_nested


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def check_confirmation(confirmation: str, present: str) -> None:
    """A caller that was shown nothing, such as a script, has no `confirmation` and is bound to nothing."""
    if confirmation and confirmation != present:
        raise Refused(
            "Nothing was done, because this has changed since it was shown to you. Check it again, and "
            "confirm once more."
        )


def fingerprint_workflow(workflow: Workflow) -> str:
    """Its version and those of the workflows that it nests, and where their connections lead."""
    workflows = [workflow, *list_nested(workflow)]
    names = {name for one in workflows for name in one.list_connections()}
    connections = Connection.objects.filter(tenant=workflow.tenant_id, name__in=names)
    return fingerprint(
        [(one.pk, one.version_id) for one in workflows], {one.name: one.location for one in connections}
    )


def fingerprint_loads(workflow: Workflow) -> str:
    """The workflow, and how far it has loaded."""
    return fingerprint(
        fingerprint_workflow(workflow), list(workflow.watermarks.values_list("stream", "value"))
    )

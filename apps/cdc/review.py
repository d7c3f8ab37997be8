"""Decides whether a step still needs its slot. This connects to no tenant's system.

Nothing that archives or changes a workflow has to remember the slot: its record is compared with them.
"""

import hashlib
import json
from collections.abc import Mapping

from django.db.models import F, Q, QuerySet

from apps.cdc.models import Subscription
from apps.connections.models import Connection
from apps.core.db.locks import database_now
from apps.engine.definition.placeholders import dump
from apps.engine.definition.workflow import Definition
from apps.workflows.models import Workflow
from apps.workflows.streams import read_bindings
from apps.workflows.validity import get_valid_definition

UNREVIEWED = Q(retired_at=None, is_stray=False) & (
    Q(workflow=None)
    | Q(workflow__archived_at__isnull=False)
    | Q(reviewed_version=None)
    | ~Q(reviewed_version=F("workflow__version"))
)


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def hash_settings(definition: Definition, step: str, locations: Mapping[str, str]) -> str:
    """Hash what decides a step's slot. Its tables and `max_retained` may change without a new one."""
    spec = definition.replicates[step]
    around = (definition.steps_by_id.get(one) for _, one in definition.outline.places[step].chain)
    return digest(
        [spec.source.connection, dump(spec.target), spec.log.slot, spec.log.publication],
        {name: locations[name] for name in spec.connections},
        [one.for_each.key for one in around if one and one.for_each],
        sorted(name for name, parameter in definition.parameters.items() if parameter.own_watermark),
    )


def retire(subscriptions: QuerySet[Subscription], reason: str) -> None:
    """Have the guard drop these slots. The reason follows "since"."""
    now = database_now()
    subscriptions.filter(retired_at=None).update(
        retired_at=now, retired_because=reason, check_at=now, problem="", has_news=True
    )


def review(subscription: Subscription) -> None:
    """Retire a subscription that is no longer needed, or give it the newest version's agent and limit."""
    if subscription.retired_at or subscription.is_stray:
        return
    # A run may register other settings meanwhile.
    same = Subscription.objects.filter(pk=subscription.pk, settings=subscription.settings)
    workflow = Workflow.objects.select_related("version").filter(pk=subscription.workflow_id or 0).first()
    if workflow is None or workflow.archived_at:
        retire(same, f"its workflow was {'archived' if workflow else 'deleted'}")
        return
    values = {"reviewed_version": workflow.version_id, "workflow_name": workflow.name}
    # A definition that is invalid now may become valid again, and the limit still protects the source.
    if definition := get_valid_definition(workflow):
        steps = {
            one.name: step for step, one in read_bindings(workflow.version).items() if not one.is_removed
        }
        step = steps.get(subscription.stream.partition("[")[0], "")
        if reason := _explain_unneeded(subscription, definition, step):
            retire(same, reason)
            return
        limit = definition.replicates[step].log.max_retained
        values |= {"step": step, "max_retained": limit}
        # Otherwise the agent is that of the workflow's last run, which may have been nested in another's.
        if definition.agent or subscription.reviewed_version not in (None, workflow.version_id):
            values["agent"] = workflow.agent
    if any(getattr(subscription, name) != value for name, value in values.items()):
        same.update(**values)


def _explain_unneeded(subscription: Subscription, definition: Definition, step: str) -> str:
    spec = definition.replicates.get(step)
    if not (spec and spec.follows_log):
        return "its step no longer follows the log"
    connections = Connection.objects.filter(tenant=subscription.tenant_id, name__in=spec.connections)
    locations = {one.name: one.location for one in connections}
    if locations.keys() != spec.connections:
        return "a connection of its step was deleted"
    if hash_settings(definition, step, locations) != subscription.settings:
        return "its step's source, target or `log` changed"
    return ""

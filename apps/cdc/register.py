"""Records a step's slot before it is made, and how far its target has got."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import Case, F, Q, QuerySet, When

from apps.cdc import guard
from apps.cdc.models import SOURCE_FIELDS, Subscription, SubscriptionQuerySet, copy_source
from apps.cdc.review import digest, hash_settings, retire, review
from apps.connections.encryption import encrypt
from apps.connections.models import Connection
from apps.core.db.locks import database_now
from apps.engine.catalogue.builtin import POSTGRESQL
from apps.engine.definition.log import LogSettings
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.nodes.models import Node
from apps.workflows.agents import is_remote
from apps.workflows.models import Workflow


def filter_stream(workflow: Workflow, stream: str) -> SubscriptionQuerySet:
    """Return the subscriptions of one step. `stream` is as in `Job.stream`."""
    return Subscription.objects.filter(workflow=workflow, stream=stream.removeprefix(workflow.stream_prefix))


def register_log(
    node: Node, stream: str, endpoints: Mapping[str, Endpoint], log: LogSettings, name: str, server: str
) -> None:
    """Make sure that the guard knows the step's slot. In the steady state this is one SELECT.

    `log` is filled in. `name` is that of the slot that Towpath would make. `server` identifies the source.
    """
    from apps.engine.cdc.log import LogOptions

    options = LogOptions(name, log.slot or "", log.publication or "")
    spec, workflow = node.definition.replicates[node.step], node.workflow
    connections = {name: _to_connection(endpoints[name]) for name in spec.connections}
    locations = {name: one.location for name, one in connections.items()}
    settings = hash_settings(node.definition, node.step, locations)
    location, endpoint = locations[spec.source.connection], endpoints[spec.source.connection]
    identity, own = digest(location, asdict(options)), filter_stream(workflow, stream)
    # A nested workflow that names no agent runs on its caller's, which then has to guard the slot.
    agent = node.definition.agent or (node.agent if is_remote(node.agent) else workflow.agent)
    same = own.filter(identity=identity, settings=settings, retired_at=None)
    if guarded_by := same.values_list("agent", flat=True).first():
        if guarded_by != agent and node.version_id in (None, workflow.version_id):
            same.update(agent=agent)
        return

    assert node.started_at
    # A former slot may have the same name, so it goes before the new one is made.
    former = own.exclude(identity=identity)
    retire(former, "its step's source, target or `log` changed")
    # The guard would otherwise wait for this very node to end, and then release the slot a second time.
    former.filter(retired_at__gte=node.started_at).update(retired_at=node.started_at - timedelta.resolution)
    guard.check_now(former.releasing(), may_connect=not is_remote(node.agent))
    values: dict[str, Any] = {
        "tenant_id": node.tenant_id,
        "tenant_slug": node.run.tenant.slug,
        "workflow_name": workflow.name,
        "step": node.step,
        "options": asdict(options),
        "slot": options.slot or options.name,
        "has_slot": endpoint.kind == POSTGRESQL,
        "owners_key": digest(server, options.slot) if options.slot else "",
        "location": location,
        **_copy_credentials(node.tenant_id, endpoint),
        "networks": list(endpoint.access.networks),
        "agent": agent,
        "settings": settings,
        "max_retained": spec.log.max_retained,
        "check_at": database_now(),
        **dict.fromkeys(("reviewed_version", "retired_at", "synced_at")),
        "retired_because": "",
        "is_stray": False,
        "has_news": False,
    }
    if options.slot:
        _free_owners_slot(node, values, former)
    stream = stream.removeprefix(workflow.stream_prefix)
    try:
        with transaction.atomic():
            Subscription.objects.update_or_create(values, workflow=workflow, stream=stream, identity=identity)
            Subscription.objects.filter(is_stray=True, slot=options.name).delete()
    except IntegrityError:
        if options.slot:
            raise _refuse_shared(options.slot) from None
        raise


def _to_connection(endpoint: Endpoint) -> Connection:
    address = {name: getattr(endpoint, name) for name in SOURCE_FIELDS}
    return Connection(**address, is_trusted=endpoint.access.trusted, agent=endpoint.pinned_to)


def _copy_credentials(tenant_id: int, endpoint: Endpoint) -> dict[str, Any]:
    used = _to_connection(endpoint)
    if endpoint.kind != POSTGRESQL:
        return {"source": {"name": endpoint.name}, "sealed_secrets": ""}  # The guard never connects to it.
    used.sealed_secrets = encrypt(endpoint.secrets)
    stored = Connection.objects.filter(tenant=tenant_id, name=endpoint.name).first()
    return copy_source(stored if stored and stored.location == used.location else used)


def _free_owners_slot(node: Node, values: Mapping[str, Any], former: QuerySet[Subscription]) -> None:
    """Let go of a slot that the tenant's steps have stopped using. Refuse one that Towpath made."""
    if Subscription.objects.filter(slot=values["slot"], owners_key="", retired_at=None).exists():
        raise _refuse_shared(values["slot"])
    holders = Subscription.objects.filter(owners_key=values["owners_key"], tenant=node.tenant_id)
    holders = holders.exclude(workflow=node.workflow, step=node.step, retired_at__isnull=False)
    for holder in holders:
        review(holder)
    guard.check_now(holders.releasing(), may_connect=not is_remote(node.agent))
    Subscription.objects.filter(owners_key=values["owners_key"], is_stray=True).delete()
    # The step's former address may never answer again.
    former.filter(owners_key=values["owners_key"]).update(owners_key="")


def _refuse_shared(slot: str) -> StepError:
    # The other step may be another tenant's, so it is not named.
    return StepError(
        "slot_in_use",
        f"Another step already reads the replication slot {slot}, and each would discard changes that the "
        "other needs. Give each step a slot of its own, or remove `log.slot` so that Towpath makes one.",
    )


def explain_release(workflow: Workflow, stream: str) -> str:
    """Return why the guard gave up the step's position, to follow "since", or "" if it has not."""
    released = filter_stream(workflow, stream).filter(retired_at=None, released_at__isnull=False)
    return released.values_list("released_because", flat=True).first() or ""


def record_sync(workflow: Workflow, stream: str, began_at: datetime, *, is_whole: bool) -> None:
    """Record that a node has applied the log. It began before its snapshot, so lag is never understated.

    Unless it brought all the step's tables to that snapshot, the lag goes on growing.
    """
    filter_stream(workflow, stream).filter(retired_at=None).update(
        synced_at=began_at if is_whole else F("synced_at"),
        released_at=Case(When(Q(released_at__gte=began_at), then="released_at")),
    )

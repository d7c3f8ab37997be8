"""What actions and commands do with slots."""

import json
from collections.abc import Collection, Iterable
from datetime import timedelta

from django.db import transaction

from apps.cdc import guard
from apps.cdc.models import Subscription, SubscriptionQuerySet
from apps.cdc.review import UNREVIEWED, retire, review
from apps.connections.endpoints import find_access
from apps.core.db.locks import database_now
from apps.permissions import audit
from apps.permissions.actors import Actor
from apps.workflows.models import Workflow


def release_for_reset(workflow: Workflow, *, may_connect: bool) -> list[str]:
    """Drop a workflow's slots now, and return a warning for each that is still there.

    An owner's slot cannot be dropped, so it stays within the step's limit instead.
    """
    own = Subscription.objects.filter(workflow=workflow, options__slot="")
    retire(own, "its workflow was reset")
    return guard.check_now(own, may_connect=may_connect)


def release_unneeded(tenant_ids: Iterable[int]) -> list[str]:
    """Drop the slots that a command has just made needless, and return a warning for each that is left."""
    own = Subscription.objects.filter(tenant__in=tenant_ids)
    for subscription in own.filter(UNREVIEWED):
        review(subscription)
    # The scheduler may have retired some first. A source that has failed before would only delay the command.
    return guard.check_now(own.releasing().filter(problem=""))


def retire_tenant(tenant_id: int) -> SubscriptionQuerySet:
    """Have the guard drop all of a tenant's slots, and return their records."""
    own = Subscription.objects.filter(tenant=tenant_id)
    retire(own.live(), "its tenant was deleted")
    return own


def release_for_deletion(tenant_id: int, *, patience: timedelta) -> bool:
    """Return whether a deletion may go on: the guard has tried to drop each slot, or has had time to.

    The records that are left then lose their tenant, and all that the guard does not need.
    """
    own = retire_tenant(tenant_id)
    if not own.exists():
        return True
    own.filter(has_slot=False).delete()
    if own.releasing().filter(problem="", retired_at__gt=database_now() - patience).exists():
        return False
    networks = list(find_access(tenant_id).networks)
    own.update(tenant=None, workflow=None, workflow_name="", step="", stream="", networks=networks)
    return True


def retire_other_items(workflow: Workflow, start: str, keys: Collection[str]) -> None:
    """Retire the subscriptions whose stream goes on from `start` with none of these keys of a loop."""
    streams = workflow.subscriptions.live().values_list("pk", "stream")
    rests = {pk: stream.removeprefix(start) for pk, stream in streams if stream.startswith(start + '"')}
    if gone := [pk for pk, rest in rests.items() if json.JSONDecoder().raw_decode(rest)[0] not in keys]:
        retire(workflow.subscriptions.filter(pk__in=gone), "its loop no longer has the item")


def describe_release(workflow: Workflow) -> list[str]:
    """Return what a reset or archiving does to the workflow's slots, as sentences for a confirmation."""
    slots = list(workflow.subscriptions.live().filter(has_slot=True))
    own = ", ".join(sorted({one.source["name"] for one in slots if not one.is_owners}))
    sentences = [
        f"The replication slot {one.slot} in {one.source['name']} is not dropped, since the database’s "
        "owner made it. It goes on retaining WAL."
        for one in slots
        if one.is_owners
    ]
    if own:
        sentences.append(
            f"Towpath drops its replication slot in {own}, so that no WAL is kept for this workflow. "
            "The next run makes a new one, and compares all rows."
        )
    return sentences


@transaction.atomic
def forget_leftover(*, subscription: Subscription, by: Actor) -> None:
    """Stop trying to drop a slot, and erase the credentials that were kept for it. Only site admins do."""
    if Subscription.objects.leftovers().filter(pk=subscription.pk).delete()[0]:
        details = {"tenant": subscription.tenant_slug, "location": subscription.location}
        audit.record_on_site(by, "slot.forget", subscription.slot, **details)

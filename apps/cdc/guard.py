"""Measures the WAL that each slot retains, and drops those that retain too much or are no longer needed.

It takes no lock and no worker's slot, so it works whatever the runs are doing. Dropping a slot at the wrong
moment costs a comparison, and never a change.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

from django import db
from django.db import transaction
from django.db.models import QuerySet

from apps.cdc.models import Subscription
from apps.cdc.review import review
from apps.connections.endpoints import find_access, unseal
from apps.connections.models import Connection
from apps.core.db import outages
from apps.core.db.locks import database_now
from apps.core.formats import format_size
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from apps.nodes.logs import make_storable
from apps.nodes.models import Node
from apps.permissions import audit

if TYPE_CHECKING:
    from apps.engine.cdc.log import ChangeLog

INTERVAL = timedelta(seconds=30)
ANSWER_SECONDS = 20
# A check that takes longer is left to itself, so healthy sources need few threads and hung ones delay little.
HEAD_START_SECONDS = 0.05

logger = logging.getLogger(__name__)
_threads: dict[int, threading.Thread] = {}  # by subscription, while this process checks it


def start_checks(subscriptions: QuerySet[Subscription], *, if_due: bool = True) -> list[threading.Thread]:
    """Check each subscription in a thread of its own, unless another process has just taken it."""
    started = []
    due = subscriptions.filter(check_at__lte=database_now()) if if_due else subscriptions
    for pk, check_at in list(due.order_by("check_at").values_list("pk", "check_at")):
        unchanged = Subscription.objects.filter(pk=pk, **({"check_at": check_at} if if_due else {}))
        if not unchanged.update(check_at=database_now() + INTERVAL):
            continue
        thread = threading.Thread(target=_check_in_thread, args=[pk], name="guard", daemon=True)
        if _threads.setdefault(pk, thread) is thread:
            thread.start()
            thread.join(HEAD_START_SECONDS)
            started.append(thread)
    return started


def check_now(subscriptions: QuerySet[Subscription]) -> list[str]:
    """Check these subscriptions, and return a warning for each unneeded slot that is left."""
    ids = list(subscriptions.values_list("pk", flat=True))
    if not ids:
        return []
    chosen = Subscription.objects.filter(pk__in=ids)
    for thread in [*filter(None, map(_threads.get, ids))]:
        if thread.is_alive():  # It may have read the record before it was retired.
            thread.join(2 * ANSWER_SECONDS)
    for thread in start_checks(chosen, if_due=False):
        thread.join(2 * ANSWER_SECONDS)
    retrying = "Towpath keeps trying while its scheduler and a worker run."
    return [
        f"{one.explain_leftover()} {one.drop_advice if one.is_stray else f'{one.problem} {retrying}'}"
        for one in chosen.leftovers()
    ]


def _check_in_thread(pk: int) -> None:
    try:
        with outages.contained(f"check subscription {pk}"):
            _check(pk)
    except outages.ERRORS as error:
        outages.note(error)
    finally:
        db.connection.close()
        del _threads[pk]


def _check(pk: int) -> None:
    own = Subscription.objects.filter(pk=pk)
    if found := own.first():
        review(found)
    if (subscription := own.first()) is None:
        return
    # What the source says applies only while no run has taken the subscription up again, or retired it.
    same = own.filter(retired_at=subscription.retired_at, is_stray=subscription.is_stray)
    if not subscription.has_slot:
        same.exclude(retired_at=None).delete()
        return
    may_return = bool(subscription.retired_at) and _may_make_slot(subscription)
    try:
        with _open_log(subscription) as log:
            if subscription.is_stray:
                _watch_stray(subscription, same, log)
            elif subscription.retired_at:
                log.release()
                _conclude_release(subscription, same, may_return=may_return)
            else:
                _enforce_limit(subscription, same, log)
    except StepError as error:
        logger.warning("The slot %s of %s: %s", subscription.slot, subscription.tenant_slug, error.message)
        same.update(problem=make_storable(error.message))


def _may_make_slot(subscription: Subscription) -> bool:
    """Return whether a node that registered before the subscription was retired is still at work."""
    held = Node.objects.filter(lease_until__isnull=False, is_replicate=True)
    return held.filter(
        version__workflow=subscription.workflow_id or 0, started_at__lte=subscription.retired_at
    ).exists()


def _conclude_release(subscription: Subscription, same: QuerySet[Subscription], *, may_return: bool) -> None:
    if may_return:
        same.update(problem="", retained=None, measured_at=database_now())
        return
    # An owner's slot is watched until the owner drops it, unless it was never found.
    stays = subscription.is_owners and (subscription.synced_at or subscription.retained is not None)
    with transaction.atomic():
        is_same = same.update(is_stray=True, problem="") if stays else same.delete()[0]
        if is_same and (subscription.synced_at or not subscription.is_owners):
            _record_release(subscription, subscription.retired_because)


def _watch_stray(subscription: Subscription, same: QuerySet[Subscription], log: "ChangeLog") -> None:
    if (found := log.measure()) is None:
        same.delete()
        return
    same.update(retained=found.bytes, measured_at=database_now(), problem="")
    if (subscription.retained or 0) <= subscription.max_retained < found.bytes:
        same.update(has_news=True)


def _enforce_limit(subscription: Subscription, same: QuerySet[Subscription], log: "ChangeLog") -> None:
    found = log.measure()
    same.update(retained=found and found.bytes, measured_at=database_now(), problem="")
    if found and found.bytes > subscription.max_retained:
        reason = (
            f"Towpath {'advanced' if subscription.is_owners else 'dropped'} the slot {subscription.slot} "
            f"when it retained {format_size(found.bytes)} of WAL, more than the "
            f"{format_size(subscription.max_retained)} of `log.max_retained`"
        )
        # The cause is stored first, since a running node may find its position lost at once.
        same.update(released_at=database_now(), released_because=reason)
        log.release()
        with transaction.atomic():
            same.update(retained=None, released_at=database_now(), released_because=reason, has_news=True)
            _record_release(subscription, f"it retained {found.bytes:,} bytes, past its limit")
    else:
        log.unpublish_keyless()


def _record_release(subscription: Subscription, reason: str) -> None:
    audit.record_by_system(
        subscription.tenant_id,
        "slot.advance" if subscription.is_owners else "slot.drop",
        subscription.slot,
        workflow=subscription.workflow_name,
        connection=subscription.source["name"],
        since=reason,
    )


@contextmanager
def _open_log(subscription: Subscription) -> Iterator["ChangeLog"]:
    """Connect to the source, for a limited time. Any failure is a StepError that holds no secret."""
    from apps.engine.cdc import open_log  # it loads the drivers, which the scheduler does without
    from apps.engine.cdc.log import LogOptions
    from apps.engine.connectors import connect_database

    endpoint, monitor = _load_source(subscription), Monitor()
    options = LogOptions(**subscription.options)
    if subscription.retired_at and not (subscription.synced_at or subscription.is_stray):
        # An owner's slot that Towpath has never read may have been named by mistake, and is left as it is.
        options = replace(options, slot="")
    db.connection.close()  # Sources that hang must not use up the portal's connections.
    try:
        with monitor.stopping_after(ANSWER_SECONDS), connect_database(endpoint, monitor) as source:
            yield open_log(source, options)
    except Stopped:
        message = f"Connection {endpoint.name} did not answer within {ANSWER_SECONDS} seconds."
        raise StepError("timeout", message) from None
    except StepError as error:
        raise StepError(error.code, scrub(error.message, [endpoint])) from None


def _load_source(subscription: Subscription) -> Endpoint:
    access = find_access(subscription.tenant_id or 0)
    if subscription.tenant_id is None:
        access = replace(access, networks=tuple(subscription.networks))
    elif list(access.networks) != subscription.networks:
        # A tenant that is being deleted loses its allowances, after its records have lost their tenant.
        Subscription.objects.filter(pk=subscription.pk).exclude(tenant=None).update(networks=access.networks)
    connection = Connection(tenant_id=0, sealed_secrets=subscription.sealed_secrets, **subscription.source)
    return unseal(connection, access)

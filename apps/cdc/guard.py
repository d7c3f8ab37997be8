"""Measures the WAL that each slot retains, and drops those that retain too much or are no longer needed.

It takes no lock and no worker's slot, so it works whatever the runs are doing. Dropping a slot at the wrong
moment costs a comparison, and never a change.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django import db
from django.db import transaction
from django.db.models import Q, QuerySet

from apps.cdc.models import Subscription
from apps.cdc.review import review
from apps.connections.calls import Call, carry_out
from apps.connections.endpoints import find_access
from apps.connections.models import Connection
from apps.core.db import outages
from apps.core.db.locks import database_now
from apps.core.formats import format_size
from apps.core.waiting_threads import reserve_thread
from apps.engine.errors import StepError
from apps.engine.limits import make_storable
from apps.engine.worker import handlers
from apps.engine.worker.requests import Reply, read_answer
from apps.nodes.models import Node
from apps.permissions import audit
from apps.workflows.agents import list_remote_agents

INTERVAL = timedelta(seconds=30)
# How long `check_now` waits for other processes. A remote agent may be waiting for the portal meanwhile.
REMOTE_SECONDS = 10
POLL_SECONDS = 0.1
# A check that takes longer is left to itself, so healthy sources need few threads and hung ones delay little.
HEAD_START_SECONDS = 0.05

logger = logging.getLogger(__name__)
_threads: dict[int, threading.Thread] = {}  # by subscription, while this process checks it


def start_checks(subscriptions: QuerySet[Subscription], *, if_due: bool = True) -> list[threading.Thread]:
    """Check each subscription in a thread of its own. A remote agent takes its own when it polls."""
    started = []
    for pk, agent in take_checks(subscriptions.exclude(agent__in=list_remote_agents()), if_due=if_due):
        thread = threading.Thread(target=_check_in_thread, args=[pk, agent], name="guard", daemon=True)
        if _threads.setdefault(pk, thread) is thread:
            thread.start()
            thread.join(HEAD_START_SECONDS)
            started.append(thread)
    return started


def take_checks(subscriptions: QuerySet[Subscription], *, if_due: bool = True) -> Iterator[tuple[int, str]]:
    """Take the subscriptions one by one, unless another process just has. Yield each one's id and agent."""
    due = subscriptions.filter(check_at__lte=database_now()) if if_due else subscriptions
    for pk, agent, check_at in list(due.order_by("check_at").values_list("pk", "agent", "check_at")):
        unchanged = Subscription.objects.filter(pk=pk, **({"check_at": check_at} if if_due else {}))
        if unchanged.update(check_at=database_now() + INTERVAL):
            yield pk, agent


def check_now(subscriptions: QuerySet[Subscription], *, may_connect: bool = True) -> list[str]:
    """Check these subscriptions, and return a warning for each unneeded slot that is left.

    The web server connects to no tenant's system. Without `may_connect`, each one's own agent is awaited.
    """
    ids = list(subscriptions.values_list("pk", flat=True))
    if not ids:
        return []
    chosen = Subscription.objects.filter(pk__in=ids)
    awaited = chosen.filter(has_slot=True)
    if may_connect:
        for thread in [*filter(None, map(_threads.get, ids))]:
            if thread.is_alive():  # It may have read the record before it was retired.
                thread.join(2 * handlers.SLOT_SECONDS)
        for thread in start_checks(chosen, if_due=False):
            thread.join(2 * handlers.SLOT_SECONDS)
        awaited = awaited.filter(agent__in=list_remote_agents())
    waiting = _await_agents(awaited)
    retrying = "Towpath keeps trying while its scheduler and a worker run."
    return [
        f"{one.explain_leftover()} {one.drop_advice if one.is_stray else f'{one.problem} {retrying}'}"
        for one in chosen.leftovers().exclude(pk__in=[one.pk for one in waiting])
    ] + [f"{one.explain_leftover()} That waits for the agent {one.agent}." for one in waiting]


def _await_agents(subscriptions: QuerySet[Subscription]) -> list[Subscription]:
    """Give agents a moment to drop the unneeded slots, and return those that they have not tried."""
    now, deadline = database_now(), time.monotonic() + REMOTE_SECONDS
    if not subscriptions.update(check_at=now):
        return []
    untried = subscriptions.filter(retired_at__isnull=False, is_stray=False, problem="")
    untried = untried.filter(Q(measured_at=None) | Q(measured_at__lt=now))
    expected = untried.exclude(agent__in=list_remote_agents().exclude(seen_at__gt=now - INTERVAL))
    if first := expected.first():
        with reserve_thread(first.tenant_id or 0) as may_wait:
            while may_wait and expected.exists() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
    return list(untried)


def _check_in_thread(pk: int, agent: str) -> None:
    try:
        with outages.contained(f"check subscription {pk}"):
            carry_out(plan_check(pk, agent), disconnect=True)
    except outages.ERRORS as error:
        outages.note(error)
    finally:
        db.connection.close()
        del _threads[pk]


def plan_check(pk: int, agent: str) -> Call | None:
    """Return what the agent must ask of a subscription's source, if anything."""
    own = Subscription.objects.filter(pk=pk)
    if found := own.first():
        review(found)
    if (subscription := own.first()) is None:
        return None
    if subscription.agent != agent:
        own.update(check_at=database_now())
    elif not subscription.has_slot:
        _find_same(_name_state(subscription)).exclude(retired_at=None).delete()
    elif subscription.retired_at and not subscription.is_stray:
        return _plan(
            subscription, handlers.release_slot, record_release, may_return=_may_make_slot(subscription)
        )
    else:
        return _plan(subscription, handlers.measure_slot, record_measurement)
    return None


def _plan(
    subscription: Subscription, handler: Callable[..., Any], then: Callable[..., Call | None], **context: Any
) -> Call:
    arguments = {"options": subscription.options}
    if subscription.retired_at and not (subscription.synced_at or subscription.is_stray):
        # An owner's slot that Towpath has never read may have been named by mistake, and is left as it is.
        arguments["options"] = subscription.options | {"slot": ""}
    if handler is handlers.measure_slot:
        arguments["max_retained"] = None if subscription.is_stray else subscription.max_retained
    tenant_id, networks = subscription.tenant_id or 0, subscription.networks
    if tenant_id and (networks := list(find_access(tenant_id).networks)) != subscription.networks:
        # A tenant that is being deleted loses its allowances, after its records have lost their tenant.
        Subscription.objects.filter(pk=subscription.pk).exclude(tenant=None).update(networks=networks)
    source = Connection(
        tenant_id=tenant_id, sealed_secrets=subscription.sealed_secrets, **subscription.source
    )
    context["state"] = _name_state(subscription)
    return Call(source, handler, arguments, then, context, subscription.tenant_slug, networks)


def _name_state(subscription: Subscription) -> dict[str, Any]:
    retired_at = subscription.retired_at and subscription.retired_at.isoformat()
    return {"pk": subscription.pk, "retired_at": retired_at, "is_stray": subscription.is_stray}


def _find_same(state: Mapping[str, Any]) -> QuerySet[Subscription]:
    """What the source says applies only while no run has taken the subscription up again, or retired it."""
    return Subscription.objects.filter(**state)


def _may_make_slot(subscription: Subscription) -> bool:
    """Return whether a node that registered before the subscription was retired is still at work."""
    held = Node.objects.filter(lease_until__isnull=False, is_replicate=True)
    return held.filter(
        version__workflow=subscription.workflow_id or 0, started_at__lte=subscription.retired_at
    ).exists()


def record_release(reply: Reply, state: dict[str, Any], may_return: bool) -> None:
    same = _find_same(state)
    if (subscription := same.first()) is None:
        return
    with _noting_problem(subscription, same):
        read_answer(handlers.release_slot, reply)
        if may_return:
            same.update(problem="", retained=None, measured_at=database_now())
            return
        # An owner's slot is watched until the owner drops it, unless it was never found.
        stays = subscription.is_owners and (subscription.synced_at or subscription.retained is not None)
        with transaction.atomic():
            is_same = same.update(is_stray=True, problem="") if stays else same.delete()[0]
            if is_same and (subscription.synced_at or not subscription.is_owners):
                _audit_release(subscription, subscription.retired_because)


def record_measurement(reply: Reply, state: dict[str, Any]) -> Call | None:
    """Store what a slot retains. Past a step's limit, return the call that releases it."""
    same = _find_same(state)
    if (subscription := same.first()) is None:
        return None
    with _noting_problem(subscription, same):
        retained, limit = read_answer(handlers.measure_slot, reply), subscription.max_retained
        same.update(retained=retained, measured_at=database_now(), problem="")
        if subscription.is_stray:
            if retained is None:
                same.delete()
            elif (subscription.retained or 0) <= limit < retained:
                same.update(has_news=True)
        elif retained and retained > limit:
            # The cause is stored first, since a running node may find its position lost at once.
            same.update(released_at=database_now(), released_because=_explain_excess(subscription, retained))
            return _plan(subscription, handlers.release_slot, record_excess, retained=retained)
    return None


def record_excess(reply: Reply, state: dict[str, Any], retained: int) -> None:
    """Record that a slot was released for passing its limit."""
    same = _find_same(state)
    if (subscription := Subscription.objects.filter(pk=state["pk"]).first()) is None:
        return
    with _noting_problem(subscription, same), transaction.atomic():
        read_answer(handlers.release_slot, reply)
        reason = _explain_excess(subscription, retained)
        same.update(retained=None, released_at=database_now(), released_because=reason, has_news=True)
        _audit_release(subscription, f"it retained {retained:,} bytes, past its limit")


def _explain_excess(subscription: Subscription, retained: int) -> str:
    return (
        f"Towpath {'advanced' if subscription.is_owners else 'dropped'} the slot {subscription.slot} "
        f"when it retained {format_size(retained)} of WAL, more than the "
        f"{format_size(subscription.max_retained)} of `log.max_retained`"
    )


@contextmanager
def _noting_problem(subscription: Subscription, same: QuerySet[Subscription]) -> Iterator[None]:
    try:
        yield
    except StepError as error:
        logger.warning("The slot %s of %s: %r", subscription.slot, subscription.tenant_slug, error.message)
        same.update(problem=make_storable(error.message))


def _audit_release(subscription: Subscription, reason: str) -> None:
    audit.record_by_system(
        subscription.tenant_id,
        "slot.advance" if subscription.is_owners else "slot.drop",
        subscription.slot,
        workflow=subscription.workflow_name,
        connection=subscription.source["name"],
        since=reason,
    )

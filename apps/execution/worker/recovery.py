"""Recover the nodes of lost workers.

To settle a claim is to ask the target's ledger whether it committed and, if not, to fence it for good.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING
from uuid import UUID

from django.conf import settings

from apps.connections.endpoints import load_endpoints
from apps.core.db.locks import (
    BRIEF_SECONDS,
    QUEUE_SECONDS,
    Busy,
    database_now,
    lock_run,
)
from apps.core.db.outages import contained
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError
from apps.engine.job import Table
from apps.execution.orchestration.advance import advance, error_boundary, finish_node
from apps.execution.orchestration.finish import Outcome, count_rolled_back, end_node, succeed
from apps.execution.orchestration.lock_waiters import wake_waiters
from apps.execution.worker import queue
from apps.execution.worker.claims import lease_from
from apps.locks.models import Lock
from apps.locks.services import find_unsettled, mark_releasing, release_locks
from apps.nodes.logs import log
from apps.nodes.models import Node, RejectPart
from apps.runs.models import Run, Scope
from apps.runs.status import OUTCOME_UNKNOWN, Status
from apps.workflows.models import DEFAULT_AGENT
from apps.workflows.validity import get_valid_definition

if TYPE_CHECKING:
    from apps.engine.job import Settlement

MAX_LOSSES = 3  # a step that kills its worker must not go on doing so
TIMEOUT_IN_LEASES = 3  # how long recovery may fail before the outcome is declared unknown

logger = logging.getLogger(__name__)


def sweep_leases() -> None:
    """Take back the nodes whose leases have run out. This connects to no tenant's system."""
    unsettled, timeout = set(), timedelta(seconds=TIMEOUT_IN_LEASES * settings.TOWPATH_LEASE_SECONDS)
    expired = Node.objects.filter(lease_until__lt=database_now()).order_by()
    busy_runs = set()
    for pk, tenant_id, run_id in list(expired.values_list("pk", "tenant", "run")):
        if run_id in busy_runs:
            continue
        busy_runs.add(run_id)
        with suppress(Busy), lock_run(tenant_id, run_id, wait=BRIEF_SECONDS) as now:
            busy_runs.remove(run_id)
            node = expired.filter(pk=pk).select_related("run").lock().first()
            if node is None:
                continue
            with error_boundary(node.run_id, now):
                if node.lost_at is None:
                    take_back(node, now, "Its worker was lost.")
                elif now - node.lost_at > timeout:
                    _end_unknown(
                        node, now, "No worker could ask the target whether it committed.", unsettled=True
                    )
                else:
                    unsettled.add(node.agent)
    for agent in unsettled:
        queue.wake_for_recovery(agent)


def take_back(node: Node, now: datetime, reason: str, *, code: str = "worker_lost") -> None:
    """Take a claimed node from its worker. Call it under the run's lock."""
    node.error, node.error_code = reason, code
    if not node.has_begun:
        _end_harmlessly(node, now)
    elif node.target_connection:
        hand_to_recovery(node, now, reason, code=code)
    elif node.spec.is_repeatable:
        _end_harmlessly(node, now)
    else:
        _end_unknown(node, now, "Nothing records what this kind of step did.")


def hand_to_recovery(node: Node, now: datetime, reason: str, *, code: str = "worker_lost") -> None:
    """Mark a node as lost, so that its worker can no longer write to it. Call it under the run's lock."""
    Node.objects.filter(pk=node.pk).update(lost_at=now, lease_until=now, error=reason, error_code=code)
    mark_releasing(node)
    log(node.run_id, node, f"{reason} Asking the target what happened.", logging.WARNING)
    queue.wake_for_recovery(node.agent)


def recover_lost_nodes(agent: str) -> None:
    agents = [agent, queue.FOREGROUND] if agent == DEFAULT_AGENT else [agent]
    lost = Node.objects.filter(lease_until__isnull=False, lost_at__isnull=False)
    # A target that hangs is asked once, and after the others, so that it holds up no other tenant.
    silent: set[tuple[int, str | None]] = set()
    for waiting in list(lost.filter(agent__in=agents).order_by("lease_until")):
        pk, target = waiting.pk, _find_target(waiting)
        if target is None or target in silent:
            continue
        now, own = database_now(), lost.filter(pk=pk)
        if not own.filter(lease_until__lte=now).update(lease_until=lease_from(now)):
            continue
        if (settlement := _ask_target(waiting)) is None:
            silent.add(target)
        else:
            with suppress(Busy), lock_run(waiting.tenant_id, waiting.run_id, wait=QUEUE_SECONDS) as now:
                if fresh := own.select_related("run").lock().first():
                    with error_boundary(fresh.run_id, now):
                        _conclude(fresh, settlement, now)
                continue
        own.update(lease_until=database_now() + timedelta(seconds=settings.TOWPATH_TICK_SECONDS))


def settle_earlier_claims(
    node: Node, target: Endpoint, tables: list[Table], disconnect: Callable[[], None]
) -> Outcome | None:
    """Before a node writes, make sure that no claim of unknown outcome can still commit to its tables.

    If an earlier attempt at this very step turns out to have committed, return that outcome.
    """
    unsettled = find_unsettled(node) if tables else []
    if unsettled or node.doubted_claims:
        disconnect()  # Settling needs a connection too, and the target's user may be allowed only one.
    settle_each(unsettled, node, target)
    for claim in node.doubted_claims:
        if (settlement := _settle(target, UUID(claim))).outcome == "done":
            RejectPart.objects.filter(run=node.run_id, node__claim=claim).update(node=node)
            return succeed(settlement.counts, settlement.warnings, replace(settlement.result, marks=()))
    return None


def settle_each(unsettled: list[Node], node: Node, target: Endpoint) -> None:
    """Settle earlier nodes through the connection that `node` writes to."""
    for earlier in unsettled:
        # Another connection to the same table may keep its ledger in another schema.
        is_its_own = _find_target(earlier) == (node.tenant_id, target.name)
        settle_late(earlier, target, is_its_own=is_its_own)


def settle_late(node: Node, target: Endpoint, *, is_its_own: bool = True) -> None:
    """Replace "outcome unknown" by what really happened. Only its own ledger can say it wrote nothing."""
    settlement = _settle(target, node.claim)
    with lock_run(node.tenant_id, node.run_id) as now:
        if not (keys := release_locks(node)):
            return
        wake_waiters(keys)
        if settlement.outcome != "done" and not (settlement.outcome == "fenced" and is_its_own):
            return
        node = Node.objects.select_related("run").get(pk=node.pk)
        log(node.run_id, node, "The target has now said what this step did.", logging.WARNING)
        if settlement.outcome == "done":
            message = "The step's worker was lost, but the step had committed. Restart goes on after it."
            end_node(node, succeed(settlement.counts, settlement.warnings, settlement.result), now)
            with error_boundary(node.run_id, now):
                _go_on_after(node, now)
        else:
            message = "The step's worker was lost. It wrote nothing, so it is safe to run again."
            end_node(node, Outcome(Status.ERROR, node.counts, error_code="worker_lost", error=message), now)
        for above in (Run.objects.filter(pk=node.run_id), Node.objects.filter(pk__in=node.ancestors)):
            above.filter(error_step=node.path, error_code=OUTCOME_UNKNOWN).update(
                error_code="worker_lost", error=message
            )


def fence_unsettled_claims(tenant_id: int, *, may_connect: bool) -> bool:
    """Try once to fence a tenant's claims of unknown outcome, and drop their markers. Return if none is left.

    Once the tenant is deleted, the next holder of such a table, who may be another tenant, cannot do it.
    """
    markers = Lock.objects.filter(state=Lock.State.UNSETTLED, node__tenant=tenant_id)
    for node in Node.objects.filter(pk__in=markers.values("node")):
        if not may_connect:
            return False
        # Only another agent's own workers can reach its targets.
        if node.agent in (DEFAULT_AGENT, queue.FOREGROUND) and _find_target(node):
            _ask_target(node)
        release_locks(node)
    return True


def _find_target(node: Node) -> tuple[int, str | None] | None:
    """Return the tenant and the connection that the node writes to, if its definition is still valid."""
    with contained(f"find the target of node {node.pk}"):
        return (node.tenant_id, node.target_connection) if get_valid_definition(node) else None
    return None


def _go_on_after(node: Node, now: datetime) -> None:
    """If another branch has kept its run going, the steps that it held up can run after all."""
    run, scope = node.run, node.parent
    if node.is_current and run.is_active and (scope is None or scope.is_active):
        run.nodes.filter(parent=scope, is_current=True, is_blocked=True).delete()
        advance(run, now, [scope])


def _ask_target(node: Node) -> "Settlement | None":
    name = node.target_connection
    assert name is not None
    endpoints: dict[str, Endpoint] = {}
    with contained(f"settle node {node.pk}"):
        try:
            endpoints = load_endpoints(node.tenant_id, [name])
            return _settle(endpoints[name], node.claim)
        except StepError as error:
            logger.warning("Node %s cannot be settled yet: %s", node.pk, scrub(error.message, endpoints))
    return None


def _settle(target: Endpoint, claim: UUID | None) -> "Settlement":
    from apps.engine import ledger  # it loads the drivers, which the scheduler and the web server do without

    assert claim is not None
    return ledger.settle(target, claim)


def _conclude(node: Node, settlement: "Settlement", now: datetime) -> None:
    if settlement.outcome == "done":
        log(node.run_id, node, "The step had committed.")
        finish_node(node, succeed(settlement.counts, settlement.warnings, settlement.result), now)
    # On some systems a schema change commits by itself.
    elif settlement.outcome == "fenced" or (node.spec.is_repeatable and node.run.scope != Scope.SCHEMA):
        _end_harmlessly(node, now)
    else:
        _end_unknown(node, now, "It runs outside a transaction, so some of its work may have stayed.")


def _end_harmlessly(node: Node, now: datetime) -> None:
    """End a step that wrote nothing or may be repeated, and retry it where that is right."""
    counts, losses = count_rolled_back(node.counts), node.losses + 1
    if node.status == Status.STOPPING:
        finish_node(node, Outcome(Status.CANCELLED, counts), now)
    elif node.error_code == "timeout":
        finish_node(node, Outcome(Status.FAILED, counts, error_code="timeout", error=node.error), now)
    else:
        again = losses < MAX_LOSSES and not (node.run.scope == Scope.SCHEMA and node.has_begun)
        ending = (
            "Trying again." if again else f"Towpath gave up after {losses} of these." if node.losses else ""
        )
        wrote = "may be repeated" if node.has_begun and node.spec.idempotent else "wrote nothing"
        error = f"{node.error} The step {wrote}. {ending}".strip()
        finish_node(
            node, Outcome(Status.ERROR, counts, error_code="worker_lost", error=error), now, again=again
        )


def _end_unknown(node: Node, now: datetime, why: str, *, unsettled: bool = False) -> None:
    error = f"{node.error} {why} Its outcome is unknown, so look at the target before you run it again."
    counts = count_rolled_back(node.counts)
    finish_node(
        node, Outcome(Status.ERROR, counts, error_code=OUTCOME_UNKNOWN, error=error, unsettled=unsettled), now
    )

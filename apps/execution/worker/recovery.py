"""Recover the nodes of lost workers.

To settle a claim is to ask the target's ledger whether it committed and, if not, to fence it for good.
"""

import logging
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from apps.connections.calls import Call, answer_call
from apps.connections.models import Connection
from apps.core import broker
from apps.core.db.locks import (
    BRIEF_SECONDS,
    QUEUE_SECONDS,
    Busy,
    database_now,
    lock_run,
)
from apps.core.db.outages import contained
from apps.engine.errors import StepError
from apps.engine.job import Result, Settlement
from apps.engine.worker import handlers
from apps.engine.worker.portal import BadReport
from apps.engine.worker.requests import Reply, read_answer
from apps.execution.models import UnsettledClaim
from apps.execution.orchestration.advance import advance, error_boundary, finish_node
from apps.execution.orchestration.finish import Outcome, count_rolled_back, end_node, succeed
from apps.execution.orchestration.lock_waiters import wake_waiters
from apps.execution.worker import queue
from apps.execution.worker.checks import check_settlement
from apps.execution.worker.claims import lease_from
from apps.locks.models import Lock
from apps.locks.services import mark_releasing, release_locks
from apps.nodes.logs import log
from apps.nodes.models import Node
from apps.runs.models import Run, Scope
from apps.runs.status import OUTCOME_UNKNOWN, Status
from apps.tenants.models import Tenant
from apps.workflows.agents import is_remote, list_remote_agents
from apps.workflows.models import DEFAULT_AGENT
from apps.workflows.validity import get_valid_definition

MAX_LOSSES = 3  # a step that kills its worker must not go on doing so
TIMEOUT_IN_LEASES = 3  # how long recovery may fail before the outcome is declared unknown
# Between later tries. They grow rare, so that a wrong password is not tried often enough to lock an account.
MAX_PAUSE_SECONDS = 6 * 3600
FENCE_WAIT = timedelta(minutes=2)  # how long a tenant's deletion waits for another agent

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
    """Settle, in this process, the agent's claims that are due."""
    # A target that hangs is asked once, and after the others, so that it holds up no other tenant.
    silent: set[tuple[int, str | None]] = set()
    for call in take_settlements(agent, silent):
        reply = answer_call(call)
        if reply.error:
            silent.add((call.connection.tenant_id, call.connection.name))
        with contained(f"settle node {call.context['node']}"):
            call.conclude(reply)


def find_lost(agent: str, now: datetime | Now) -> QuerySet[Node]:
    """Return the agent's lost nodes that nobody is settling."""
    agents = [agent, queue.FOREGROUND] if agent == DEFAULT_AGENT else [agent]
    return Node.objects.filter(lease_until__lte=now, lost_at__isnull=False, agent__in=agents)


def find_due_claims(agent: str, now: datetime | Now) -> QuerySet[UnsettledClaim]:
    return UnsettledClaim.objects.filter(agent=agent, retry_at__lte=now)


def take_settlements(agent: str, busy: Container[tuple[int, str | None]]) -> Iterator[Call]:
    """Take the agent's due claims one by one, except those of the `busy` tenants and connections."""
    for node in list(find_lost(agent, database_now()).order_by("lease_until")):
        if (target := _find_target(node)) and target not in busy:
            now = database_now()
            is_taken = find_lost(agent, now).filter(pk=node.pk).update(lease_until=lease_from(now))
            if is_taken and (call := _plan_settlement(node, agent)):
                yield call
    for claim in list(find_due_claims(agent, database_now()).select_related("node").order_by("retry_at")):
        if (target := _find_target(claim.node)) not in busy:
            now, pause = database_now(), settings.TOWPATH_LEASE_SECONDS * 2 ** min(claim.attempts, 20)
            own = find_due_claims(agent, now).filter(pk=claim.pk)
            retry_at = now + timedelta(seconds=min(pause, MAX_PAUSE_SECONDS))
            is_taken = own.update(attempts=claim.attempts + 1, retry_at=retry_at)
            if is_taken and target and (call := _plan_settlement(claim.node, agent)):
                yield call


def name_claim(node: Node, agent: str) -> dict[str, Any]:
    """Return the context for `record_settlement`. `agent` is the one that is asked."""
    return {
        "node": node.pk,
        "claim": str(node.claim),
        "is_checked": is_remote(agent) or is_remote(node.agent),
    }


def record_settlement(reply: Reply, node: int, claim: str, is_checked: bool) -> None:
    """Conclude a lost node, or one whose outcome was declared unknown, by what its target has said."""
    own = Node.objects.filter(pk=node, claim=claim)
    lost = own.filter(lease_until__isnull=False, lost_at__isnull=False)
    if (found := own.first()) is None:
        return
    try:
        settlement = read_answer(handlers.settle, reply)
        if settlement.outcome == "done" and is_checked:
            settlement = _check_settlement(found, settlement)
        with lock_run(found.tenant_id, found.run_id, wait=QUEUE_SECONDS) as now:
            if fresh := lost.select_related("run").lock().first():
                with error_boundary(fresh.run_id, now):
                    _conclude(fresh, settlement, now)
            elif own.filter(lease_until=None).exists():
                _conclude_late(found, settlement, now)
        return
    except StepError as error:
        logger.warning("Node %s cannot be settled yet: %r", node, error.message)
    except Busy:
        pass
    lost.update(lease_until=database_now() + timedelta(seconds=settings.TOWPATH_TICK_SECONDS))


def _check_settlement(node: Node, settlement: Settlement) -> Settlement:
    try:
        return check_settlement(node, settlement)
    except BadReport as error:
        if node.is_log:  # Its outputs are all that says what happened to each table.
            raise StepError("malformed_answer", str(error)) from None
        warning = f"The step had committed, but its outputs were refused. {error}"
        return replace(settlement, result=Result(), warnings=[*settlement.warnings, warning])


def wake_for_unsettled_claims() -> None:
    due = UnsettledClaim.objects.filter(retry_at__lte=timezone.now()).exclude(agent__in=list_remote_agents())
    for agent in due.values_list("agent", flat=True).distinct():
        if broker.count_messages(f"settle.{agent}") == 0:
            queue.wake_for_recovery(agent)


def settle_late(node: Node, settlement: Settlement, *, through: Node) -> None:
    """Replace "outcome unknown" by what the target of a later node has said."""
    # Another connection to the same table may keep its ledger elsewhere, and cannot say it wrote nothing.
    is_its_own = _find_target(node) == (through.tenant_id, through.target_connection)
    with lock_run(node.tenant_id, node.run_id) as now:
        _conclude_late(node, settlement, now, is_its_own=is_its_own)


def _conclude_late(node: Node, settlement: Settlement, now: datetime, *, is_its_own: bool = True) -> None:
    keys, (was_awaited, _) = release_locks(node), UnsettledClaim.objects.filter(node=node).delete()
    if not (keys or was_awaited):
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
    if not node.is_current:
        return
    for above in (Run.objects.filter(pk=node.run_id), Node.objects.filter(pk__in=node.ancestors)):
        above.filter(error_step=node.path, error_code=OUTCOME_UNKNOWN).update(
            error_code="worker_lost", error=message
        )


def fence_unsettled_claims(tenant: Tenant, *, may_connect: bool) -> bool:
    """Try once to fence a tenant's claims of unknown outcome, and drop their markers. Return if none is left.

    Once the tenant is deleted, the next holder of such a table, who may be another tenant, cannot do it.
    """
    assert tenant.deleting_since
    markers, is_done = Lock.objects.filter(state=Lock.State.UNSETTLED, node__tenant=tenant), True
    for node in Node.objects.filter(pk__in=markers.values("node")):
        if not may_connect:
            return False
        agent, now = choose_settling_agent(node), database_now()
        if _find_target(node) and agent == DEFAULT_AGENT:
            if call := _plan_settlement(node, agent):
                answer_call(call)
        elif _find_target(node) and now < tenant.deleting_since + FENCE_WAIT:
            # Only that agent can reach its targets, and it drops the markers itself.
            UnsettledClaim.objects.update_or_create({"agent": agent, "retry_at": now}, node=node)
            is_done = False
            continue
        release_locks(node)
    return is_done


def choose_settling_agent(node: Node) -> str:
    """Return the agent that can reach a node's target. The connection may have moved since the node ran."""
    connection = _find_connection(node) if _find_target(node) else None
    own = DEFAULT_AGENT if node.agent == queue.FOREGROUND else node.agent
    return (connection and connection.agent) or own


def _find_connection(node: Node) -> Connection | None:
    return Connection.objects.filter(tenant=node.tenant_id, name=node.target_connection).first()


def _plan_settlement(node: Node, agent: str) -> Call | None:
    if (connection := _find_connection(node)) is None:
        logger.warning("Node %s cannot be settled yet: its connection is gone.", node.pk)
    elif connection.agent in ("", agent):
        return Call(
            connection, handlers.settle, {"claim": node.claim}, record_settlement, name_claim(node, agent)
        )
    else:
        UnsettledClaim.objects.filter(node=node).update(agent=connection.agent, retry_at=database_now())
    return None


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


def _conclude(node: Node, settlement: Settlement, now: datetime) -> None:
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
    if unsettled:
        UnsettledClaim.objects.update_or_create(
            {"agent": choose_settling_agent(node), "retry_at": now}, node=node
        )
    finish_node(
        node, Outcome(Status.ERROR, counts, error_code=OUTCOME_UNKNOWN, error=error, unsettled=unsettled), now
    )

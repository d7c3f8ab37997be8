"""Finding out what a lost claim did. The target's ledger decides, and the portal keeps a copy."""

import logging
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from django.conf import settings

from apps.connections.endpoints import load_endpoints
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError
from apps.execution import hints
from apps.execution.advancing import advance
from apps.execution.ending import Outcome, count_rolled_back, end_node, retry_node, succeed
from apps.execution.transitions import lease_from, read_clock, transition
from apps.locks.services import find_unsettled, mark_releasing, release_locks
from apps.nodes.logs import log
from apps.nodes.models import Node
from apps.runs.models import Run
from apps.runs.status import Status

if TYPE_CHECKING:
    from apps.engine.ledger import Settlement

MAX_LOSSES = 3  # a step that kills its worker must not go on doing so
PATIENCE_IN_LEASES = 3  # how long settling may fail before the outcome is declared unknown

logger = logging.getLogger(__name__)


def sweep_leases() -> None:
    """Take back the nodes whose leases have run out. It touches only the portal's database and the broker."""
    for pk in list(Node.objects.filter(lease_until__lt=read_clock()).values_list("pk", flat=True)):
        with transition() as now:
            if node := Node.objects.select_related("run").filter(pk=pk, lease_until__lt=now).first():
                _take_back(node, now)


def hand_to_settling(node: Node, now: datetime, reason: str) -> None:
    """From here on the node's worker cannot write to it. Call it inside a transition."""
    Node.objects.filter(pk=node.pk).update(lost_at=now, lease_until=now, error=reason)
    mark_releasing(node)
    log(node.run_id, node, f"{reason} Asking the target what happened.", logging.WARNING)
    hints.hint_settling(node.agent)


def settle_lost_claims(agent: str) -> None:
    agents = [agent, hints.FOREGROUND] if agent == hints.DEFAULT_AGENT else [agent]
    lost = Node.objects.filter(lease_until__isnull=False, lost_at__isnull=False)
    for pk in list(lost.filter(agent__in=agents).values_list("pk", flat=True)):
        with transition() as now:
            if not lost.filter(pk=pk, lease_until__lte=now).update(lease_until=lease_from(now)):
                continue
            node = lost.get(pk=pk)
        settlement = _ask_target(node)
        with transition() as now:
            if settlement is None:
                lost.filter(pk=pk).update(lease_until=now + timedelta(seconds=settings.TOWPATH_TICK_SECONDS))
            elif fresh := lost.select_related("run").filter(pk=pk).first():
                _conclude(fresh, settlement, now)


def settle_earlier_claims(node: Node, target: Endpoint) -> None:
    """Before a node writes, make sure that no claim of unknown outcome can still commit to its tables."""
    for earlier in find_unsettled(node):
        settlement = _settle(target, earlier)
        with transition() as now:
            if release_locks(earlier):
                _conclude_late(Node.objects.select_related("run").get(pk=earlier.pk), settlement, now)


def _conclude_late(node: Node, settlement: "Settlement", now: datetime) -> None:
    """Replace "outcome unknown" by what really happened, so that a restart neither repeats nor omits it."""
    log(node.run_id, node, "The target has now said what this step did.", logging.WARNING)
    if settlement.outcome == "open":
        return
    if settlement.outcome == "done":
        outcome = succeed(settlement.counts, settlement.warnings, settlement.result)
    else:
        error = "The step's worker was lost. It wrote nothing, so it is safe to run again."
        outcome = Outcome(Status.ERROR, node.counts, error_code="worker_lost", error=error)
    end_node(node, outcome, now)
    if node.run.error_step == node.path:
        error = (
            outcome.error
            or "The step's worker was lost, but the step had committed. Later steps did not run."
        )
        Run.objects.filter(pk=node.run_id).update(error_code="worker_lost", error=error)


def _take_back(node: Node, now: datetime) -> None:
    if node.lost_at is None:
        node.error = f"The worker {node.worker} was lost."
        if not node.has_begun:
            _end_unwritten(node, now)
        elif node.spec.action.target_connection:
            hand_to_settling(node, now, node.error)
        else:
            _end_unknown(node, now, "Nothing records what this kind of step did.")
    elif now - node.lost_at > timedelta(seconds=PATIENCE_IN_LEASES * settings.TOWPATH_LEASE_SECONDS):
        _end_unknown(node, now, "No worker could ask the target whether the step committed.", unsettled=True)
    else:
        hints.hint_settling(node.agent)


def _ask_target(node: Node) -> "Settlement | None":
    name = node.spec.action.target_connection
    assert name is not None
    endpoints: dict[str, Endpoint] = {}
    try:
        endpoints = load_endpoints(node.tenant_id, [name])
        return _settle(endpoints[name], node)
    except StepError as error:
        logger.warning("Node %s cannot be settled yet: %s", node.pk, scrub(error.message, endpoints))
        return None


def _settle(target: Endpoint, node: Node) -> "Settlement":
    from apps.engine import ledger  # it loads the drivers, which the clock and the web server do without

    assert node.claim is not None
    return ledger.settle(target, node.claim)


def _conclude(node: Node, settlement: "Settlement", now: datetime) -> None:
    if settlement.outcome == "done":
        log(node.run_id, node, "The step had committed.")
        end_node(node, succeed(settlement.counts, list(settlement.warnings), settlement.result), now)
        advance(node.run, now)
    elif settlement.outcome == "fenced":
        _end_unwritten(node, now)
    else:
        _end_unknown(node, now, "The step runs outside a transaction, so some of its work may have stayed.")


def _end_unwritten(node: Node, now: datetime) -> None:
    losses = node.losses + 1
    outcome = Outcome(Status.CANCELLED, count_rolled_back(node.counts))
    if node.status == Status.STOPPING:
        end_node(node, outcome, now)
    else:
        again = losses < MAX_LOSSES
        ending = "Trying again." if again else f"That has happened {losses} times, so Towpath gave up."
        error = f"{node.error} The step wrote nothing. {ending}"
        end_node(node, replace(outcome, status=Status.ERROR, error_code="worker_lost", error=error), now)
        if again:
            retry_node(node, now, losses=losses)
    advance(node.run, now)


def _end_unknown(node: Node, now: datetime, why: str, *, unsettled: bool = False) -> None:
    error = f"{node.error} {why} Its outcome is unknown, so look at the target before you run it again."
    counts = count_rolled_back(node.counts)
    end_node(
        node,
        Outcome(Status.ERROR, counts, error_code="outcome_unknown", error=error, unsettled=unsettled),
        now,
    )
    advance(node.run, now)

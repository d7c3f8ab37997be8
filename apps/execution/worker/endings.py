"""Act on how a node's attempt ended. The caller holds the run's lock, and has checked the claim."""

import logging
from dataclasses import replace
from datetime import datetime

from apps.engine.limits import make_storable
from apps.engine.monitor import Counts
from apps.engine.worker.endings import FAILED_TABLE, Ended, Ending, Listing
from apps.execution.orchestration import loops, replicas
from apps.execution.orchestration.advance import advance, finish_node
from apps.execution.orchestration.finish import Outcome, count_rolled_back, succeed
from apps.execution.orchestration.lock_waiters import wake_waiters
from apps.execution.orchestration.run_status import refresh_status
from apps.execution.worker import file_wait, queue
from apps.execution.worker.claims import UNCLAIMED, find_held
from apps.execution.worker.postponed_tables import postpone_failed
from apps.execution.worker.recovery import take_back
from apps.locks.services import release_locks
from apps.nodes.counts import set_counts
from apps.nodes.logs import log
from apps.nodes.models import Node, RejectPart
from apps.runs.status import Status
from apps.workflows.watermarks import record_table_uses


def conclude(ending: Ending, node: Node, now: datetime) -> None:
    match ending.how:
        case Ended.FINISHED if ending.listing:
            _open_loop(ending.listing, make_storable(" ".join(ending.warnings)), node, now)
        case Ended.FINISHED:
            if ending.adopted:
                RejectPart.objects.filter(run=node.run_id, node__claim=ending.adopted).update(node=node)
            finish_node(node, succeed(ending.progress.counts, ending.warnings, ending.result), now)
        case Ended.NO_WORK:
            finish_node(node, Outcome(Status.NO_WORK), now)
        case Ended.FAILED | Ended.BROKEN:
            _fail(ending, node, now)
        case Ended.STOPPED | Ended.TIMED_OUT | Ended.SHUT_DOWN:
            _conclude_stop(ending, node, now)
        case Ended.AWAITING_FILE:
            _await_file(ending, node, now)
        case Ended.IN_DOUBT:
            code = "timeout" if ending.error_code == "timeout" else "worker_lost"
            take_back(node, now, make_storable(ending.error), code=code)


def _fail(ending: Ending, node: Node, now: datetime) -> None:
    if node.is_log:  # Keep only the rejected rows that may explain the failure, which are those of its table.
        node.reject_parts.exclude(table=ending.result.outputs.get(FAILED_TABLE, {}).get("table", "")).delete()
    outcome = Outcome(
        Status.FAILED if ending.how is Ended.FAILED else Status.ERROR,
        count_rolled_back(ending.progress.counts),
        ending.result,
        error_code=ending.error_code,
        error=ending.error,
        trace=ending.trace,
    )
    finish_node(node, outcome, now)


def _conclude_stop(ending: Ending, node: Node, now: datetime) -> None:
    counts = count_rolled_back(ending.progress.counts)
    action = node.spec.action if node.has_begun else None
    leftover = "What it had done by then stays." if action and not action.transactional else ""
    if node.status == Status.STOPPING or ending.how is Ended.STOPPED:
        finish_node(node, Outcome(Status.CANCELLED, counts, warning=leftover), now)
    elif ending.how is Ended.TIMED_OUT:
        error = f"{ending.error} {leftover}".strip()
        finish_node(node, Outcome(Status.FAILED, counts, error_code="timeout", error=error), now)
    elif not node.has_begun or node.spec.is_repeatable:
        _hand_back(node, now)
    else:
        error = f"Its worker was shut down before the step had finished. {leftover}"
        finish_node(node, Outcome(Status.ERROR, counts, error_code="worker_shut_down", error=error), now)


def _hand_back(node: Node, now: datetime) -> None:
    set_counts(node, Counts())
    node.reject_parts.all().delete()
    find_held(node).update(status=Status.QUEUED, ready_at=now, started_at=None, has_begun=False, **UNCLAIMED)
    wake_waiters(release_locks(node))
    log(node.run_id, node, "Its worker is shutting down, so the step was handed back.", logging.WARNING)
    queue.wake_workers(node.agent)


def _await_file(ending: Ending, node: Node, now: datetime) -> None:
    deadline = file_wait.find_deadline(node, is_under_way=ending.is_under_way)
    until = file_wait.format_deadline(node, deadline) if deadline else ""
    if node.status == Status.STOPPING:
        finish_node(node, Outcome(Status.CANCELLED), now)
    elif deadline is None or deadline <= now:
        error = f"{ending.error} The wait ended at {until}." if until else ending.error
        finish_node(
            node, Outcome(Status.FAILED, error_code=ending.error_code, error=error, trace=ending.trace), now
        )
    else:
        what = make_storable(ending.awaited)
        if what != node.waits_for:
            log(node.run_id, node, f"Waiting for {what}, until {until}.")
        find_held(node).update(
            status=Status.WAITING,
            waits_for=what,
            ready_at=file_wait.plan_next_poll(node, deadline, now),
            started_at=None,
            has_begun=False,
            **UNCLAIMED,
        )
        wake_waiters(release_locks(node))
        refresh_status(node.run)


def _open_loop(listing: Listing, warning: str, node: Node, now: datetime) -> None:
    if listing.written and node.version:
        record_table_uses(node.version, listing.written, now, is_copy=True)
    if listing.digest:
        listing = replace(listing, items=postpone_failed(node, listing.items))
    items = replicas.open_listing(node, listing, now)
    loops.store_items(node, items)
    node.warning = warning
    find_held(node).update(iterations=len(items), has_begun=True, warning=warning, **UNCLAIMED)
    advance(node.run, now, [node])

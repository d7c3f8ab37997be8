"""What a worker does with a node that it has claimed."""

import logging
import traceback
from contextlib import suppress
from functools import partial

from apps.engine.endpoints import scrub
from apps.engine.errors import CommitInDoubt, StepError, Stopped
from apps.engine.job import Table
from apps.engine.monitor import Monitor
from apps.execution.advancing import PROBE, advance, refresh_status
from apps.execution.claims import ClaimLost, find_held, reload_held
from apps.execution.ending import Outcome, count_rolled_back, end_node, wake_waiters
from apps.execution.heartbeat import Heartbeat
from apps.execution.jobs import probe_for_work, run_step
from apps.execution.settling import hand_to_settling
from apps.execution.transitions import transition
from apps.locks.services import request_locks
from apps.nodes.logs import log
from apps.nodes.models import Node
from apps.runs.status import Status
from apps.workflows.watermarks import note_writes

logger = logging.getLogger(__name__)


class MustWait(Exception):
    """Another node is ahead at one of the tables, so this one was handed back."""


def work_on(node: Node) -> None:
    heartbeat = Heartbeat(node, Monitor())
    heartbeat.start()
    with suppress(MustWait, ClaimLost):
        try:
            outcome = _attempt(node, heartbeat)
        finally:
            heartbeat.end()
        with transition() as now:
            node = reload_held(node)
            heartbeat.save_events(node)
            if outcome is None:
                hand_to_settling(node, now, "The target did not answer the commit.")
            else:
                end_node(node, outcome, now)
                advance(node.run, now)


def _attempt(node: Node, heartbeat: Heartbeat) -> Outcome | None:
    """None means that only the target's ledger can tell how it ended."""
    monitor = heartbeat.monitor
    try:
        if node.kind == PROBE:
            return probe_for_work(node, heartbeat)
        return run_step(node, heartbeat, partial(take_locks, node))
    except (MustWait, ClaimLost):
        raise
    except CommitInDoubt:
        return None
    except Stopped:
        return Outcome(Status.CANCELLED, count_rolled_back(monitor.counts))
    except StepError as error:
        status, code, message, trace = Status.FAILED, error.code, error.message, _format_trace(error)
    except Exception as error:
        trace = _format_trace(error)
        logger.error("Node %s met a fault in Towpath:\n%s", node.pk, trace)
        status, code = Status.ERROR, "internal_error"
        message = f"Towpath could not run this step because of a fault of its own ({type(error).__name__})."
    message = scrub(message, heartbeat.endpoints)
    return Outcome(status, count_rolled_back(monitor.counts), error_code=code, error=message, trace=trace)


def take_locks(node: Node, tables: list[Table]) -> None:
    # Only the target can say which table a name means, so this comes after the claim, not with it.
    version = node.version
    with transition() as now:
        node = reload_held(node)
        if node.status == Status.STOPPING:
            raise Stopped
        places = set(node.locks.values_list("key", flat=True))
        granted = request_locks(node, tables, now)
        wake_waiters(places, now)
        if granted:
            find_held(node).update(has_begun=True)
            if version:
                note_writes(version, tables, now, is_copy=node.kind == "copy")
            return
        find_held(node).update(
            status=Status.WAITING, claim=None, lease_until=None, started_at=None, worker=""
        )
        log(node.run_id, node, f"Waiting for {', '.join(table.label for table in tables)}.")
        refresh_status(node.run)
    raise MustWait


def _format_trace(error: BaseException) -> str:
    """The stack of each exception in the chain. Their texts are left out: a driver's may quote a row."""
    parts = []
    cause: BaseException | None = error
    while cause is not None:
        name = f"{type(cause).__module__}.{type(cause).__qualname__}".removeprefix("builtins.")
        parts.append(f"{name}\n{''.join(traceback.format_tb(cause.__traceback__))}")
        cause = cause.__cause__
    return "Caused by ".join(parts)

"""Execute a claimed node, and record its outcome."""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from functools import partial

from apps.core.db import outages
from apps.core.db.locks import (
    lock_run,
    lock_tenant,
    retry_on_deadlock,
)
from apps.core.db.prepared import fetch, insert_all, store
from apps.core.errors import Refused
from apps.engine.connection_pool import ConnectionPool
from apps.engine.endpoints import scrub
from apps.engine.errors import CommitInDoubt, FileAwaited, StepError, Stopped
from apps.engine.job import Result, Table
from apps.engine.monitor import Counts
from apps.execution.actions.start import describe_step_origin, start_run
from apps.execution.actions.verify import start_verify
from apps.execution.models import TableLoad
from apps.execution.orchestration import loops, replicas
from apps.execution.orchestration.advance import advance, error_boundary, finish_node
from apps.execution.orchestration.create_nodes import find_call_date, find_callee
from apps.execution.orchestration.finish import Outcome, count_rolled_back
from apps.execution.orchestration.lock_waiters import wake_waiters
from apps.execution.orchestration.run_status import refresh_status
from apps.execution.worker import file_wait, jobs, queue
from apps.execution.worker.claims import (
    ClaimLost,
    find_held,
    mark_begun,
    mark_run_started,
    needs_start_mark,
    reload_held,
)
from apps.execution.worker.heartbeat import Heartbeat, Reason
from apps.execution.worker.log_node import apply_log
from apps.execution.worker.recovery import hand_to_recovery, take_back
from apps.execution.worker.replicate_items import list_tables
from apps.execution.worker.traces import format_trace
from apps.locks.services import label_keys, release_locks, request_locks
from apps.nodes.counts import set_counts
from apps.nodes.logs import log, make_storable
from apps.nodes.models import Kind, Node
from apps.runs.models import DRY_SCOPES, Run
from apps.runs.status import Status
from apps.workflows.models import TableUse
from apps.workflows.watermarks import record_table_uses

# What is left to do in the portal's database, once the step is over and the claim has been checked.
Conclusion = Callable[[Node, datetime], None]
UNCLAIMED = {"claim": None, "lease_until": None, "worker": "", "activity": ""}

logger = logging.getLogger(__name__)


class MustWait(Exception):
    """Another node is ahead at one of the tables, so this one was handed back."""


def work_on(node: Node, *, may_exit: bool = False, pool: ConnectionPool | None = None) -> None:
    """Run a node to its end. With `may_exit`, a step that ignores Stop ends this whole process.

    The caller must look for more work afterwards, since no other worker is woken for the next node.
    A replicate step leaves its connections in `pool`, which the caller must close when it finds no work.
    """
    owner = _find_pool_owner(node)
    if pool is not None:
        pool.assign(owner)
    if node.lease_until is None:
        _resume_loop(node)
        return
    heartbeat = Heartbeat(node, may_exit=may_exit)
    heartbeat.monitor.pool = pool if owner else None
    heartbeat.start()
    with suppress(MustWait, ClaimLost):
        try:
            conclude = _attempt(node, heartbeat)
        finally:
            heartbeat.end()
        # A connection may have died while the step ran. If a try does commit, the next finds no claim.
        outages.persist(partial(_record, node, heartbeat, conclude))


def _find_pool_owner(node: Node) -> int | None:
    """Return the replicate step whose nodes may share connections with this one."""
    if not node.is_replicate:
        return None
    return node.parent_id if node.iteration else node.pk


@retry_on_deadlock
def _resume_loop(loop: Node) -> None:
    with lock_run(loop.tenant_id, loop.run_id) as now:
        paused = Node.objects.filter(pk=loop.pk, ready_at__isnull=False).select_related("run").first()
        if paused:  # or another pass has planned it meanwhile
            store(paused, ready_at=None)
            with error_boundary(paused.run_id, now):
                advance(paused.run, now, [paused])


def _record(node: Node, heartbeat: Heartbeat, conclude: Conclusion) -> None:
    try:
        _try_to_record(node, heartbeat, conclude, is_guarded=False)
    except Exception as error:
        if isinstance(error, ClaimLost) or outages.is_temporary(error):
            raise
        # The boundary costs a savepoint, which only a run that cannot be planned needs.
        _try_to_record(node, heartbeat, conclude, is_guarded=True)


def _try_to_record(node: Node, heartbeat: Heartbeat, conclude: Conclusion, *, is_guarded: bool) -> None:
    # A queue step starts another run.
    lock = lock_tenant(node.tenant_id) if node.kind == Kind.QUEUE else lock_run(node.tenant_id, node.run_id)
    with queue.looking_again(node.agent), lock as now:
        node = reload_held(node)
        heartbeat.save_events(node)
        with error_boundary(node.run_id, now) if is_guarded else nullcontext():
            if (read := heartbeat.monitor.tables_read) and node.version and node.run.scope not in DRY_SCOPES:
                record_table_uses(node.version, read, now, is_read=True)
            conclude(node, now)


def take_locks(node: Node, tables: list[Table]) -> None:
    # Only the target can say which table a name means, so this comes after the claim, not with it.
    if node.spec.is_read_only:
        return  # It only reads, so it needs no lock, and whether it has begun changes nothing.
    if not (_join_queues(node, tables) if tables else mark_begun(node)):
        raise MustWait if tables else Stopped


@retry_on_deadlock
def _join_queues(node: Node, tables: list[Table]) -> bool:
    """Returns whether the node holds all its tables. If not, it has been handed back."""
    version, labels = node.version if node.run.scope not in DRY_SCOPES else None, label_keys(tables)
    with lock_run(node.tenant_id, node.run_id, tables=labels) as now:
        if not mark_begun(node):
            raise Stopped
        granted, given_up = request_locks(node, labels, now)
        wake_waiters(given_up if granted else {*given_up, *labels})
        if not granted:
            # `mark_begun` has checked the claim and locked the row. `node` keeps its claim for a retry.
            store(Node(pk=node.pk), status=Status.WAITING, started_at=None, has_begun=False, **UNCLAIMED)
            log(node.run_id, node, f"Waiting for {', '.join(dict.fromkeys(one.label for one in tables))}.")
            refresh_status(fetch(Run, node.run_id))
        elif version:
            is_copy = node.kind in ("copy", Kind.LOG)
            record_table_uses(version, tables, now, is_copy=is_copy)
            loads = [
                TableLoad(node=node, identity=TableUse.digest(one)) for one in tables if one.name or is_copy
            ]
            insert_all(loads, on_conflict="DO NOTHING")
    return granted


def _attempt(node: Node, heartbeat: Heartbeat) -> Conclusion:
    try:
        if needs_start_mark(node.run):
            mark_run_started(node)
        match node.kind:
            case Kind.QUEUE:
                return _queue_run
            case Kind.LOOP:
                with _closing_pool_on_error(heartbeat):
                    listing = (list_tables if node.is_replicate else jobs.list_items)(node, heartbeat)
                return partial(_open_loop, listing, make_storable(" ".join(heartbeat.monitor.warnings)))
            case Kind.PROBE:
                return partial(_finish, jobs.probe_for_work(node, heartbeat))
        run = apply_log if node.is_log else jobs.run_step
        with _closing_pool_on_error(heartbeat):
            return partial(_finish, run(node, heartbeat, partial(take_locks, node)))
    except (MustWait, ClaimLost):
        raise
    except CommitInDoubt as doubt:
        cause = make_storable(scrub(str(doubt), heartbeat.endpoints))
        return partial(hand_to_recovery, reason=f"The target did not answer the commit. {cause}".strip())
    except outages.ERRORS as error:
        outages.note(error)
        return partial(take_back, reason="The portal's database was out of reach.")
    except Stopped:
        return partial(_conclude_stop, heartbeat)
    except FileAwaited as awaited:
        return partial(_await_file, awaited)
    except StepError as error:
        status, code, message, trace = Status.FAILED, error.code, error.message, format_trace(error)
    except Refused as error:
        status, code, message, trace = Status.ERROR, "invalid_definition", str(error), ""
    except Exception as error:
        trace = format_trace(error)
        status, code, message = _explain_unexpected(node, error, trace)
    counts, message = count_rolled_back(heartbeat.monitor.counts), scrub(message, heartbeat.endpoints)
    return partial(_finish, Outcome(status, counts, error_code=code, error=message, trace=trace))


@contextmanager
def _closing_pool_on_error(heartbeat: Heartbeat) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if pool := heartbeat.monitor.pool:
            pool.close()
        raise


def _explain_unexpected(node: Node, error: Exception, trace: str) -> tuple[Status, str, str]:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = f"The worker cannot write its temporary files: {error.strerror}. Make room, or set TMPDIR."
        return Status.FAILED, "disk_full", message
    logger.error("Node %s failed with an internal error:\n%s", node.pk, trace)
    message = f"Towpath could not run this step because of an internal error ({type(error).__name__})."
    return Status.ERROR, "internal_error", message


def _finish(outcome: Outcome, node: Node, now: datetime) -> None:
    finish_node(node, outcome, now)


def _conclude_stop(heartbeat: Heartbeat, node: Node, now: datetime) -> None:
    counts = count_rolled_back(heartbeat.monitor.counts)
    action = node.spec.action if node.has_begun else None
    leftover = "What it had done by then stays." if action and not action.transactional else ""
    if node.status == Status.STOPPING or heartbeat.reason is None:
        finish_node(node, Outcome(Status.CANCELLED, counts, warning=leftover), now)
    elif heartbeat.reason is Reason.TIMEOUT:
        error = f"{heartbeat.describe_timeout()} {leftover}".strip()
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


def _await_file(awaited: FileAwaited, node: Node, now: datetime) -> None:
    deadline = file_wait.find_deadline(node, awaited)
    until = file_wait.format_deadline(node, deadline) if deadline else ""
    if node.status == Status.STOPPING:
        finish_node(node, Outcome(Status.CANCELLED), now)
    elif deadline is None or deadline <= now:
        error = f"{awaited.message} The wait ended at {until}." if until else awaited.message
        trace = format_trace(awaited)
        finish_node(node, Outcome(Status.FAILED, error_code=awaited.code, error=error, trace=trace), now)
    else:
        what = make_storable(awaited.what)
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


def _open_loop(listing: replicas.Listing, warning: str, node: Node, now: datetime) -> None:
    items = replicas.open_listing(node, listing, now)
    loops.store_items(node, items)
    node.warning = warning
    find_held(node).update(iterations=len(items), has_begun=True, warning=warning, **UNCLAIMED)
    advance(node.run, now, [node])


def _queue_run(node: Node, now: datetime) -> None:
    """The new run and this node's success are one transaction, so it is queued exactly once."""
    if node.status == Status.STOPPING:
        outcome = Outcome(Status.CANCELLED)
    else:
        try:
            workflow, parameters = find_callee(node)
            origin = describe_step_origin(node.run, workflow, find_call_date(node))
            if (call := node.spec.workflow) and call.verify:
                if workflow.pk != node.run.workflow_id and call.date is None:
                    del origin["for_date"]  # The day that it last loaded is verified.
                queued = start_verify(workflow=workflow, parameters=parameters, **origin)
            else:
                queued = start_run(workflow=workflow, parameters=parameters, **origin)
            # Some of those who read this log may not know of a workflow of another type.
            name = queued if queued.type_id == node.run.type_id else f"run {queued.pk}"
            log(node.run_id, node, f"Queued {name}.")
            outcome = Outcome(Status.SUCCESS, result=Result({"run": queued.pk}))
        except StepError as error:
            outcome = Outcome(Status.FAILED, error_code=error.code, error=error.message)
        except Refused as error:
            outcome = Outcome(Status.FAILED, error_code="bad_call", error=str(error))
    finish_node(node, outcome, now)

"""Give a claimed node its order and record its ending, for a worker in this process or a remote agent."""

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial

from django.conf import settings
from django.db import Error, connection

from apps.core.db import outages
from apps.core.db.locks import lock_run, lock_tenant, retry_on_deadlock
from apps.core.db.prepared import store
from apps.core.errors import Refused
from apps.engine.connection_pool import ConnectionPool
from apps.engine.errors import StepError
from apps.engine.job import Result
from apps.engine.worker.endings import Ended, Ending
from apps.engine.worker.host import Host
from apps.engine.worker.orders import Order
from apps.engine.worker.portal import ClaimLost
from apps.engine.worker.run import explain_error, run_order
from apps.execution.actions.start import describe_step_origin, start_run
from apps.execution.actions.verify import start_verify
from apps.execution.orchestration import loops
from apps.execution.orchestration.advance import advance, error_boundary, finish_node
from apps.execution.orchestration.create_nodes import find_call_date, find_callee
from apps.execution.orchestration.finish import Outcome
from apps.execution.worker import checks, endings, queue, shutdown
from apps.execution.worker.claims import mark_run_started, needs_start_mark, reload_held
from apps.execution.worker.node_portal import NodePortal, save_events
from apps.nodes.logs import log
from apps.nodes.models import Kind, Node
from apps.runs.models import DRY_SCOPES
from apps.runs.status import Status
from apps.workflows.watermarks import record_table_uses

# What is left to do in the portal's database, once the step is over and the claim has been checked.
Conclusion = Callable[[Node, datetime], None]


def work_on(node: Node, *, may_exit: bool = False, pool: ConnectionPool | None = None) -> None:
    """Run a node to its end. With `may_exit`, a step that ignores Stop ends this whole process.

    The caller must look for more work afterwards, since no other worker is woken for the next node.
    A replicate step leaves its connections in `pool`, which the caller must close when it finds no work.
    """
    portal = NodePortal(node)

    def abandon(ending: Ending) -> None:
        with suppress(ClaimLost, Error):
            record_ending(portal, ending)
        if may_exit:
            os._exit(1)  # which frees its files and connections; the pool starts another process

    with suppress(ClaimLost):
        if not work_in_portal(node) and (order := begin(portal)):
            host = Host(
                programs=settings.TOWPATH_PROGRAMS,
                pool=pool,
                is_shutting_down=shutdown.is_time_up,
                abandon=abandon,
                close_thread=lambda: connection.close(),
            )
            record_ending(portal, run_order(order, portal, host))


def work_in_portal(node: Node) -> bool:
    """Do a node that needs no tenant's system: a paused loop or a queue step. Return False for any other."""
    if node.lease_until is None:
        _resume_loop(node)
    elif node.kind == Kind.QUEUE:
        with suppress(ClaimLost):
            if needs_start_mark(node.run):
                mark_run_started(node)
            _record(node, _queue_run)
    else:
        return False
    return True


def begin(portal: NodePortal) -> Order | None:
    """Return the node's order. If it cannot be made, end the node with the reason and return None."""
    try:
        return portal.make_order()
    except Refused as error:
        ending = Ending(Ended.BROKEN, error_code="invalid_definition", error=str(error))
    except Exception as error:
        ending = explain_error(error, portal.node.pk)
    record_ending(portal, ending)
    return None


def record_ending(portal: NodePortal, ending: Ending) -> None:
    """Raise ClaimLost if the node has ended already, and BadReport for a remote agent's wrong report."""
    if ending.how is Ended.UNCLAIMED:
        return
    if portal.is_remote:
        ending = checks.check_ending(portal.node, ending)
    if ending.listing and (portal.is_remote or not portal.node.is_replicate):
        try:
            loops.check_items(portal.node, ending.listing.items)
        except StepError as error:
            ending = replace(explain_error(error, portal.node.pk), progress=ending.progress)

    def conclude(node: Node, now: datetime) -> None:
        if ending.tables_read and node.version and node.run.scope not in DRY_SCOPES:
            record_table_uses(node.version, ending.tables_read, now, is_read=True)
        endings.conclude(ending, node, now)

    _record(portal.node, conclude, partial(save_events, progress=ending.progress, is_remote=portal.is_remote))


def refuse_ending(portal: NodePortal, reason: str) -> None:
    """End a node whose agent's report was refused. The step may have committed, so its ledger decides."""
    error = f"The portal refused its agent's report of how it ended. {reason}"
    record_ending(portal, Ending(Ended.IN_DOUBT, error=error))


def _record(held: Node, conclude: Conclusion, prepare: Callable[..., object] | None = None) -> None:
    """Conclude a node in one transaction. What `prepare` stores is kept even if the run cannot be planned."""

    def attempt(*, is_guarded: bool) -> None:
        # A queue step starts another run.
        lock = (
            lock_tenant(held.tenant_id) if held.kind == Kind.QUEUE else lock_run(held.tenant_id, held.run_id)
        )
        with queue.looking_again(held.agent), lock as now:
            node = reload_held(held)
            if prepare:
                prepare(node, now=now)
            with error_boundary(node.run_id, now) if is_guarded else nullcontext():
                conclude(node, now)

    def attempt_both_ways() -> None:
        try:
            attempt(is_guarded=False)
        except Exception as error:
            if isinstance(error, ClaimLost) or outages.is_temporary(error):
                raise
            # The boundary costs a savepoint, which only a run that cannot be planned needs.
            attempt(is_guarded=True)

    # A connection may have died while the step ran. If a try does commit, the next finds no claim.
    outages.persist(attempt_both_ways)


@retry_on_deadlock
def _resume_loop(loop: Node) -> None:
    with lock_run(loop.tenant_id, loop.run_id) as now:
        paused = Node.objects.filter(pk=loop.pk, ready_at__isnull=False).select_related("run").first()
        if paused:  # or another pass has planned it meanwhile
            store(paused, ready_at=None)
            with error_boundary(paused.run_id, now):
                advance(paused.run, now, [paused])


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

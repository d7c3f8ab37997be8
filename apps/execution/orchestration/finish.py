"""Record the end of a node or a run. The caller holds the run's lock."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet

from apps.core.db.prepared import store
from apps.engine.definition.reset import ResetSpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.job import Result
from apps.engine.limits import make_storable
from apps.engine.monitor import Counts
from apps.execution.models import TableLoad
from apps.execution.orchestration import freshness, log_tables, new_data, subscriptions, verify_runs
from apps.execution.orchestration.lock_waiters import wake_waiters
from apps.execution.orchestration.routine import is_routine
from apps.execution.orchestration.same_work import resolve_failures
from apps.execution.outbox import publish_end, publish_recount
from apps.locks.services import release_locks
from apps.nodes.counts import set_counts, sum_children
from apps.nodes.logs import log
from apps.nodes.models import CHANGED_ROWS, CONTAINERS, Node
from apps.runs.models import Run, Scope
from apps.runs.status import ENDED_BADLY, SUCCEEDED, Status, UndoStatus
from apps.verification.records import store_outputs, withdraw_proofs
from apps.workflows.models import Version
from apps.workflows.streams import read_bindings
from apps.workflows.watermarks import store_watermarks

ABANDONED = "command_lost"
AGENT_WITHDRAWN = "agent_withdrawn"


@dataclass(frozen=True)
class Outcome:
    status: Status
    counts: Counts = field(default_factory=Counts)
    result: Result = field(default_factory=Result)
    warning: str = ""
    error_step: str = ""  # the path of the descendant that the error comes from
    error_code: str = ""
    error: str = ""
    trace: str = ""
    unsettled: bool = False  # the target's ledger may yet say how it ended


def succeed(counts: Counts, warnings: list[str], result: Result) -> Outcome:
    return Outcome(Status.WARNING if warnings else Status.SUCCESS, counts, result, " ".join(warnings))


def count_rolled_back(counts: Counts) -> Counts:
    """Return the counts that remain after a rollback: rows were read and rejected, but none was loaded."""
    return Counts(received=counts.received, failed=counts.failed, files=counts.files, bytes=counts.bytes)


def end_node(node: Node, outcome: Outcome, now: datetime) -> None:
    """Record a node's outcome and release its table locks."""
    if marks := outcome.result.marks:
        store_watermarks(node.workflow, marks, now)
    if node.kind == "undo" and outcome.status == Status.SUCCESS:
        _mark_undone(node, now)
    if node.kind == "reset" and outcome.counts.deleted and isinstance(spec := node.spec.action, ResetSpec):
        withdraw_proofs(node.run, table__in=spec.truncate)
    if node.is_log and outcome.status in SUCCEEDED:
        subscriptions.record_lag(node, outcome.result.outputs)
        outcome = _hand_to_tables(node, outcome, now)
    is_listing_again = node.iterations is None and node.iterations_started
    set_counts(
        node,
        sum_children(node) if is_listing_again else outcome.counts,
        outputs=store_outputs(node, outcome.result.outputs, now),
        watermark_before=make_storable((marks[0].before or "") if len(marks) == 1 else ""),
        watermark_after=make_storable((marks[0].after or "") if len(marks) == 1 else ""),
        warning=make_storable(outcome.warning),
        error_step=outcome.error_step,
        error_code=outcome.error_code,
        error=make_storable(outcome.error),
        trace=make_storable(outcome.trace),
        activity="",
        waits_for="",
        ready_at=None,
        lease_until=None,
        **new_data.record_node(node, outcome.status, outcome.counts, outcome.result, now),
        **node.mark_ended(outcome.status, now),
    )
    if node.kind == "copy" and isinstance(children := outcome.result.outputs.get("children"), dict):
        _count_by_table(node, children.values())
    if node.kind in CONTAINERS and node.has_begun:
        return
    if outcome.error:
        log(node.run_id, node, outcome.error, logging.ERROR)
    elif outcome.status == Status.CANCELLED:
        log(node.run_id, node, f"Stopped. {outcome.warning}".strip(), logging.WARNING)
    if node.has_begun or outcome.status != Status.SUCCESS:  # Otherwise it only read, and took no locks.
        wake_waiters(release_locks(node, unsettled=outcome.unsettled))


def _count_by_table(copy: Node, children: Iterable[Any]) -> None:
    """Give each table that a copy loaded its own counts, since the copy's include its child tables'."""
    own, identities = asdict(copy.counts), []
    for child in children:
        # A remote agent may have sent anything.
        counts = {name: child.get(name) for name in own} if isinstance(child, dict) else {}
        if counts and all(type(count) is int and 0 <= count <= own[name] for name, count in counts.items()):
            identities.append(make_storable(str(child.get("id"))))
            copy.table_loads.filter(identity=identities[-1]).update(counts=counts)
            own = {name: count - counts[name] for name, count in own.items()}
    copy.table_loads.exclude(identity__in=identities).update(counts=own)


def _hand_to_tables(node: Node, outcome: Outcome, now: datetime) -> Outcome:
    """Record what a log node did to each table on a node of that table, and return what is left."""
    outputs, warning = dict(outcome.result.outputs), outcome.warning
    reports = outputs.pop("tables", [])
    log_tables.record_tables(node, reports, now)
    for text in (text for report in reports for text in report["warnings"]):
        warning = warning.replace(text, "", 1).strip()
    return succeed(Counts(), [warning] if warning else [], replace(outcome.result, outputs=outputs))


def _mark_undone(node: Node, now: datetime) -> None:
    spec = node.spec.action
    assert isinstance(spec, UndoSpec)
    if not spec.only_check and (run := Run.objects.filter(pk=spec.run).first()):
        run.undone_in, run.undone_at = [*run.undone_in, spec.connection], now if spec.is_last else None
        if run.status in SUCCEEDED:  # A failure stays in view.
            run.undo_status = UndoStatus.UNDONE if spec.is_last else UndoStatus.PARTLY_UNDONE
        run.save(update_fields=["undone_in", "undone_at", "undo_status"])
        _find_loads_into(run, spec.connection).update(undo_status=UndoStatus.UNDONE)
        publish_recount(run.pk)
        log(run.pk, None, f"Run {node.run_id} undid this run's loads into {spec.connection}.")
        loads = TableLoad.objects.filter(node__in=run.nodes.filter(CHANGED_ROWS))
        withdraw_proofs(run, identity__in=loads.values("identity"))


def _find_loads_into(run: Run, connection: str) -> QuerySet[Node]:
    """Return the nodes that changed this connection's tables. Undo leaves out nested workflows."""
    own = run.nodes.exclude(context__has_key="parameters")
    steps = Q(pk__in=[])
    for version in Version.objects.filter(Q(pk=run.version_id) | Q(pk__in=own.values("version"))):
        targets = {step: binding.target for step, binding in read_bindings(version).items()}
        names = [step for step, (name, _, path) in targets.items() if name == connection and not path]
        steps |= Q(version=None if run.system_steps else version, step__in=names)
    return own.filter(steps, CHANGED_ROWS, status__in=SUCCEEDED, error_code="")


def end_run(run: Run, outcome: Outcome, now: datetime) -> None:
    status = outcome.status
    if status == Status.CANCELLED and run.error_code in (ABANDONED, AGENT_WITHDRAWN):
        status = Status.ERROR  # Towpath stopped it, and has said why
    else:
        run.error_step, run.error_code = outcome.error_step, outcome.error_code
        run.error, run.trace = outcome.error, outcome.trace
    if status not in (Status.NO_WORK, Status.CANCELLED):
        run.started_at = run.started_at or now  # no step needed a worker
    run.attended_until, run.warning = None, outcome.warning
    if run.scope == Scope.VERIFY and status in SUCCEEDED:
        run.warning = verify_runs.conclude(run) or run.warning
        status = Status.WARNING if run.warning else status
    changed = ["error_step", "error_code", "error", "trace", "warning", "started_at", "attended_until"]
    # Otherwise the flag is left alone, since a later run may clear it without this run's lock.
    if run.is_whole and status in (*ENDED_BADLY, *SUCCEEDED):
        run.is_unresolved = run.is_regular and status in ENDED_BADLY
        changed.append("is_unresolved")
        if status in SUCCEEDED:
            resolve_failures(run)
    if run.is_routine and not is_routine(run, status):
        store(run, is_routine=False)
    fields = {name: getattr(run, name) for name in changed} | new_data.record_run(run, status, now)
    store(run, **run.mark_ended(status, now), **fields)
    freshness.record_end(run)
    if not (run.is_poll and status == Status.NO_WORK):
        publish_end(run.pk, status)
    level = logging.ERROR if status in ENDED_BADLY else logging.INFO
    log(run.pk, None, f"The run ended: {status.label}.", level)

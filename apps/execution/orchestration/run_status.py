"""Work out the status and error of a run or a parent node from the nodes under it."""

from dataclasses import replace
from typing import Any

from django.db.models import Exists, QuerySet

from apps.core.db.prepared import prepared, store
from apps.execution.orchestration.finish import Outcome
from apps.execution.orchestration.planner import SEVERITY, combine
from apps.nodes.models import Node
from apps.nodes.nested_workflows import NESTED_ERROR, NESTED_FAILED, NESTED_WARNING
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY, Status

ERROR_FIELDS = ("error_step", "error_code", "error", "trace")


def summarise(children: QuerySet[Node], status: Status) -> Outcome:
    """Build a parent's outcome. It shows the first failure, which is the likeliest cause of any others."""
    if status in ENDED_BADLY:
        first = children.filter(status__in=ENDED_BADLY).order_by("finished_at", "id")[0]
        if _is_redacted(first):
            return _redact(status, _find_caller(first))
        step = first.error_step or first.path
        return Outcome(
            status, error_step=step, error_code=first.error_code, error=first.error, trace=first.trace
        )
    if status == Status.WARNING:
        first = children.filter(status=Status.WARNING).order_by("finished_at", "id")[0]
        if _is_redacted(first):
            return Outcome(status, warning=f"{_find_caller(first).path}: {NESTED_WARNING}")
        is_own = first.error_code or first.has_reports or not first.children.exists()
        return Outcome(
            status, warning=f"{first.error_step or first.path}: {first.warning}" if is_own else first.warning
        )
    return Outcome(status)


def summarise_loop(loop: Node, children: QuerySet[Node], *, is_cut_short: bool) -> Outcome:
    """Build the outcome of a loop whose children have ended. If it was cut short, some never started."""
    [flags] = _peek_statuses(loop.run_id, loop.pk)
    found = [status for status, is_found in zip(SEVERITY, flags, strict=True) if is_found]
    outcome = summarise(children, combine([*found, Status.CANCELLED] if is_cut_short else found))
    if loop.warning and outcome.status == Status.SUCCESS:  # from listing its items
        outcome = Outcome(Status.WARNING, warning=f"{loop.path}: {loop.warning}")
    return replace(outcome, counts=loop.counts)


@prepared
def _peek_statuses(run_id: int, loop_id: int) -> QuerySet[Run, Any]:
    children = Node.objects.filter(run=run_id, parent=loop_id, is_current=True).order_by()
    return Run.objects.filter(pk=run_id).values_list(
        *(Exists(children.filter(status=one)) for one in SEVERITY)
    )


def refresh_status(run: Run) -> None:
    """Set an active run's status from what its nodes are doing."""
    if run.status == Status.STOPPING or not run.is_active:
        return
    [(has_failed, is_waiting, is_working, started_at)] = _read_signs(run.pk)
    run.started_at = started_at
    if has_failed:
        status = Status.RUNNING_ERROR
    elif is_waiting and not is_working:
        status = Status.WAITING
    else:
        status = Status.RUNNING if started_at else Status.QUEUED
    if status != run.status:
        shown = (
            _summarise_active_run(_find_relevant(run.pk))
            if status == Status.RUNNING_ERROR
            else Outcome(status)
        )
        store(run, status=status, **{name: getattr(shown, name) for name in ERROR_FIELDS})


def _find_relevant(run_id: int) -> QuerySet[Node]:
    """Return the nodes that count towards a run's status."""
    return Node.objects.filter(run=run_id, is_current=True, is_excused=False).order_by()


@prepared
def _read_signs(run_id: int) -> QuerySet[Run, Any]:
    nodes = _find_relevant(run_id)
    return Run.objects.filter(pk=run_id).values_list(
        Exists(nodes.filter(status__in=ENDED_BADLY)),
        Exists(nodes.filter(status=Status.WAITING)),
        Exists(nodes.filter(status=Status.RUNNING, lease_until__isnull=False)),
        "started_at",
    )


def _summarise_active_run(nodes: QuerySet[Node]) -> Outcome:
    """Find the run's first failure, which may lie at any depth."""
    first = nodes.filter(status__in=ENDED_BADLY).order_by("finished_at", "id")[0]
    if not first.nested_types:
        return summarise(nodes, Status.FAILED)
    return _redact(Status.FAILED, Node.objects.filter(pk__in=first.ancestors, nested_types="").latest("id"))


def _is_redacted(node: Node) -> bool:
    """Whether the node is hidden from some of the users who may see its parent."""
    return bool(node.nested_types) and node.nested_types != _find_caller(node).nested_types


def _find_caller(node: Node) -> Node:
    assert node.parent is not None
    return node.parent


def _redact(status: Status, caller: Node) -> Outcome:
    return Outcome(status, error_step=caller.path, error_code=NESTED_FAILED, error=NESTED_ERROR)

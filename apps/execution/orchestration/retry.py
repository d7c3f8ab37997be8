"""Prepare ended nodes to be tried again. Earlier attempts stay. The caller holds the run's lock."""

from datetime import datetime

from django.db.models import Min, QuerySet
from django.db.models.functions import Left
from django.db.models.lookups import Exact

from apps.engine.definition.dependencies import name_handler
from apps.execution.orchestration.create_nodes import choose_agent
from apps.nodes.counts import withdraw_counts
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY, Status

UNFINISHED = (*ENDED_BADLY, Status.CANCELLED)
OUTCOME_FIELDS = (
    "status",
    "finished_at",
    "duration",
    "shifted_start",
    "error_step",
    "error_code",
    "error",
    "trace",
    "warning",
)
REOPENED_FIELDS = (
    *OUTCOME_FIELDS,
    "awaits_redo",
    "is_excused",
    "attempt",
    "retries",
    "is_automatic",
    "agent",
    "iterations",
    "has_begun",
)


def find_below(run: Run, scope: Node | None) -> QuerySet[Node]:
    """Return the latest attempts under a node, at any depth."""
    nodes = Node.objects.filter(run=run, is_current=True)
    if scope is None:
        return nodes
    start = scope.path + ("[" if scope.kind == Kind.LOOP else "/")
    # Not `startswith`, which ignores letter case on SQLite.
    return nodes.filter(Exact(Left("path", len(start)), start), pk__gt=scope.pk)


def retire(node: Node) -> None:
    """Mark a node as superseded, so that the planner creates another attempt."""
    withdraw_counts(node)
    if node.kind in CONTAINERS:
        find_below(node.run, node).update(is_current=False, awaits_redo=False)
    node.is_current = node.awaits_redo = False
    node.save(update_fields=["is_current", "awaits_redo"])


def reopen(node: Node, now: datetime, *, is_automatic: bool, retries: int = 0) -> list[Node]:
    """Resume an ended parent node from its failures. Returns the nodes that now need planning."""
    node.mark_resumed(Status.RUNNING, now)
    node.error_step = node.error_code = node.error = node.trace = node.warning = ""
    node.awaits_redo = node.is_excused = False
    node.attempt, node.retries, node.is_automatic = node.attempt + 1, retries, is_automatic
    # A restart may bring a newer definition, or move the run between a command and the workers.
    node.agent = choose_agent(node.run, node.parent)
    if node.is_replicate:
        node.iterations, node.has_begun = None, True  # Its tables are listed again.
    node.save(update_fields=REOPENED_FIELDS)
    return [node, *resume(node.run, node, now, is_automatic=is_automatic)]


def resume(run: Run, scope: Node | None, now: datetime, *, is_automatic: bool) -> list[Node]:
    """Retire or reopen a node's unsuccessful children. Returns the nodes that now need planning."""
    children = run.nodes.filter(parent=scope, is_current=True)
    if scope and scope.kind == Kind.LOOP:
        # The loop reruns these as it has room, so that it keeps to its limit on parallelism.
        if children.filter(status__in=UNFINISHED).update(awaits_redo=True):
            find_below(run, scope).filter(status__in=ENDED_BADLY).update(is_excused=True)
        return []
    children.filter(is_blocked=True).delete()
    unfinished = list(children.filter(status__in=UNFINISHED))
    stale_handlers = {name_handler(None), *(name_handler(node.step) for node in unfinished)}
    for handler in children.filter(step__in=stale_handlers):
        retire(handler)
    reopened = []
    for node in unfinished:
        if node.step in stale_handlers:
            continue
        # A replicate step keeps its finished tables even if it could not list them again.
        if can_reopen(node) or node.iterations_started:
            reopened += reopen(node, now, is_automatic=is_automatic)
        else:
            retire(node)
    return reopened


def can_reopen(node: Node) -> bool:
    return node.kind in CONTAINERS and node.has_begun


def is_safe_to_resume(run: Run, scope: Node | None) -> bool:
    """Whether resuming repeats no step that must run at most once, and so needs no confirmation."""
    failures = (
        find_below(run, scope).filter(status__in=UNFINISHED, has_begun=True).exclude(kind__in=CONTAINERS)
    )
    if failures.exclude(status=Status.FAILED).exists():
        return False
    return all(node.spec.is_repeatable for node in pick_one_of_each_step(failures))


def pick_one_of_each_step(nodes: QuerySet[Node]) -> QuerySet[Node]:
    """Return one node for each step, since a loop may have very many nodes of a few steps."""
    firsts = nodes.order_by().values("version", "step").annotate(first=Min("pk")).values("first")
    return Node.objects.filter(pk__in=firsts).select_related("version", "run")

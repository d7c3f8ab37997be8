"""Move a run forward, and start the runs that waited for it to end. The caller holds the run's lock."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet

from apps.core.db import outages
from apps.core.db.locks import BRIEF_SECONDS, Busy, lock_tenant
from apps.core.db.prepared import prepared, store
from apps.core.errors import Refused
from apps.execution.backfills.overlap import find_day_ahead
from apps.execution.orchestration.abort import abort_run
from apps.execution.orchestration.finish import Outcome, end_node
from apps.execution.orchestration.planning_pass import PlanningPass
from apps.nodes.models import Kind, Node
from apps.runs.models import DRY_SCOPES, Run
from apps.runs.status import ACTIVE, Status

# It names no workflow, since some of those who read it may not know of a nested one.
NO_LONGER_VALID = (
    "Its definition, or that of a workflow nested in it, is no longer valid. Fix it in the editor."
)

logger = logging.getLogger(__name__)


class PlanningFailed(Exception):
    """Planning failed after a node had ended. This carries the node's outcome out of the rollback."""

    def __init__(self, node_id: int, outcome: Outcome) -> None:
        self.node_id, self.outcome = node_id, outcome


def advance(run: Run, now: datetime, scopes: Iterable[Node | None] = (None,)) -> None:
    """Create the nodes that are ready under these parents. None stands for the top of the run."""
    PlanningPass(run, now).plan(scopes)
    _release_followers(run)


def finish_node(node: Node, outcome: Outcome, now: datetime, *, again: bool = False) -> None:
    """End a claimed node, and plan what follows it. `again` forces another attempt."""
    planning = PlanningPass(node.run, now, after_success=outcome.status == Status.SUCCESS)
    try:
        planning.finish(node, outcome, again=again)
        planning.plan([])
    except Exception as error:
        # The run that a queue step made is rolled back, so its success must not be kept.
        if outages.is_temporary(error) or node.kind == Kind.QUEUE:
            raise
        raise PlanningFailed(node.pk, outcome) from error
    _release_followers(node.run)
    if node.run.backfill_id and not node.run.is_active:
        outages.after_commit(partial(_begin_next_day, node.run))


@contextmanager
def error_boundary(run_id: int, now: datetime) -> Iterator[None]:
    """If the block fails, roll it back and end this one run as Error.

    Use it wherever a worker or the scheduler plans. Without it, they would fail on the same run for ever.
    """
    try:
        with transaction.atomic():
            yield
    except Exception as error:
        if outages.is_temporary(error):
            raise
        _release_followers(_end_as_error(run_id, error, now))


def _end_as_error(run_id: int, error: BaseException, now: datetime) -> Run:
    if isinstance(error, PlanningFailed):
        with outages.contained(f"store the outcome of node {error.node_id}"), transaction.atomic():
            end_node(Node.objects.get(pk=error.node_id), error.outcome, now)
        error = error.__cause__ or error
    if isinstance(error, Refused):
        code, message = "invalid_definition", NO_LONGER_VALID
    else:
        logger.error("Run %s could not be planned", run_id, exc_info=error)
        code = "internal_error"
        message = f"Towpath could not plan this run because of an internal error ({type(error).__name__})."
    run = Run.objects.get(pk=run_id)
    if run.is_active:
        abort_run(run, now, code=code, error=message)
    return run


def start_followers(tenant_id: int, now: datetime) -> None:
    """Plan the runs that waited for another, which has ended. The caller holds the tenant's lock."""
    last = 0
    while run := _find_due_followers().filter(tenant=tenant_id, pk__gt=last).order_by("pk").first():
        last, ahead = run.pk, run.follows
        # A run that was stopped while it waited passes its place on.
        while ahead and not ahead.is_active:
            ahead = None if ahead.started_at else ahead.follows
        ahead_id = ahead.pk if ahead else None
        if not ahead_id and run.scope not in DRY_SCOPES:  # A back-fill may have several days running.
            ahead_id = find_day_ahead(tenant_id, run.workflow_id, run.pk)
        if ahead_id:
            store(run, follows=Run.objects.get(pk=ahead_id))
            continue
        with error_boundary(run.pk, now):
            PlanningPass(run, now).plan([None])


def start_forgotten_followers() -> None:
    """Start the followers that were missed, as when a process died just after a run had ended."""
    for tenant_id in set(_find_due_followers().order_by().values_list("tenant", flat=True)):
        _try_to_start_followers(tenant_id)


def _find_due_followers() -> QuerySet[Run]:
    is_planned = Exists(Node.objects.filter(run=OuterRef("pk")))
    waiting = Run.objects.filter(~is_planned, status=Status.QUEUED, follows__isnull=False)
    return waiting.exclude(follows__status__in=ACTIVE)


def _release_followers(run: Run) -> None:
    """Start an ended run's followers after the commit, since its lock does not cover other runs."""
    if not run.is_active and _peek_follower(run.pk):
        outages.after_commit(partial(_try_to_start_followers, run.tenant_id))


def _begin_next_day(ended: Run) -> None:
    # Imported late, because back-fills start runs, and so import this module.
    from apps.execution.backfills.advance import try_to_advance

    try_to_advance(ended.tenant_id, ended.workflow_id)


def _try_to_start_followers(tenant_id: int) -> None:
    with suppress(Busy), lock_tenant(tenant_id, wait=BRIEF_SECONDS) as now:
        start_followers(tenant_id, now)


@prepared
def _peek_follower(run_id: int) -> QuerySet[Run, int]:
    return Run.objects.filter(follows=run_id, status=Status.QUEUED).values_list("pk", flat=True)[:1]

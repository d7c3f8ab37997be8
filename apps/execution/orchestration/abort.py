"""End a run at once, because it cannot be planned to its end. The caller holds the run's lock."""

from datetime import datetime

from apps.execution.orchestration.finish import Outcome, count_rolled_back, end_node, end_run
from apps.nodes.models import CONTAINERS, Node
from apps.runs.models import Run
from apps.runs.status import ACTIVE, OUTCOME_UNKNOWN, Status


def lock_active_nodes(run: Run) -> list[int]:
    """Wait for claims that are under way, and keep new ones off the run's nodes. Returns their ids."""
    return list(run.nodes.filter(status__in=ACTIVE).lock().order_by("pk").values_list("pk", flat=True))


def abort_run(run: Run, now: datetime, *, code: str, error: str) -> None:
    # Children before their parents.
    for pk in reversed(lock_active_nodes(run)):
        node = run.nodes.get(pk=pk)
        end_node(node, _choose_outcome(node, code, error), now)
    run.refresh_from_db()
    if run.is_probing:
        run.nodes.all().delete()
        Run.objects.filter(pk=run.pk).update(is_probing=False)
    end_run(run, Outcome(Status.ERROR, error_code=code, error=error), now)


def _choose_outcome(node: Node, code: str, error: str) -> Outcome:
    if node.kind in CONTAINERS or not node.has_begun:
        return Outcome(Status.ERROR, node.counts, error_code=code, error=error)
    # The next node to lock its tables asks the target's ledger whether its claim committed.
    counts = count_rolled_back(node.counts)
    return Outcome(Status.ERROR, counts, error_code=OUTCOME_UNKNOWN, error=error, unsettled=True)

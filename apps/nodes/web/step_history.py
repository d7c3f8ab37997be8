"""A grid of a workflow's steps by recent run, which shows up a slowing or flaky step."""

from dataclasses import dataclass
from typing import Any

from django.db.models import Q

from apps.nodes.models import Kind, Node
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.status import TROUBLED
from apps.workflows.models import Workflow

RUNS_SHOWN = 14
STEPS_SHOWN = 150


@dataclass(frozen=True)
class StepHistory:
    runs: list[tuple[Run, int]]  # oldest first, each with its time in percent of the longest
    rows: list[tuple[str, list[Any]]]  # a step's path, and its node or None in each run
    is_cut: bool


def find_step_history(member: Member, workflow: Workflow) -> StepHistory:
    """Return the grid. Each step of a group has a row, while a loop or a nested workflow is one row."""
    visible = Run.objects.restrict(member).history().filter(workflow=workflow, scope=Scope.WORKFLOW)
    runs = list(visible.defer("trace", "error")[:RUNS_SHOWN])[::-1]
    nodes = Node.objects.restrict(member).filter(run__in=[run.pk for run in runs], is_current=True)
    nodes = nodes.exclude(kind=Kind.PROBE).order_by("-run_id", "pk")
    fields = ("id", "run_id", "path", "kind", "status", "undo_status", "attempt", "duration")
    cells: dict[str, dict[int, Any]] = {}
    level = Q(parent=None)
    while level:
        found = list(nodes.filter(level).values_list(*fields, named=True))
        for node in found:
            cells.setdefault(node.path, {})[node.run_id] = node
        groups = [node.id for node in found if node.kind == Kind.GROUP]
        level = Q(parent__in=groups) if groups else Q()

    places = {path: place for place, path in enumerate(cells)}

    def find_place(path: str) -> list[int]:
        parts = path.split("/")
        return [places["/".join(parts[: end + 1])] for end in range(len(parts))]

    paths = sorted(cells, key=find_place)
    healthy = {path for path in paths if not any(node.status in TROUBLED for node in cells[path].values())}
    shown = set(sorted(paths, key=lambda path: path in healthy)[:STEPS_SHOWN])
    seconds = [run.elapsed.total_seconds() if run.elapsed else 0 for run in runs]
    longest = max(seconds, default=0) or 1
    return StepHistory(
        [(run, max(round(100 * own / longest), 4)) for run, own in zip(runs, seconds, strict=True)],
        [(path, [cells[path].get(run.pk) for run in runs]) for path in paths if path in shown],
        is_cut=len(paths) > STEPS_SHOWN,
    )

"""Count a run's failed steps and rejected rows by error code."""

from collections import Counter
from dataclasses import dataclass

from django.db.models import Case, Count, Min, TextField, When

from apps.nodes.models import TABLES, Node
from apps.nodes.rejects import find_parts
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY, Status

MAX_CODES = 50
MAX_PARTS = 5000


@dataclass(frozen=True)
class ErrorCount:
    code: str
    counts: str  # "steps" or "tables" that failed, or "rows" that were rejected
    count: int
    # The first such failure, or the commonest cause among such rows.
    node: int
    step: str
    column: str
    message: str


def count_failures(run: Run, member: Member) -> list[ErrorCount]:
    """Count failed steps, ignored ones included. A parent that only repeats its child's error is left out."""
    nodes = Node.objects.restrict(member).filter(run=run)
    failed = nodes.filter(status__in=(*ENDED_BADLY, Status.WARNING), is_current=True, error_step="")
    codes = failed.exclude(error_code="").annotate(of_table=TABLES)
    groups = codes.values_list("error_code", "of_table").annotate(count=Count("pk"), at=Min("pk"))
    totals = list(groups.order_by("-count", "at")[:MAX_CODES])
    firsts = nodes.only("path", "error").in_bulk([pk for *_, pk in totals])
    return [
        ErrorCount(code, "tables" if is_table else "steps", count, pk, firsts[pk].path, "", firsts[pk].error)
        for code, is_table, count, pk in totals
        if pk in firsts
    ]


def count_rejects(run: Run, member: Member) -> tuple[list[ErrorCount], bool]:
    """Count rejected rows over all iterations. Also return whether MAX_PARTS cut the count short."""
    step_or_table = Case(
        When(node__is_replicate=True, then="node__path"), default="node__step", output_field=TextField()
    )
    parts = find_parts(run).restrict(member).values_list("node", step_or_table, "causes")
    found = list(parts[: MAX_PARTS + 1])
    totals: Counter[tuple[str, str, str, str]] = Counter()
    firsts: dict[tuple[str, str, str, str], int] = {}
    for pk, step, causes in found[:MAX_PARTS]:
        for code, column, reason, rows in causes:
            totals[code, step, column, reason] += rows
            firsts.setdefault((code, step, column, reason), pk)
    codes: Counter[str] = Counter()
    commonest: dict[str, tuple[str, str, str, str]] = {}
    for cause, rows in totals.most_common():
        codes[cause[0]] += rows
        commonest.setdefault(cause[0], cause)
    counts = [
        ErrorCount(code, "rows", rows, firsts[commonest[code]], *commonest[code][1:])
        for code, rows in codes.most_common(MAX_CODES)
    ]
    return counts, len(found) > MAX_PARTS

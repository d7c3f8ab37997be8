"""A loop's counts of failures and retries, read without visiting the iterations that had neither."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from django.db.models import Count, F, Q, Sum

from apps.nodes.models import REPEATS_TABLE_ERROR, Kind, Node
from apps.runs.status import ENDED_BADLY

RANGE_SIZE = 100


@dataclass
class Tally:
    failures_by_range: Counter[int] = field(default_factory=Counter)  # ranges count from 0
    retries: int = 0
    size: int = 0  # how many children are numbered

    @property
    def failures(self) -> int:
        return self.failures_by_range.total()


def tally_loops(nodes: Iterable[Node]) -> dict[int, Tally]:
    """Count failures and retries for the loops among one run's nodes, in at most two queries."""
    loops = {node.pk: node for node in nodes if node.kind == Kind.LOOP}
    tallies = {pk: Tally(size=loop.iterations_started) for pk, loop in loops.items()}
    if not loops:
        return tallies
    children = Node.objects.filter(parent__in=loops, run=next(iter(loops.values())).run_id).order_by()
    # An iteration that has been tried again counts once, by its latest attempt.
    latest = children.filter(is_current=True)
    failed = latest.filter(~REPEATS_TABLE_ERROR, status__in=ENDED_BADLY).annotate(
        range=(F("iteration") - 1) / RANGE_SIZE
    )
    for pk, index, count in failed.values_list("parent", "range").annotate(count=Count("pk")):
        tallies[pk].failures_by_range[index] = count
    repeated = latest.filter(attempt__gt=1).values_list("parent")
    for pk, retries in repeated.annotate(retries=Sum(F("attempt") - 1)):
        tallies[pk].retries = retries
    return tallies


def tally_reports(nodes: Iterable[Node]) -> dict[int, Tally]:
    """Count the models and tests of the dbt steps among one run's nodes, and their failures, in one query."""
    steps = [node for node in nodes if node.has_reports and node.kind == "dbt"]
    tallies: dict[int, Tally] = {}
    if not steps:
        return tallies
    children = Node.objects.filter(parent__in=steps, run=steps[0].run_id, iteration__isnull=False)
    ranges = (
        children.order_by().annotate(range=(F("iteration") - 1) / RANGE_SIZE).values_list("parent", "range")
    )
    counted = ranges.annotate(size=Count("pk"), failed=Count("pk", filter=Q(status__in=ENDED_BADLY)))
    for pk, index, size, failed in counted:
        tally = tallies.setdefault(pk, Tally())
        tally.size += size
        if failed:
            tally.failures_by_range[index] = failed
    return tallies

"""A loop's counts of failures and retries, read without visiting the iterations that had neither."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from django.db.models import Count, F, Sum

from apps.nodes.models import REPEATS_TABLE_ERROR, Kind, Node
from apps.runs.status import ENDED_BADLY

RANGE_SIZE = 100


@dataclass
class Tally:
    failures_by_range: Counter[int] = field(default_factory=Counter)  # ranges count from 0
    retries: int = 0

    @property
    def failures(self) -> int:
        return self.failures_by_range.total()


def tally_loops(nodes: Iterable[Node]) -> dict[int, Tally]:
    """Count failures and retries for the loops among one run's nodes, in at most two queries."""
    loops = {node.pk: node for node in nodes if node.kind == Kind.LOOP}
    tallies = {pk: Tally() for pk in loops}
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

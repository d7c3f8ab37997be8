"""A run's nodes as bars on a time axis. Only a few hundred are read, however many the run has."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Case, Count, F, Q, QuerySet, When, Window
from django.db.models.functions import RowNumber
from django.template.defaultfilters import pluralize

from apps.engine.definition.dependencies import Flow
from apps.nodes.models import CONTAINERS, LATEST, Kind, Node
from apps.runs.figures import FIGURE_FIELDS
from apps.runs.status import ACTIVE, ENDED_BADLY, TROUBLED, Status

MAX_ROWS = 300
SPARE_ROWS = 10  # per deeper level after MAX_ROWS, so that a failure can be followed to its source
ITERATIONS_SHOWN = 5
TICKS = 5
LONG_PAUSE = timedelta(minutes=1)
NOTABLE = (*ENDED_BADLY, *ACTIVE, Status.WARNING, Status.CANCELLED)
FIELDS = (
    *("parent", "step", "kind", "path", "queued_at", "finished_at", *FIGURE_FIELDS),
    *("iteration", "iterations", "label", "attempt", "is_current", "has_begun", "callee", "skip_reason"),
    *("has_reports", "is_replicate", "listed_tables"),
)


@dataclass
class Row:
    name: str
    depth: int
    node: Node | None = None  # None for a step that the run has not reached
    note: str = ""
    is_parent: bool = False  # the rows under it account for its time
    # In percent of the width, as text so that no locale rewrites them.
    wait: tuple[str, str] | None = None
    work: tuple[str, str] | None = None
    waited: timedelta | None = None


@dataclass(frozen=True)
class Timeline:
    rows: list[Row]
    ticks: list[tuple[int, timedelta]]
    pauses: list[tuple[str, timedelta]]
    is_cut: bool


class Scale:
    """Maps times to positions. A long pause, as before a restart, is left out so that bars stay readable."""

    def __init__(self, spans: Sequence[tuple[datetime, datetime]], start: datetime, end: datetime) -> None:
        self.start = start
        self.pauses: list[tuple[datetime, timedelta]] = []
        reached = start
        for begun, ended in sorted(spans):
            if begun - reached > max(LONG_PAUSE, (end - start) / 10):
                self.pauses.append((reached, begun - reached))
            reached = max(reached, ended)
        self.length = max(self._offset(end), timedelta(milliseconds=TICKS))

    def _offset(self, moment: datetime) -> timedelta:
        left_out = (min(moment - since, length) for since, length in self.pauses if moment > since)
        return moment - self.start - sum(left_out, timedelta())

    def place(self, moment: datetime) -> float:
        return 100 * (self._offset(moment) / self.length)

    def span(self, start: datetime, end: datetime, least: float = 0) -> tuple[str, str]:
        left = min(self.place(start), 100 - least)
        return f"{left:.2f}", f"{max(self.place(end) - left, least):.2f}"


def draw_timeline(
    nodes: QuerySet[Node], flows: Mapping[str, Flow], now: datetime, chosen: Node | None = None
) -> Timeline:
    """Lay out the nodes of one run that the member may see. `flows` supply the steps not yet reached."""
    wanted = [*chosen.ancestors, chosen.pk] if chosen else []
    children, failures, is_cut = _select_nodes(nodes.only(*FIELDS), wanted)
    rows = list(_list_rows(children, failures, {} if is_cut else flows, None, 0))
    timed = [(row, row.node) for row in rows if row.node and row.node.status != Status.SKIPPED]
    if not timed:
        return Timeline(rows, [], [], is_cut)
    spans = [(min(one.queued_at, one.started_at or now), one.finished_at or now) for _, one in timed]
    busy = [span for span, (row, _) in zip(spans, timed, strict=True) if not row.is_parent]
    scale = Scale(busy, min(start for start, _ in spans), max(end for _, end in spans))
    for (row, node), (start, end) in zip(timed, spans, strict=True):
        row.wait, row.waited = scale.span(start, node.started_at or end), (node.started_at or end) - start
        if node.started_at or node.status in ENDED_BADLY:
            row.work = scale.span(node.started_at or end, end, least=0.4)
    ticks = [(100 * tick // TICKS, scale.length * tick / TICKS) for tick in range(TICKS)]
    pauses = [(f"{scale.place(since):.2f}", length) for since, length in scale.pauses]
    return Timeline(rows, ticks, pauses, is_cut)


def _is_long_loop(node: Node) -> bool:
    return node.kind == Kind.LOOP and (node.iterations or 0) > ITERATIONS_SHOWN


def _select_nodes(
    nodes: QuerySet[Node], wanted: Sequence[int]
) -> tuple[dict[int | None, list[Node]], dict[int, int], bool]:
    """Return each node's children, each long loop's failure count, and whether rows were left out."""
    urgency = Case(
        When(pk__in=wanted, then=0),
        When(LATEST, status__in=TROUBLED, then=1),
        When(LATEST, status__in=NOTABLE, then=2),
        default=3,
    )
    children: dict[int | None, list[Node]] = defaultdict(list)
    failures: dict[int, int] = {}
    room, is_cut, level = MAX_ROWS, False, Q(parent=None)
    while True:
        limit = max(room, SPARE_ROWS)
        found = list(nodes.filter(level).order_by(urgency, "pk")[: limit + 1])
        is_cut, found = is_cut or len(found) > limit, found[:limit]
        room -= len(found)
        for node in sorted(found, key=lambda one: one.pk):
            children[node.parent_id].append(node)
        parents = [node for node in found if node.kind in CONTAINERS or node.has_reports]
        if not parents:
            return children, failures, is_cut
        level = Q(parent__in=[node.pk for node in parents if not _is_long_loop(node)])
        if loops := [node.pk for node in parents if _is_long_loop(node)]:
            notable = nodes.filter(parent__in=loops, status__in=NOTABLE, is_current=True).order_by()
            failures |= dict(
                notable.filter(status__in=ENDED_BADLY).values_list("parent").annotate(Count("pk"))
            )
            ranked = notable.alias(
                rank=Window(RowNumber(), partition_by=F("parent"), order_by=[urgency, "pk"])
            )
            first = ranked.filter(rank__lte=ITERATIONS_SHOWN).values_list("pk", flat=True)
            level |= Q(parent__in=loops, pk__in=[*first, *wanted])


def _list_rows(
    children: Mapping[int | None, list[Node]],
    failures: Mapping[int, int],
    flows: Mapping[str, Flow],
    parent: Node | None,
    depth: int,
) -> Iterator[Row]:
    attempts: dict[str, list[Node]] = defaultdict(list)
    for node in children.get(parent.pk if parent else None, ()):
        attempts[node.path].append(node)
    nodes = [node for same in attempts.values() for node in same]
    for node in nodes:
        is_parent = node.pk in children and not _is_long_loop(node)
        yield Row(_name(node), depth, node, _describe(node, failures.get(node.pk, 0)), is_parent)
        # A nested workflow's definition may be hidden from the reader.
        yield from _list_rows(children, failures, {} if node.callee_id else flows, node, depth + 1)
    if parent is None or (parent.has_begun and parent.kind in (Kind.GROUP, Kind.HANDLER)):
        flow, reached = flows.get(parent.step if parent else ""), {node.step for node in nodes}
        ahead = [step for step in flow.needs if step not in reached] if flow else []
        yield from (Row(step, depth) for step in ahead[:MAX_ROWS])


def _name(node: Node) -> str:
    if node.kind == Kind.HANDLER:
        return f"{node.step.partition(':')[0]} on error".strip()
    return node.name.lstrip(":")


def _describe(node: Node, failed: int) -> str:
    if node.kind == Kind.LOOP and (size := node.loop_size) is not None:
        total = f"{size:,} table{pluralize(size)}" if node.is_replicate else f"×{size:,}"
        return total + (f", {failed:,} failed" if failed else "")
    return f"attempt {node.attempt}" if node.attempt > 1 else ""

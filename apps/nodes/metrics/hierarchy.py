"""The tree of a run as it ran. Only open branches are read, a whole level of them at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from django.db.models import Q, QuerySet

from apps.nodes.metrics.flat import COPY, UNSHOWN_FIELDS
from apps.nodes.metrics.iterations import RANGE_SIZE, Tally, tally_loops
from apps.nodes.metrics.search import match_nodes, match_through_parent, split_words
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.runs.status import ENDED_BADLY

MAX_MATCHES = 500
MAX_UNASKED_ROWS = 400  # past these, only what the user opens by hand is unfolded
MAX_ROWS = 3000
USUAL_CHILDREN = 4


@dataclass(frozen=True)
class Folding:
    """The keys of the rows that the user opened and shut, and what goes for the others."""

    opened: frozenset[str] = frozenset()
    shut: frozenset[str] = frozenset()
    others: str = ""  # "open", "shut", or nothing for each row's default


@dataclass(frozen=True)
class Span:
    """Some of a node's children."""

    parent: int | None
    index: int | None = None  # of a range of iterations
    only_failed: bool = False

    @property
    def condition(self) -> Q:
        found = Q(parent=self.parent)
        if self.index is not None:
            found &= Q(iteration__range=(self.index * RANGE_SIZE + 1, (self.index + 1) * RANGE_SIZE))
        return found & Q(status__in=ENDED_BADLY, is_current=True) if self.only_failed else found

    def holds(self, child: Node) -> bool:
        if self.index is not None and ((child.iteration or 0) - 1) // RANGE_SIZE != self.index:
            return False
        return not self.only_failed or _has_failed(child)


@dataclass
class Row:
    """A node, or a heading over some nodes."""

    key: str
    depth: int
    node: Node | None = None
    title: str = ""
    failures: int = 0
    scope: str = ""  # A failed iteration stands in two places, which fold apart. This tells their keys apart.
    tally: Tally | None = None
    span: Span | None = None  # what to read when it is open
    can_open: bool = False
    is_open: bool = False
    children: list["Row"] = field(default_factory=list)


def find_way(nodes: QuerySet[Node], pk: int) -> set[str]:
    """The keys of the rows that must be open for this node to show."""
    node = nodes.filter(pk=pk).only("ancestors").first()
    if node is None:
        return set()
    keys = {str(ancestor) for ancestor in node.ancestors}
    way = nodes.filter(pk__in=[*node.ancestors, pk]).values_list("parent", "iteration", "kind")
    for parent, iteration, kind in way:
        if iteration:
            keys.add(f"{parent}r{(iteration - 1) // RANGE_SIZE}")
        elif kind == COPY:
            keys.add(f"{parent or 0}t")
    return keys


class Hierarchy:
    def __init__(self, nodes: QuerySet[Node], folding: Folding, search: str = "") -> None:
        """`nodes` are those of one run that the member may see."""
        self._nodes = nodes.defer(*UNSHOWN_FIELDS).order_by()
        self._folding = folding
        self._read = self._expected = 0
        self._matches: defaultdict[int | None, list[Node]] = defaultdict(list)
        self.has_more_matches = self.is_partly_folded = self.is_cut = False

        self._root = Row("", -1, span=Span(None), is_open=True)
        if split_words(search):
            self._search(search)
            self._root.span = None
            self._root.children = [self._make_row(node, self._root) for node in self._matches[None]]
        level = self._root.children or [self._root]
        while level:
            level = self._unfold(level)

    def __iter__(self) -> Iterator[Row]:
        pending = self._root.children[::-1]
        while pending:
            row = pending.pop()
            yield row
            if row.is_open:
                pending += row.children[::-1]

    def _search(self, search: str) -> None:
        matching = self._nodes.filter(match_nodes(search)).exclude(match_through_parent(search))
        found = list(matching.order_by("pk").values_list("pk", "ancestors")[: MAX_MATCHES + 1])
        self.has_more_matches = len(found) > MAX_MATCHES
        ids = {one for pk, ancestors in found[:MAX_MATCHES] for one in (pk, *ancestors)}
        for node in _sort(list(self._nodes.filter(pk__in=ids))):
            self._matches[node.parent_id].append(node)
        self._expected = len(ids)

    def _unfold(self, level: Sequence[Row]) -> list[Row]:
        """Give the open ones of these rows their children, and return the rows to look at next."""
        tallies = tally_loops(row.node for row in level if row.node)
        reading: list[Row] = []
        following: list[Row] = []
        for row in level:
            if row.node is None:
                reading.append(row)
                continue
            row.tally = tallies.get(row.node.pk)
            if matches := self._matches.get(row.node.pk):
                # Its own key, so that what was shut before the search hides no match.
                row.key, row.can_open = f"{row.key}m", True
                row.is_open = row.key not in self._folding.shut
                if row.is_open:
                    row.children = [self._make_row(node, row) for node in matches]
                    following += row.children
            elif row.can_open:
                reading += self._open_node(row, row.node)
        return following + self._read_children([row for row in reading if row.is_open and row.span])

    def _open_node(self, row: Row, node: Node) -> list[Row]:
        """Returns the rows, itself or headings under it, whose children may need reading."""
        is_plain = node.kind != Kind.LOOP and not node.iteration
        # A loop leads to its failures through their own branch, so they stay folded among the rest.
        leads_to_failure = _has_failed(node) and (not node.iteration or bool(row.scope))
        size = min(node.iterations_started, RANGE_SIZE) or USUAL_CHILDREN
        self._decide(row, size, default=(is_plain and node.is_current) or leads_to_failure)
        if not row.is_open:
            return []
        headings = [self._head_failures(row, node, row.tally)] if row.tally and row.tally.failures else []
        row.children = list(headings)
        if row.tally and node.iterations_started > RANGE_SIZE:
            indexes = range((node.iterations_started - 1) // RANGE_SIZE + 1)
            row.children += [self._head_range(row, node, row.tally, index) for index in indexes]
        else:
            row.span = Span(node.pk)
        return [row, *row.children, *(part for one in headings if one.is_open for part in one.children)]

    def _head_failures(self, above: Row, loop: Node, tally: Tally) -> Row:
        key = f"{above.key}f"
        row = Row(key, above.depth + 1, title=f"Failures ({tally.failures:,})", scope=key, can_open=True)
        row.failures = tally.failures
        self._decide(row, min(tally.failures, RANGE_SIZE), default=True)
        if tally.failures > RANGE_SIZE:
            row.children = [
                self._head_range(row, loop, tally, index) for index in sorted(tally.failures_by_range)
            ]
        else:
            row.span = Span(loop.pk, only_failed=True)
        return row

    def _head_range(self, above: Row, loop: Node, tally: Tally, index: int) -> Row:
        key, last = f"{above.key}r{index}", min((index + 1) * RANGE_SIZE, loop.iterations_started)
        return Row(
            key,
            above.depth + 1,
            title=f"Iterations {index * RANGE_SIZE + 1:,}–{last:,}",
            failures=tally.failures_by_range[index],
            scope=above.scope,
            span=Span(loop.pk, index, only_failed=above.node is None),
            can_open=True,
            is_open=key in self._folding.opened,
        )

    def _decide(self, row: Row, size: int, *, default: bool) -> None:
        folding = self._folding
        if row.key in folding.opened or row.key in folding.shut:
            row.is_open = row.key in folding.opened
        elif folding.others == "open" or (default and not folding.others):
            row.is_open = not size or self._expected < MAX_UNASKED_ROWS
            self.is_partly_folded |= not row.is_open and bool(folding.others)
        self._expected += size if row.is_open else 0

    def _read_children(self, rows: Sequence[Row]) -> list[Row]:
        spans = {row.span for row in rows if row.span}
        if not spans:
            return []
        whole = [span.parent for span in spans if span.parent and span == Span(span.parent)]
        parts = [span.condition for span in spans if not span.parent or span != Span(span.parent)]
        room = max(MAX_ROWS - self._read, 0)
        # Given as one condition, the parts would have the database read the whole run.
        queries = [self._nodes.filter(part) for part in (*parts, *([Q(parent__in=whole)] if whole else []))]
        nodes = list((queries[0].union(*queries[1:], all=True) if queries[1:] else queries[0])[: room + 1])
        self.is_cut |= len(nodes) > room
        self._read += len(nodes)
        by_parent = defaultdict(list)
        for node in _sort(list({node.pk: node for node in nodes[:room]}.values())):
            by_parent[node.parent_id].append(node)
        following = []
        for row in rows:
            assert row.span is not None
            children = [self._make_row(one, row) for one in by_parent[row.span.parent] if row.span.holds(one)]
            row.children += self._gather_copies(row, children)
            following += children
        return following

    def _gather_copies(self, above: Row, rows: list[Row]) -> list[Row]:
        copies = {row.key: row.node for row in rows if row.node and _is_copy(row.node)}
        if not copies:
            return rows
        key = f"{above.key or 0}t"
        title = f"Transformations ({len({node.step for node in copies.values()}):,})"
        heading = Row(key, above.depth + 1, title=title, can_open=True)
        heading.failures = sum(map(_has_failed, copies.values()))
        self._decide(heading, 0, default=False)
        gathered = []
        for row in rows:
            if row.key not in copies:
                gathered.append(row)
                continue
            if not heading.children:
                gathered.append(heading)
            row.depth += 1
            heading.children.append(row)
        return gathered

    def _make_row(self, node: Node, above: Row) -> Row:
        can_open = node.has_reports or (node.kind in CONTAINERS and node.has_begun and node.iterations != 0)
        key = f"{node.pk}x" if above.scope else str(node.pk)
        return Row(key, above.depth + 1, node, scope=above.scope, can_open=can_open)


def _has_failed(node: Node) -> bool:
    return node.is_current and node.status in ENDED_BADLY


def _is_copy(node: Node) -> bool:
    return node.kind == COPY and not node.iteration


def _sort(nodes: list[Node]) -> list[Node]:
    """Iterations by number and steps as they began, each followed by its later attempts."""
    nodes.sort(key=lambda node: node.pk)
    firsts: dict[str, int] = {}
    for node in nodes:
        firsts.setdefault(node.path, node.pk)
    return sorted(nodes, key=lambda node: (node.iteration or 0, firsts[node.path]))

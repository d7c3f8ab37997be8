"""The tree of a run's nodes. Only open branches are read, one level at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from django.db.models import Q, QuerySet

from apps.nodes.metrics.flat import COPY, DEFERRED_FIELDS
from apps.nodes.metrics.iterations import RANGE_SIZE, Tally, tally_loops, tally_reports
from apps.nodes.metrics.search import match_nodes, match_through_parent, split_words
from apps.nodes.models import CONTAINERS, LATEST, Kind, Node
from apps.runs.status import ENDED_BADLY

MAX_MATCHES = 500
MAX_AUTO_OPENED_ROWS = 400  # past these, only what the user opens by hand is unfolded
MAX_ROWS = 3000
USUAL_CHILDREN = 4


@dataclass(frozen=True)
class Folding:
    """The keys of the rows that the user opened and closed, and the setting for all other rows."""

    opened: frozenset[str] = frozenset()
    shut: frozenset[str] = frozenset()
    others: str = ""  # "open", "shut", or nothing for each row's default


@dataclass(frozen=True)
class Span:
    """A subset of a node's children: all, one range of iterations, or only the failed ones."""

    parent: int | None
    index: int | None = None  # of a range of iterations
    only_failed: bool = False

    @property
    def condition(self) -> Q:
        found = Q(parent=self.parent)
        if self.index is not None:
            found &= Q(iteration__range=(self.index * RANGE_SIZE + 1, (self.index + 1) * RANGE_SIZE))
        return found & Q(LATEST, status__in=ENDED_BADLY) if self.only_failed else found

    def covers(self, child: Node) -> bool:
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
    scope: str = ""  # A failed iteration is listed twice. This gives its two rows different keys.
    tally: Tally | None = None
    span: Span | None = None  # what to read when it is open
    can_open: bool = False
    is_open: bool = False
    children: list["Row"] = field(default_factory=list)


def find_keys_to_open(nodes: QuerySet[Node], pk: int) -> set[str]:
    """Return the keys of the rows that must be open for this node to show."""
    node = nodes.filter(pk=pk).only("ancestors").first()
    if node is None:
        return set()
    keys = {str(ancestor) for ancestor in node.ancestors}
    lineage = nodes.filter(pk__in=[*node.ancestors, pk]).values_list("parent", "iteration", "kind")
    for parent, iteration, kind in lineage:
        if iteration:
            keys.add(f"{parent}r{(iteration - 1) // RANGE_SIZE}")
        elif kind == COPY:
            keys.add(f"{parent or 0}t")
    return keys


class Hierarchy:
    def __init__(self, nodes: QuerySet[Node], folding: Folding, search: str = "") -> None:
        """Build the tree from `nodes`, which are the nodes of one run that the member may see."""
        self._nodes = nodes.defer(*DEFERRED_FIELDS).order_by()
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
        """Attach children to the open rows of one level, and return the next level."""
        nodes = [row.node for row in level if row.node]
        tallies = tally_loops(nodes) | tally_reports(nodes)
        reading: list[Row] = []
        following: list[Row] = []
        for row in level:
            if row.node is None:
                reading.append(row)
                continue
            row.tally = tallies.get(row.node.pk)
            if matches := self._matches.get(row.node.pk):
                # A separate key, so that a row closed before the search hides no match.
                row.key, row.can_open = f"{row.key}m", True
                row.is_open = row.key not in self._folding.shut
                if row.is_open:
                    row.children = [self._make_row(node, row) for node in matches]
                    following += row.children
            elif row.can_open:
                reading += self._open_node(row, row.node)
        return following + self._read_children([row for row in reading if row.is_open and row.span])

    def _open_node(self, row: Row, node: Node) -> list[Row]:
        """Open a node's row. Return it and the headings under it, whose children may need reading."""
        is_plain = node.kind != Kind.LOOP and not node.iteration
        # Failed iterations open under the Failures heading, and stay closed among the other iterations.
        leads_to_failure = _has_failed(node) and (not node.iteration or bool(row.scope))
        numbered = row.tally.size if row.tally else node.iterations_started
        size = min(numbered, RANGE_SIZE) or USUAL_CHILDREN
        self._set_open(row, size, default=(is_plain and node.is_current) or leads_to_failure)
        if not row.is_open:
            return []
        headings = [self._make_failures_row(row, node, row.tally)] if row.tally and row.tally.failures else []
        row.children = list(headings)
        if row.tally and numbered > RANGE_SIZE:
            indexes = range((numbered - 1) // RANGE_SIZE + 1)
            row.children += [self._make_range_row(row, node, row.tally, index) for index in indexes]
        else:
            row.span = Span(node.pk)
        return [row, *row.children, *(part for one in headings if one.is_open for part in one.children)]

    def _make_failures_row(self, parent: Row, loop: Node, tally: Tally) -> Row:
        key = f"{parent.key}f"
        row = Row(key, parent.depth + 1, title=f"Failures ({tally.failures:,})", scope=key, can_open=True)
        row.failures = tally.failures
        self._set_open(row, min(tally.failures, RANGE_SIZE), default=True)
        if tally.failures > RANGE_SIZE:
            row.children = [
                self._make_range_row(row, loop, tally, index) for index in sorted(tally.failures_by_range)
            ]
        else:
            row.span = Span(loop.pk, only_failed=True)
        return row

    def _make_range_row(self, parent: Row, loop: Node, tally: Tally, index: int) -> Row:
        key, last = f"{parent.key}r{index}", min((index + 1) * RANGE_SIZE, tally.size)
        return Row(
            key,
            parent.depth + 1,
            title=f"{loop.iteration_noun.capitalize()}s {index * RANGE_SIZE + 1:,}–{last:,}",
            failures=tally.failures_by_range[index],
            scope=parent.scope,
            span=Span(loop.pk, index, only_failed=parent.node is None),
            can_open=True,
            is_open=key in self._folding.opened,
        )

    def _set_open(self, row: Row, size: int, *, default: bool) -> None:
        folding = self._folding
        if row.key in folding.opened or row.key in folding.shut:
            row.is_open = row.key in folding.opened
        elif folding.others == "open" or (default and not folding.others):
            row.is_open = not size or self._expected < MAX_AUTO_OPENED_ROWS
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
            children = [
                self._make_row(one, row) for one in by_parent[row.span.parent] if row.span.covers(one)
            ]
            row.children += self._group_copies(row, children)
            following += children
        return following

    def _group_copies(self, parent: Row, rows: list[Row]) -> list[Row]:
        copies = {row.key: row.node for row in rows if row.node and _is_copy(row.node)}
        if not copies:
            return rows
        key = f"{parent.key or 0}t"
        title = f"Transformations ({len({node.step for node in copies.values()}):,})"
        heading = Row(key, parent.depth + 1, title=title, can_open=True)
        heading.failures = sum(map(_has_failed, copies.values()))
        self._set_open(heading, 0, default=False)
        grouped = []
        for row in rows:
            if row.key not in copies:
                grouped.append(row)
                continue
            if not heading.children:
                grouped.append(heading)
            row.depth += 1
            heading.children.append(row)
        return grouped

    def _make_row(self, node: Node, parent: Row) -> Row:
        can_open = node.has_reports or (node.kind in CONTAINERS and node.has_begun and node.iterations != 0)
        key = f"{node.pk}x" if parent.scope else str(node.pk)
        return Row(key, parent.depth + 1, node, scope=parent.scope, can_open=can_open)


def _has_failed(node: Node) -> bool:
    return not node.is_superseded and node.status in ENDED_BADLY


def _is_copy(node: Node) -> bool:
    return node.kind == COPY and not node.iteration


def _sort(nodes: list[Node]) -> list[Node]:
    """Sort iterations by number and steps by start, each followed by its later attempts."""
    nodes.sort(key=lambda node: node.pk)
    firsts: dict[str, int] = {}
    for node in nodes:
        firsts.setdefault(node.path, node.pk)
    return sorted(nodes, key=lambda node: (node.iteration or 0, firsts[node.path]))

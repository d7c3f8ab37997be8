"""Lay out a definition as boxes and arrows, with each step's status in a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil

from django.db.models import Count, Min, Q, QuerySet, Sum
from django.db.models.functions import Coalesce

from apps.engine.definition.dependencies import Flow, name_handler
from apps.engine.definition.workflow import Definition
from apps.nodes.models import REPEATS_TABLE_ERROR, Kind, Node
from apps.runs.figures import DISPLAY_STATUS
from apps.runs.status import ENDED_BADLY, Status, UndoStatus

WIDTH, HEIGHT = 160, 44  # of a step's box
GAP_X, GAP_Y, PADDING = 32, 12, 16
BAND_GAP = 32
MAX_WIDTH = 940  # Longer chains wrap like lines of text.
PHONE_WIDTH = 400
MAX_NAME_LENGTH = 20
MAX_STACKED = 6  # More steps than these, with the same neighbours, are packed into one frame.
# A step shows the first of these statuses that any of its nodes has.
URGENCY = (
    *(Status.FAILED, Status.ERROR, Status.RUNNING_ERROR, Status.STOPPING, Status.RUNNING, Status.WAITING),
    *(Status.QUEUED, Status.CANCELLED, UndoStatus.UNDONE, Status.WARNING, Status.SUCCESS),
    *(Status.NO_WORK, Status.SKIPPED),
)

Needs = Mapping[str, Sequence[str]]
Links = tuple[Sequence["Box"], Sequence["Box"]]  # what comes before the workflow, and after it


@dataclass(frozen=True)
class Lane:
    """The space around a box: the top and bottom of its band, and the right edge of its column."""

    top: int
    bottom: int
    edge: int


@dataclass(frozen=True)
class StepState:
    status: str
    node: int
    count: int
    failed: int
    tables: int  # of a replicate step, once it has listed them


@dataclass(frozen=True)
class Arrow:
    start: str
    end: str
    path: str
    is_for_errors: bool


@dataclass
class Box:
    """A step, or a frame around a list of steps. Its position is relative to the enclosing frame."""

    step: str
    name: str
    kind: str = ""
    state: StepState | None = None
    x: int = 0
    y: int = 0
    width: int = WIDTH
    height: int = HEIGHT
    boxes: list["Box"] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    is_bundle: bool = False  # a frame around parallel steps, which is not itself a step
    url: str | None = None  # Only a workflow or a table outside the definition has one, perhaps empty.
    place: str = ""  # what its arrows and its frame show, in words

    @property
    def short_name(self) -> str:
        room = MAX_NAME_LENGTH * self.width // WIDTH
        # Long names tend to differ at their ends.
        return self.name if len(self.name) <= room else f"{self.name[: room - 9]}…{self.name[-8:]}"


def summarise_steps(nodes: QuerySet[Node]) -> dict[str, StepState]:
    """Return each step's state over all its iterations, in one query."""
    groups = (
        nodes.filter(~REPEATS_TABLE_ERROR, is_current=True)
        .order_by()
        .values_list("step", "kind", DISPLAY_STATUS)
    )
    listed = Sum(Coalesce("listed_tables", "iterations"), filter=Q(is_replicate=True))
    by_step = defaultdict(list)
    for step, *group in groups.annotate(first=Min("pk"), count=Count("*"), tables=listed):
        by_step[step].append(group)
    states = {}
    for step, found in by_step.items():
        loops = [one for one in found if one[0] == Kind.LOOP]
        _, status, first, _, _ = min(loops or found, key=lambda one: URGENCY.index(one[1]))
        counts = [(status, count) for kind, status, _, count, _ in found if kind != Kind.LOOP]
        failed = sum(count for status, count in counts if status in ENDED_BADLY)
        tables = sum(one[-1] or 0 for one in loops)
        states[step] = StepState(status, first, sum(count for _, count in counts), failed, tables)
    return states


def lay_out(
    definition: Definition,
    states: Mapping[str, StepState] | None = None,
    links: Links = ((), ()),
    *,
    is_narrow: bool = False,
) -> Box:
    """Return the frame around the whole workflow, with every box positioned."""
    room = PHONE_WIDTH if is_narrow else MAX_WIDTH
    return _fill(Box("", definition.name), definition, states or {}, PADDING, room, links)


def _fill(
    frame: Box,
    definition: Definition,
    states: Mapping[str, StepState],
    top: int,
    room: int,
    links: Links = ((), ()),
) -> Box:
    flow = definition.outline.flows[frame.step]
    needs = _list_needs(flow)
    boxes = {step: _make_box(step, definition, states) for step in needs}
    for step in boxes.keys() & definition.outline.flows.keys():
        _fill(boxes[step], definition, states, top=HEIGHT + 4, room=room - 2 * PADDING)
    needs = _add_links(flow, needs, links)
    boxes |= {box.step: box for side in links for box in side}
    for step, before in needs.items():
        names = [boxes[need].name for need in before]
        boxes[step].place = _describe_place(frame, names, is_handler=step in flow.handlers)
    # A bundle replaces its first step, and takes over the arrows of all its steps.
    for steps in _find_bundles(needs, boxes):
        bundle = _pack([boxes.pop(step) for step in steps], room)
        boxes[bundle.step], others = bundle, set(steps[1:])
        needs = {
            step: [need for need in before if need not in others]
            for step, before in needs.items()
            if step not in others
        }

    ranks: dict[str, int] = {}
    columns: dict[int, list[Box]] = defaultdict(list)
    for step, before in needs.items():
        ranks[step] = max((ranks[need] + 1 for need in before), default=0)
        columns[ranks[step]].append(boxes[step])
    lanes = _place(frame, list(columns.values()), needs, top, room)
    for step, before in needs.items():
        for need in before:
            is_beside = ranks[step] == ranks[need] + 1 and lanes[need].top == lanes[step].top
            path = _route(boxes[need], boxes[step], lanes[need], is_beside=is_beside)
            frame.arrows.append(Arrow(need, step, path, step in flow.handlers))
    return frame


def _describe_place(frame: Box, before: Sequence[str], *, is_handler: bool) -> str:
    names = ", ".join(before[:MAX_STACKED])
    if len(before) > MAX_STACKED:
        names += f" and {len(before) - MAX_STACKED:,} more"
    order = f"{'Handles errors of' if is_handler else 'After'} {names}." if before else "First."
    return f"{order} Within {frame.name}." if frame.step else order


def _list_needs(flow: Flow) -> Needs:
    """Return each box's predecessors. A handler follows its step, and a list's handler its last steps."""
    ends = _list_ends(flow)
    return flow.needs | {handler: (step,) if step else ends for handler, step in flow.handlers.items()}


def _list_ends(flow: Flow) -> tuple[str, ...]:
    needed = {need for needs in flow.needs.values() for need in needs}
    return tuple(step for step in flow.needs if step not in needed)


def _add_links(flow: Flow, needs: Needs, links: Links) -> Needs:
    """Put the inputs before the first steps, and the workflows that are started after the last."""
    inputs, started = ([box.step for box in side] for side in links)
    steps = {step: before or inputs for step, before in needs.items()}
    return {**dict.fromkeys(inputs, ()), **steps, **dict.fromkeys(started, _list_ends(flow))}


def _find_bundles(needs: Needs, boxes: Mapping[str, Box]) -> list[list[str]]:
    followers = defaultdict(set)
    for step, before in needs.items():
        for need in before:
            followers[need].add(step)
    alike = defaultdict(list)
    for step, before in needs.items():
        if not boxes[step].boxes:
            alike[frozenset(before), frozenset(followers[step]), boxes[step].url is None].append(step)
    return [steps for steps in alike.values() if len(steps) > MAX_STACKED]


def _pack(boxes: Sequence[Box], room: int) -> Box:
    step_x, step_y, top = WIDTH + GAP_Y, HEIGHT + GAP_Y, 2 * PADDING
    across = min(ceil(len(boxes) / MAX_STACKED), max((room - 2 * PADDING + GAP_Y) // step_x, 1))
    for number, box in enumerate(boxes):
        box.x, box.y = PADDING + number % across * step_x, top + number // across * step_y
    failed = sum(bool(box.state and box.state.status in ENDED_BADLY) for box in boxes)
    return Box(
        boxes[0].step,
        f"{len(boxes):,} {'steps in parallel' if boxes[0].url is None else 'dependencies'}"
        + (f", {failed:,} failed" if failed else ""),
        width=across * step_x - GAP_Y + 2 * PADDING,
        height=boxes[-1].y + HEIGHT + PADDING,
        boxes=list(boxes),
        is_bundle=True,
    )


def _place(frame: Box, columns: Sequence[list[Box]], needs: Needs, top: int, room: int) -> dict[str, Lane]:
    """Set the columns side by side in bands, and size the frame around them."""
    x, y, bottom = PADDING, top, top
    placed: dict[str, Box] = {}
    corners: dict[str, tuple[int, int]] = {}
    bottoms: dict[int, int] = {}
    for column in columns:
        width = max(box.width for box in column)
        if x > PADDING and x + width > room + PADDING:
            x, y = PADDING, bottom + BAND_GAP
        # Put boxes beside their predecessors, so that fewer arrows cross.
        column.sort(key=lambda box: min((placed[need].y for need in needs[box.step]), default=0))
        below = y
        for box in column:
            box.x, box.y, placed[box.step], corners[box.step] = x, below, box, (y, x + width)
            below += box.height + GAP_Y
        bottom = bottoms[y] = max(bottom, below - GAP_Y)
        frame.width = max(frame.width, x + width + PADDING)
        x += width + GAP_X
    frame.boxes, frame.height = [placed[step] for step in needs], bottom + PADDING
    return {step: Lane(band, bottoms[band], edge) for step, (band, edge) in corners.items()}


def _route(start: Box, end: Box, lane: Lane, *, is_beside: bool) -> str:
    leaving, arriving = start.y + HEIGHT // 2, end.y + HEIGHT // 2
    if is_beside:
        bend = lane.edge + GAP_X // 2
        middle = f"H{lane.edge}C{bend} {leaving} {bend - 4} {arriving} {end.x - 6} {arriving}"
    else:  # Under the band, where it cannot seem to come from a box that it passes.
        middle = f"H{lane.edge + 8}V{lane.bottom + 10}H{end.x - 12}V{arriving}"
    return f"M{start.x + start.width} {leaving}{middle}H{end.x}"


def _make_box(step: str, definition: Definition, states: Mapping[str, StepState]) -> Box:
    if (spec := definition.steps_by_id.get(step)) is None:
        owner = step.removesuffix(name_handler(None))
        return Box(step, f"{owner} on error".strip(), "handler", states.get(step))
    kind = f"{spec.kind} loop".removeprefix("group ") if spec.for_each else spec.kind
    if spec.replicate and spec.replicate.follows_log:
        kind += ", log"
    return Box(step, step, f"{kind}, if" if spec.condition else kind, states.get(step))

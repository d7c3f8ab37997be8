"""A definition laid out as boxes and arrows, and what a run made of each box."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from django.db.models import Count, Min, QuerySet

from apps.engine.definition.ordering import name_handler
from apps.engine.definition.workflow import Definition
from apps.nodes.models import Kind, Node
from apps.runs.status import ENDED_BADLY, Status

WIDTH, HEIGHT = 160, 44  # of a step's box
GAP_X, GAP_Y, PADDING = 32, 12, 16
BAND_GAP = 32
MAX_WIDTH = 940  # Longer chains wrap like lines of text.
LETTERS = 20
# The first of these that any of a step's nodes has stands for them all.
URGENCY = (
    *(Status.FAILED, Status.ERROR, Status.RUNNING_ERROR, Status.STOPPING, Status.RUNNING, Status.WAITING),
    *(Status.QUEUED, Status.CANCELLED, Status.WARNING, Status.SUCCESS, Status.NO_WORK, Status.SKIPPED),
)


@dataclass(frozen=True)
class StepState:
    status: str
    node: int
    count: int
    failed: int


@dataclass
class Box:
    """A step, or a frame around a list of steps. Its place is relative to the frame that holds it."""

    step: str
    name: str
    kind: str = ""
    state: StepState | None = None
    x: int = 0
    y: int = 0
    width: int = WIDTH
    height: int = HEIGHT
    boxes: list["Box"] = field(default_factory=list)
    arrows: list[tuple[str, bool]] = field(default_factory=list)  # a path, and whether a failure takes it

    @property
    def short_name(self) -> str:
        room = LETTERS * self.width // WIDTH
        # Long names tend to differ at their ends.
        return self.name if len(self.name) <= room else f"{self.name[: room - 9]}…{self.name[-8:]}"


def sum_up_steps(nodes: QuerySet[Node]) -> dict[str, StepState]:
    """By step, over all iterations. One query."""
    groups = nodes.filter(is_current=True).order_by().values_list("step", "kind", "status")
    by_step = defaultdict(list)
    for step, *group in groups.annotate(first=Min("pk"), count=Count("*")):
        by_step[step].append(group)
    states = {}
    for step, found in by_step.items():
        loops = [one for one in found if one[0] == Kind.LOOP]
        _, status, first, _ = min(loops or found, key=lambda one: URGENCY.index(one[1]))
        counts = [(status, count) for kind, status, _, count in found if kind != Kind.LOOP]
        failed = sum(count for status, count in counts if status in ENDED_BADLY)
        states[step] = StepState(status, first, sum(count for _, count in counts), failed)
    return states


def lay_out(definition: Definition, states: Mapping[str, StepState] | None = None) -> Box:
    """The frame around the whole workflow."""
    return _fill(Box("", definition.name), definition, states or {}, top=PADDING, room=MAX_WIDTH)


def _fill(frame: Box, definition: Definition, states: Mapping[str, StepState], top: int, room: int) -> Box:
    flow = definition.outline.flows[frame.step]
    needed = {need for needs in flow.needs.values() for need in needs}
    ends = tuple(step for step in flow.needs if step not in needed)
    needs = flow.needs | {handler: (step,) if step else ends for handler, step in flow.handlers.items()}
    ranks: dict[str, int] = {}
    boxes: dict[str, Box] = {}
    columns: dict[int, list[Box]] = defaultdict(list)
    for step, before in needs.items():
        ranks[step] = max((ranks[need] + 1 for need in before), default=0)
        box = boxes[step] = _make_box(step, definition, states)
        if step in definition.outline.flows:
            _fill(box, definition, states, top=HEIGHT + 4, room=room - 2 * PADDING)
        columns[ranks[step]].append(box)

    x, y, bottom = PADDING, top, top
    lanes: dict[str, tuple[int, int]] = {}  # the top of each box's band, and the right edge of its column
    floors: dict[int, int] = {}
    for column in columns.values():
        width = max(box.width for box in column)
        if x > PADDING and x + width > room + PADDING:
            x, y = PADDING, bottom + BAND_GAP
        # Beside what they need, so that fewer arrows cross.
        column.sort(key=lambda box: min((boxes[need].y for need in needs[box.step]), default=0))
        below = y
        for box in column:
            box.x, box.y, lanes[box.step] = x, below, (y, x + width)
            below += box.height + GAP_Y
        bottom = floors[y] = max(bottom, below - GAP_Y)
        frame.width = max(frame.width, x + width + PADDING)
        x += width + GAP_X
    frame.boxes, frame.height = list(boxes.values()), bottom + PADDING

    for step, before in needs.items():
        for need in before:
            start, end, (band, edge) = boxes[need], boxes[step], lanes[need]
            path, level = f"M{start.x + start.width} {start.y + HEIGHT // 2}", end.y + HEIGHT // 2
            if ranks[step] == ranks[need] + 1 and band == lanes[step][0]:
                bend = edge + GAP_X // 2
                path += f"H{edge}C{bend} {start.y + HEIGHT // 2} {bend - 4} {level} {end.x - 6} {level}"
            else:  # Under the band, where it cannot seem to come from a box that it passes.
                path += f"H{edge + 8}V{floors[band] + 10}H{end.x - 12}V{level}"
            frame.arrows.append((f"{path}H{end.x}", step in flow.handlers))
    return frame


def _make_box(step: str, definition: Definition, states: Mapping[str, StepState]) -> Box:
    if (spec := definition.steps_by_id.get(step)) is None:
        owner = step.removesuffix(name_handler(None))
        return Box(step, f"{owner} on error".strip(), "handler", states.get(step))
    kind = f"{spec.kind} loop".removeprefix("group ") if spec.for_each else spec.kind
    return Box(step, step, f"{kind}, if" if spec.condition else kind, states.get(step))

"""Read the lines of a run's log that a member may see."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo
from textwrap import indent

from django.db.models import F, Q, QuerySet
from django.db.models.functions import Left

from apps.core.db.search import MAX_WORDS, NOTHING, find_labelled, match_text, split_words
from apps.core.formats import show_controls
from apps.nodes.models import CONTAINERS, Level, LogLine, Node
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import HAS_ROUTINE_TRACE, Run

LEVELS = {level.label.lower(): level.value for level in Level}
LEVEL_NAMES = {value: name for name, value in LEVELS.items()}
CLIPPED_LENGTH = 160
DOWNLOAD_BATCH = 1000


@dataclass
class Line:
    id: int
    at: datetime
    level: str
    node: int | None
    path: str
    message: str
    trace: str = ""

    @property
    def moment(self) -> str:
        """Return the date too: a restarted run's log spans days, and any line may be the first in view."""
        return self.at.replace(tzinfo=None).isoformat(" ", "milliseconds")

    @property
    def preview(self) -> str:
        """Return the start of a long message, to show while it is collapsed, or "" if it is shown whole."""
        if self.level == "error" and len(self.message) <= 4 * CLIPPED_LENGTH:
            return ""
        first = self.message.partition("\n")[0][:CLIPPED_LENGTH]
        return "" if first == self.message else f"{first}…"


def find_lines(
    member: Member, run: Run, *, node: Node | None = None, level: str = "", text: str = ""
) -> QuerySet[LogLine]:
    """Return the lines of the node and its descendants, at the level or above, that contain the text."""
    lines = LogLine.objects.restrict(member).filter(run=run)
    if node and node.kind in CONTAINERS:
        # `startswith` would ignore case on SQLite.
        later = Node.objects.filter(run=run, pk__gte=node.pk).alias(start=Left("path", len(node.path) + 1))
        lines = lines.filter(node__in=later.filter(start__in=[node.path + end for end in ("", "/", "[")]))
    elif node:
        lines = lines.filter(node=node)
    if level:
        lines = lines.filter(level__gte=LEVELS[level])
    return lines.filter(_match_line(member, run, text)) if text else lines


def _find_traced(member: Member) -> QuerySet[Node]:
    return Node.objects.restrict(member, Action.VIEW_OBJECTS).exclude(HAS_ROUTINE_TRACE)


def _match_line(member: Member, run: Run, text: str) -> Q:
    """Match the text in a message or its trace. Some of its words may name the step or the level instead."""
    traced = _find_traced(member).filter(match_text(["trace"], text), run=run)
    in_trace = Q(level__gte=Level.ERROR, node__in=traced, message=F("node__error"))
    found = match_text(["message"], text) | in_trace
    if len(words := split_words(text)) > MAX_WORDS:
        return found
    in_any_column, outside_message = Q(), NOTHING
    for word in words:
        steps = Node.objects.filter(match_text(["path"], word), run=run)
        beside = Q(node__in=steps) | Q(level__in=find_labelled(LEVEL_NAMES.items(), word))
        in_any_column &= beside | match_text(["message"], word)
        outside_message |= beside
    return found | (in_any_column & outside_message)


def read_lines(member: Member, lines: QuerySet[LogLine], count: int, zone: tzinfo) -> list[Line]:
    """Return the first `count` lines. An exception has its trace if the member may view objects."""
    rows = list(lines.values_list("pk", "at", "level", "node", "message")[:count])
    paths = dict(Node.objects.filter(pk__in={row[3] for row in rows}).values_list("pk", "path"))
    failed = {node for _, _, level, node, _ in rows if level >= Level.ERROR}
    readable = _find_traced(member).filter(pk__in=failed)
    traces = {(pk, error): trace for pk, error, trace in readable.values_list("pk", "error", "trace")}
    return [
        Line(
            *(pk, at.astimezone(zone), LEVEL_NAMES.get(level, "info"), node, paths.get(node, "")),
            message=show_controls(message),
            trace=show_controls(traces.get((node, message), "")),
        )
        for pk, at, level, node, message in rows
    ]


def stream_lines(member: Member, lines: QuerySet[LogLine], zone: tzinfo) -> Iterator[str]:
    """Yield the log as text. Continuation lines are indented, so that none can pass for a new entry."""
    after = 0
    while batch := read_lines(member, lines.filter(pk__gt=after).order_by("pk"), DOWNLOAD_BATCH, zone):
        after = batch[-1].id
        yield "".join(map(_format_line, batch))


def _format_line(line: Line) -> str:
    text = indent(f"{line.message}\n{line.trace}".rstrip(), "    ").lstrip()
    return f"{line.at.isoformat(timespec='milliseconds')} {line.level.upper():7} {line.path or '-'} {text}\n"

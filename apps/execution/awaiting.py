"""Waiting for a file. Between two looks the node holds neither a worker nor a lock."""

from datetime import datetime, timedelta

from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import FileAwaited
from apps.engine.job import Job
from apps.nodes.models import Node
from apps.runs.models import Scope

# For a file that is being written, where the step names no deadline.
UPLOAD_PATIENCE = timedelta(hours=1)
SHORTEST_PAUSE, LONGEST_PAUSE = timedelta(seconds=2), timedelta(minutes=1)


def find_options(action: object) -> ArrivalOptions | None:
    options = action.source if isinstance(action, CopySpec) else action
    return options if isinstance(options, ArrivalOptions) and getattr(options, "path", None) else None


def look_for_files(node: Node, action: object, job: Job) -> None:
    """Raise FileAwaited before any lock is asked for, where the step is likely to have to wait."""
    options = find_options(action)
    if not options or not (options.waits or node.waits_for):
        return
    # Late, because the file readers are slow to load and only workers need them.
    from apps.engine.steps import awaiting

    awaiting.look(action, job, node.waits_for)


def find_deadline(node: Node, awaited: FileAwaited) -> datetime | None:
    """None where the step does not wait at all."""
    if node.run.scope == Scope.TEST:
        return None
    options = find_options(node.spec.action)
    if options and options.waits:
        return options.find_deadline(node.run.queued_at, node.queued_at, node.run.tenant.zone)
    return node.queued_at + UPLOAD_PATIENCE if awaited.is_under_way else None


def plan_next_look(node: Node, deadline: datetime, now: datetime) -> datetime:
    """The longer the wait has been, the less often it looks."""
    return min(deadline, now + min(max((now - node.queued_at) / 10, SHORTEST_PAUSE), LONGEST_PAUSE))


def spell_deadline(node: Node, deadline: datetime) -> str:
    return f"{deadline.astimezone(node.run.tenant.zone):%Y-%m-%d %H:%M %Z}"

"""Wait for a file. Between two polls the node holds neither a worker nor a lock."""

from datetime import datetime, timedelta

from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.definition.copy import CopySpec
from apps.nodes.models import Node
from apps.runs.models import Run, Scope
from apps.workflows.models import Schedule

# For a file that is being written, where the step names no deadline.
UPLOAD_TIMEOUT = timedelta(hours=1)
OVERNIGHT = timedelta(hours=12)
SHORTEST_PAUSE, LONGEST_PAUSE = timedelta(seconds=2), timedelta(minutes=1)


def find_options(action: object) -> ArrivalOptions | None:
    options = action.source if isinstance(action, CopySpec) else action
    return options if isinstance(options, ArrivalOptions) and getattr(options, "path", None) else None


def find_deadline(node: Node, *, is_under_way: bool) -> datetime | None:
    """Return when the wait ends, or None if the step does not wait."""
    if node.run.scope == Scope.TEST:
        return None
    options = find_options(node.spec.action)
    deadline = _find_stated_deadline(node, options) if options else None
    # A step that begins after its deadline polls once, like one that has none.
    if is_under_way and (deadline is None or deadline < node.queued_at):
        return node.queued_at + UPLOAD_TIMEOUT
    return deadline


def _find_stated_deadline(node: Node, options: ArrivalOptions) -> datetime | None:
    run = node.run
    if run.backfill_id and node.for_date < node.queued_at.astimezone(run.tenant.zone).date():
        return None  # A past day's file is not on its way, and the schedule's runs would wait behind this.
    today, tomorrow = (
        options.find_deadline(node.for_date + timedelta(days=days), node.queued_at, run.tenant.zone)
        for days in (0, 1)
    )
    return tomorrow if tomorrow and options.wait_until and _waits_overnight(run, tomorrow) else today


def _waits_overnight(run: Run, morning: datetime) -> bool:
    """Whether the run comes from an evening slot, with no other slot before that time the next morning."""
    while run.caused_by:
        run = run.caused_by
    if run.slot is None or not timedelta() < morning - run.slot < OVERNIGHT:
        return False
    schedule = Schedule.objects.filter(workflow=run.workflow_id).first()
    if schedule is None or not schedule.is_timed:
        return True
    following = schedule.spec.find_next_slot(run.slot, run.tenant.zone)
    return following is None or following >= morning


def plan_next_poll(node: Node, deadline: datetime, now: datetime) -> datetime:
    """Return when to poll next. The interval grows with the time waited."""
    return min(deadline, now + min(max((now - node.queued_at) / 10, SHORTEST_PAUSE), LONGEST_PAUSE))


def format_deadline(node: Node, deadline: datetime) -> str:
    return f"{deadline.astimezone(node.run.tenant.zone):%Y-%m-%d %H:%M %Z}"

"""Write to a run's log."""

import logging
from collections.abc import Sequence

from apps.core.db.prepared import MAX_PREPARED_ROWS, execute, insert_all, store
from apps.engine.limits import make_storable
from apps.engine.monitor import Message
from apps.nodes.models import LogLine, Node
from apps.runs.models import Run
from apps.workflows.validity import get_valid_definition

MAX_LINES = 200_000  # for one run


def write_log(run_id: int, node: Node | None, messages: Sequence[Message]) -> None:
    """Store a step's log messages, or only its errors if its workflow turns `capture_log` off."""
    if messages and node and not _is_captured(node):
        messages = [one for one in messages if one.level >= logging.ERROR]
    _store(run_id, [(node, message) for message in messages])


def write_each(step: Node, lines: Sequence[tuple[Node, str]]) -> None:
    """Store a line for each of several nodes of one step, unless its workflow turns `capture_log` off."""
    if lines and _is_captured(step):
        _store(step.run_id, [(node, Message(logging.INFO, text)) for node, text in lines])


def _is_captured(node: Node) -> bool:
    definitions = [get_valid_definition(node), get_valid_definition(node.run) if node.is_nested else None]
    # If a definition is no longer valid, the log may be what explains it.
    return all(one is None or one.capture_log for one in definitions)


def _store(run_id: int, messages: Sequence[tuple[Node | None, Message]]) -> None:
    """Insert log lines. The caller holds the run's lock, so ids follow the order in which lines commit."""
    if not messages:
        return
    counted = execute(
        f"UPDATE {Run._meta.db_table} SET log_lines = log_lines + %s WHERE id = %s AND log_lines <= %s "
        "RETURNING log_lines",
        len(messages),
        run_id,
        MAX_LINES,
    )
    if not counted:
        return
    if (excess := counted[0][0] - MAX_LINES) > 0:
        notice = f"The log has reached its limit of {MAX_LINES:,} lines. Later lines are not kept."
        messages = [*messages[:-excess], (messages[-1][0], Message(logging.WARNING, notice))]
        store(Run(pk=run_id), log_lines=MAX_LINES + 1)
    lines = [
        LogLine(run_id=run_id, node=node, at=one.at, level=one.level, message=make_storable(one.text))
        for node, one in messages
    ]
    if len(lines) <= MAX_PREPARED_ROWS:
        insert_all(lines)
    else:
        LogLine.objects.bulk_create(lines)


def log(run_id: int, node: Node | None, text: str, level: int = logging.INFO) -> None:
    """Log one of Towpath's own lines, such as who started or stopped the run. `capture_log` is ignored."""
    _store(run_id, [(node, Message(level, text))])

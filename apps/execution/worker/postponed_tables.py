"""Keeps a stream from loading a table again and again, if that takes long and then fails.

Such a load would read the source without a pause, and each time hold up the tables that follow the log.
"""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from apps.core.db.locks import database_now
from apps.core.formats import format_duration
from apps.engine.definition.replicate import ITEM
from apps.engine.errors import StepError
from apps.nodes.models import TABLES, Node
from apps.runs.models import DRY_SCOPES
from apps.runs.status import Status

POSTPONED = "postponed"  # in a table's item: the `code` and text of its last `error`, and `until` when
SLOW_LOAD = timedelta(seconds=2)
WAIT_IN_LOADS = 5
MAX_WAIT = timedelta(minutes=30)


def postpone_failed(loop: Node, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Mark the items of the tables that this poll is not to try again yet."""
    run = loop.run
    if not (items and run.is_poll) or run.restarts:
        return items
    last = run.workflow.runs.filter(pk__lt=run.pk).exclude(scope__in=DRY_SCOPES).values("pk")[:1]
    failed = Node.objects.filter(TABLES, run=last, status=Status.FAILED, is_current=True)
    waits = {
        node.label: {POSTPONED: wait}
        for node in failed.filter(version=loop.version_id, step=loop.step).defer("trace")
        if node.context["keys"][:-1] == loop.context.get("keys", []) and (wait := _find_wait(node))
    }
    return [item | waits.get(item["table"], {}) for item in items]


def fail_if_postponed(item: Mapping[str, Any]) -> None:
    """Repeat the table's last error, since a run without it would claim that all tables are up to date."""
    if wait := item.get(POSTPONED):
        left = format_duration(datetime.fromisoformat(wait["until"]) - datetime.now(UTC))
        raise StepError(
            wait["code"], f"{wait['error']} The stream tries it again in {left}. Run Now does so at once."
        )


def _find_wait(node: Node) -> dict[str, str] | None:
    wait: dict[str, str] | None = node.context["items"][ITEM].get(POSTPONED)
    if not wait and node.finished_at and node.duration and node.duration >= SLOW_LOAD:
        until = node.finished_at + min(node.duration * WAIT_IN_LOADS, MAX_WAIT)
        wait = {"code": node.error_code, "error": node.error, "until": until.isoformat()}
    return wait if wait and datetime.fromisoformat(wait["until"]) > database_now() else None

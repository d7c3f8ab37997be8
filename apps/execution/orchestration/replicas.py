"""Resume and conclude the loop of a replicate step. The caller holds the run's lock."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.db.models import QuerySet

from apps.core.db.prepared import insert, store
from apps.engine.definition.replicate import ITEM
from apps.engine.job import Result
from apps.execution.orchestration import retry
from apps.execution.orchestration.create_nodes import make_attempt
from apps.execution.orchestration.finish import Outcome
from apps.nodes.counts import set_counts, sum_children
from apps.nodes.models import CHANGED_ROWS, Node
from apps.runs.status import ENDED_BADLY, SUCCEEDED, Status

NAMES_SHOWN = 10
NOT_LISTED = "The step does not replicate this table any more."


def queue_listing(loop: Node, at: datetime) -> None:
    """Have a worker list a resumed loop's tables again, since the source or the step may have changed."""
    store(loop, status=Status.QUEUED, ready_at=at, has_begun=False, claim=None, lost_at=None)


def merge_listing(loop: Node, listed: Sequence[Any], now: datetime) -> list[Any]:
    """Return the items of a resumed loop: those that have started, in place, and then the new ones.

    A table runs again if it did not succeed, or if the step would now copy it differently.
    """
    children = loop.children.filter(is_current=True)
    waiting, started = {item["table"]: item for item in listed}, []
    for node in children.select_related("version").order_by("iteration"):
        node.run, node.parent = loop.run, loop
        before = node.context["items"][ITEM]
        item = waiting.pop(before["table"], None)
        started.append(item or before)
        if item and (node.awaits_redo or not _has_loaded(node, item, loop)):
            items = {**node.context["items"], ITEM: item}
            store(node, awaits_redo=True, context={**node.context, "items": items})
        elif node.awaits_redo:
            _skip(node, now)
    loop.chunks.all().delete()
    set_counts(loop, sum_children(loop))  # While it listed, the loop had its worker's counts.
    return [*started, *waiting.values()]


def _has_loaded(node: Node, item: Any, loop: Node) -> bool:
    """Return whether a table's node has done what the loop's version of the step would do with the item."""
    old, new, before = node.spec.replicate, loop.spec.replicate, node.context["items"][ITEM]
    assert old and new
    # A table is new only until its first load.
    now = new.make_copy({**item, "new": before.get("new")})
    return node.status in SUCCEEDED and old.make_copy(before) == now


def _skip(node: Node, now: datetime) -> None:
    retry.retire(node)
    attempt = make_attempt(node, now)
    attempt.skip_reason = NOT_LISTED
    attempt.mark_ended(Status.SKIPPED, now)
    insert(attempt)


def conclude(tables: QuerySet[Node], outcome: Outcome) -> Outcome:
    """Add the step's outputs to the outcome of its loop, and the failed tables' names to its error."""
    labels = tables.order_by("iteration").values_list("label", flat=True)
    failed, count = list(labels.filter(status__in=ENDED_BADLY)), tables.exclude(status=Status.SKIPPED).count()
    outputs = {"tables": count, "changed_tables": list(labels.filter(CHANGED_ROWS)), "failed_tables": failed}
    outcome = replace(outcome, result=Result(outputs))
    if len(failed) < 2 or not outcome.error:  # `error_step` names the first.
        return outcome
    rest = len(failed) - NAMES_SHOWN
    names = ", ".join(failed[:NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
    first = labels.filter(path=outcome.error_step).first()
    return replace(
        outcome, error=f"{len(failed):,} of {count:,} tables failed: {names}. {first}: {outcome.error}"
    )

"""Resume and conclude the loop of a replicate step. The caller holds the run's lock."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from django.db.models import QuerySet

from apps.core.db.prepared import insert, store
from apps.engine.definition.replicate import ITEM
from apps.engine.job import Result
from apps.engine.monitor import Counts
from apps.engine.worker.endings import FAILED_TABLE, Listing
from apps.execution.orchestration import log_tables, retry
from apps.execution.orchestration.create_nodes import make_attempt
from apps.execution.orchestration.finish import Outcome
from apps.nodes.counts import set_counts, sum_children
from apps.nodes.models import CHANGED_ROWS, LISTING, TABLES, Kind, Node
from apps.runs.status import ENDED_BADLY, SUCCEEDED, Status

NAMES_SHOWN = 10
NOT_LISTED = "The step does not replicate this table any more."
NO_LOG = "No table of the step follows the log any more."


def queue_listing(loop: Node, at: datetime) -> None:
    """Have a worker list a resumed loop's tables again, since the source or the step may have changed."""
    store(loop, status=Status.QUEUED, ready_at=at, has_begun=False, claim=None, lost_at=None)


def open_listing(loop: Node, listing: Listing, now: datetime) -> list[Any]:
    """Return the loop's items, and note on the loop whether a log node follows them."""
    items, logged, repair = listing.items, {item["table"]: item for item in listing.logged}, []
    total = len(items) + len(logged)
    if loop.iterations_started:
        chosen = loop.children.filter(TABLES, awaits_redo=True, status__in=SUCCEEDED)
        repair = [name for name in chosen.values_list("label", flat=True) if name in logged]
        items = _merge_listing(loop, listing, logged, now)
    elif loop.attempt > 1:
        loop.chunks.all().delete()  # It was stopped after it had listed, and before any table started.
    if listing.digest or loop.listed_tables:
        gone = sum(bool(item.get("gone")) for item in logged.values())
        about = {"digest": listing.digest, "gone": gone, "repair": repair}
        store(loop, listed_tables=total if listing.digest else None, context={**loop.context, LISTING: about})
    return items


def _merge_listing(loop: Node, listing: Listing, logged: dict[str, Any], now: datetime) -> list[Any]:
    """Return the items of a resumed loop: a blank for each that has started, and then the new ones.

    A table runs again if it did not succeed, or if the step would now copy it differently. So does the log,
    whatever became of it. Tables that keep their nodes are taken out of `logged`.
    """
    children = loop.children.filter(is_current=True)
    waiting = {item["table"]: item for item in listing.items}
    for node in children.select_related("version").order_by("iteration"):
        node.run, node.parent = loop.run, loop
        if node.is_log:
            if listing.digest:
                store(node, awaits_redo=True)
            else:
                _skip(node, NO_LOG, now)
            continue
        name = node.context["items"][ITEM]["table"]
        item = waiting.pop(name, None)
        if item and (node.awaits_redo or not _has_loaded(node, item, loop)):
            items = {**node.context["items"], ITEM: item}
            store(node, awaits_redo=True, context={**node.context, "items": items})
        elif name in logged and node.status in SUCCEEDED:
            del logged[name]
            store(node, awaits_redo=False, has_begun=True)
        elif name in logged:
            retry.retire(node)  # The log node tries it again.
        elif node.awaits_redo:
            _skip(node, NOT_LISTED, now)
    loop.chunks.all().delete()
    set_counts(loop, sum_children(loop))  # While it listed, the loop had its worker's counts.
    return [*[None] * loop.iterations_started, *waiting.values()]


def _has_loaded(node: Node, item: Any, loop: Node) -> bool:
    """Return whether a table's node has done what the loop's version of the step would do with the item."""
    old, new, before = node.spec.replicate, loop.spec.replicate, node.context["items"][ITEM]
    assert old and new
    if "log" in item:
        return False  # It has yet to join the log.
    # A table is new only until its first load.
    now = new.make_copy({**item, "new": before.get("new")})
    return node.status in SUCCEEDED and old.make_copy(before) == now


def _skip(node: Node, reason: str, now: datetime) -> None:
    retry.retire(node)
    attempt = make_attempt(node, now)
    attempt.skip_reason = reason
    attempt.mark_ended(Status.SKIPPED, now)
    insert(attempt)


def blame_table(log: Node, outcome: Outcome, now: datetime) -> Outcome:
    """If one table has failed a log node for good, show that table as failed."""
    if not (item := outcome.result.outputs.get(FAILED_TABLE)):
        return outcome
    error = outcome.error.removeprefix(f"{item['table']}: ")
    path = log_tables.record_failure(
        log,
        item,
        outcome.result.outputs["identity"],
        now,
        error_code=outcome.error_code,
        error=error,
        trace=outcome.trace,
    )
    return replace(outcome, error_step=path, counts=Counts()) if path else outcome


def conclude(loop: Node, children: QuerySet[Node], outcome: Outcome) -> Outcome:
    """Add the step's outputs to the outcome of its loop, and the failed tables' names to its error."""
    tables = children.filter(TABLES)
    labels, failed = tables.order_by("iteration").values_list("label", flat=True), []
    if outcome.status in ENDED_BADLY:
        blamed = children.filter(kind=Kind.LOG, error_step="").values_list("outputs", flat=True)
        failed = list(labels.filter(status__in=ENDED_BADLY))
        failed += [outputs[FAILED_TABLE]["table"] for outputs in blamed if FAILED_TABLE in outputs]
    count = loop.listed_tables or tables.exclude(status=Status.SKIPPED).count()
    changed = list(labels.filter(CHANGED_ROWS)) if loop.loaded or loop.deleted else []
    outputs = {"tables": count, "changed_tables": changed, "failed_tables": failed}
    outcome = replace(outcome, result=Result(outputs))
    if len(failed) < 2 or not outcome.error:  # `error_step` names the first.
        return outcome
    rest = len(failed) - NAMES_SHOWN
    names = ", ".join(failed[:NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
    first = children.filter(path=outcome.error_step).values_list("label", flat=True).first()
    error = outcome.error.removeprefix(f"{first}: ")  # A log node names its table.
    return replace(outcome, error=f"{len(failed):,} of {count:,} tables failed: {names}. {first}: {error}")

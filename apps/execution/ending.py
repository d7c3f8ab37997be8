"""Ending a node, and what follows from that. Callers are inside a transition."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from apps.engine.job import Result
from apps.engine.monitor import Counts
from apps.execution import hints
from apps.execution.advancing import refresh_status
from apps.locks.services import find_next_in_line, release_locks
from apps.nodes.counting import set_counts, withdraw_counts
from apps.nodes.logs import log, make_storable
from apps.nodes.models import Node
from apps.runs.status import ENDED_BADLY, Status
from apps.workflows.watermarks import copy_marks


@dataclass(frozen=True)
class Outcome:
    status: Status
    counts: Counts = field(default_factory=Counts)
    result: Result = field(default_factory=Result)
    warning: str = ""
    error_code: str = ""
    error: str = ""
    trace: str = ""
    unsettled: bool = False  # the target's ledger may yet say how it ended


def succeed(counts: Counts, warnings: list[str], result: Result) -> Outcome:
    return Outcome(Status.WARNING if warnings else Status.SUCCESS, counts, result, " ".join(warnings))


def count_rolled_back(counts: Counts) -> Counts:
    """What still holds after a rollback: the rows were read and judged, but none stayed."""
    return Counts(received=counts.received, failed=counts.failed, files=counts.files, bytes=counts.bytes)


def end_node(node: Node, outcome: Outcome, now: datetime) -> None:
    """Record the outcome and free the locks. The caller then advances the run."""
    set_counts(node, outcome.counts)
    if marks := outcome.result.marks:
        copy_marks(node.run.workflow, marks, now)
    changes: dict[str, Any] = {
        "outputs": outcome.result.outputs,
        "watermark_before": make_storable((marks[0].before or "") if len(marks) == 1 else ""),
        "watermark_after": make_storable((marks[0].after or "") if len(marks) == 1 else ""),
        "warning": make_storable(outcome.warning),
        "error_code": outcome.error_code,
        "error": make_storable(outcome.error),
        "trace": make_storable(outcome.trace),
        "activity": "",
        "ready_at": None,
        "lease_until": None,
    }
    for name, value in changes.items():
        setattr(node, name, value)
    node.save(update_fields=[*changes, *node.mark_ended(outcome.status, now)])
    if outcome.status in ENDED_BADLY:
        log(node.run_id, node, outcome.error, logging.ERROR)
    elif outcome.status == Status.CANCELLED:
        log(node.run_id, node, "Stopped.", logging.WARNING)
    wake_waiters(release_locks(node, unsettled=outcome.unsettled), now)


def wake_waiters(keys: Collection[str], now: datetime) -> None:
    """Queue the nodes whose turn has come at these tables."""
    woken = Node.objects.filter(pk__in=find_next_in_line(keys), status=Status.WAITING)
    for node in woken.select_related("run"):
        node.status, node.ready_at = Status.QUEUED, now
        node.save(update_fields=["status", "ready_at"])
        if node.run.status == Status.WAITING:
            refresh_status(node.run)
        hints.hint_work(node.agent)


def retry_node(node: Node, now: datetime, *, losses: int) -> Node:
    """Queue another attempt in place of one that has ended."""
    withdraw_counts(node)
    Node.objects.filter(pk=node.pk).update(is_current=False)
    kept = ("run_id", "tenant_id", "parent_id", "ancestors", "version_id", "step", "kind", "path", "agent")
    attempt = Node.objects.create(
        **{name: getattr(node, name) for name in kept},
        attempt=node.attempt + 1,
        previous=node,
        is_automatic=True,
        losses=losses,
        queued_at=now,
        ready_at=now,
    )
    node.run.restarts += 1
    node.run.save(update_fields=["restarts"])
    hints.hint_work(node.agent)
    return attempt

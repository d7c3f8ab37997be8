"""Tell `apps.cdc` how far a step has followed its log, and which items a loop still has."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from apps.cdc.register import record_sync
from apps.cdc.services import retire_other_items
from apps.execution.orchestration.variables import name_stream
from apps.nodes.models import Node
from apps.runs.status import SUCCEEDED, Status
from apps.workflows.streams import name_in_ledger


def record_lag(log: Node, outputs: Mapping[str, Any]) -> None:
    """Record the snapshot to which a log node has brought its tables."""
    # The first is on the portal's clock. The second is the earlier if a former attempt turns out to be done.
    began_at = min(log.started_at or log.queued_at, datetime.fromisoformat(outputs["snapshot_at"]))
    others = Node.objects.filter(parent=log.parent_id, is_current=True).exclude(pk=log.pk)
    has_gaps = log.iteration != 1 and others.exclude(status__in=(*SUCCEEDED, Status.SKIPPED)).exists()
    record_sync(log.workflow, name_stream(log), began_at, is_whole=not (has_gaps or log.run.only_tables))


def retire_gone_items(loop: Node, keys: Iterable[str]) -> None:
    """Have the guard drop the slots of the steps inside a loop, for the items that it no longer has."""
    definition = loop.definition
    inside = [
        step
        for step, spec in definition.replicates.items()
        if spec.follows_log and any(own == loop.step for _, own in definition.outline.places[step].chain)
    ]
    if not (inside and loop.spec.for_each and loop.run.is_regular):
        return
    around, kept = name_stream(loop).partition("[")[2].removesuffix("]"), set(keys)
    for step in inside:
        start = f"{name_in_ledger(loop.version, step)}[{around}{', ' if around else ''}"
        retire_other_items(loop.workflow, start, kept)

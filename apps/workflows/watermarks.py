"""Keeps the portal's copy of the ledgers' watermarks. It is only for display: no load depends on it."""

from collections.abc import Iterable
from datetime import datetime

from apps.core.db.prepared import insert_all
from apps.engine.job import Mark, Table
from apps.workflows.models import TableUse, Version, Watermark, Workflow

UPDATE_USE = "(workflow_id, identity, is_copy, is_read) DO UPDATE SET " + ", ".join(
    f"{column} = excluded.{column}" for column in ("version_id", "label", "name", "lock_key", "used_at")
)


def store_watermarks(workflow: Workflow, marks: Iterable[Mark], now: datetime) -> None:
    steps = None
    for mark in marks:
        if steps is None:
            routes = Workflow.objects.values_list("version__routes", flat=True).get(pk=workflow.pk) or {}
            steps = {binding["name"]: step for step, binding in routes.items()}
        name, bracket, items = mark.stream.removeprefix(workflow.stream_prefix).partition("[")
        stream = steps.get(name, name) + bracket + items
        if not stream:  # a reset of the watermarks that were kept from former targets
            workflow.watermarks.all().delete()
        elif mark.after is None:
            workflow.watermarks.filter(stream=stream).delete()
        else:
            values = {"target": mark.target, "column": mark.column, "value": mark.after, "moved_at": now}
            Watermark.objects.update_or_create(workflow=workflow, stream=stream, defaults=values)


def record_table_uses(
    version: Version, tables: Iterable[Table], now: datetime, *, is_copy: bool = False, is_read: bool = False
) -> None:
    """Record which real tables a version of a workflow writes or reads."""
    insert_all(
        [
            TableUse(
                workflow_id=version.workflow_id,
                version=version,
                identity=identity,
                label=table.label,
                name=table.name,
                lock_key=table.lock_key,
                is_copy=is_copy,
                is_read=is_read,
                used_at=now,
            )
            # Sorted, so that two runs lock the rows in the same order.
            for identity, table in sorted({table.digest: table for table in tables}.items())
        ],
        on_conflict=UPDATE_USE,
    )

"""Finds the new records of a web service."""

from datetime import UTC, datetime, timedelta
from typing import Any

from apps.engine.connectors.reader import Reader
from apps.engine.connectors.web.service import WebService
from apps.engine.definition.copy import CopySpec
from apps.engine.incremental.cursor import CursorState
from apps.engine.incremental.rows import NewRows
from apps.engine.incremental.scales import SCALES, TIME
from apps.engine.incremental.selection import Selection
from apps.engine.job import Job

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class NewRecords(Selection):
    """Like NewRows, but an answer with no records has no columns either, and is simply no work."""

    def __init__(self, source: WebService, spec: CopySpec, job: Job, state: dict[str, Any]) -> None:
        self.state = state
        old = CursorState(**state.get("rows") or {"column": ""})
        has_records = source.fetch(spec.source, since=_spell_floor(old), known=old.names)
        self.rows = NewRows(source, spec, job, state) if has_records else None

    def has_work(self) -> bool:
        return self.rows is not None and self.rows.has_work()

    def open(self) -> Reader | None:
        return self.rows.open() if self.rows else None

    def conclude(self) -> dict[str, Any]:
        if self.rows:
            return self.rows.conclude()
        return {"rows": self.state.get("rows"), "watermark": self.state.get("watermark")}


def _spell_floor(state: CursorState) -> str | None:
    """It is a little lower than the floor, since a service may take it as `after` and not as `from`."""
    if state.floor is None or state.scale is None:
        return None
    scale = SCALES[state.scale]
    whole = state.floor // scale.unit - 1
    if scale is not TIME:
        return str(whole) if whole >= 0 else None
    try:
        return (EPOCH + timedelta(seconds=whole)).isoformat().replace("+00:00", "Z")
    except OverflowError:
        return None

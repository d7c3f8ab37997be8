"""Finds the new records of a web service."""

from typing import Any

from apps.engine.columns import Column
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.web.service import WebService
from apps.engine.definition.copy import CopySpec
from apps.engine.incremental.cursor import CursorState
from apps.engine.incremental.late_commits import Memory
from apps.engine.incremental.parts import StateParts
from apps.engine.incremental.rows import NewRows
from apps.engine.incremental.scales import SCALES, TIME, ZONED
from apps.engine.incremental.selection import Selection
from apps.engine.job import Job
from apps.engine.monitor import Monitor


class NewRecords(Selection):
    """Like NewRows, but an answer with no records has no columns either, and is simply no work."""

    def __init__(
        self, source: WebService, spec: CopySpec, job: Job, state: dict[str, Any], parts: StateParts
    ) -> None:
        self.state = state
        old = CursorState(**state.get("rows") or {"column": ""})
        self.zoned: bool | None = state.get("zoned")
        floor, looks_again = old.floor, None
        if old.memory and spec.source.http and spec.source.http.since_parameter:
            # Even a few more records may take many more requests, so not every run asks for them.
            memory = Memory(**old.memory)
            looks_again = memory.is_due()
            floor = memory.lowest if looks_again else floor
        files = source.fetch(spec.source, since=_spell_floor(floor, old.scale, self.zoned), known=old.names)
        self.rows = NewRows(source, spec, job, state, parts, looks_again=looks_again) if files else None
        if self.rows and self.zoned is None and spec.source.http and spec.source.http.since_parameter:
            quiet = Monitor()
            quiet.stopped = job.monitor.stopped
            self.zoned = _has_zone(source.read_fetched(files, spec.source, quiet), self.rows.column)

    def has_work(self) -> bool:
        return self.rows is not None and self.rows.has_work()

    def open(self) -> Reader | None:
        return self.rows.open() if self.rows else None

    def conclude(self) -> dict[str, Any]:
        if self.rows:
            return self.rows.conclude() | {"zoned": self.zoned}
        return {key: self.state.get(key) for key in ("rows", "watermark", "zoned")}


def _has_zone(reader: Reader, column: str) -> bool | None:
    reader.select({column: Column(column)})
    values = (value for batch in reader.batches() for value in batch.data[column].to_pylist() if value)
    return next((bool(ZONED.search(value.strip())) for value in values), None)


def _spell_floor(floor: int | None, scale_name: str | None, zoned: bool | None) -> str | None:
    """It is a little lower than the floor, since a service may take it as `after` and not as `from`."""
    if floor is None or scale_name is None:
        return None
    scale = SCALES[scale_name]
    spelled = scale.spell((floor // scale.unit - 1) * scale.unit)
    if scale is not TIME:
        return None if spelled.startswith("-") else spelled
    # Calling a local time UTC, or the reverse, could skip hours of records. Asking for all is always right.
    return None if zoned is None else spelled.replace(" ", "T") + "Z" * zoned

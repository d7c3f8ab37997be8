"""Finds the new records of a web service."""

from time import monotonic
from typing import Any

import pyarrow as pa

from apps.engine.columns import Column
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.web.service import WebService
from apps.engine.definition.copy import CopySpec
from apps.engine.incremental.cursor import CursorState
from apps.engine.incremental.late_commits import ScanState
from apps.engine.incremental.rows import NewRows
from apps.engine.incremental.scales import SCALES, TIME, ZONED
from apps.engine.incremental.selection import Selection, make_quiet_monitor
from apps.engine.job import Job
from apps.engine.load.state_parts import StateParts, pack_hashes, unpack_hashes

PARENTS = "parents"  # the part of the state that lists the parents whose requests were answered


class NewRecords(Selection):
    """Works like NewRows, but a response with no records has no columns either, and means no work."""

    def __init__(
        self, source: WebService, spec: CopySpec, job: Job, state: dict[str, Any], parts: StateParts
    ) -> None:
        self.state = state
        old = CursorState(**state.get("rows") or {"column": ""})
        self.zoned: bool | None = state.get("zoned")
        floor, scans_late = old.floor, None
        if old.memory and spec.source.since_parameter:
            # Even a few more records may take many more requests, so not every run asks for them.
            memory = ScanState(**old.memory)
            scans_late = memory.is_due()
            floor = memory.lowest if scans_late else floor
        if floor is not None and old.scale:
            # While the last run asked about its later parents, the first ones may have gained records.
            floor -= state.get("seconds", 0) * SCALES[old.scale].unit
        since, began = _render_floor(floor, old.scale, self.zoned), monotonic()
        known = (state.get(PARENTS) and parts.read(PARENTS, state[PARENTS])) or ""
        files = source.fetch(spec.source, since=since, known=set(unpack_hashes(known).to_pylist()))
        self.parents = {}
        if spec.source.parent and spec.source.http and spec.source.http.since_parameter:
            answered = pack_hashes([pa.array(sorted(source.answered), pa.uint64())])
            is_same = known and answered == known
            stored = state[PARENTS] if is_same else parts.write(PARENTS, answered)
            self.parents = {PARENTS: stored, "seconds": int(monotonic() - began)}
        # A record below the watermark may be new, if its parent is. Merging the others again does no harm.
        self.takes_all = bool(spec.source.parent) and not (state.get("is_set_by_hand") and since is None)
        # A few new records need not have every key that the earlier ones had.
        spec = spec.with_hints(known=tuple(old.names), pads_all=True) if old.names else spec
        self.rows = NewRows(source, spec, job, state, parts, scans_late=scans_late) if files else None
        if self.rows and self.zoned is None and spec.source.since_parameter:
            quiet = make_quiet_monitor(job.monitor)
            self.zoned = _has_zone(source.read_fetched(files, spec.source, quiet), self.rows.column)

    def has_work(self) -> bool:
        return self.rows is not None and self.rows.has_work()

    def open(self) -> Reader | None:
        if not self.rows:
            return None
        reader = self.rows.open()
        if self.takes_all and (sift := self.rows.reader.sift):
            self.rows.reader.sift = lambda rows: pa.repeat(True, len(sift(rows)))
        return reader

    def conclude(self) -> dict[str, Any]:
        if self.rows:
            return self.rows.conclude() | {"zoned": self.zoned} | self.parents
        return {key: self.state.get(key) for key in ("rows", "watermark", "zoned")} | self.parents


def _has_zone(reader: Reader, column: str) -> bool | None:
    reader.select({column: Column(column)})
    values = (value for batch in reader.batches() for value in batch.data[column].to_pylist() if value)
    return next((bool(ZONED.search(value.strip())) for value in values), None)


def _render_floor(floor: int | None, scale_name: str | None, zoned: bool | None) -> str | None:
    """Return the value to send as `since`: just below the floor, since a service may read it as `after`."""
    if floor is None or scale_name is None:
        return None
    scale = SCALES[scale_name]
    rendered = scale.render((floor // scale.unit - 1) * scale.unit)
    if scale is not TIME:
        return None if rendered.startswith("-") else rendered
    # Calling a local time UTC, or the reverse, could skip hours of records. Asking for all is always right.
    return None if zoned is None else rendered.replace(" ", "T") + "Z" * zoned

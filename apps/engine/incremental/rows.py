"""Finds new rows by a cursor column or by run id, and the keys that were deleted."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from hashlib import sha256
from itertools import chain
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, find_name, fold_name
from apps.engine.connectors.base import Connector
from apps.engine.connectors.reader import CursorReader, Reader
from apps.engine.definition.copy import CopySpec, SourceSpec
from apps.engine.definition.incremental import FeedSpec
from apps.engine.errors import StepError
from apps.engine.incremental.cursor import Cursor, find_column
from apps.engine.incremental.file_rows import FileRows
from apps.engine.incremental.keys import KeyComparison, find_unchanged_copy
from apps.engine.incremental.retries import Retries
from apps.engine.incremental.scales import POSITION, TIME
from apps.engine.incremental.selection import Selection, make_quiet_monitor
from apps.engine.job import Job
from apps.engine.load.prefetch import spool
from apps.engine.load.state_parts import StateParts
from apps.engine.transform.layout import list_copied

# Past this many deletions in a run, the whole overlap is merged again, and their keys need not be held.
MAX_WATCHED_KEYS = 100_000
# A replica remembers this many rows near its watermark, and merges any others again.
MAX_REPLICA_HASHES = 100_000


def open_rows(source: Connector, spec: SourceSpec, job: Job) -> CursorReader:
    if source.source_key == "table":
        return cast(CursorReader, source.read(spec, job.parameters))
    return FileRows(source, spec)


class NewRows(Selection):
    def __init__(
        self,
        source: Connector,
        spec: CopySpec,
        job: Job,
        state: dict[str, Any],
        parts: StateParts,
        *,
        scans_late: bool | None = None,
    ) -> None:
        """`scans_late` overrides whether this run scans for late commits."""
        assert spec.incremental and spec.incremental.column
        self.scans_late, self.altered_at = scans_late, spec.choices.altered_at if spec.choices else 0
        self.source, self.spec, self.job, self.incremental = source, spec, job, spec.incremental
        self.reader = open_rows(source, spec.source, job)
        # A file such as `[]` names no columns, so the watermark stays where it is.
        self.state, self.is_blank = state, isinstance(self.reader, FileRows) and not self.reader.names
        if self.is_blank:
            return
        self.column = find_column(self.reader, spec.incremental.column)
        if runs := self.incremental.runs:
            self.cursor = self._open_cursor(runs, state.get("rows"))
            # A run whose status or notes change is still the same run.
            self.cursor.reader.names = [self.cursor.column]
        else:
            self.cursor = Cursor(self.reader, self.column, self.incremental.lookback, state.get("rows"))
        key = [self.cursor.column] if runs else self.reader.key or self._find_merge_key()
        repeatable, origin = spec.target.mode == "merge" and not runs, self._digest(runs or spec.source)
        appends = spec.target.mode == "append" and not runs
        self.cursor.resume("rows", parts, key=key, repeatable=repeatable, origin=origin, appends=appends)
        self.cursors = {"rows": self.cursor}
        # A replica compares each row's cursor with the target's. That finds a commit however late it is.
        self.compares_cursors = bool(spec.replica and find_unchanged_copy(self.column, self.names, spec))
        if self.compares_cursors:
            self.cursor.late_scan = None
        if spec.replica:
            self.cursor.overlap.limit = MAX_REPLICA_HASHES
        if deletions := self.incremental.deletions:
            if state.get("rows") and not state.get("deletions"):
                raise StepError(
                    "deletions_added",
                    "`deletions` has no watermark yet, and its old entries could remove rows that came back "
                    "later. Reset the workflow, so that all rows are merged again.",
                )
            self.cursors["deletions"] = self._open_cursor(deletions, state.get("deletions"))
            key, origin = self._name_deleted_key(), self._digest(deletions)
            self.cursors["deletions"].resume("deletions", parts, key=key, repeatable=False, origin=origin)

    @property
    def names(self) -> Sequence[str]:
        return self.reader.names

    def has_work(self) -> bool:
        if self.is_blank:
            return False
        if self.cursor.predates(self.altered_at):
            # The sooner the hashes are renewed, the fewer new rows can be confused with changed ones.
            return True
        scans = [cursor.late_scan for cursor in self.cursors.values() if cursor.late_scan]
        # Only a run can record that a costly scan was done, and so save the next start from it.
        if self.scans_late or any(look.is_due and not look.is_cheap for look in scans):
            return True
        self._scan_for_late_rows(loads=False)
        return any(
            cursor.sift(rows).true_count for cursor in self.cursors.values() for rows in cursor.reader.scan()
        )

    def open(self) -> Reader | None:
        if self.is_blank:
            return None
        if self.compares_cursors:
            if self.cursor.old.floor is None:
                self.cursor.read_highest(self.job.claim)
            self.cursor.read_source_time()
        else:
            # Waiting takes a fresh snapshot, so all of it comes before the first row is read.
            for cursor in self.cursors.values():
                cursor.hold_back_for_writers(self.job.claim)
            for cursor in self.cursors.values():
                cursor.read_source_time()
            self._scan_for_late_rows(loads=True)
        sift = self._sift_by_run() if self.incremental.runs else self.cursor.sift
        self.reader.sift = sift
        if "deletions" in self.cursors:
            self.deletions = keys = DeletedKeys(self.cursors["deletions"], self._name_deleted_key())
            if not self.incremental.runs:
                # A row that was deleted and put back unchanged has a hash that is already known.
                self.reader.sift = lambda rows: pc.or_(sift(rows), keys.find_among(rows))
        return self.reader

    def revisit(self, keys: KeyComparison, retries: Retries) -> None:
        """Also select the rows that a comparison of keys found changed, and those rejected last time."""
        self.cursor.revisit(chain(keys.read_changed_cursors(), [retries.earlier]))
        if self.cursor.revisited.has_bottom:
            sift, self.reader = self.reader.sift, open_rows(self.source, self.spec.source, self.job)
            self.reader.sift = sift
        if len(retries.earlier):
            self.job.monitor.log("The rows that the last run rejected are read again.")
        elif self.cursor.revisits_old_rows:
            self.job.monitor.log(f"Rows whose {self.column} is below the watermark differ, and are read too.")

    def conclude(self) -> dict[str, Any]:
        if self.is_blank:
            return {"watermark": None} | self.state
        # Rows with a missing or future cursor are no cause for a warning where all rows are compared daily.
        monitor = make_quiet_monitor(self.job.monitor) if self.spec.replica else self.job.monitor
        states = {name: asdict(cursor.conclude(monitor)) for name, cursor in self.cursors.items()}
        return {**states, "watermark": states["rows"]["watermark"]}

    def _scan_for_late_rows(self, *, loads: bool) -> None:
        self.cursor.recognize_altered_rows(self.altered_at)
        for name, cursor in self.cursors.items():
            assert cursor.late_scan
            # A late deletion must not wait past a load, or it could remove a row that has come back in it.
            is_due = (
                (loads and name == "deletions")
                or cursor.late_scan.is_cheap
                or cursor.late_scan.is_due
                or cursor.is_row_version
            )
            if is_due if self.scans_late is None else self.scans_late:
                cursor.scan_for_late_rows()

    def _digest(self, read: SourceSpec | FeedSpec) -> str:
        """Return a digest of what is read. The file's path is left out, since it may change each day."""
        at = self.source.endpoint
        parts = [at.scheme, at.host + at.via, at.database, at.path, read.table, (read.query or "").split()]
        parts += [at.pinned_to] if at.pinned_to else []
        return sha256(json.dumps([*parts, self.altered_at]).encode()).hexdigest()[:16]

    def _find_merge_key(self) -> list[str]:
        """Return the source's columns from which a merge's key is copied, or an empty list."""
        copied = list_copied(self.reader.names, self.spec) if self.spec.target.mode == "merge" else {}
        names = [find_name(name, list(copied)) for name in self._list_own_key()]
        return [copied[name] for name in names if name] if all(names) else []

    def _list_own_key(self) -> list[str]:
        target = self.spec.target
        return [name for name in target.key if not find_name(name, list(target.scope))]

    def _open_cursor(self, feed: FeedSpec, state: dict[str, Any] | None) -> Cursor:
        origin = SourceSpec(connection=self.spec.source.connection, table=feed.table, query=feed.query)
        reader = open_rows(self.source, origin, self.job)
        reader.keeps_snapshot = True
        return Cursor(reader, feed.column, feed.lookback, state)

    def _sift_by_run(self) -> Callable[[pa.RecordBatch], pa.BooleanArray]:
        runs, scale = self.cursor, self.cursor.scale
        found = [scale.to_positions(rows[runs.column].filter(runs.sift(rows))) for rows in runs.reader.scan()]
        ids = pa.chunked_array(found, POSITION).combine_chunks().drop_null()
        self.job.monitor.log(f"New runs: {len(ids):,}.")
        lowest = int(pc.min(ids).as_py()) if len(ids) else runs.top
        if lowest is not None:
            self.reader.narrow(self.column, scale.kind, scale.render(lowest))
        return lambda rows: pc.is_in(scale.to_positions(rows[self.column]), ids)

    def _name_deleted_key(self) -> list[str]:
        assert self.incremental.deletions
        cursor, key = self.cursors["deletions"], self.incremental.deletions.key
        names = ([key] if isinstance(key, str) else key) or self._list_own_key() or self.reader.key
        if not names:
            raise StepError(
                "missing_key", "Name the columns that hold the deleted key: add `key` to `deletions`."
            )
        return [find_column(cursor.reader, name) for name in names]


class DeletedKeys:
    """Reads the newly deleted keys. They are read in full before any other row."""

    key: Sequence[str] = ()

    def __init__(self, cursor: Cursor, names: Sequence[str]) -> None:
        self.cursor = cursor
        self.names = names
        self.watched: list[pa.Array] = []
        self.count = 0
        cursor.reader.sift = self._sift
        self.columns = dict(zip(names, cursor.reader.select(dict.fromkeys(names)), strict=True))
        self.spooled = spool(cursor.reader.batches())
        self.chosen = list(names)

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = list(wanted)
        return [self.columns[name] for name in wanted]

    def batches(self) -> Iterator[Batch]:
        for batch in self.spooled:
            yield Batch(batch.data.select(self.chosen), batch.lines, rejects=batch.rejects)

    def find_among(self, rows: pa.RecordBatch) -> pa.BooleanArray:
        """Return which rows may have a deleted key. Merging too many again does no harm."""
        same = [name for name in rows.schema.names if fold_name(name) == fold_name(self.names[0])]
        if not self.count or not same or self.count > MAX_WATCHED_KEYS:
            return pa.repeat(bool(self.count), len(rows))
        return pc.is_in(rows[same[0]], pa.concat_arrays(self.watched))

    def _sift(self, rows: pa.RecordBatch) -> pa.BooleanArray:
        new = self.cursor.sift(rows)
        self.count += new.true_count
        if self.count <= MAX_WATCHED_KEYS:
            self.watched.append(rows[self.names[0]].filter(new))
        return new


def set_by_hand(
    source: Connector,
    spec: CopySpec,
    job: Job,
    state: dict[str, Any],
    parts: StateParts,
    typed: str,
    time_zone: str,
) -> dict[str, Any]:
    fresh = NewRows(source, spec, job, {}, parts)
    if fresh.is_blank:
        message = f"{spec.source.path} has no rows, so the type of its cursor is unknown."
        raise StepError("no_cursor", f"{message} Set the watermark once it has some.")
    rows = fresh.cursor.set_by_hand(typed, state.get("rows"), time_zone)
    changed = {"rows": asdict(rows), "watermark": rows.watermark, "is_set_by_hand": True}
    if deletions := fresh.cursors.get("deletions"):
        if state.get("deletions"):
            changed["deletions"] = state["deletions"]
        elif deletions.scale is fresh.cursor.scale is TIME:
            changed["deletions"] = asdict(deletions.set_by_hand(typed, None, time_zone))
        else:
            message = (
                "`deletions` has no watermark yet, and this value cannot be one. Run the workflow first."
            )
            raise StepError("deletions_added", message)
    return changed

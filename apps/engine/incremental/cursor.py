"""Tracks one cursor column through one read.

A position is a cursor value as a whole number. The floor is the position at which the next read starts: the
watermark less the lookback, or lower while older transactions are open.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind, find_name, fold_name
from apps.engine.connectors.reader import CursorReader, Reader
from apps.engine.errors import StepError
from apps.engine.incremental.file_rows import FileRows
from apps.engine.incremental.hashes import Overlap, Seen, hash_rows, reaches
from apps.engine.incremental.late_commits import LateCommitScan
from apps.engine.incremental.matching import (
    SCHEMA,
    checksum_ids,
    classify_gains,
    find_gained,
    find_id_columns,
    is_stable_id,
    pack_table,
    refuse_unclear,
    repeat_copies,
    unpack_table,
)
from apps.engine.incremental.scales import (
    POSITION,
    SCALES,
    TIME,
    ZONED,
    as_scalar,
    choose_scale,
    find_highest,
    time_to_position,
)
from apps.engine.job import Window
from apps.engine.load.state_parts import StateParts, pack_hashes, unpack_hashes
from apps.engine.monitor import Monitor
from apps.engine.values.arrays import matches

# A time with no zone may be local time, which is at most this far ahead of UTC.
ZONE_SECONDS = 14 * 3600
# Local time also repeats this much of the night when the clocks go back.
REPEATED_SECONDS = 3600
# Up to this many rows near the watermark, an append also remembers the position and the id of each.
MAX_DESCRIBED_ROWS = 100_000
# Past this many cursor values to read again, every row from the lowest of them up is read again.
MAX_REVISITED = 100_000
# Values such as -infinity have no position, and a server sorts them below all that have one.
BOTTOM = r"-.*|.*\bBC\b.*"
RESET = "Reset the workflow, or set its watermark by hand."


@dataclass(frozen=True)
class CursorState:
    column: str
    scale: str | None = None
    watermark: str | None = None
    floor: int | None = None  # every row below this position has been processed
    names: list[str] = field(default_factory=list)  # the columns that were hashed
    hashes: str = ""
    unplaced: str = ""  # the hashes of rows whose cursor is missing or unreadable
    # A position that the floor may rise toward once these transactions have ended.
    hoped: int | None = None
    awaited: list[str] = field(default_factory=list)
    memory: dict[str, Any] | None = None  # the state of the late-commit scan, for the rows below the floor
    described: str = ""  # an append's hashes again, with positions and ids
    id_names: list[str] = field(default_factory=list)
    altered_at: int = 0  # the last change to the source's values that the hashes allow for


class Revisited:
    """The positions whose rows are selected even if the watermark has passed them."""

    def __init__(self) -> None:
        self.positions = pa.array([], POSITION)  # a null stands for the rows that have no position
        self.lowest: int | None = None
        self.is_overflowing = False  # if set, every position from `lowest` up counts
        self.has_bottom = False  # whether a row's value is one that a narrowed read leaves out

    def add(self, positions: pa.Array) -> None:
        if (lowest := pc.min(positions).as_py()) is not None:
            self.lowest = int(lowest if self.lowest is None else min(lowest, self.lowest))
        if len(positions) and not self.is_overflowing:
            self.positions = pa.concat_arrays([self.positions, positions]).unique()
            self.is_overflowing = len(self.positions) > MAX_REVISITED

    def select(self, positions: pa.Array) -> pa.BooleanArray | None:
        if self.is_overflowing:
            return reaches(positions, self.lowest)
        return pc.is_in(positions, self.positions) if len(self.positions) else None


def find_column(reader: Reader, name: str) -> str:
    if (found := find_name(name, reader.names)) is None:
        message = f"The source has no column {name}. Name one of: {', '.join(reader.names)}."
        raise StepError("missing_column", message)
    return found


class Cursor:
    def __init__(
        self, reader: CursorReader, column: str, lookback: str | None, state: dict[str, Any] | None
    ) -> None:
        self.reader = reader
        self.column = find_column(reader, column)
        self.old = old = CursorState(**state) if state else CursorState(self.column)
        if fold_name(old.column) != fold_name(self.column):
            message = f"The watermark is a value of {old.column}, but the step now follows {column}. {RESET}"
            raise StepError("cursor_changed", message)
        earlier = SCALES.get(old.scale or "")
        self.declared, sample = reader.sample(self.column, earlier.kind if earlier else None)
        self.scale = choose_scale(self.declared, sample, earlier)
        if earlier and earlier is not self.scale:
            message = f"The watermark is a {earlier.name}, but {column} is now a {self.scale.name}. {RESET}"
            raise StepError("cursor_changed", message)
        whole_days = self.declared.kind is Kind.DATE or pc.max(pc.utf8_length(sample)).as_py() == 10
        default = "1000" if self.scale is not TIME else "1d" if whole_days else "10m"
        self.lookback = self.scale.convert_lookback(lookback or default, self.column)
        self.is_zoned = self.scale is TIME and not _may_be_local(self.declared, sample)
        if self.scale is TIME and not whole_days and not self.is_zoned:
            self.lookback += REPEATED_SECONDS * TIME.unit
        self.top = self.scale.to_position(old.watermark)
        self.ceiling: int | None = None  # no late commit can land below it, less the lookback
        self.pinned = False
        self.hoped, self.awaited = old.hoped, old.awaited
        self.seen = Seen(old.hashes, old.unplaced)
        self.overlap = Overlap(self.column)
        self.now: int | None = None
        self.new_unplaced = self.new_future = self.late_rows = 0
        self.hashed = list(reader.names)  # the columns by which a row near the watermark is known
        self.late_scan: LateCommitScan | None = None
        self.is_row_version = self.appends = False
        self.altered_at = old.altered_at
        self.start: int | None = None  # the position from which the source is read
        self.highest: int | None = None  # the highest position that the source is known to hold
        self.revisited = Revisited()

    @property
    def floor(self) -> int | None:
        if self.top is None or self.pinned:
            return self.old.floor
        floor = (self.top if self.ceiling is None else min(self.top, self.ceiling)) - self.lookback
        return floor if self.old.floor is None else max(floor, self.old.floor)

    def narrow(self, lowest: int | None) -> None:
        if lowest is not None:
            self.start = lowest
            self.reader.narrow(self.column, self.scale.kind, self.scale.render(lowest))

    def resume(
        self,
        name: str,
        parts: StateParts,
        *,
        key: Sequence[str],
        repeatable: bool,
        origin: str,
        appends: bool = False,
    ) -> None:
        """Resume reading from the old floor. `repeatable` says that loading a row again does no harm.

        `appends` says that the chosen rows go into the target as they are, with no key to match them by.
        """
        self.appends, id_names = appends, find_id_columns(self.reader.names, self.column)
        if list(key) == [self.column] and not repeatable:
            # Such a cursor says that a row is there, and not that it has changed.
            self.hashed = [self.column]
        elif appends:
            self.overlap = Overlap(self.column, key or id_names)
        self.late_scan = LateCommitScan(
            name,
            self.old.memory,
            parts,
            self.scale,
            self.old.floor,
            columns=self.reader.names,
            key=key,
            id_names=id_names,
            origin=origin,
            repeats=isinstance(self.reader, FileRows),
        )
        if self.seen and (gone := [name for name in self.old.names if name not in self.reader.names]):
            if not repeatable:
                raise StepError(
                    "columns_changed",
                    f"The source has lost the column {', '.join(gone)}, so its newest rows cannot be told "
                    f"from those already loaded. Set the watermark by hand (it is {self.old.watermark}) to "
                    "go on from there, or use Truncate and Reset.",
                )
            self.seen = Seen()
        self.narrow(self.old.floor)

    def hold_back_for_writers(self, claim: UUID) -> None:
        """Hold the floor below any row that an open transaction may still add. Call this before reading."""
        if (writers := self.reader.watch_writers(self.column, claim)) is None:
            return
        self.is_row_version = writers.is_row_version
        highest = self.highest = self.scale.to_position(writers.highest)
        if self.scale is TIME and writers.highest is not None:
            now = time_to_position(self.reader.database_now())
            highest = now if highest is None else min(highest, now)
        if not writers.still_open:
            self.ceiling, self.hoped, self.awaited = highest, None, []
        elif not writers.still_open & set(self.awaited):
            self.ceiling, self.hoped, self.awaited = self.hoped, highest, sorted(writers.still_open)
        self.pinned = self.ceiling is None
        # A value in the future does not say where the floor will be.
        if self.late_scan and self.ceiling is not None and self.ceiling == self.highest:
            self.late_scan.expect_floor(self.ceiling - self.lookback)

    def read_highest(self, claim: UUID) -> None:
        """Ask the source for its highest value, where it can say, without holding the floor back."""
        if writers := self.reader.watch_writers(self.column, claim):
            self.highest = self.scale.to_position(writers.highest)

    def has_gone_back(self) -> bool:
        """Return whether no row reaches the watermark, as after the source was restored from a backup."""
        if self.top is None or (self.highest is not None and self.highest >= self.top):
            return False
        found = [find_highest(self.scale.to_positions(rows[self.column])) for rows in self.reader.scan()]
        return all(position is None or position < self.top for position in found)

    def revisit(self, values: Iterable[pa.StringArray]) -> None:
        """Also select the rows that have these cursor values, however old. Call this just before reading."""
        for some in values:
            self.revisited.add(positions := self.scale.to_positions(some))
            self.revisited.has_bottom |= bool(matches(some.filter(positions.is_null()), BOTTOM).true_count)
            if (highest := find_highest(positions)) is not None:
                self.highest = highest if self.highest is None else max(self.highest, highest)
        if (lowest := self.revisited.lowest) is not None and self.start is not None and lowest < self.start:
            self.narrow(lowest)

    @property
    def revisits_old_rows(self) -> bool:
        lowest = self.revisited.lowest
        return lowest is not None and self.old.floor is not None and lowest < self.old.floor

    def skip_to_end(self) -> None:
        """Move the watermark as a read would, for a caller that then reads all rows in the same snapshot."""
        # A value in the future does not say where the watermark will be.
        if self.highest is not None and (self.now is None or self.highest <= self.now):
            start = (self.highest if self.ceiling is None else self.ceiling) - self.lookback
            if self.start is None and not self.pinned:
                self.narrow(self.late_scan.lowest if self.late_scan and not self.is_row_version else start)
        for rows in self.reader.scan():
            self.sift(rows)

    def scan_for_late_rows(self) -> None:
        """Find the rows that were committed below the old floor, so that `sift` selects them too."""
        assert self.late_scan
        if not self.late_scan.has_rows_to_read:
            self.late_scan.has_scanned = True
            return
        lowest = self.late_scan.lowest
        self.narrow(self.scale.bottom if lowest is None else lowest)
        names = self.reader.names
        if not isinstance(self.reader, FileRows):
            # Where rows are known by their key, a database need not send their other columns.
            needed = {self.column, *self.late_scan.names, *self.late_scan.id_names}
            self.reader.names = [name for name in names if name in needed]
        late = self.late_scan.scan(self.reader.scan(), self.column, appends=self.appends)
        self.reader.names = names
        if self.appends and self.late_scan.unclear is not None:
            raise refuse_unclear(
                f"Among the rows whose {self.column} is {self._render(self.late_scan.unclear)}, some have "
                "changed or gone since they were loaded, and their number is not the same.",
                self.old.watermark,
            )
        self.narrow(self.old.floor if late is None else late)

    def predates(self, altered_at: int) -> bool:
        """Return whether an append's hashes were taken before a change to the source's values."""
        return self.appends and bool(self.seen) and altered_at > self.old.altered_at

    def recognize_altered_rows(self, altered_at: int) -> None:
        """Mark as seen the rows near the watermark whose values differ only since the source was changed."""
        old, self.altered_at = self.old, max(altered_at, self.old.altered_at)
        if not self.predates(altered_at):
            return
        before, highest = unpack_table(old.described), self.top
        if (ahead := find_highest(before["position"])) is not None:
            highest = ahead if highest is None else max(highest, ahead)
        present = SCHEMA.empty_table()
        for rows in self.reader.scan():
            positions = self.scale.to_positions(rows[self.column])
            is_above = positions.is_valid() if highest is None else reaches(positions, highest + 1)
            near = pc.or_(pc.and_not(reaches(positions, old.floor), is_above), positions.is_null())
            positions, rows = positions.filter(near), rows.filter(near)
            hashes, ids = hash_rows(rows.select(old.names)), checksum_ids(rows.select(old.id_names))
            present = pa.concat_tables([present, pa.table([positions, hashes, ids], schema=SCHEMA)])
        if not old.described:
            before = _describe_unplaced(
                pa.chunked_array([unpack_hashes(old.hashes), unpack_hashes(old.unplaced)])
            )
            present = _describe_unplaced(present["hash"])
        # A query may have changed the ids too.
        trusts_ids = isinstance(self.reader, FileRows) or (
            is_stable_id(old.id_names, self.reader.key)
            and pc.any(pc.is_in(before["id"], present["id"])).as_py()
        )
        gains = classify_gains([before], [present], repeats=False, trusts_ids=trusts_ids)
        if len(gains.unclear):
            raise refuse_unclear(
                "Since the step's source was changed, rows near the watermark have other values, and their "
                "number is not the same.",
                old.watermark,
            )
        self.seen = Seen(old.hashes, old.unplaced, pack_hashes(repeat_copies(gains.changed)["hash"].chunks))

    def read_source_time(self) -> None:
        self.now = time_to_position(self.reader.database_now()) if self.scale is TIME else None

    def sift(self, rows: pa.RecordBatch) -> pa.BooleanArray:
        """Return which rows are new, and update the watermark and the remembered hashes."""
        positions = self.scale.to_positions(rows[self.column])
        near = reaches(positions, self.old.floor)
        chosen, again = near, self.revisited.select(positions)
        if near.false_count:
            if self.late_scan and self.late_scan.late:
                chosen = self.late_scan.select_late(positions, rows)
                self.late_rows += chosen.true_count
            positions, rows = positions.filter(near), rows.filter(near)
        hashes, new = None, pa.repeat(True, len(rows))
        if self.seen:
            hashes = hash_rows(rows.select(self.old.names))
            new = pa.array([not self.seen.take(value) for value in hashes.to_pylist()], pa.bool_())
        past = positions
        if self.now is not None:
            past = positions.filter(pc.less_equal(positions, as_scalar(self.now)))
            slack = 0 if self.declared.kind is Kind.TIMESTAMPTZ else ZONE_SECONDS * TIME.unit
            self.new_future += pc.greater(positions.filter(new), as_scalar(self.now + slack)).true_count
        self.new_unplaced += positions.filter(new).null_count
        if (highest := find_highest(past)) is not None:
            self.top = highest if self.top is None else max(self.top, highest)
        known = hashes if self.old.names == self.hashed else None
        self.overlap.add(positions, rows.select(self.hashed), known, self.floor)
        if self.late_scan and not self.is_row_version:
            self.late_scan.remember(positions, rows, self.floor)
        chosen = pc.replace_with_mask(chosen, near, new)
        return chosen if again is None else pc.or_(chosen, again)

    def restrict_to_range(self, window: Window) -> None:
        """Restrict the reader to the rows within a range of cursor values."""
        start, end = (
            self._parse(typed, f"The range's {edge}", window.time_zone) if typed and typed.strip() else None
            for edge, typed in (("start", window.start), ("end", window.end))
        )
        if start is not None and end is not None and start >= end:
            raise StepError("bad_range", "The range must end after it starts. The end itself is left out.")

        def sift(rows: pa.RecordBatch) -> pa.BooleanArray:
            positions = self.scale.to_positions(rows[self.column])
            inside = pc.and_(positions.is_valid(), reaches(positions, start))
            return inside if end is None else pc.and_not(inside, reaches(positions, end))

        self.narrow(start)
        self.reader.sift = sift

    def set_by_hand(self, typed: str, earlier: dict[str, Any] | None, time_zone: str) -> CursorState:
        position = self._parse(typed, "The watermark", time_zone)
        state = CursorState(self.column, self.scale.name, self._render(position), position + 1)
        # Rows with no cursor are not after any value, so those that were loaded must stay known.
        if earlier and earlier["column"] == self.column and set(earlier["names"]) <= set(self.reader.names):
            altered_at = earlier.get("altered_at", 0)
            return replace(state, names=earlier["names"], unplaced=earlier["unplaced"], altered_at=altered_at)
        return state

    def conclude(self, monitor: Monitor) -> CursorState:
        if self.new_unplaced:
            monitor.warn(
                f"{_rows_have(self.new_unplaced)} a missing or unreadable {self.column}. Such rows are "
                "loaded, and every run must read them again to see if they have changed."
            )
        if self.new_future:
            monitor.warn(
                f"{_rows_have(self.new_future)} a {self.column} in the future. Such rows are loaded, and do "
                "not move the watermark."
            )
        if self.late_rows:
            monitor.log(
                f"{_rows_have(self.late_rows)} been committed late, with a {self.column} below the watermark."
            )
        hashes, unplaced = self.overlap.finish(self.floor)
        if len(described := self._describe_overlap()) > self.overlap.count:
            hashes = pack_hashes(described.filter(described["position"].is_valid())["hash"].chunks)
        return CursorState(
            self.column,
            None if self.top is None else self.scale.name,
            None if self.top is None else self._render(self.top),
            self.floor,
            self.hashed,
            hashes,
            unplaced,
            self.hoped,
            self.awaited,
            self.late_scan.conclude(self.floor, monitor)
            if self.late_scan and not self.is_row_version
            else None,
            pack_table(described),
            self.overlap.id_names,
            self.altered_at,
        )

    def _describe_overlap(self) -> pa.Table:
        """Return an append's rows near the watermark, each as its position, hash and id.

        Rows that this run did not find are included, so that they are not appended again if they come back.
        """
        if not self.appends or self.overlap.count > MAX_DESCRIBED_ROWS:
            return SCHEMA.empty_table()
        parts = ([positions, hashes, checksum_ids(ids)] for positions, hashes, ids in self.overlap.hashed)
        read = pa.concat_tables([SCHEMA.empty_table(), *(pa.table(part, schema=SCHEMA) for part in parts)])
        if self.seen.is_all_taken or self.old.names != self.hashed or self.predates(self.altered_at):
            return read
        before = unpack_table(self.old.described)
        before = before.filter(
            pc.and_(before["position"].is_valid(), reaches(before["position"], self.floor))
        )
        if isinstance(self.reader, FileRows):
            gone = find_gained([read], [before], repeats=False)
        else:
            trusts_ids = is_stable_id(self.old.id_names, self.reader.key)
            gone = classify_gains([read], [before], repeats=False, trusts_ids=trusts_ids).new
        return pa.concat_tables([read, repeat_copies(gone)[:MAX_DESCRIBED_ROWS]])

    def _parse(self, typed: str, what: str, time_zone: str) -> int:
        """Return a typed value's position. The time zone applies only if the cursor's values have one."""
        return self.scale.parse(typed, what, self.column, time_zone if self.is_zoned else "")

    def _render(self, position: int) -> str:
        return self.scale.render(position) + ("+00" if self.is_zoned else "")


def _describe_unplaced(hashes: pa.ChunkedArray) -> pa.Table:
    """Describe rows by their hashes alone. Such rows can be compared only by their total number."""
    columns = [hashes if one.name == "hash" else pa.nulls(len(hashes), one.type) for one in SCHEMA]
    return pa.table(columns, schema=SCHEMA)


def _may_be_local(column: Column, sample: pa.StringArray) -> bool:
    if column.kind is Kind.TIMESTAMPTZ:
        return False
    return not len(sample) or not all(ZONED.search(value.strip()) for value in sample.to_pylist())


def _rows_have(rows: int) -> str:
    return "1 row has" if rows == 1 else f"{rows:,} rows have"
